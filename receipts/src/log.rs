//! The append-only log. Callers sign on their own threads, and one writer commits their entries.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

use joulemux_util::spawn_named;

use crate::bundle::{Inclusion, LoggedEnvelope};
use crate::checkpoint::LogSigner;
use crate::envelope::Envelope;
use crate::identity::KeyRange;
use crate::merkle::Hash;
use crate::store::NewEntry;
use crate::writer::{LogWriter, MAX_BATCH, ReplySender, WriterCommand, WriterState};
use crate::{Bundle, Error, LogReader, LogStatement, PublicKeys, disk_space, files, rotation};

/// A node's receipt log, in `log.db` and `keys/` of its data folder.
pub struct Log {
    shared: Arc<WriterState>,
    log_id: Hash,
    database: PathBuf,
    reader: LogReader,
    // Fields drop in order: closing the queue is what lets the writer finish.
    queue: SyncSender<WriterCommand>,
    _writer: JoinOnDrop,
}

impl Log {
    /// Opens the log in `data_dir`. A first start makes the folder, the keys and a random origin.
    /// Any number of processes may append to one log.
    pub fn open(data_dir: &Path) -> Result<Self, Error> {
        files::create_private_dir(data_dir)?;
        let (writer, shared) = LogWriter::open(data_dir)?;
        let reader = LogReader::open(data_dir)?;
        let log_id = reader.store().identity()?.log_key.id();
        let database = reader.store().path().to_owned();

        let (queue, commands) = mpsc::sync_channel(MAX_BATCH);
        let writer = spawn_named("receipt-log", move || writer.serve(&commands))
            .map_err(Error::io("start the log writer for", data_dir))?;
        Ok(Self { shared, log_id, database, reader, queue, _writer: JoinOnDrop(Some(writer)) })
    }

    /// Signs and logs a statement, and returns its bundle once that is durable. Calls from several
    /// threads share a commit.
    pub fn append(&self, statement: LogStatement) -> Result<Bundle, Error> {
        if statement.kind == rotation::KIND {
            return Err(Error::InvalidStatement { detail: "only a rotation may log that kind".into() });
        }
        let entry = Box::new(NewEntry::sign(statement, &self.shared.signer())?);
        let (envelope, inclusion) = self.call(|reply| WriterCommand::Append(entry, reply))?;
        Ok(self.bundle_of(envelope, inclusion))
    }

    /// Fails while the disk is nearly full, or while commits fail. Ask before starting work whose
    /// receipt could not be kept: on a healthy log it costs one system call.
    pub fn check_writable(&self) -> Result<(), Error> {
        match disk_space::shortage(&self.database) {
            Some(cause) => Err(Error::Storage { path: self.database.clone(), cause }),
            // A quota or a limit on file size shows only in a real write.
            None if self.shared.last_commit_failed() => self.call(WriterCommand::Probe),
            None => Ok(()),
        }
    }

    /// What [`check_writable`](Self::check_writable) would find, without waiting for a write and
    /// without naming a path. After a failed commit it starts a trial, whose result a later call gives.
    pub fn write_fault(&self) -> Option<String> {
        if let Some(shortage) = disk_space::shortage(&self.database) {
            return Some(shortage);
        }
        if !self.shared.last_commit_failed() {
            return None;
        }
        // A full queue has commits enough to tell.
        let _ = self.queue.try_send(WriterCommand::Probe(mpsc::sync_channel(1).0));
        Some("its last commit failed".into())
    }

    /// Leaves the whole log in `log.db`, as dropping it does, and makes every later call fail. It is
    /// for a process that ends while other threads still have the log.
    pub fn close(&self) -> Result<(), Error> {
        self.reader.store().close()?;
        self.call(WriterCommand::Close)
    }

    /// Replaces the receipt key, logs that under both keys, and deletes the old private key.
    /// Appends may go on meanwhile.
    pub fn rotate(&self) -> Result<&PublicKeys, Error> {
        self.call(WriterCommand::Rotate)?;
        Ok(self.public_keys())
    }

    /// The bundle that [`append`](Self::append) returned for `id`.
    pub fn bundle(&self, id: &str) -> Result<Option<Bundle>, Error> {
        self.bundle_for(id, None)
    }

    /// As [`bundle`](Self::bundle), but if `caller` is given, only an entry that names it is found.
    pub fn bundle_for(&self, id: &str, caller: Option<&str>) -> Result<Option<Bundle>, Error> {
        let Some((envelope, inclusion)) = self.reader.store().find(id, caller)? else {
            return Ok(None);
        };
        self.check_signers(&envelope, &inclusion)?;
        Ok(Some(self.bundle_of(envelope, inclusion)))
    }

    /// The store has checked the hashes, which cover neither the key's id nor the checkpoint's text.
    fn check_signers(&self, envelope: &Envelope, inclusion: &Inclusion) -> Result<(), Error> {
        let Inclusion { index, checkpoint, .. } = inclusion;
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
    pub fn bundles_under(&self, id: &str, caller: Option<&str>) -> Result<Vec<Bundle>, Error> {
        let ids = self.reader.store().ids_under(id)?;
        ids.iter().filter_map(|id| self.bundle_for(id, caller).transpose()).collect()
    }

    /// The keys that verify this log's bundles, as of now.
    pub fn public_keys(&self) -> &PublicKeys {
        self.shared.public_keys()
    }

    /// Lists, tiles and checkpoints.
    pub fn reader(&self) -> &LogReader {
        &self.reader
    }

    pub(crate) fn log_signer(&self) -> LogSigner {
        self.shared.log_signer.clone()
    }

    fn call<T>(&self, command: impl FnOnce(ReplySender<T>) -> WriterCommand) -> Result<T, Error> {
        let (reply, answered) = mpsc::sync_channel(1);
        self.queue.send(command(reply)).map_err(|_| Error::WriterStopped)?;
        answered.recv().map_err(|_| Error::WriterStopped)?
    }

    fn bundle_of(&self, envelope: Envelope, inclusion: Inclusion) -> Bundle {
        LoggedEnvelope { log_id: self.log_id, envelope, inclusion }.into_bundle()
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
