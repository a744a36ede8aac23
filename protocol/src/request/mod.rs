//! A job that is well formed, and what its sender may attach to it.

mod body;
mod census;

use joulemux_scheduler::{Policy, absolute_name};

use self::body::Body;
use self::census::Census;
use super::random_bytes;
use crate::generation::{Listener, Piece, Prompt, SamplingOptions, Stops};
use crate::nodes::{Brief, ModelCard};
use crate::tensors::TensorTask;
use crate::transcript::Scoring;
use crate::{Cancel, JobError};

/// A generation that sets no limit is priced as if it had this many steps left.
pub(super) const OPEN_ENDED_STEPS: u32 = 256;

/// A job that is well formed.
#[derive(Debug)]
pub struct Request {
    pub(crate) id: String,
    pub(crate) task: Task,
    pub(crate) policy: Policy,
    pub(crate) nonce: Option<String>,
    pub(crate) caller: String,
    pub(crate) cancel: Cancel,
    pub(crate) cross_check: bool,
    pub(crate) measure: bool,
    /// The seed, if the job names none.
    pub(crate) seed: u64,
    /// Present if the job may go to another node.
    pub(crate) brief: Option<Brief>,
    /// A model that was found only on other nodes. It is looked up once, since they may leave at any moment.
    pub(crate) remote_model: Option<ModelCard>,
}

#[derive(Debug)]
pub(crate) enum Task {
    Tensor(TensorTask),
    Decode(Box<DecodeTask>),
}

#[derive(Clone, Debug)]
pub(crate) struct DecodeTask {
    pub(crate) model: String,
    pub(crate) prompt: Prompt,
    pub(crate) max_tokens: u32,
    /// Whether `max_tokens` shrinks to what the context has room for.
    pub(crate) fit_context: bool,
    pub(crate) sampling: SamplingOptions,
    pub(crate) stops: Stops,
    pub(crate) scoring: Option<Scoring>,
    pub(crate) prefix_cache: bool,
    /// Divides the caller's prefix cache.
    pub(crate) cache_salt: Option<String>,
    /// Whether the answer may be kept on disk beside the receipt.
    pub(crate) store: bool,
    pub(crate) schedule: Vec<String>,
    pub(crate) cancel: Cancel,
    pub(crate) listener: Option<Listener>,
}

impl DecodeTask {
    pub(super) fn expected_steps(&self) -> u32 {
        self.max_tokens.clamp(1, if self.fit_context { OPEN_ENDED_STEPS } else { u32::MAX })
    }

    /// The same generation, for running it again unheard.
    pub(crate) fn without_listener(&self) -> Self {
        Self { listener: None, ..self.clone() }
    }
}

impl Request {
    /// Reads a job from JSON.
    pub fn parse(json: &[u8]) -> Result<Self, JobError> {
        Self::parse_seeded(json, u64::from_le_bytes(random_bytes()?))
    }

    /// The same, for a job whose seed, if it names none, has already been drawn.
    pub(crate) fn parse_seeded(json: &[u8], seed_if_absent: u64) -> Result<Self, JobError> {
        Body::parse(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))?.request(new_id()?, seed_if_absent)
    }

    /// Refuses JSON without tensors if this many parsed `copies` of it would take too much memory.
    pub fn check_json_size(json: &[u8], copies: usize) -> Result<(), JobError> {
        Census::of(json).check(copies as u64)
    }

    /// The id that the job and its receipt will have.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Stops the job from any thread.
    pub fn cancel_handle(&self) -> Cancel {
        self.cancel.clone()
    }

    /// Whether the job would hold up every other one, which only an operator may ask for.
    pub fn needs_operator(&self) -> bool {
        self.measure
    }

    /// False if nothing of the job but its receipt may be kept on disk.
    pub fn is_stored(&self) -> bool {
        !matches!(&self.task, Task::Decode(task) if !task.store)
    }

    /// Says who sent the job. Only jobs of the same caller share the KV rows of their prompts.
    #[must_use]
    pub fn with_caller(self, caller: String) -> Self {
        Self { caller, ..self }
    }

    /// Gives the job an id that it already has elsewhere.
    #[must_use]
    pub fn with_id(self, id: String) -> Self {
        Self { id, ..self }
    }

    /// Says on which node the names of fabrics in the job were meant to be read.
    pub(crate) fn accepted_on(mut self, node: &str) -> Self {
        if let Task::Decode(task) = &mut self.task {
            task.schedule.iter_mut().for_each(|name| *name = absolute_name(node, name));
        }
        Self { policy: Policy { node: Some(node.into()), ..self.policy }, ..self }
    }

    /// Makes `cancel` the handle that stops the job.
    #[must_use]
    pub fn with_cancel(mut self, cancel: Cancel) -> Self {
        if let Task::Decode(task) = &mut self.task {
            task.cancel = cancel.clone();
        }
        Self { cancel, ..self }
    }

    /// Tells `listener` of each token as it is made. It is called on a fabric's thread, so it must
    /// not block. A job with `cross_check` is not heard, since its answer may yet be replaced.
    #[must_use]
    pub fn with_listener(mut self, listener: impl Fn(Piece) + Send + Sync + 'static) -> Self {
        if let (Task::Decode(task), false) = (&mut self.task, self.cross_check) {
            task.listener = Some(Listener::new(listener));
        }
        self
    }
}

/// Starts with the time, so that the indexes of the log and the desk grow at their ends.
fn new_id() -> Result<String, JobError> {
    Ok(format!("{:012x}{}", jiff::Timestamp::now().as_millisecond(), hex::encode(random_bytes::<10>()?)))
}
