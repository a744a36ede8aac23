//! The engine's blocking calls, carried out in the current session.

use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::kv::{self, Operation, UpdateError, UpdateErrorKind};
use async_nats::jetstream::stream::RawMessageErrorKind;
use async_nats::jetstream::{self, ErrorCode};
use bytes::Bytes;
use futures_util::StreamExt;
use joulemux_engine::{Bucket, Network, Row, Table, Ticket, Unreachable};
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::layout::{self, Fault, Layout};
use crate::streams::delete_message;

/// A listing has failed if no row comes for this long, as when its last one is removed meanwhile.
const LISTING_PAUSE: Duration = Duration::from_secs(5);
/// How often, and for how many tries, a compare-and-set waits for another of the same row to be decided.
const CONTENTION_PAUSE: Duration = Duration::from_millis(20);
const CONTENTION_TRIES: usize = 250;

#[derive(Clone)]
pub(crate) struct Session {
    pub(crate) layout: Arc<Layout>,
    /// Subjects and letters.
    pub(crate) outbox: mpsc::Sender<(String, Vec<u8>)>,
}

pub(crate) struct Broker {
    runtime: Handle,
    pub(crate) session: watch::Sender<Option<Session>>,
}

impl Broker {
    pub(crate) fn new(runtime: Handle) -> Self {
        Self { runtime, session: watch::Sender::new(None) }
    }

    /// Fails as soon as the session ends.
    fn call<T>(&self, work: impl AsyncFnOnce(&Layout) -> Result<T, Fault>) -> Result<T, Unreachable> {
        let (mut current, lost) = (self.session.subscribe(), || Unreachable("the connection to NATS was lost".into()));
        let layout =
            current.borrow_and_update().as_ref().map(|session| Arc::clone(&session.layout)).ok_or_else(lost)?;
        self.runtime.block_on(async {
            tokio::select! {
                result = work(&layout) => result.map_err(|fault| Unreachable(format!("NATS failed: {fault}"))),
                _ = current.changed() => Err(lost()),
            }
        })
    }
}

async fn row(layout: &Layout, entry: kv::Entry) -> Result<Option<Row>, Fault> {
    let kv::Entry { key, revision, value, operation: Operation::Put, .. } = entry else { return Ok(None) };
    Ok(layout.unwrap(&value).await?.map(|value| Row { key, revision, value }))
}

/// The new revision, or `None` if the server says that the row is at another one.
async fn compare_and_set(table: &kv::Store, key: &str, revision: u64, message: &Bytes) -> Result<Option<u64>, Fault> {
    for _ in 0..CONTENTION_TRIES {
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

impl Network for Broker {
    fn tell(&self, node: Option<&str>, letter: Vec<u8>) {
        if let Some(session) = &*self.session.borrow() {
            let _ = session.outbox.try_send((node.map_or(layout::LETTERS_TO_ALL.into(), layout::letters_to), letter));
        }
    }

    fn enqueue(&self, node: &str, order: Vec<u8>) -> Result<Ticket, Unreachable> {
        self.call(async |layout| {
            let message = layout.wrap(&order).await?;
            let sha256 = Sha256::digest(&message).into();
            let sequence = layout.jetstream.publish(layout::orders_for(node), message).await?.await?.sequence;
            Ok(Ticket { sequence, sha256 })
        })
    }

    fn withdraw(&self, ticket: &Ticket) -> Result<(), Unreachable> {
        self.call(async |layout| match layout.orders.get_raw_message(ticket.sequence).await {
            Ok(order) if Sha256::digest(&order.payload)[..] == ticket.sha256 => {
                layout.discard(&order.payload).await?;
                delete_message(&layout.orders, ticket.sequence).await
            }
            Err(error) if error.kind() != RawMessageErrorKind::NoMessageFound => Err(error.into()),
            _ => Ok(()),
        })
    }

    fn read(&self, table: Table, key: &str) -> Result<Option<Row>, Unreachable> {
        self.call(async |layout| match layout.tables[&table].entry(key).await? {
            Some(entry) => row(layout, entry).await,
            None => Ok(None),
        })
    }

    fn rows(&self, table: Table) -> Result<Vec<Row>, Unreachable> {
        self.call(async |layout| {
            let (bucket, mut rows) = (&layout.tables[&table], Vec::new());
            if bucket.stream.get_info().await?.state.messages == 0 {
                return Ok(rows);
            }
            let (mut entries, mut is_whole) = (bucket.watch_all_from_revision(1).await?, false);
            while !is_whole {
                let entry = timeout(LISTING_PAUSE, entries.next()).await?.ok_or("the listing broke off")??;
                is_whole = entry.seen_current;
                rows.extend(row(layout, entry).await?);
            }
            Ok(rows)
        })
    }

    fn write(&self, table: Table, key: &str, value: &[u8]) -> Result<(), Unreachable> {
        self.call(async |layout| Ok(layout.tables[&table].put(key, layout.wrap(value).await?).await.map(drop)?))
    }

    fn swap(&self, table: Table, key: &str, revision: u64, value: &[u8]) -> Result<Option<u64>, Unreachable> {
        self.call(async |layout| {
            let (table, message) = (&layout.tables[&table], layout.wrap(value).await?);
            let written = compare_and_set(table, key, revision, &message).await?;
            // The row may be an earlier try of this very write, and then the parcel is the row's.
            if written.is_none() && !Layout::is_inline(&message) && table.get(key).await?.as_ref() != Some(&message) {
                layout.discard(&message).await?;
            }
            Ok(written)
        })
    }

    /// A bucket's own deletion would leave a marker, which every listing would have to read past.
    fn erase(&self, table: Table, revision: u64) -> Result<(), Unreachable> {
        self.call(async |layout| delete_message(&layout.tables[&table].stream, revision).await)
    }

    fn remove(&self, table: Table, key: &str) -> Result<(), Unreachable> {
        self.call(async |layout| {
            let Some(entry) = layout.tables[&table].entry(key).await? else { return Ok(()) };
            layout.discard(&entry.value).await?;
            delete_message(&layout.tables[&table].stream, entry.revision).await
        })
    }

    fn put_object(
        &self,
        bucket: Bucket,
        name: &str,
        contents: &dyn Fn() -> Result<Vec<u8>, Unreachable>,
    ) -> Result<(), Unreachable> {
        if self.call(async |layout| layout.buckets[&bucket].is_fresh(name).await)? {
            return Ok(());
        }
        let contents = contents()?;
        self.call(async |layout| layout.buckets[&bucket].put(name, &contents).await)
    }

    fn get_object(&self, bucket: Bucket, name: &str) -> Result<Option<Vec<u8>>, Unreachable> {
        self.call(async |layout| layout.buckets[&bucket].get(name).await)
    }

    fn delete_object(&self, bucket: Bucket, name: &str) -> Result<(), Unreachable> {
        self.call(async |layout| layout.buckets[&bucket].delete(name).await)
    }
}
