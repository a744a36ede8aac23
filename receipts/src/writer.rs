//! The log's one writing thread. It commits entries in groups, so that many receipts share one
//! fsync and one checkpoint.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crate::bundle::Inclusion;
use crate::checkpoint::LogSigner;
use crate::envelope::{Envelope, ReceiptSigner};
use crate::private_keys::PrivateKeys;
use crate::rotation::Rotation;
use crate::store::{LogStore, NewEntry, StoreError, WriteTransaction};
use crate::{Error, PublicKeys};

/// The most entries in one commit, and the most that queue behind it before callers block.
pub(crate) const MAX_BATCH: usize = 256;

pub(crate) type ReplySender<T> = SyncSender<Result<T, Error>>;

pub(crate) enum WriterCommand {
    Append(Box<NewEntry>, ReplySender<(Envelope, Inclusion)>),
    Rotate(ReplySender<()>),
    /// Finds out whether a commit would succeed.
    Probe(ReplySender<()>),
    Close(ReplySender<()>),
}

/// What the writer tells the threads that call it.
pub(crate) struct WriterState {
    signer: Mutex<Arc<ReceiptSigner>>,
    pub(crate) log_signer: LogSigner,
    first_keys: KeyHistory,
    last_commit_failed: AtomicBool,
}

/// A list that only grows, so that a borrow of the public keys outlives a rotation.
struct KeyHistory {
    keys: PublicKeys,
    next: OnceLock<Box<KeyHistory>>,
}

impl WriterState {
    pub(crate) fn signer(&self) -> Arc<ReceiptSigner> {
        Arc::clone(&self.signer.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn public_keys(&self) -> &PublicKeys {
        &self.latest_keys().keys
    }

    pub(crate) fn last_commit_failed(&self) -> bool {
        self.last_commit_failed.load(Ordering::Relaxed)
    }

    fn latest_keys(&self) -> &KeyHistory {
        let mut latest = &self.first_keys;
        while let Some(next) = latest.next.get() {
            latest = next;
        }
        latest
    }
}

pub(crate) struct LogWriter {
    store: LogStore,
    keyring: Keyring,
}

struct Keyring {
    data_dir: PathBuf,
    keys: PrivateKeys,
    shared: Arc<WriterState>,
}

impl Keyring {
    /// Takes up the key that the log names, after a rotation by this process or by another.
    fn refresh(&mut self, db: WriteTransaction<'_>) -> Result<(), StoreError> {
        if db.key_id()? != self.keys.receipt.public.id() {
            let identity = db.identity()?;
            self.keys = PrivateKeys::load(&self.data_dir, &identity)?;
            let keys = KeyHistory { keys: PublicKeys::new(identity), next: OnceLock::new() };
            self.shared.latest_keys().next.get_or_init(|| Box::new(keys));
            *self.shared.signer.lock().unwrap_or_else(PoisonError::into_inner) = Arc::clone(&self.keys.receipt);
        }
        Ok(())
    }
}

impl LogWriter {
    /// Starts a log if there is none, and finishes whatever a crash interrupted.
    pub(crate) fn open(data_dir: &Path) -> Result<(Self, Arc<WriterState>), Error> {
        let mut store = LogStore::open(data_dir)?;
        store.write(|db| {
            if !db.is_started()? {
                let (identity, keys) = PrivateKeys::stage(data_dir)?;
                db.start(&identity, &keys.log)?;
            }
            // This refuses a damaged tree.
            db.frontier()?;
            Ok(())
        })?;
        let (keys, identity) = store.write(|db| {
            let identity = db.identity()?;
            Ok((PrivateKeys::load(data_dir, &identity)?, identity))
        })?;
        let shared = Arc::new(WriterState {
            signer: Mutex::new(Arc::clone(&keys.receipt)),
            log_signer: keys.log.clone(),
            first_keys: KeyHistory { keys: PublicKeys::new(identity), next: OnceLock::new() },
            last_commit_failed: AtomicBool::new(false),
        });
        let keyring = Keyring { data_dir: data_dir.to_owned(), keys, shared: Arc::clone(&shared) };
        Ok((Self { store, keyring }, shared))
    }

    /// A batch is whatever arrived during the last commit, so a lone caller never waits for company.
    pub(crate) fn serve(mut self, commands: &Receiver<WriterCommand>) {
        while let Ok(first) = commands.recv() {
            self.run_batch(std::iter::once(first).chain(commands.try_iter()).take(MAX_BATCH));
        }
    }

    fn run_batch(&mut self, commands: impl Iterator<Item = WriterCommand>) {
        let mut entries = Vec::new();
        let mut replies = Vec::new();
        let mut probes = Vec::new();
        for command in commands {
            match command {
                WriterCommand::Append(entry, reply) => {
                    entries.push(*entry);
                    replies.push(reply);
                }
                WriterCommand::Rotate(reply) => respond(&reply, self.rotate()),
                WriterCommand::Probe(reply) => probes.push(reply),
                WriterCommand::Close(reply) => respond(&reply, self.close()),
            }
        }
        if !entries.is_empty() {
            for (reply, outcome) in replies.iter().zip(self.append(entries)) {
                respond(reply, outcome);
            }
        }
        if !probes.is_empty() {
            let outcome = self.commit(|db, _| db.probe());
            for reply in &probes {
                respond(reply, outcome.clone());
            }
        }
    }

    fn append(&mut self, mut entries: Vec<NewEntry>) -> Vec<Result<(Envelope, Inclusion), Error>> {
        let committed = self.commit(|db, Keyring { keys, .. }| {
            for entry in &mut entries {
                entry.ensure_signed_by(&keys.receipt);
            }
            db.append(&entries, &keys.log)
        });
        let inclusions = match committed {
            Ok(inclusions) => inclusions,
            Err(error) => return entries.iter().map(|_| Err(error.clone())).collect(),
        };
        let outcomes = entries.into_iter().zip(inclusions).map(|(entry, inclusion)| match inclusion {
            Some(inclusion) => Ok((entry.envelope, inclusion)),
            None => Err(Error::DuplicateId { id: entry.id }),
        });
        outcomes.collect()
    }

    /// Closes the database even if its journal cannot be emptied.
    fn close(&mut self) -> Result<(), Error> {
        let emptied = self.store.empty_journal();
        let closed = self.store.close();
        emptied.and(closed)
    }

    fn rotate(&mut self) -> Result<(), Error> {
        self.commit(|db, Keyring { data_dir, keys, .. }| {
            let mut identity = db.identity()?;
            let next = PrivateKeys::stage_next(data_dir)?;
            let rotation = Rotation::at(db.frontier()?.size(), &identity, next.public.clone());
            let [last, first] = rotation.statements();
            let entries = [NewEntry::sign(last, &keys.receipt)?, NewEntry::sign(first, &next)?];
            if let Some(taken) = db.append(&entries, &keys.log)?.iter().position(Option::is_none) {
                return Err(Error::DuplicateId { id: entries[taken].id.clone() }.into());
            }
            rotation.apply(&mut identity);
            db.set_identity(&identity)
        })?;
        // Every commit starts by taking up the logged key, and this one does no more.
        self.commit(|_, _| Ok(()))
    }

    fn commit<T>(
        &mut self,
        work: impl FnOnce(WriteTransaction<'_>, &Keyring) -> Result<T, StoreError>,
    ) -> Result<T, Error> {
        let outcome = self.store.write(|db| {
            self.keyring.refresh(db)?;
            work(db, &self.keyring)
        });
        self.keyring.shared.last_commit_failed.store(outcome.is_err(), Ordering::Relaxed);
        outcome.map_err(|error| match error {
            // A key file meets a full disk as the database does.
            Error::Io { .. } => Error::Storage { path: self.store.path().to_owned(), cause: error.to_string() },
            _ => error,
        })
    }
}

fn respond<T>(reply: &ReplySender<T>, outcome: Result<T, Error>) {
    // Only a probe's caller may have left.
    let _ = reply.send(outcome);
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::LogStatement;

    /// Queueing before the writer runs fixes the batch, which threads could not.
    #[test]
    fn waiting_entries_share_a_commit_follow_a_rotation_and_fail_alone() {
        let data = tempfile::tempdir().unwrap();
        let (writer, shared) = LogWriter::open(data.path()).unwrap();
        let (queue, commands) = mpsc::sync_channel(MAX_BATCH);
        let replies = ["a", "b", "a", "c"].map(|id| {
            let statement = LogStatement {
                id: id.into(),
                kind: "receipt",
                subject_name: "out".into(),
                subject_sha256: [0; 32],
                predicate: serde_json::json!({}),
            };
            let entry = NewEntry::sign(statement, &shared.signer()).unwrap();
            let (reply, committed) = mpsc::sync_channel(1);
            queue.send(WriterCommand::Append(Box::new(entry), reply)).unwrap();
            committed
        });
        queue.send(WriterCommand::Rotate(mpsc::sync_channel(1).0)).unwrap();
        drop(queue);
        writer.serve(&commands);

        let places = replies.map(|committed| match committed.recv().unwrap() {
            Ok((envelope, inclusion)) => {
                assert_eq!(envelope.key_id, shared.public_keys().key_id());
                Some((inclusion.index, inclusion.checkpoint.head.size))
            }
            Err(Error::DuplicateId { .. }) => None,
            Err(error) => panic!("{error}"),
        });
        assert_eq!(places, [Some((2, 5)), Some((3, 5)), None, Some((4, 5))]);
    }
}
