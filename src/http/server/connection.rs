//! One connection, from its handshake to its close.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;

use super::pace::{BYTES_PER_SECOND, Pace, Paced};
use crate::http::{Access, Caller, Problem};

const MAX_HEADER_BYTES: usize = 64 << 10;
/// Lets a request that has timed out get its 408 before the connection is cut.
const GRACE: Duration = Duration::from_secs(1);
const MAX_LINGER: Duration = Duration::from_secs(10);

/// What a request knows of its connection.
pub(in crate::http) struct Client {
    pub(super) peer: SocketAddr,
    /// Its caller if the service has no tokens.
    pub(super) local_user: Result<Caller, Problem>,
    pub(super) access: watch::Receiver<Access>,
    /// It came when the limit on connections was reached, so it gets one answer and no work.
    pub(super) is_surplus: bool,
    pub(super) pace: Pace,
    pub(super) timeout: Duration,
    pub(super) owes_body: AtomicBool,
}

impl Client {
    /// Runs `read`, which takes the request's body, unless the client is too slow.
    pub(in crate::http) async fn receive<T>(
        &self,
        read: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        self.pace.await_input();
        let body = tokio::select! {
            biased;
            body = read => body,
            () = self.pace.lags_by(self.timeout) => {
                let (seconds, kib) = (self.timeout.as_secs(), BYTES_PER_SECOND >> 10);
                let detail = format!("the body stalled for {seconds} s; send all of it, at {kib} KiB a second or more");
                Err(Problem::new("timeout", detail))
            }
        };
        self.pace.input_has_come();
        self.owes_body.store(body.is_err(), Ordering::Relaxed);
        body
    }
}

/// A stopping service waits until `stopping` is dropped.
pub(super) async fn serve(
    mut socket: TcpStream,
    client: Arc<Client>,
    router: Router,
    mut stopping: watch::Receiver<bool>,
) {
    let _ = socket.set_nodelay(true);
    let tls = client.access.borrow().tls.as_ref().map(|tls| tls.0.clone());
    let io = Paced { socket: &mut socket, pace: &client.pace };
    let talk = async {
        let Some(tls) = tls else { return answer(io, &client, router, &mut stopping).await };
        let handshake = tokio::select! {
            handshake = tls.accept(io) => handshake,
            _ = stopping.changed() => return,
        };
        match handshake {
            Ok(io) => answer(io, &client, router, &mut stopping).await,
            Err(error) => tracing::debug!(peer = %client.peer, %error, "the TLS handshake failed"),
        }
    };
    tokio::select! {
        () = talk => {}
        () = client.pace.lags_by(client.timeout + GRACE) => {
            return tracing::debug!(peer = %client.peer, "closed a connection that was idle or too slow");
        }
    }
    drop(stopping);
    if client.owes_body.load(Ordering::Relaxed) {
        let _ = timeout(MAX_LINGER, linger(socket)).await;
    }
}

async fn answer(
    io: impl AsyncRead + AsyncWrite + Unpin,
    client: &Arc<Client>,
    router: Router,
    stopping: &mut watch::Receiver<bool>,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(Arc::clone(client));
        router.call(request)
    });
    let mut builder = http1::Builder::new();
    builder.header_read_timeout(None).max_header_size(MAX_HEADER_BYTES).keep_alive(!client.is_surplus);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(io), service));
    let ended = tokio::select! {
        biased;
        ended = &mut connection => ended,
        _ = stopping.changed() => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = ended {
        tracing::debug!(peer = %client.peer, %error, "a connection broke");
    }
}

/// Discards what the client still sends. Closing a socket with unread input resets it, and a client
/// that reads only after it has sent everything would never see why it was refused.
async fn linger(mut socket: TcpStream) {
    let _ = poll_fn(|context| Pin::new(&mut socket).poll_shutdown(context)).await;
    let mut discarded = vec![0; 64 << 10];
    while let Ok(Ok(())) = timeout(GRACE, socket.readable()).await {
        match socket.try_read(&mut discarded) {
            Ok(1..) => tokio::task::coop::consume_budget().await,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => return,
        }
    }
}
