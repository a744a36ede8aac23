//! What every handler shares, and the way from a handler to a thread that may block.

use std::ops::Deref;
use std::sync::Arc;

use joulemux_engine::{Desk, Engine};
use tokio::sync::Semaphore;

use super::memory::BodyMemory;
use super::metrics::Metrics;
use super::{Limits, Problem};

#[derive(Clone)]
pub(crate) struct Service(Arc<Shared>);

pub(crate) struct Shared {
    pub(super) engine: Arc<Engine>,
    pub(super) desk: Arc<Desk>,
    pub(super) limits: Limits,
    pub(super) body_memory: Arc<BodyMemory>,
    pub(super) metrics: Metrics,
    threads: Arc<Semaphore>,
}

impl Deref for Service {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Service {
    pub(crate) fn new(desk: Arc<Desk>, limits: Limits) -> Self {
        Self(Arc::new(Shared {
            engine: Arc::clone(desk.engine()),
            desk,
            body_memory: Arc::new(BodyMemory::new(limits.body_memory_bytes)),
            metrics: Metrics::new(),
            threads: Arc::new(Semaphore::new(limits.requests as usize)),
            limits,
        }))
    }

    pub(super) fn in_flight(&self) -> u64 {
        self.limits.requests - self.threads.available_permits() as u64
    }

    /// Returns when no work is left.
    pub(super) async fn idle(&self) {
        let _ = self.threads.acquire_many(self.limits.requests as u32).await;
    }

    /// Runs `work` on a thread that may block, and waits for it.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        self.spawn(work)?.await
    }

    /// Starts `work` on a thread that may block. It goes on if the future is dropped, as when the
    /// client leaves, and the service waits for it before it stops.
    pub(super) fn spawn<T: Send + 'static, W: FnOnce(&Self) -> Result<T, Problem> + Send + 'static>(
        &self,
        work: W,
    ) -> Result<impl Future<Output = Result<T, Problem>> + Send + use<T, W>, Problem> {
        let permit = Arc::clone(&self.threads).try_acquire_owned().map_err(|_| {
            Problem::new("overloaded", format!("{} requests are in flight; try again shortly", self.limits.requests))
        })?;
        let (service, span) = (self.clone(), tracing::Span::current());
        let thread = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            span.in_scope(|| work(&service))
        });
        Ok(async {
            thread
                .await
                .map_err(|_| Problem::new("internal", "the request hit a bug; the service's log has the details"))?
        })
    }
}
