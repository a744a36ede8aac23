//! The protocol's blocking calls, carried out in the current session.

use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::kv::{self, Operation, UpdateError, UpdateErrorKind};
use async_nats::jetstream::stream::RawMessageErrorKind;
use async_nats::jetstream::{self, ErrorCode};
use bytes::Bytes;
use futures_util::StreamExt;
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use super::layout::{self, BrokerLayout};
use super::streams::delete_message;
use super::{NatsError, objects};
use crate::transport::{Bucket, LazyContents, Recipient, Table, TableRow, Transport, TransportError, WorkItemId};

/// A listing has failed if no row comes for this long, as when its last one is removed meanwhile.
const LISTING_TIMEOUT: Duration = Duration::from_secs(5);
/// How often, and for how many tries, a compare-and-set waits for another of the same row to be decided.
const CONTENTION_PAUSE: Duration = Duration::from_millis(20);
const MAX_CONTENTION_TRIES: usize = 250;

pub(super) struct Session {
    pub(super) layout: Arc<BrokerLayout>,
    pub(super) outbox: mpsc::Sender<OutgoingMessage>,
}

pub(super) struct OutgoingMessage {
    pub(super) subject: String,
    pub(super) bytes: Vec<u8>,
}

pub(super) struct NatsTransport {
    runtime: Handle,
    pub(super) session: watch::Sender<Option<Session>>,
}

impl NatsTransport {
    pub(super) fn new(runtime: Handle) -> Self {
        Self { runtime, session: watch::Sender::new(None) }
    }

    /// Fails as soon as the session ends.
    fn call<T>(&self, work: impl AsyncFnOnce(&BrokerLayout) -> Result<T, NatsError>) -> Result<T, TransportError> {
        let mut session = self.session.subscribe();
        let layout = session.borrow_and_update().as_ref().map(|session| Arc::clone(&session.layout));
        let layout = layout.ok_or_else(connection_lost)?;
        self.runtime.block_on(async {
            tokio::select! {
                result = work(&layout) => result.map_err(|error| TransportError(format!("NATS failed: {error}"))),
                _ = session.changed() => Err(connection_lost()),
            }
        })
    }
}

fn connection_lost() -> TransportError {
    TransportError("the connection to NATS was lost".into())
}

async fn read_row(layout: &BrokerLayout, entry: kv::Entry) -> Result<Option<TableRow>, NatsError> {
    let kv::Entry { revision, value, operation: Operation::Put, .. } = entry else { return Ok(None) };
    Ok(layout.payloads.resolve(&value).await?.map(|value| TableRow { revision, value }))
}

/// The new revision, or `None` if the server says that the row is at another one.
async fn update_row(table: &kv::Store, key: &str, revision: u64, message: &Bytes) -> Result<Option<u64>, NatsError> {
    for _ in 0..MAX_CONTENTION_TRIES {
        match table.update(key, message.clone(), revision).await {
            Err(error) if error.kind() == UpdateErrorKind::WrongLastRevision => return Ok(None),
            Err(error) if is_contended(&error) => sleep(CONTENTION_PAUSE).await,
            written => return Ok(Some(written?)),
        }
    }
    Err("another write of the row is still undecided".into())
}

/// A newer server's answer while another write of the row is on its way to the replicas. That write may yet fail, and
/// cannot be read yet. The library files this under `Other`.
fn is_contended(error: &UpdateError) -> bool {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    let refusal = causes.find_map(|cause| cause.downcast_ref::<jetstream::Error>());
    refusal.is_some_and(|refusal| refusal.error_code() == ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT)
}

impl Transport for NatsTransport {
    fn send(&self, to: Recipient<'_>, message: Vec<u8>) {
        if let Some(session) = &*self.session.borrow() {
            // A full outbox loses the message, as the network may.
            let _ = session.outbox.try_send(OutgoingMessage { subject: layout::message_subject(to), bytes: message });
        }
    }

    fn enqueue(&self, node: &str, item: Vec<u8>) -> Result<WorkItemId, TransportError> {
        self.call(async |layout| {
            let message = layout.payloads.wrap(&item).await?;
            let sha256 = Sha256::digest(&message).into();
            let sequence = layout.jetstream.publish(layout::work_subject(node), message).await?.await?.sequence;
            Ok(WorkItemId { sequence, sha256 })
        })
    }

    fn withdraw(&self, id: &WorkItemId) -> Result<(), TransportError> {
        self.call(async |layout| match layout.work_queues.get_raw_message(id.sequence).await {
            Ok(item) if Sha256::digest(&item.payload)[..] == id.sha256 => {
                layout.payloads.discard(&item.payload).await?;
                delete_message(&layout.work_queues, id.sequence).await
            }
            Err(error) if error.kind() != RawMessageErrorKind::NoMessageFound => Err(error.into()),
            _ => Ok(()),
        })
    }

    fn read(&self, table: Table, key: &str) -> Result<Option<TableRow>, TransportError> {
        self.call(async |layout| match layout.tables[&table].entry(key).await? {
            Some(entry) => read_row(layout, entry).await,
            None => Ok(None),
        })
    }

    fn rows(&self, table: Table) -> Result<Vec<TableRow>, TransportError> {
        self.call(async |layout| {
            let bucket = &layout.tables[&table];
            let mut rows = Vec::new();
            if bucket.stream.get_info().await?.state.messages == 0 {
                return Ok(rows);
            }
            let mut entries = bucket.watch_all_from_revision(1).await?;
            let mut is_whole = false;
            while !is_whole {
                let entry = timeout(LISTING_TIMEOUT, entries.next()).await?.ok_or("the listing broke off")??;
                is_whole = entry.seen_current;
                rows.extend(read_row(layout, entry).await?);
            }
            Ok(rows)
        })
    }

    fn write(&self, table: Table, key: &str, value: &[u8]) -> Result<(), TransportError> {
        self.call(async |layout| {
            layout.tables[&table].put(key, layout.payloads.wrap(value).await?).await?;
            Ok(())
        })
    }

    fn compare_and_set(
        &self,
        table: Table,
        key: &str,
        revision: u64,
        value: &[u8],
    ) -> Result<Option<u64>, TransportError> {
        self.call(async |layout| {
            let table = &layout.tables[&table];
            let message = layout.payloads.wrap(value).await?;
            let written = update_row(table, key, revision, &message).await?;
            // The row may be an earlier try of this very write, and then the stored payload is the row's.
            if written.is_none() && !objects::is_inline(&message) && table.get(key).await?.as_ref() != Some(&message) {
                layout.payloads.discard(&message).await?;
            }
            Ok(written)
        })
    }

    /// A bucket's own deletion would leave a marker, which every listing would have to read past.
    fn remove_revision(&self, table: Table, revision: u64) -> Result<(), TransportError> {
        self.call(async |layout| delete_message(&layout.tables[&table].stream, revision).await)
    }

    fn remove(&self, table: Table, key: &str) -> Result<(), TransportError> {
        self.call(async |layout| {
            let Some(entry) = layout.tables[&table].entry(key).await? else { return Ok(()) };
            layout.payloads.discard(&entry.value).await?;
            delete_message(&layout.tables[&table].stream, entry.revision).await
        })
    }

    fn put_object(&self, bucket: Bucket, name: &str, contents: LazyContents<'_>) -> Result<(), TransportError> {
        if self.call(async |layout| layout.buckets[&bucket].is_fresh(name).await)? {
            return Ok(());
        }
        let contents = contents()?;
        self.call(async |layout| layout.buckets[&bucket].put(name, &contents).await)
    }

    fn get_object(&self, bucket: Bucket, name: &str) -> Result<Option<Vec<u8>>, TransportError> {
        self.call(async |layout| layout.buckets[&bucket].get(name).await)
    }

    fn delete_object(&self, bucket: Bucket, name: &str) -> Result<(), TransportError> {
        self.call(async |layout| layout.buckets[&bucket].delete(name).await)
    }
}
