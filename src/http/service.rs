//! What every handler shares, and the way from a handler to a thread that may block.

use std::ops::Deref;
use std::sync::Arc;

use joulemux_engine::Engine;
use joulemux_jobs::{JobApi, JobService};
use joulemux_protocol::ErrorCode;
use joulemux_util::MemoryBudget;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use utoipa_axum::router::OpenApiRouter;

use super::limits::Limits;
use super::memory::body_budget;
use super::metrics::RequestMetrics;
use super::problem::Problem;

pub(super) type Routes = OpenApiRouter<Service>;

#[derive(Clone)]
pub(crate) struct Service(Arc<ServiceState>);

pub(crate) struct ServiceState {
    pub(super) engine: Arc<Engine>,
    pub(super) jobs: Arc<JobService>,
    /// The job service again, or in a cluster the node, which also asks the others.
    pub(super) api: Arc<dyn JobApi>,
    pub(super) limits: Limits,
    pub(super) body_memory: MemoryBudget,
    pub(super) metrics: RequestMetrics,
    threads: Arc<Semaphore>,
}

impl Deref for Service {
    type Target = ServiceState;

    fn deref(&self) -> &ServiceState {
        &self.0
    }
}

impl Service {
    pub(crate) fn new(jobs: Arc<JobService>, api: Arc<dyn JobApi>, limits: Limits) -> Self {
        Self(Arc::new(ServiceState {
            engine: Arc::clone(jobs.engine()),
            jobs,
            api,
            body_memory: body_budget(limits.body_memory_bytes),
            metrics: RequestMetrics::new(),
            threads: Arc::new(Semaphore::new(limits.requests as usize)),
            limits,
        }))
    }

    /// This node's name, in a cluster.
    pub(super) fn node_name(&self) -> Option<&str> {
        self.engine.machine_name()
    }

    pub(super) fn in_flight(&self) -> u64 {
        self.limits.requests - self.threads.available_permits() as u64
    }

    /// Returns when no work is left.
    pub(super) async fn idle(&self) {
        let _ = self.threads.acquire_many(self.limits.requests as u32).await;
    }

    /// Runs `work` on a thread that may block, and waits for it. It goes on if the client leaves.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        self.spawn(work)?.await.unwrap_or_else(|_| {
            Err(Problem::new(ErrorCode::Internal, "the request hit a bug; the service's log has the details"))
        })
    }

    /// Starts `work` on a thread that may block. The service waits for it before it stops.
    pub(super) fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<JoinHandle<T>, Problem> {
        let Ok(permit) = Arc::clone(&self.threads).try_acquire_owned() else {
            let detail = format!("{} requests are in flight; try again shortly", self.limits.requests);
            return Err(Problem::new(ErrorCode::Overloaded, detail));
        };
        let service = self.clone();
        let span = tracing::Span::current();
        Ok(tokio::task::spawn_blocking(move || {
            let _permit = permit;
            span.in_scope(|| work(&service))
        }))
    }
}
