//! Accepts connections, within a limit that stalled clients cannot use up.

mod connection;
mod exchange;
mod pace;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use joulemux_engine::Membership;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;
use tokio::task::AbortHandle;

pub(super) use connection::Client;

use super::{Access, Service};

/// Connections beyond the limit, which are kept just long enough for a health check or a refusal.
const SURPLUS_CONNECTIONS: usize = 64;
/// At the limit, a client that is this far behind loses its place to a new one.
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
        let front = axum::middleware::from_fn_with_state(service.clone(), exchange::handle);
        let router = super::router().layer(front).with_state(service.clone());
        Self { service, router, stopping: watch::Sender::new(false) }
    }

    /// Answers on `listener` until [`Server::stop`]. New rules apply to open connections too.
    pub(crate) fn listen(&self, listener: TcpListener, access: watch::Receiver<Access>) {
        let (router, limits, mut stopping) = (self.router.clone(), &self.service.limits, self.stopping.subscribe());
        let timeout = Duration::from_secs(limits.client_timeout_s);
        let mut places = Places { taken: Vec::new(), limit: limits.connections as usize };
        let membership = self.service.engine.membership();
        tokio::spawn(async move {
            loop {
                let accepted = tokio::select! {
                    accepted = listener.accept() => accepted,
                    _ = stopping.changed() => return,
                };
                match accepted {
                    Ok((socket, peer)) => {
                        let (is_surplus, access, pace) = (!places.make_room(), access.clone(), pace::Pace::new());
                        let local_user = access.borrow().local_user(&socket, membership.as_ref().map(Membership::node));
                        let owes_body = false.into();
                        let client =
                            Arc::new(Client { peer, local_user, access, is_surplus, pace, timeout, owes_body });
                        let task = connection::serve(socket, Arc::clone(&client), router.clone(), stopping.clone());
                        places.taken.push((client, tokio::spawn(task).abort_handle()));
                    }
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(Duration::from_millis(500)).await;
                    }
                }
            }
        });
    }

    /// Closes the listeners and the idle connections, and each other connection after its answer.
    pub(crate) fn stop(&self) {
        self.stopping.send_replace(true);
    }

    /// Returns when a stopped server has answered everything, and the work of clients that left is done.
    pub(crate) async fn drained(&self) {
        self.stopping.closed().await;
        self.service.idle().await;
    }
}

/// The connections of one listener, oldest first.
struct Places {
    taken: Vec<(Arc<Client>, AbortHandle)>,
    limit: usize,
}

impl Places {
    /// Whether a new connection is within the limit. If not, there is room for it as a surplus one.
    fn make_room(&mut self) -> bool {
        self.taken.retain(|(_, task)| !task.is_finished());
        let clients = |is_surplus| {
            self.taken
                .iter()
                .map(|(client, _)| client)
                .enumerate()
                .filter(move |(_, client)| client.is_surplus == is_surplus)
        };
        if clients(false).count() < self.limit {
            return true;
        }
        let slowest = clients(false).map(|(index, client)| (client.pace.lag(), index)).max();
        let laggard = slowest.filter(|(lag, _)| *lag >= EVICTION_LAG).map(|(_, index)| index);
        let oldest_surplus = clients(true).nth_back(SURPLUS_CONNECTIONS - 1).map(|(index, _)| index);
        if let Some(index) = laggard.or(oldest_surplus) {
            self.taken.remove(index).1.abort();
        }
        laggard.is_some()
    }
}
