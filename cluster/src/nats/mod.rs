//! The [`Transport`] on NATS JetStream.
//!
//! It moves bytes for a [`Node`], and knows nothing of jobs. A node is either in a session with the broker or
//! disconnected, and after any fault it starts a new session from nothing.

mod connection;
mod layout;
mod objects;
mod queue;
mod session;
mod streams;
mod transport;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use joulemux_util::thread::thread_name;
use tokio::runtime::Runtime;
use tokio::sync::watch;

pub use self::connection::{NatsCredentials, NatsServers, NatsSettings};
use self::transport::NatsTransport;
use crate::node::Node;
use crate::transport::Transport;

/// One for each attempt that runs here, with room for those that wait or are declined.
const MAX_THREADS: usize = 1024;
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

type NatsError = async_nats::Error;

/// Its calls block, so they must not come from an async task.
pub(crate) struct NatsClient {
    transport: Arc<NatsTransport>,
    is_leaving: watch::Sender<bool>,
    /// Its own, so that a flood of HTTP requests does not make the node look dead.
    runtime: Runtime,
}

impl NatsClient {
    pub(crate) fn new() -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .thread_name(thread_name("nats"))
            .worker_threads(1)
            .max_blocking_threads(MAX_THREADS)
            .enable_all()
            .build()?;
        let transport = Arc::new(NatsTransport::new(runtime.handle().clone()));
        Ok(Self { transport, is_leaving: watch::Sender::new(false), runtime })
    }

    pub(crate) fn transport(&self) -> Arc<dyn Transport> {
        self.transport.clone()
    }

    /// Returns at once. The node joins in the background, and again whenever it has lost the broker.
    pub(crate) fn join(&self, node: Arc<Node>, settings: NatsSettings) {
        let transport = Arc::clone(&self.transport);
        self.runtime.spawn(session::stay_joined(node, transport, settings, self.is_leaving.subscribe()));
    }

    /// Takes the node out of the registry, so that the others need not wait for its silence.
    pub(crate) fn leave(&self) {
        self.is_leaving.send_replace(true);
        let _ = self.runtime.block_on(async { tokio::time::timeout(LEAVE_TIMEOUT, self.is_leaving.closed()).await });
    }
}
