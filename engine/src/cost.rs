//! Jobs and fabrics in the few figures that price one on the other, so that it can be done far from either.

use joulemux_generation::guess_token_count;
use joulemux_kernels::decode::Shape;
use joulemux_model::SignedDigests;
use joulemux_protocol::{DecodeTask, FabricReport, TensorRef};
use joulemux_scheduler::{CostModel, Costs, Item, Operation, Power, Quote, Work};
use serde::{Deserialize, Serialize};

use crate::device::SLICE_NS;
use crate::work::{expected_steps, prefill_items, step_work};

/// What a job needs of whichever fabric runs it.
#[derive(Clone, Debug)]
pub enum JobCost {
    /// A GEMM or a softmax.
    Tensor {
        /// With the packing of its weight.
        work: Work,
        /// Beside the request: the result, and a stored left operand.
        moved_bytes: u64,
        /// Its right operand, if that is stored.
        weight: Option<StoredWeight>,
    },
    /// A generation.
    Generation {
        /// The model's name.
        name: String,
        /// What the model must be.
        model: ModelDescriptor,
        /// The length of its prompt.
        prompt_tokens: u32,
        /// How many steps it is expected to take, the prefill included.
        steps: u32,
    },
}

/// A right operand that fabrics may keep packed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StoredWeight {
    /// Its name on fabrics, which tells of no caller and no content.
    pub key: TensorRef,
    /// Its size as it is stored.
    pub size_bytes: u64,
    /// The job's work on a fabric that has it.
    pub work_if_resident: Work,
}

/// What identifies a model and decides its costs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelDescriptor {
    /// Without `commit`: the same files are the same model, from whichever commit or folder they came.
    pub sha256: SignedDigests,
    /// Its sizes.
    pub shape: Shape,
    /// What loading it moves.
    pub weight_bytes: u64,
}

/// What decides a fabric's prices.
#[derive(Clone, Serialize, Deserialize)]
pub struct FabricDescriptor {
    /// What users are told of it.
    pub report: FabricReport,
    /// The thread counts that it offers, most first.
    pub threads: Vec<u32>,
    /// For a GPU, its power until a counter has measured it.
    pub device: Option<Power>,
    /// What has been learned of it.
    pub costs: Costs,
    /// The keys of the uploaded weights that are packed on it, in order.
    pub weights: Vec<TensorRef>,
}

/// How busy a fabric is now.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct FabricQueue {
    /// What a step or a short job would wait.
    pub queue_us: u64,
    /// What a long GEMM or softmax would wait.
    pub long_queue_us: u64,
    /// The whole of its meter's power, if it has a counter.
    pub power_mw: Option<u64>,
}

impl JobCost {
    /// A guess at a generation's, from a prompt that has not been tokenized.
    pub fn guess(task: &DecodeTask, model: ModelDescriptor) -> Self {
        let context = model.shape.context;
        Self::Generation {
            name: task.model.clone(),
            model,
            prompt_tokens: guess_token_count(&task.prompt).clamp(1, context) as u32,
            steps: expected_steps(task.max_tokens, task.fit_context).min(context as u32),
        }
    }

    /// The price on a fabric whose host's busy core draws `host`, and the microseconds that the job would wait there.
    /// `None` if the fabric has not been timed for it.
    pub fn quote(&self, host: &Power, fabric: &FabricDescriptor, queue: FabricQueue) -> Option<(Quote, u64)> {
        let FabricDescriptor { costs, device, threads, .. } = fabric;
        let cost_model = CostModel { costs, host, device: device.as_ref(), threads };
        match self {
            Self::Tensor { work, weight, .. } => {
                let resident = weight.filter(|weight| fabric.weights.contains(&weight.key));
                let work = resident.map_or(*work, |weight| weight.work_if_resident);
                let quote = cost_model.quote(&[Item::times(work, 1)])?;
                let queue_us = if is_long(&quote) { queue.long_queue_us } else { queue.queue_us };
                Some((quote, queue_us))
            }
            Self::Generation { name, model, prompt_tokens, steps } => {
                let loads = u64::from(!fabric.report.models.contains(name));
                let loading = Item::times(Work { operation: Operation::LoadWeights, size: model.weight_bytes }, loads);
                let all_threads = *threads.first()?;
                let expected_ns = |work| costs.time(work, all_threads).map_or(0, |time| time.busy_ns);
                let [whole, last] = prefill_items(&model.shape, 0, *prompt_tokens, expected_ns);
                let later = Item::times(step_work(&model.shape, prompt_tokens + steps / 2, 1), (steps - 1).into());
                Some((cost_model.quote(&[loading, whole, last, later])?, queue.queue_us))
            }
        }
    }
}

/// Whether a GEMM or a softmax would run in slices.
pub(crate) fn is_long(quote: &Quote) -> bool {
    quote.with_all_threads().duration_us > SLICE_NS / 1000
}
