//! A minimum rate: one rule for every kind of slow client.
//!
//! A client falls behind for as long as the service waits for it: for a handshake, a request, the
//! rest of a body, or room to write. Each byte that moves wins some of that time back. So a large
//! transfer may take long, but one that stalls or trickles ends.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// A client that moves this much in a second falls no further behind.
pub(super) const MIN_BYTES_PER_SECOND: u64 = 16 << 10;

pub(in crate::http) struct LagTracker(Mutex<State>);

struct State {
    lag: Duration,
    counted_until: Instant,
    awaits_input: bool,
    awaits_room: bool,
}

impl LagTracker {
    pub(in crate::http) fn new() -> Self {
        Self(Mutex::new(State {
            lag: Duration::ZERO,
            counted_until: Instant::now(),
            awaits_input: true,
            awaits_room: false,
        }))
    }

    /// Zero while it is the client that waits.
    pub(in crate::http) fn current(&self) -> Duration {
        self.update(|state| if state.is_waiting() { state.lag } else { Duration::ZERO })
    }

    pub(in crate::http) async fn exceeds(&self, limit: Duration) {
        while let Some(left) = limit.checked_sub(self.current()) {
            tokio::time::sleep(left).await;
        }
    }

    pub(in crate::http) fn await_input(&self) {
        self.update(|state| state.awaits_input = true);
    }

    pub(in crate::http) fn input_received(&self) {
        self.update(|state| {
            state.awaits_input = false;
            state.lag = Duration::ZERO;
        });
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.lock().unwrap();
        let now = Instant::now();
        let elapsed = now - std::mem::replace(&mut state.counted_until, now);
        if state.is_waiting() {
            state.lag += elapsed;
        }
        change(&mut state)
    }
}

impl State {
    fn is_waiting(&self) -> bool {
        self.awaits_input || self.awaits_room
    }

    fn credit(&mut self, bytes: usize) {
        self.lag = self.lag.saturating_sub(Duration::from_micros(bytes as u64 * 1_000_000 / MIN_BYTES_PER_SECOND));
    }
}

/// A socket that reports to a [`LagTracker`].
pub(in crate::http) struct TrackedSocket<'a> {
    pub(in crate::http) socket: &'a mut TcpStream,
    pub(in crate::http) lag: &'a LagTracker,
}

impl AsyncRead for TrackedSocket<'_> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let filled_before = buffer.filled().len();
        let read = Pin::new(&mut *self.socket).poll_read(context, buffer);
        if read.is_ready() {
            self.lag.update(|state| state.credit(buffer.filled().len() - filled_before));
        }
        read
    }
}

impl AsyncWrite for TrackedSocket<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut *self.socket).poll_write_vectored(context, slices);
        self.lag.update(|state| {
            state.awaits_room = written.is_pending();
            if let Poll::Ready(Ok(bytes)) = written {
                state.credit(bytes);
            }
        });
        written
    }

    /// Otherwise hyper would copy each answer into a buffer of its own.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.socket).poll_shutdown(context)
    }
}
