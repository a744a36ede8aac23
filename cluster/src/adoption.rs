//! Taking up the queued jobs of nodes that have gone, and keeping this node's own ready for that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use joulemux_protocol::{ErrorCode, JobError};

use crate::context::NodeContext;
use crate::machine::{LocalJobs, Orphan};
use crate::ownership::Ownership;
use crate::transport::{Bucket, TransportError};

const SWEEP_PERIOD: Duration = Duration::from_secs(30);

pub(crate) struct Adopter {
    context: Arc<NodeContext>,
    jobs: Arc<dyn LocalJobs>,
    /// The start of the connection in which this node has let go of what others adopted.
    reconciled_since: Option<Instant>,
    last_sweep: Option<Sweep>,
}

struct Sweep {
    at: Instant,
    live_peers: Vec<String>,
}

impl Adopter {
    pub(crate) fn new(context: &Arc<NodeContext>, jobs: &Arc<dyn LocalJobs>) -> Self {
        Self { context: Arc::clone(context), jobs: Arc::clone(jobs), reconciled_since: None, last_sweep: None }
    }

    /// Sweeps when a node has come or gone, and now and then. A node that `is_stopping` adopts nothing.
    pub(crate) fn tick(&mut self, is_stopping: &dyn Fn() -> bool) -> Result<(), TransportError> {
        let network = &self.context.network;
        if let Some(connection) = network.registry.connection()
            && self.reconciled_since != Some(connection.since)
        {
            self.let_go_of_adopted_jobs()?;
            self.reconciled_since = Some(connection.since);
        }
        if !network.registry.is_settled() || self.context.machine.check_ready().is_err() {
            self.last_sweep = None;
            return Ok(());
        }
        let live_peers = network.registry.live_peers();
        if let Some(last) = &self.last_sweep
            && network.clock.elapsed(last.at) <= SWEEP_PERIOD
            && last.live_peers == live_peers
        {
            return Ok(());
        }
        for record in self.context.ownership.read_all()? {
            if !network.registry.is_settled() || is_stopping() {
                break;
            }
            if !record.has_ended {
                self.sweep(record);
            }
        }
        self.last_sweep = Some(Sweep { at: network.clock.now(), live_peers });
        Ok(())
    }

    /// Stops answering for the jobs that others took while this node was away.
    fn let_go_of_adopted_jobs(&self) -> Result<(), TransportError> {
        for record in self.context.ownership.read_all()? {
            if self.context.ownership.is_taken_over(&record) {
                self.jobs.start_now(&record.caller, record.job_id());
            }
        }
        Ok(())
    }

    fn sweep(&self, record: Ownership) {
        let network = &self.context.network;
        let job_id = record.job_id().to_owned();
        let is_own = record.owner == network.name;
        match self.jobs.has_ended(&record.caller, &job_id) {
            Some(true) if is_own => self.context.ownership.release(&job_id),
            Some(false) if is_own => self.refresh_inputs(&record),
            // It takes the record when its turn comes.
            Some(_) => {}
            None if !is_own && network.registry.is_live(&record.owner) => {}
            None => match self.adopt(record) {
                Ok(true) => tracing::info!(job_id, "adopted a job whose node has gone"),
                Ok(false) => {}
                Err(error) => tracing::info!(job_id, code = error.code.to_string(), "left a job for its own node"),
            },
        }
    }

    fn refresh_inputs(&self, record: &Ownership) {
        let job_id = record.job_id();
        let json = || self.jobs.queued_request(job_id).map_err(|error| TransportError(error.detail));
        if let Err(error) = self.context.ownership.share_inputs(record, &json) {
            tracing::debug!(job_id, %error, "no other node can take this job over");
        }
        // Its inputs may have been removed just before they were sent again.
        if self.jobs.has_ended(&record.caller, job_id) != Some(false) {
            self.context.ownership.release(job_id);
        }
    }

    /// Returns `false` if another node was first.
    fn adopt(&self, mut record: Ownership) -> Result<bool, JobError> {
        let NodeContext { network, ownership, .. } = &*self.context;
        let json = network.broker().and_then(|broker| broker.get_object(Bucket::Requests, record.job_id()));
        let Some(json) = json.map_err(unavailable)? else {
            return Err(JobError::new(ErrorCode::NotFound, "the broker lacks the request"));
        };
        self.jobs.check_adoptable(&orphan(&record, &json))?;
        record.was_adopted = true;
        record.is_only_claimed = true;
        let earlier_owner = std::mem::replace(&mut record.owner, network.name.clone());
        if !ownership.update(&mut record).map_err(unavailable)? {
            return Ok(false);
        }
        if let Err(error) = self.jobs.adopt(&orphan(&record, &json)) {
            record.owner = earlier_owner;
            // If this fails too, the next sweep finds the record and tries again.
            let _ = ownership.update(&mut record);
            return Err(error);
        }
        record.is_only_claimed = false;
        // If this fails, the job's first attempt here says the same.
        let _ = ownership.update(&mut record);
        Ok(true)
    }
}

fn orphan<'a>(record: &'a Ownership, json: &'a [u8]) -> Orphan<'a> {
    Orphan {
        id: record.job_id(),
        caller: &record.caller,
        key: record.key,
        json,
        seed: record.seed,
        accepted_by: &record.accepted_by,
    }
}

fn unavailable(TransportError(cause): TransportError) -> JobError {
    JobError::new(ErrorCode::Unavailable, cause)
}
