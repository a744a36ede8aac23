//! What nodes need of a broker. Values may have any size.

use std::time::Duration;

/// A node that has been silent for this long counts as gone.
pub(crate) const SILENCE_TIMEOUT: Duration = Duration::from_secs(6);

/// How often a node writes its heartbeat.
pub(crate) const HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);

/// A NATS cluster refuses writes while it elects a leader, which takes less than this.
pub(crate) const ELECTION_TIMEOUT: Duration = Duration::from_secs(15);

/// Why the broker did not do what was asked. It may have done it all the same.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct TransportError(pub(crate) String);

/// A key-value bucket whose rows expire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Table {
    /// Each node's fabrics, costs, models and keys, by its name.
    Descriptors,
    /// The one result of each job, by its id, until the job has ended.
    Results,
    /// Who owns each unfinished asynchronous job, by its id.
    Ownership,
    /// Which job took an idempotency key.
    Keys,
}

/// A store of named objects, which expire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Bucket {
    /// The requests of the unfinished asynchronous jobs, by their ids.
    Requests,
    /// Stored tensors that another node needs, or may need.
    Tensors,
}

/// Who gets a message.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Recipient<'a> {
    Node(&'a str),
    All,
}

/// Whether a work item can be assumed to be still wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    Fresh,
    /// It has been delivered before, or has waited for its node.
    PossiblyStale,
}

/// Names a work item in its queue.
#[derive(Clone, Debug)]
pub(crate) struct WorkItemId {
    /// A broker that restarts gives out the same numbers again.
    pub(crate) sequence: u64,
    /// Of the queued message, to tell it from such a later one.
    pub(crate) sha256: [u8; 32],
}

/// The revision of a row that does not exist.
pub(crate) const ABSENT: u64 = 0;

/// A value, and the revision that a change of it must name.
#[derive(Clone, Debug)]
pub(crate) struct TableRow {
    pub(crate) revision: u64,
    pub(crate) value: Vec<u8>,
}

/// Makes an object's contents, if they turn out to be needed.
pub(crate) type LazyContents<'a> = &'a dyn Fn() -> Result<Vec<u8>, TransportError>;

/// A broker. Its calls block, and may come from any number of threads.
///
/// In the other direction, a transport gives its [`Node`](crate::node::Node) the others' heartbeats, messages and work
/// items, and publishes the node's own heartbeat.
pub(crate) trait Transport: Send + Sync {
    /// Sends a message, which may be lost. It never blocks.
    fn send(&self, to: Recipient<'_>, message: Vec<u8>);

    /// Has a work item delivered to a node at least once, unless the broker restarts.
    fn enqueue(&self, node: &str, item: Vec<u8>) -> Result<WorkItemId, TransportError>;

    /// Removes a work item, if it is still queued. An attempt that has begun goes on.
    fn withdraw(&self, id: &WorkItemId) -> Result<(), TransportError>;

    fn read(&self, table: Table, key: &str) -> Result<Option<TableRow>, TransportError>;

    fn rows(&self, table: Table) -> Result<Vec<TableRow>, TransportError>;

    /// Writes a row whatever is there.
    fn write(&self, table: Table, key: &str, value: &[u8]) -> Result<(), TransportError>;

    /// Writes a row if it is still at `revision`. Returns the new revision if it was.
    fn compare_and_set(
        &self,
        table: Table,
        key: &str,
        revision: u64,
        value: &[u8],
    ) -> Result<Option<u64>, TransportError>;

    /// Removes the row at this revision, if there still is one.
    fn remove_revision(&self, table: Table, revision: u64) -> Result<(), TransportError>;

    /// Removes the row with this key, if there is one.
    fn remove(&self, table: Table, key: &str) -> Result<(), TransportError>;

    /// Makes sure that an object is stored for a good while. One process makes one such call at a time for a name.
    fn put_object(&self, bucket: Bucket, name: &str, contents: LazyContents<'_>) -> Result<(), TransportError>;

    fn get_object(&self, bucket: Bucket, name: &str) -> Result<Option<Vec<u8>>, TransportError>;

    /// Removes an object, if it is there.
    fn delete_object(&self, bucket: Bucket, name: &str) -> Result<(), TransportError>;
}
