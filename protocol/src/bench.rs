//! A benchmark of one fabric, and what it found.

use joulemux_scheduler::Method;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Work with seeded operands.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Benchmark {
    /// M, K and N of an int8 GEMM.
    GemmI8([usize; 3]),
    /// M, K and N of an f32 GEMM.
    GemmF32([usize; 3]),
    /// Rows and columns.
    Softmax([usize; 2]),
    /// One token of a served or synthetic model.
    Decode(String),
    /// A prompt of 128 tokens.
    Prefill(String),
}

/// How much of a tensor job each run does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BenchMode {
    /// All that a job does on its fabric, with cold operands.
    #[default]
    Job,
    /// The kernel and its transfers, with the weight resident and the output buffer reused.
    Kernel,
    /// The same, but the weight is packed in every run.
    Repack,
}

/// The body of `POST /v1/bench`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"fabric": "cpu", "benchmark": {"gemm_i8": [64, 64, 64]}})))]
pub struct BenchRequest {
    /// A fabric's id.
    pub fabric: String,
    /// What to run.
    pub benchmark: Benchmark,
    /// It makes no difference to a model.
    #[serde(default)]
    pub mode: BenchMode,
    /// The least that a trial lasts. A counter may need longer.
    #[serde(default)]
    #[schema(maximum = 60000)]
    pub duration_ms: u32,
    /// Refuses with `deadline_unreachable` if one run is expected to take longer.
    pub longest_run_ms: Option<u32>,
}

/// How one fabric did.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BenchResult {
    /// The fabric's id.
    pub fabric: String,
    /// The device and its driver.
    pub device: String,
    /// Timed runs, after the warm-up.
    pub runs: u64,
    /// The median run, with the transfers of its input and its result.
    pub median_ns: u64,
    /// The quickest run.
    pub min_ns: u64,
    /// The slowest run.
    pub max_ns: u64,
    /// The mean run on the device's own clock, with input and output resident. Only CUDA has one.
    #[schema(required)]
    pub device_ns: Option<u64>,
    /// The tokens of one run of a model.
    #[schema(required)]
    pub tokens: Option<u32>,
    /// The energy of one run.
    pub energy: BenchEnergy,
    /// The output's digest, which must be the same on every fabric.
    pub digest: String,
    /// Why a counter gave no reading.
    pub warnings: Vec<String>,
}

/// One run's energy, host and device together, over several trials.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BenchEnergy {
    /// The weakest method of any part of any trial.
    pub method: Method,
    /// The same, of the parts on the fabric's own meter. A GPU may have a counter where its host has none.
    pub device_method: Method,
    /// The mean of the trials.
    pub above_idle_uj: u64,
    /// With the share of idle power.
    pub total_uj: u64,
    /// The half-width of a 90% interval around `above_idle_uj`.
    pub uncertainty_uj: u64,
    /// Each trial's `above_idle_uj`.
    pub trials_uj: Vec<u64>,
}
