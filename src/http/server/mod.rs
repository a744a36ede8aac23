//! Accepts connections, within a limit that stalled clients cannot use up.

mod connection;
mod exchange;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::AbortHandle;

use super::access::Access;
use super::client::{Client, LagTracker};
use super::routes;
use super::service::Service;

/// Connections beyond the limit, which are kept just long enough for a health check or a refusal.
const SURPLUS_CONNECTIONS: usize = 64;
/// At the limit, a client that is this far behind is closed to make room for a new one.
const EVICTION_LAG: Duration = Duration::from_secs(1);
const BACKLOG: u32 = 1024;

pub(crate) struct Server {
    service: Service,
    router: Router,
    /// Every listener and connection holds a receiver until it has ended.
    stopping: watch::Sender<bool>,
}

/// Needs a runtime.
pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

impl Server {
    pub(crate) fn new(service: Service) -> Self {
        let middleware = axum::middleware::from_fn_with_state(service.clone(), exchange::handle);
        let router = routes::router().layer(middleware).with_state(service.clone());
        Self { service, router, stopping: watch::Sender::new(false) }
    }

    /// Answers on `listener` until [`Server::stop`]. New rules apply to open connections too.
    pub(crate) fn listen(&self, listener: TcpListener, access: watch::Receiver<Access>) {
        let acceptor = Acceptor {
            service: self.service.clone(),
            router: self.router.clone(),
            access,
            stopping: self.stopping.subscribe(),
            connections: Vec::new(),
        };
        tokio::spawn(acceptor.run(listener));
    }

    /// Closes the listeners and the idle connections, and each other connection after its response.
    pub(crate) fn stop(&self) {
        self.stopping.send_replace(true);
    }

    /// Returns when a stopped server has answered everything, and the work of clients that left is done.
    pub(crate) async fn drained(&self) {
        self.stopping.closed().await;
        self.service.idle().await;
    }
}

/// Accepts the connections of one listener.
struct Acceptor {
    service: Service,
    router: Router,
    access: watch::Receiver<Access>,
    stopping: watch::Receiver<bool>,
    /// The oldest first.
    connections: Vec<Connection>,
}

struct Connection {
    client: Arc<Client>,
    task: AbortHandle,
}

impl Acceptor {
    async fn run(mut self, listener: TcpListener) {
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                _ = self.stopping.changed() => return,
            };
            match accepted {
                Ok((socket, peer)) => self.serve(socket, peer),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
            }
        }
    }

    fn serve(&mut self, socket: TcpStream, peer: SocketAddr) {
        let is_surplus = !self.make_room();
        let client = Arc::new(Client {
            peer,
            local_user: self.access.borrow().local_user(&socket, self.service.node_name()),
            access: self.access.clone(),
            is_surplus,
            lag: LagTracker::new(),
            timeout: Duration::from_secs(self.service.limits.client_timeout_s),
            has_unread_body: false.into(),
        });
        let serving = connection::serve(socket, Arc::clone(&client), self.router.clone(), self.stopping.clone());
        self.connections.push(Connection { client, task: tokio::spawn(serving).abort_handle() });
    }

    /// Whether a new connection is within the limit. If not, there is room for it as a surplus one.
    fn make_room(&mut self) -> bool {
        self.connections.retain(|connection| !connection.task.is_finished());
        let clients = self.connections.iter().map(|connection| &connection.client).enumerate();
        let regular = clients.clone().filter(|(_, client)| !client.is_surplus);
        if regular.clone().count() < self.service.limits.connections as usize {
            return true;
        }
        if let Some((lag, slowest)) = regular.map(|(index, client)| (client.lag.current(), index)).max()
            && lag >= EVICTION_LAG
        {
            self.close(slowest);
            return true;
        }
        let mut surplus = clients.filter(|(_, client)| client.is_surplus);
        if let Some((oldest, _)) = surplus.nth_back(SURPLUS_CONNECTIONS - 1) {
            self.close(oldest);
        }
        false
    }

    fn close(&mut self, index: usize) {
        self.connections.remove(index).task.abort();
    }
}
