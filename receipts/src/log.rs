//! The append-only log. Callers sign on their own threads, and one writer commits their entries
//! in groups, so that many receipts share one fsync and one checkpoint.

use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use crate::bundle::{Bundle, Inclusion};
use crate::checkpoint::LogSigner;
use crate::envelope::{Envelope, ReceiptSigner};
use crate::merkle::Hash;
use crate::private_keys::PrivateKeys;
use crate::store::{Entry, Store};
use crate::{Error, PublicKeys, Statement, files};

/// The most entries in one commit, and the most that queue behind it before callers block.
const MAX_BATCH: usize = 256;

type Reply = SyncSender<Result<(Envelope, Inclusion), Error>>;

/// A node's receipt log, in `log.db` and `keys/` of its data folder.
pub struct Log {
    signer: ReceiptSigner,
    public_keys: PublicKeys,
    log_id: Hash,
    reader: Mutex<Store>,
    // Fields drop in order: closing the queue is what lets the writer finish.
    queue: SyncSender<(Entry, Reply)>,
    _writer: JoinOnDrop,
}

impl Log {
    /// Opens the log in `data_dir`, whose lock the caller holds. A first start makes the folder,
    /// the keys and a random origin.
    pub fn open(data_dir: &Path) -> Result<Self, Error> {
        files::create_dir(data_dir)?;
        let mut store = Store::open(data_dir)?;
        let node = store.identity(|| PrivateKeys::stage(data_dir))?;
        let PrivateKeys { receipt, log } = PrivateKeys::load(data_dir, &node)?;
        let reader = Mutex::new(Store::open(data_dir)?);

        let (queue, requests) = mpsc::sync_channel(MAX_BATCH);
        let writer = thread::Builder::new()
            .name("receipt-log".into())
            .spawn(move || write_batches(store, &log, &requests))
            .map_err(Error::io("start the log writer for", data_dir))?;
        Ok(Self {
            signer: receipt,
            log_id: node.log_key.id(),
            public_keys: PublicKeys::new(node),
            reader,
            queue,
            _writer: JoinOnDrop(Some(writer)),
        })
    }

    /// Signs and logs a statement, and returns its bundle once that is durable. Calls from several
    /// threads share a commit.
    pub fn append(&self, statement: Statement) -> Result<String, Error> {
        let envelope = self.signer.sign(statement.payload()?);
        let entry = Entry { id: statement.id, kind: statement.kind, envelope };
        let (reply, committed) = mpsc::sync_channel(1);
        self.queue.send((entry, reply)).map_err(|_| Error::WriterStopped)?;
        let logged = committed.recv().map_err(|_| Error::WriterStopped)??;
        Ok(self.render(logged))
    }

    /// The bundle that [`append`](Self::append) returned for `id`, byte for byte.
    pub fn bundle(&self, id: &str) -> Result<Option<String>, Error> {
        let logged = self.reader.lock().unwrap_or_else(PoisonError::into_inner).find(id)?;
        Ok(logged.map(|logged| self.render(logged)))
    }

    /// The keys that verify this log's bundles.
    pub fn public_keys(&self) -> &PublicKeys {
        &self.public_keys
    }

    fn render(&self, (envelope, inclusion): (Envelope, Inclusion)) -> String {
        Bundle { log_id: self.log_id, envelope, inclusion }.into_json()
    }
}

impl std::fmt::Debug for Log {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let origin = self.public_keys.origin();
        formatter.debug_struct("Log").field("origin", &origin).finish_non_exhaustive()
    }
}

/// A batch is whatever arrived during the last commit, so a lone caller never waits for company.
fn write_batches(mut store: Store, signer: &LogSigner, requests: &Receiver<(Entry, Reply)>) {
    while let Ok(first) = requests.recv() {
        let batch = std::iter::once(first).chain(requests.try_iter()).take(MAX_BATCH);
        let (entries, replies): (Vec<_>, Vec<_>) = batch.unzip();
        let outcomes: Vec<_> = match store.append(&entries, signer) {
            Ok(inclusions) => entries.into_iter().zip(inclusions).map(outcome).collect(),
            Err(error) => entries.iter().map(|_| Err(error.clone())).collect(),
        };
        for (reply, outcome) in replies.into_iter().zip(outcomes) {
            // Each caller blocks on its reply, so there is always a receiver.
            let _ = reply.send(outcome);
        }
    }
}

fn outcome((entry, inclusion): (Entry, Option<Inclusion>)) -> Result<(Envelope, Inclusion), Error> {
    Ok((entry.envelope, inclusion.ok_or(Error::DuplicateId { id: entry.id })?))
}

/// Waits for the writer, so that the database is closed once the log is dropped.
struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        if let Some(writer) = self.0.take() {
            // A panic there has already been printed, and callers got `WriterStopped`.
            let _ = writer.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Queueing before the writer runs fixes the batch, which threads could not.
    #[test]
    fn waiting_entries_share_a_commit_and_a_duplicate_fails_alone() {
        let data = tempfile::tempdir().unwrap();
        let mut store = Store::open(data.path()).unwrap();
        let node = store.identity(|| PrivateKeys::stage(data.path())).unwrap();
        let keys = PrivateKeys::load(data.path(), &node).unwrap();

        let (queue, requests) = mpsc::sync_channel(MAX_BATCH);
        let replies = ["a", "b", "a", "c"].map(|id| {
            let envelope = keys.receipt.sign(id.into());
            let (reply, committed) = mpsc::sync_channel(1);
            queue.send((Entry { id: id.into(), kind: "receipt", envelope }, reply)).unwrap();
            committed
        });
        drop(queue);
        write_batches(store, &keys.log, &requests);

        let places = replies.map(|committed| match committed.recv().unwrap() {
            Ok((_, inclusion)) => Some((inclusion.index, inclusion.checkpoint.head.size)),
            Err(Error::DuplicateId { .. }) => None,
            Err(error) => panic!("{error}"),
        });
        assert_eq!(places, [Some((0, 3)), Some((1, 3)), None, Some((2, 3))]);
    }
}
