//! The protocol's [`LocalJobs`], on a real job service.

use std::collections::BTreeMap;
use std::sync::Arc;

use joulemux_engine::{Cancel, ClaimedResult, Job, log_error};
use joulemux_jobs::{Executor, JobApi, JobService, Submission};
use joulemux_protocol::{CrossCheckVerdict, ErrorCode, JobError, JobRequest, JobResponse, Task};
use joulemux_receipts::Witness;

use super::executor::ClusterExecutor;
use crate::machine::{LocalJobs, Orphan};
use crate::message::{Attempt, AttemptStart, Question, Reply};
use crate::names::label_verdict;
use crate::transport::TransportError;

pub(super) struct ServiceJobs {
    pub(super) service: Arc<JobService>,
    pub(super) executor: Arc<ClusterExecutor>,
    pub(super) witness: Arc<Witness>,
}

impl ServiceJobs {
    fn read_orphan(&self, orphan: &Orphan<'_>) -> Result<Job, JobError> {
        let request = JobRequest::parse(orphan.json, orphan.seed)?;
        let mut job =
            Job { id: orphan.id.into(), caller: orphan.caller.into(), request, cancel: Cancel::default(), sink: None };
        self.executor.restore_adopted(&mut job, orphan.accepted_by);
        Ok(job)
    }

    fn keep_cosigned(&self, from: &str, cosigned: String) {
        let registry = &self.executor.context.network.registry;
        let Some(origin) = registry.peers().get(from).map(|peer| peer.heartbeat.origin.clone()) else { return };
        if let Err(error) = self.witness.accept(&origin, cosigned) {
            tracing::warn!(%error, "cannot keep a cosignature");
        }
    }
}

impl LocalJobs for ServiceJobs {
    fn reply(&self, from: &str, question: Question) -> Result<Reply, JobError> {
        let service = &*self.service;
        Ok(match question {
            Question::Job { caller, id } => Reply::Job(service.job(&caller, &id)?.body),
            Question::Jobs(filter) => Reply::Jobs(service.list_jobs(&filter)?),
            Question::Cancel { caller, id } => Reply::Job(service.cancel(&caller, &id)?.body),
            Question::Transcript { caller, id } => Reply::Transcript(service.transcript(&caller, &id)?),
            Question::Repeat { caller, key, mode, claimed_by } => {
                Reply::Job(service.find_repeat(&caller, key, mode, claimed_by.as_deref())?.body)
            }
            Question::Bundles { caller, id } => Reply::Bundles(service.bundles(&id, caller.as_deref())?),
            Question::HasTensor { caller, name } if service.tensor_store().has(&caller, name) => Reply::Yes,
            Question::HasTensor { .. } => return Err(JobError::new(ErrorCode::NotFound, "it is not on this node")),
            Question::ShareTensor { caller, name, object } => {
                let uploaded = self.executor.context.transfers.upload_tensor(&caller, name, &object);
                uploaded.map_err(|TransportError(cause)| JobError::new(ErrorCode::Unavailable, cause))?;
                Reply::Yes
            }
            Question::DeleteTensor { caller, name } => {
                service.tensor_store().delete(&caller, name)?;
                Reply::Yes
            }
            Question::Extension(challenge) => {
                Reply::Extension(self.witness.prove(service.engine().log().reader(), challenge).map_err(log_error)?)
            }
            Question::KeepCosigned(cosigned) => {
                self.keep_cosigned(from, cosigned);
                Reply::Yes
            }
        })
    }

    fn check_model(&self, job: &Job, sha256: Option<&BTreeMap<String, Option<String>>>) -> Result<(), JobError> {
        if let Task::Decode(task) = &job.request.task
            && sha256 != Some(&self.service.engine().model(&task.model)?.sha256)
        {
            return Err(JobError::new(ErrorCode::FabricUnavailable, "its node has another model of that name"));
        }
        Ok(())
    }

    fn run_attempt(&self, mut job: Job, attempt: &Attempt, start: AttemptStart) -> Result<JobResponse, JobError> {
        let (mut prepared, _resources) = self.service.prepare_delegated(&mut job)?;
        let tensors = self.service.tensor_store();
        let early_write = tensors.write_early(&job.caller, &mut prepared);
        let mut unsigned = self.executor.execute_here(&job, prepared, attempt, start, job.sink.clone())?;
        tensors.store_result(&mut unsigned, early_write);
        self.service.engine().sign(unsigned)
    }

    fn cross_check(&self, mut job: Job, claimed: &ClaimedResult, sent_by: &str) -> Result<CrossCheckVerdict, JobError> {
        let (prepared, _resources) = self.service.prepare_delegated(&mut job)?;
        let engine = self.service.engine();
        let mut verdict = engine.check_result(prepared, claimed, &|entry| entry.sent_by = Some(sent_by.into()))?;
        label_verdict(&mut verdict, &self.executor.context.network.name);
        Ok(verdict)
    }

    fn has_ended(&self, caller: &str, id: &str) -> Option<bool> {
        self.service.has_ended(caller, id)
    }

    fn start_now(&self, caller: &str, id: &str) {
        self.service.start_now(caller, id);
    }

    fn queued_request(&self, id: &str) -> Result<Vec<u8>, JobError> {
        self.service.queued_request(id)
    }

    fn check_adoptable(&self, orphan: &Orphan<'_>) -> Result<(), JobError> {
        self.service.route(self.read_orphan(orphan)?)?;
        Ok(())
    }

    fn adopt(&self, orphan: &Orphan<'_>) -> Result<(), JobError> {
        let submission =
            Submission { job: self.read_orphan(orphan)?, json: orphan.json, seed: orphan.seed, key: orphan.key };
        self.service.adopt(submission, orphan.accepted_by)
    }
}
