//! One connection, from its handshake to its close.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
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

use crate::http::client::{Client, TrackedSocket};

const MAX_HEADER_BYTES: usize = 64 << 10;
/// Lets a request that has timed out get its 408 before the connection is cut.
const GRACE: Duration = Duration::from_secs(1);
const MAX_LINGER: Duration = Duration::from_secs(10);

/// A stopping service waits until `stopping` is dropped.
pub(super) async fn serve(
    mut socket: TcpStream,
    client: Arc<Client>,
    router: Router,
    mut stopping: watch::Receiver<bool>,
) {
    let _ = socket.set_nodelay(true);
    let tls = client.access.borrow().tls.as_ref().map(|tls| tls.acceptor());
    let io = TrackedSocket { socket: &mut socket, lag: &client.lag };
    let serving = async {
        let Some(tls) = tls else { return serve_http(io, &client, router, &mut stopping).await };
        let handshake = tokio::select! {
            handshake = tls.accept(io) => handshake,
            _ = stopping.changed() => return,
        };
        match handshake {
            Ok(io) => serve_http(io, &client, router, &mut stopping).await,
            Err(error) => tracing::debug!(peer = %client.peer, %error, "the TLS handshake failed"),
        }
    };
    tokio::select! {
        () = serving => {}
        () = client.lag.exceeds(client.timeout + GRACE) => {
            tracing::debug!(peer = %client.peer, "closed a connection that was idle or too slow");
            return;
        }
    }
    drop(stopping);
    if client.has_unread_body.load(Ordering::Relaxed) {
        let _ = timeout(MAX_LINGER, linger(socket)).await;
    }
}

async fn serve_http(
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
