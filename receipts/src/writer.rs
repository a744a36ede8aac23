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
use crate::store::{Failure, Locked, NewEntry, Store};
use crate::{Error, PublicKeys};

/// The most entries in one commit, and the most that queue behind it before callers block.
pub(crate) const MAX_BATCH: usize = 256;

pub(crate) type Reply<T> = SyncSender<Result<T, Error>>;

pub(crate) enum Request {
    Append(Box<NewEntry>, Reply<(Envelope, Inclusion)>),
    Rotate(Reply<()>),
    /// Finds out whether a commit would succeed.
    Probe(Reply<()>),
    Close(Reply<()>),
}

/// What the writer tells the threads that call it.
pub(crate) struct Shared {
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

impl Shared {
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
        let history = std::iter::successors(Some(&self.first_keys), |keys| keys.next.get().map(Box::as_ref));
        history.last().unwrap_or(&self.first_keys)
    }
}

pub(crate) struct Writer {
    store: Store,
    keyring: Keyring,
}

struct Keyring {
    data_dir: PathBuf,
    keys: PrivateKeys,
    shared: Arc<Shared>,
}

impl Keyring {
    /// Takes up the key that the log names, after a rotation by this process or by another.
    fn refresh(&mut self, db: Locked<'_>) -> Result<(), Failure> {
        if db.key_id()? != self.keys.receipt.public.id() {
            let node = db.identity()?;
            self.keys = PrivateKeys::load(&self.data_dir, &node)?;
            let keys = KeyHistory { keys: PublicKeys::new(node), next: OnceLock::new() };
            self.shared.latest_keys().next.get_or_init(|| Box::new(keys));
            *self.shared.signer.lock().unwrap_or_else(PoisonError::into_inner) = Arc::clone(&self.keys.receipt);
        }
        Ok(())
    }
}

impl Writer {
    /// Starts a log if there is none, and finishes whatever a crash interrupted.
    pub(crate) fn open(data_dir: &Path) -> Result<(Self, Arc<Shared>), Error> {
        let mut store = Store::open(data_dir)?;
        store.write(|db| {
            if !db.is_started()? {
                let (node, keys) = PrivateKeys::stage(data_dir)?;
                db.start(&node, &keys.log)?;
            }
            db.frontier().map(drop)
        })?;
        let (keys, node) = store.write(|db| {
            let node = db.identity()?;
            Ok((PrivateKeys::load(data_dir, &node)?, node))
        })?;
        let shared = Arc::new(Shared {
            signer: Mutex::new(Arc::clone(&keys.receipt)),
            log_signer: keys.log.clone(),
            first_keys: KeyHistory { keys: PublicKeys::new(node), next: OnceLock::new() },
            last_commit_failed: AtomicBool::new(false),
        });
        let keyring = Keyring { data_dir: data_dir.to_owned(), keys, shared: Arc::clone(&shared) };
        Ok((Self { store, keyring }, shared))
    }

    /// A batch is whatever arrived during the last commit, so a lone caller never waits for company.
    /// Each caller blocks on its reply, so sending one cannot fail.
    pub(crate) fn serve(mut self, requests: &Receiver<Request>) {
        while let Ok(first) = requests.recv() {
            let (mut entries, mut replies, mut probes) = (Vec::new(), Vec::new(), Vec::new());
            for request in std::iter::once(first).chain(requests.try_iter()).take(MAX_BATCH) {
                match request {
                    Request::Append(entry, reply) => {
                        entries.push(*entry);
                        replies.push(reply);
                    }
                    Request::Rotate(reply) => drop(reply.send(self.rotate())),
                    Request::Probe(reply) => probes.push(reply),
                    Request::Close(reply) => drop(reply.send(self.store.empty_journal().and(self.store.close()))),
                }
            }
            if !entries.is_empty() {
                replies.into_iter().zip(self.append(entries)).for_each(|(reply, outcome)| drop(reply.send(outcome)));
            }
            if !probes.is_empty() {
                let outcome = self.commit(|db, _| db.probe());
                probes.into_iter().for_each(|reply| drop(reply.send(outcome.clone())));
            }
        }
    }

    fn append(&mut self, mut entries: Vec<NewEntry>) -> Vec<Result<(Envelope, Inclusion), Error>> {
        let committed = self.commit(|db, Keyring { keys, .. }| {
            entries.iter_mut().for_each(|entry| entry.ensure_signed_by(&keys.receipt));
            db.append(&entries, &keys.log)
        });
        let outcome = |(entry, inclusion): (NewEntry, Option<_>)| {
            Ok((entry.envelope, inclusion.ok_or(Error::DuplicateId { id: entry.id })?))
        };
        match committed {
            Ok(inclusions) => entries.into_iter().zip(inclusions).map(outcome).collect(),
            Err(error) => entries.iter().map(|_| Err(error.clone())).collect(),
        }
    }

    fn rotate(&mut self) -> Result<(), Error> {
        self.commit(|db, Keyring { data_dir, keys, .. }| {
            let (mut node, next) = (db.identity()?, PrivateKeys::stage_next(data_dir)?);
            let rotation = Rotation::at(db.frontier()?.size(), &node, next.public.clone());
            let [last, first] = rotation.statements();
            let entries = [NewEntry::sign(last, &keys.receipt)?, NewEntry::sign(first, &next)?];
            if let Some(taken) = db.append(&entries, &keys.log)?.iter().position(Option::is_none) {
                return Err(Error::DuplicateId { id: entries[taken].id.clone() }.into());
            }
            rotation.apply(&mut node);
            db.set_identity(&node)
        })?;
        // Every commit starts by taking up the logged key, and this one does no more.
        self.commit(|_, _| Ok(()))
    }

    fn commit<T>(&mut self, work: impl FnOnce(Locked<'_>, &Keyring) -> Result<T, Failure>) -> Result<T, Error> {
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

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::Statement;

    /// Queueing before the writer runs fixes the batch, which threads could not.
    #[test]
    fn waiting_entries_share_a_commit_follow_a_rotation_and_fail_alone() {
        let data = tempfile::tempdir().unwrap();
        let (writer, shared) = Writer::open(data.path()).unwrap();
        let (queue, requests) = mpsc::sync_channel(MAX_BATCH);
        let replies = ["a", "b", "a", "c"].map(|id| {
            let (subject_name, predicate) = ("out".into(), serde_json::json!({}));
            let statement =
                Statement { id: id.into(), kind: "receipt", subject_name, subject_sha256: [0; 32], predicate };
            let (entry, (reply, committed)) = (NewEntry::sign(statement, &shared.signer()), mpsc::sync_channel(1));
            queue.send(Request::Append(Box::new(entry.unwrap()), reply)).unwrap();
            committed
        });
        queue.send(Request::Rotate(mpsc::sync_channel(1).0)).unwrap();
        drop(queue);
        writer.serve(&requests);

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
