//! The protocol, joined to a real engine, job service and NATS.

mod catalog;
mod cosign;
mod cross_check;
mod executor;
mod jobs;
mod machine;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use joulemux_engine::Engine;
use joulemux_generation::Vocabulary;
use joulemux_jobs::{Answer, JobApi, JobFilter, JobService, Limits, ListedJob, TensorStore};
use joulemux_meter::now_us;
use joulemux_protocol::{ErrorCode, FabricReport, JobError, JobState, Membership, TranscriptText};
use joulemux_receipts::{PublicKeys, Witness};
use joulemux_storage::StorageError;

use self::catalog::{find_remote_model, remote_fabrics, remote_model_names};
use self::cosign::cosign_checkpoints;
use self::executor::ClusterExecutor;
use self::jobs::ServiceJobs;
use self::machine::{EngineMachine, loaded_models};
use crate::clock::SystemClock;
use crate::context::NodeContext;
use crate::lookup::ask_elsewhere;
use crate::message::{Question, Reply, mismatched};
use crate::nats::{NatsClient, NatsSettings};
use crate::network::Network;
use crate::node::Node;

/// Why a node cannot be started.
#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    /// Its data folder cannot be used.
    #[error(transparent)]
    Storage(#[from] StorageError),
    /// The system has no room for its threads.
    #[error("cannot start the threads for NATS")]
    Threads(#[from] io::Error),
}

/// A job service that is one node of a cluster. Its calls block, so they must not come from an async task.
pub struct Cluster {
    service: Arc<JobService>,
    witness: Arc<Witness>,
    context: Arc<NodeContext>,
    node: Arc<Node>,
    nats: NatsClient,
}

impl Cluster {
    /// Opens the engine's job service, and returns at once. The node joins in the background, and again whenever it
    /// has lost the broker.
    ///
    /// # Panics
    ///
    /// If the engine has no `machine_name`, which is the node's name.
    pub fn join(engine: Arc<Engine>, limits: Limits, settings: NatsSettings) -> Result<Self, JoinError> {
        let name = engine.machine_name().expect("a node's engine has a name");
        let nats = NatsClient::new()?;
        let network = Network::new(name, now_us(), Arc::new(SystemClock), nats.transport());
        let witness = Arc::new(Witness::open(engine.log()).map_err(StorageError::from)?);
        let tensors = Arc::new(TensorStore::open(engine.data_dir(), &limits)?);
        let machine =
            EngineMachine { engine: Arc::clone(&engine), tensors: Arc::clone(&tensors), witness: Arc::clone(&witness) };
        let context = NodeContext::new(network, Arc::new(machine));

        let executor = Arc::new(ClusterExecutor { engine: Arc::clone(&engine), context: Arc::clone(&context) });
        let service = Arc::new(JobService::open(engine, tensors, executor.clone(), limits)?);
        let jobs = ServiceJobs { service: Arc::clone(&service), executor, witness: Arc::clone(&witness) };
        let node = Node::start(Arc::clone(&context), Arc::new(jobs))?;

        let cluster = Self { service, witness, context, node, nats };
        cluster.start_cosigning()?;
        cluster.nats.join(Arc::clone(&cluster.node), settings);
        Ok(cluster)
    }

    /// Takes this node's jobs, and runs them on any node.
    pub fn service(&self) -> &Arc<JobService> {
        &self.service
    }

    /// Takes no more work from other nodes, and gives what it has `grace` to end.
    pub fn drain(&self, grace: Duration) {
        self.node.drain(grace);
    }

    /// Removes from the broker what the last jobs have left there, and takes the node out of the registry, so that
    /// the others need not wait for its silence.
    pub fn leave(&self) {
        if let Err(error) = self.node.remove_leftovers() {
            tracing::warn!(%error, "the last jobs stay on the broker until they expire");
        }
        self.nats.leave();
    }

    fn start_cosigning(&self) -> io::Result<()> {
        let network = Arc::clone(&self.context.network);
        let witness = Arc::clone(&self.witness);
        self.node.spawn_task("cosign", move |_| cosign_checkpoints(&network, &witness))
    }

    /// This node's own answer about a job, unless that is `not_found` and another node knows better.
    fn job_state(
        &self,
        own: Result<Answer<JobState>, JobError>,
        question: Question,
    ) -> Result<Answer<JobState>, JobError> {
        match own {
            Err(error) if error.code == ErrorCode::NotFound => {
                Ok(Answer::new(ask_elsewhere(&self.context, question, &error)?.into_job()?))
            }
            own => own,
        }
    }
}

impl JobApi for Cluster {
    fn job(&self, caller: &str, id: &str) -> Result<Answer<JobState>, JobError> {
        self.job_state(self.service.job(caller, id), Question::Job { caller: caller.into(), id: id.into() })
    }

    fn list_jobs(&self, filter: &JobFilter) -> Result<Vec<ListedJob>, JobError> {
        let mut jobs = Vec::new();
        for reply in self.context.network.ask_all(Question::Jobs(filter.clone())) {
            let Reply::Jobs(listed) = reply.result? else { return Err(mismatched()) };
            jobs.extend(listed);
        }
        jobs.extend(self.service.list_jobs(filter)?);
        Ok(jobs)
    }

    fn cancel(&self, caller: &str, id: &str) -> Result<Answer<JobState>, JobError> {
        self.job_state(self.service.cancel(caller, id), Question::Cancel { caller: caller.into(), id: id.into() })
    }

    fn transcript(&self, caller: &str, id: &str) -> Result<TranscriptText, JobError> {
        let not_found = match self.service.transcript(caller, id) {
            Err(error) if error.code == ErrorCode::NotFound => error,
            own => return own,
        };
        let question = Question::Transcript { caller: caller.into(), id: id.into() };
        match ask_elsewhere(&self.context, question, &not_found)? {
            Reply::Transcript(transcript) => Ok(transcript),
            _ => Err(mismatched()),
        }
    }

    fn delete_tensor(&self, caller: &str, reference: &str) -> Result<(), JobError> {
        let name = TensorStore::parse_name(reference)?;
        let own = self.service.tensor_store().delete(caller, name);
        if own.as_ref().is_err_and(|error| error.code != ErrorCode::NotFound) {
            return own;
        }
        let was_elsewhere = self.context.transfers.delete_remote_copies(caller, name)?;
        if was_elsewhere { Ok(()) } else { own }
    }

    fn public_keys(&self) -> PublicKeys {
        self.witness.all_keys(self.service.engine().log().public_keys())
    }

    fn fabrics(&self) -> Vec<FabricReport> {
        let mut reports = self.service.fabrics();
        reports.extend(remote_fabrics(&self.context.network, &loaded_models(self.service.engine())));
        reports
    }

    fn model_names(&self) -> Vec<String> {
        let mut names = remote_model_names(&self.context.network);
        names.extend(self.service.model_names());
        names.into_iter().collect()
    }

    fn model_context(&self, model: &str) -> Result<usize, JobError> {
        match self.service.model_context(model) {
            Ok(context) => Ok(context),
            Err(error) => Ok(find_remote_model(&self.context.network, model, error)?.shape.context),
        }
    }

    fn vocabulary(&self, model: &str) -> Result<Vocabulary, JobError> {
        self.service.vocabulary(model).or_else(|error| {
            find_remote_model(&self.context.network, model, error)?;
            let cause = format!("logprobs and echo need the tokenizer of {model}, which only other nodes serve");
            Err(JobError::invalid(format!("{cause}; ask one of those, or start this node with that --model")))
        })
    }

    fn membership(&self) -> Option<Membership> {
        let network = &self.context.network;
        let reason = network.registry.check_joined().err().map(|cause| cause.to_string());
        Some(Membership { node: network.name.clone(), joined: reason.is_none(), reason })
    }
}
