//! The NATS side of several joulemux nodes: the registry, the work queues and the object store.
//!
//! It moves bytes for an engine's [`Node`], and knows nothing of jobs. A node is either in a session
//! with the broker or apart from it, and after any fault it starts a new session from nothing.

mod broker;
mod connection;
mod layout;
mod objects;
mod orders;
mod session;
mod streams;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use joulemux_engine::{Desk, Node};
use tokio::runtime::Runtime;
use tokio::sync::watch;

use broker::Broker;
pub use connection::{Access, Servers, Settings};

/// One for each attempt that runs here, with room for those that wait or are declined.
const MAX_THREADS: usize = 1024;
const LEAVING: Duration = Duration::from_secs(2);

/// A node's membership. Its calls block, so they must not come from an async task.
pub struct Cluster {
    node: Arc<Node>,
    leaving: watch::Sender<bool>,
    /// Its own, so that a flood of HTTP requests does not make the node look dead.
    runtime: Runtime,
}

impl Cluster {
    /// Returns at once. The node joins in the background, and again whenever it has lost the broker.
    pub fn join(desk: Arc<Desk>, settings: Settings) -> io::Result<Self> {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.thread_name("jmx-nats").worker_threads(1).max_blocking_threads(MAX_THREADS);
        let runtime = runtime.enable_all().build()?;
        let broker = Arc::new(Broker::new(runtime.handle().clone()));
        let (node, (leaving, is_leaving)) = (Node::new(desk, broker.clone()), watch::channel(false));
        runtime.spawn(session::keep_joined(Arc::clone(&node), broker, settings, is_leaving));
        Ok(Self { node, leaving, runtime })
    }

    /// Takes no more work from other nodes, and gives what it has `grace` to end.
    pub fn drain(&self, grace: Duration) {
        self.node.drain(grace);
    }

    /// Takes the node out of the registry, so that the others need not wait for its silence.
    pub fn leave(&self) {
        self.node.clean_up();
        self.leaving.send_replace(true);
        let _ = self.runtime.block_on(async { tokio::time::timeout(LEAVING, self.leaving.closed()).await });
    }
}
