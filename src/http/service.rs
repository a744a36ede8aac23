//! What every handler shares, and the way from a handler to a thread that may block.

use std::sync::Arc;

use joulemux_engine::{Desk, Engine};
use tokio::sync::Semaphore;

use super::Problem;

const MAX_REQUESTS_IN_FLIGHT: usize = 256;

#[derive(Clone)]
pub(crate) struct Service {
    pub(super) engine: Arc<Engine>,
    pub(super) desk: Arc<Desk>,
    in_flight: Arc<Semaphore>,
}

impl Service {
    pub(crate) fn new(desk: Arc<Desk>) -> Self {
        Self { engine: Arc::clone(desk.engine()), desk, in_flight: Arc::new(Semaphore::new(MAX_REQUESTS_IN_FLIGHT)) }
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
        let permit = Arc::clone(&self.in_flight).try_acquire_owned().map_err(|_| {
            Problem::new("overloaded", format!("{MAX_REQUESTS_IN_FLIGHT} requests are in flight; try again shortly"))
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
