//! All that is under the HTTP server: the engine, the job service, and in a cluster its node.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
#[cfg(feature = "cluster")]
use joulemux_cluster::Cluster;
use joulemux_engine::Engine;
use joulemux_jobs::{JobApi, JobService};

use super::options::Options;

/// Its methods block, and so does dropping the last copy.
#[derive(Clone)]
pub(super) struct Stack {
    pub(super) jobs: Arc<JobService>,
    /// The job service, or the cluster around it.
    pub(super) api: Arc<dyn JobApi>,
    #[cfg(feature = "cluster")]
    cluster: Option<Arc<Cluster>>,
}

impl Stack {
    pub(super) fn start(options: &Options) -> Result<Self> {
        let engine = Arc::new(Engine::start(options.engine.clone())?);
        let limits = options.job_limits.clone();
        #[cfg(feature = "cluster")]
        if let Some(nats) = &options.nats {
            let cluster = Arc::new(Cluster::join(engine, limits, nats.clone())?);
            return Ok(Self { jobs: Arc::clone(cluster.service()), api: cluster.clone(), cluster: Some(cluster) });
        }
        let jobs = Arc::new(JobService::open_local(engine, limits)?);
        Ok(Self {
            api: jobs.clone(),
            jobs,
            #[cfg(feature = "cluster")]
            cluster: None,
        })
    }

    /// Takes no more work from other nodes, and gives what it has taken this long to end.
    #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
    pub(super) fn drain_cluster(&self, grace: Duration) {
        #[cfg(feature = "cluster")]
        if let Some(cluster) = &self.cluster {
            cluster.drain(grace);
        }
    }

    pub(super) fn close(&self) -> Result<()> {
        #[cfg(feature = "cluster")]
        if let Some(cluster) = &self.cluster {
            cluster.leave();
        }
        self.jobs.close().context("the stop was not clean")
    }
}
