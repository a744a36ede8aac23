//! The append-only log. Callers sign on their own threads, and one writer commits their entries.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

use crate::bundle::{Inclusion, LoggedEnvelope};
use crate::checkpoint::LogSigner;
use crate::envelope::Envelope;
use crate::merkle::Hash;
use crate::public_keys::KeyRange;
use crate::store::NewEntry;
use crate::writer::{MAX_BATCH, Reply, Request, Shared, Writer};
use crate::{Error, PublicKeys, Reader, Statement, files, room, rotation};

/// A node's receipt log, in `log.db` and `keys/` of its data folder.
pub struct Log {
    shared: Arc<Shared>,
    log_id: Hash,
    database: PathBuf,
    reader: Reader,
    // Fields drop in order: closing the queue is what lets the writer finish.
    queue: SyncSender<Request>,
    _writer: JoinOnDrop,
}

impl Log {
    /// Opens the log in `data_dir`. A first start makes the folder, the keys and a random origin.
    /// Any number of processes may append to one log.
    pub fn open(data_dir: &Path) -> Result<Self, Error> {
        files::create_private_dir(data_dir)?;
        let (writer, shared) = Writer::open(data_dir)?;
        let reader = Reader::open(data_dir)?;
        let log_id = reader.store().identity()?.log_key.id();
        let database = reader.store().path().to_owned();

        let (queue, requests) = mpsc::sync_channel(MAX_BATCH);
        let writer = thread::Builder::new()
            .name("receipt-log".into())
            .spawn(move || writer.serve(&requests))
            .map_err(Error::io("start the log writer for", data_dir))?;
        Ok(Self { shared, log_id, database, reader, queue, _writer: JoinOnDrop(Some(writer)) })
    }

    /// Signs and logs a statement, and returns its bundle once that is durable. Calls from several
    /// threads share a commit.
    pub fn append(&self, statement: Statement) -> Result<String, Error> {
        if statement.kind == rotation::KIND {
            return Err(Error::InvalidStatement { detail: "only a rotation may log that kind".into() });
        }
        let entry = Box::new(NewEntry::sign(statement, &self.shared.signer())?);
        self.ask(|reply| Request::Append(entry, reply)).map(|logged| self.render(logged))
    }

    /// Fails while the disk is nearly full, or while commits fail. Ask before starting work whose
    /// receipt could not be kept: on a healthy log it costs one system call.
    pub fn check_writable(&self) -> Result<(), Error> {
        match room::shortage(&self.database) {
            Some(cause) => Err(Error::Storage { path: self.database.clone(), cause }),
            // A quota or a limit on file size shows only in a real write.
            None if self.shared.last_commit_failed() => self.ask(Request::Probe),
            None => Ok(()),
        }
    }

    /// What [`check_writable`](Self::check_writable) would find, without waiting for a write and
    /// without naming a path. After a failed commit it starts a trial, whose result a later call gives.
    pub fn write_fault(&self) -> Option<String> {
        room::shortage(&self.database).or_else(|| {
            self.shared.last_commit_failed().then(|| {
                // A full queue has commits enough to tell.
                _ = self.queue.try_send(Request::Probe(mpsc::sync_channel(1).0));
                "its last commit failed".into()
            })
        })
    }

    /// Leaves the whole log in `log.db`, as dropping it does, and makes every later call fail. It is
    /// for a process that ends while other threads still have the log.
    pub fn close(&self) -> Result<(), Error> {
        self.reader.store().close()?;
        self.ask(Request::Close)
    }

    /// Replaces the receipt key, logs that under both keys, and deletes the old private key.
    /// Appends may go on meanwhile.
    pub fn rotate(&self) -> Result<&PublicKeys, Error> {
        self.ask(Request::Rotate).map(|()| self.public_keys())
    }

    /// The bundle that [`append`](Self::append) returned for `id`, byte for byte.
    pub fn bundle(&self, id: &str) -> Result<Option<String>, Error> {
        self.bundle_for(id, None)
    }

    /// As [`bundle`](Self::bundle), but if `caller` is given, only an entry that names it is found.
    pub fn bundle_for(&self, id: &str, caller: Option<&str>) -> Result<Option<String>, Error> {
        let logged = self.reader.store().find(id, caller)?;
        logged.map(|logged| self.check_signers(&logged).map(|()| self.render(logged))).transpose()
    }

    /// The store has checked the hashes, which cover neither the key's id nor the checkpoint's text.
    fn check_signers(
        &self,
        (envelope, Inclusion { index, checkpoint, .. }): &(Envelope, Inclusion),
    ) -> Result<(), Error> {
        let is_signer =
            |key_range: &KeyRange| key_range.key.id() == envelope.key_id && key_range.key.is_named_in(&envelope.leaf);
        let own = &self.public_keys().own;
        // Another process may have rotated the key.
        let has_signer = own.key_ranges().any(is_signer) || self.reader.store().identity()?.key_ranges().any(is_signer);
        if has_signer && own.log_key.open(&checkpoint.note) == Ok(checkpoint.head) {
            return Ok(());
        }
        Err(Error::Corrupt { path: self.database.clone(), detail: format!("entry {index} does not match its signers") })
    }

    /// The bundles of the entries whose ids are `<id>.…`, the oldest first.
    pub fn bundles_under(&self, id: &str, caller: Option<&str>) -> Result<Vec<String>, Error> {
        let ids = self.reader.store().ids_under(id)?;
        ids.iter().filter_map(|id| self.bundle_for(id, caller).transpose()).collect()
    }

    /// The keys that verify this log's bundles, as of now.
    pub fn public_keys(&self) -> &PublicKeys {
        self.shared.public_keys()
    }

    /// Lists, tiles and checkpoints.
    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    pub(crate) fn log_signer(&self) -> LogSigner {
        self.shared.log_signer.clone()
    }

    fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T, Error> {
        let (reply, answered) = mpsc::sync_channel(1);
        self.queue.send(request(reply)).map_err(|_| Error::WriterStopped)?;
        answered.recv().map_err(|_| Error::WriterStopped)?
    }

    fn render(&self, (envelope, inclusion): (Envelope, Inclusion)) -> String {
        LoggedEnvelope { log_id: self.log_id, envelope, inclusion }.into_json()
    }
}

impl std::fmt::Debug for Log {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Log").field("origin", &self.public_keys().origin()).finish_non_exhaustive()
    }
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
