//! What a request knows of its connection.

mod lag;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use joulemux_protocol::ErrorCode;
use tokio::sync::watch;

use self::lag::MIN_BYTES_PER_SECOND;
pub(super) use self::lag::{LagTracker, TrackedSocket};
use super::access::{Access, Caller};
use super::problem::Problem;

pub(super) struct Client {
    pub(super) peer: SocketAddr,
    /// Its caller if the service has no tokens.
    pub(super) local_user: Result<Caller, Problem>,
    pub(super) access: watch::Receiver<Access>,
    /// It came when the limit on connections was reached, so it gets one response and no work.
    pub(super) is_surplus: bool,
    pub(super) lag: LagTracker,
    pub(super) timeout: Duration,
    pub(super) has_unread_body: AtomicBool,
}

impl Client {
    /// Runs `read`, which takes the request's body, unless the client is too slow.
    pub(super) async fn receive<T>(&self, read: impl Future<Output = Result<T, Problem>>) -> Result<T, Problem> {
        self.lag.await_input();
        let body = tokio::select! {
            biased;
            body = read => body,
            () = self.lag.exceeds(self.timeout) => Err(self.stalled()),
        };
        self.lag.input_received();
        self.has_unread_body.store(body.is_err(), Ordering::Relaxed);
        body
    }

    fn stalled(&self) -> Problem {
        let seconds = self.timeout.as_secs();
        let kib = MIN_BYTES_PER_SECOND >> 10;
        let detail = format!("the body stalled for {seconds} s; send all of it, at {kib} KiB a second or more");
        Problem::new(ErrorCode::Timeout, detail)
    }
}
