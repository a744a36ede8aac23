//! What nodes need of a broker. Values may have any size.

use std::time::Duration;

/// A node that has been silent for this long counts as gone.
pub const EXPIRY: Duration = Duration::from_secs(6);

/// A NATS cluster refuses writes while it elects a leader, which takes less than this.
pub(super) const ELECTION: Duration = Duration::from_secs(15);

/// Why the broker did not do what was asked. It may have done it all the same.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);

/// A key-value bucket whose rows expire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Table {
    /// Each node's fabrics, costs, models and keys, by its name.
    Cards,
    /// The one result of each job, by its id, until the job has ended.
    Results,
    /// The unfinished asynchronous jobs, by their ids.
    Held,
    /// Which node took an idempotency key.
    Keys,
}

/// A store of named objects, which expire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bucket {
    /// The requests of the unfinished asynchronous jobs, by their ids.
    Requests,
    /// Stored tensors that another node needs, or may need.
    Tensors,
}

/// Names an order in its queue.
#[derive(Clone, Debug)]
pub struct Ticket {
    /// A broker that restarts gives out the same numbers again.
    pub sequence: u64,
    /// Of the queued message, to tell it from such a later one.
    pub sha256: [u8; 32],
}

/// A value, and the revision that a change of it must name.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "described above")]
pub struct Row {
    pub key: String,
    pub revision: u64,
    pub value: Vec<u8>,
}

/// A broker. Its calls block, and may come from any number of threads.
pub trait Network: Send + Sync {
    /// Has [`Node::hear`](super::Node::hear) called on one node, or on all, at most once. It never blocks.
    fn tell(&self, node: Option<&str>, letter: Vec<u8>);

    /// Has [`Node::host`](super::Node::host) called on a node at least once, unless the broker restarts.
    fn enqueue(&self, node: &str, order: Vec<u8>) -> Result<Ticket, Unreachable>;

    /// Removes an order, if it is still queued. An attempt that has begun goes on.
    fn withdraw(&self, ticket: &Ticket) -> Result<(), Unreachable>;

    /// The row with this key.
    fn read(&self, table: Table, key: &str) -> Result<Option<Row>, Unreachable>;

    /// Every row.
    fn rows(&self, table: Table) -> Result<Vec<Row>, Unreachable>;

    /// Writes a row whatever is there.
    fn write(&self, table: Table, key: &str, value: &[u8]) -> Result<(), Unreachable>;

    /// Writes a row if it is still at `revision`, where 0 is absent. Returns the new revision if it was.
    fn swap(&self, table: Table, key: &str, revision: u64, value: &[u8]) -> Result<Option<u64>, Unreachable>;

    /// Removes the row at this revision, if there still is one.
    fn erase(&self, table: Table, revision: u64) -> Result<(), Unreachable>;

    /// Removes the row with this key, if there is one.
    fn remove(&self, table: Table, key: &str) -> Result<(), Unreachable>;

    /// Makes sure that an object is stored for a good while. `contents` is called only if it must be sent.
    /// One process makes one such call at a time for a name.
    fn put_object(
        &self,
        bucket: Bucket,
        name: &str,
        contents: &dyn Fn() -> Result<Vec<u8>, Unreachable>,
    ) -> Result<(), Unreachable>;

    /// The object with this name.
    fn get_object(&self, bucket: Bucket, name: &str) -> Result<Option<Vec<u8>>, Unreachable>;

    /// Removes an object, if it is there.
    fn delete_object(&self, bucket: Bucket, name: &str) -> Result<(), Unreachable>;
}
