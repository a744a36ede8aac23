//! The engine's blocking calls, carried out in the current session.

use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::kv::{self, Operation, UpdateErrorKind};
use async_nats::jetstream::stream::DeleteMessageErrorKind;
use futures_util::StreamExt;
use joulemux_engine::{Network, Row, Table, Unreachable};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use crate::layout::{self, Fault, Layout};

/// A listing has ended if no row comes for this long, as when its last one is removed meanwhile.
const LISTING_PAUSE: Duration = Duration::from_secs(5);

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

impl Network for Broker {
    fn tell(&self, node: Option<&str>, letter: Vec<u8>) {
        if let Some(session) = &*self.session.borrow() {
            let _ = session.outbox.try_send((node.map_or(layout::LETTERS_TO_ALL.into(), layout::letters_to), letter));
        }
    }

    fn enqueue(&self, node: &str, order: Vec<u8>) -> Result<(), Unreachable> {
        self.call(async |layout| {
            layout.jetstream.publish(layout::orders_for(node), layout.wrap(&order).await?).await?.await?;
            Ok(())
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
            while !is_whole && let Ok(Some(entry)) = timeout(LISTING_PAUSE, entries.next()).await {
                let entry = entry?;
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
        self.call(async |layout| match layout.tables[&table].update(key, layout.wrap(value).await?, revision).await {
            Err(error) if error.kind() == UpdateErrorKind::WrongLastRevision => Ok(None),
            revision => Ok(Some(revision?)),
        })
    }

    /// A bucket's own deletion would leave a marker, which every listing would have to read past.
    fn erase(&self, table: Table, revision: u64) -> Result<(), Unreachable> {
        self.call(async |layout| match layout.tables[&table].stream.delete_message(revision).await {
            Err(error)
                if matches!(error.kind(), DeleteMessageErrorKind::JetStream(cause)
                    if cause.error_code() == ErrorCode::SEQUENCE_NOT_FOUND) =>
            {
                Ok(())
            }
            erased => Ok(erased.map(drop)?),
        })
    }

    fn put_object(&self, name: &str, contents: &dyn Fn() -> Result<Vec<u8>, Unreachable>) -> Result<(), Unreachable> {
        if self.call(async |layout| layout.objects.is_fresh(name).await)? {
            return Ok(());
        }
        let contents = contents()?;
        self.call(async |layout| layout.objects.put(name, &contents).await)
    }

    fn get_object(&self, name: &str) -> Result<Option<Vec<u8>>, Unreachable> {
        self.call(async |layout| layout.objects.get(name).await)
    }

    fn delete_object(&self, name: &str) -> Result<(), Unreachable> {
        self.call(async |layout| layout.objects.delete(name).await)
    }
}
