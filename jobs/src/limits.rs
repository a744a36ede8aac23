//! What one job, and one caller, may ask for.

use std::time::Duration;

use joulemux_kernels::MAX_TENSOR_BYTES;

const GIB: u64 = 1 << 30;
const DAY_S: u64 = 24 * 60 * 60;
/// A longer lifetime is as good as for ever, and would overflow a date.
const MAX_LIFETIME_S: u64 = 36_500 * DAY_S;

/// The stated limits of a service.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The size of one operand or result. The default is also the most that the kernels take.
    pub tensor_bytes: u64,
    /// B × M × K × N of one GEMM.
    pub multiply_adds: u64,
    /// The memory that operands, results and KV rows take, over all jobs and downloads in flight.
    pub in_flight_bytes: u64,
    /// The size of one caller's stored tensors.
    pub stored_bytes: u64,
    /// How long a tensor is stored after its last use.
    pub tensor_lifetime_s: u64,
    /// The memory that keeps stored operands ready for their next job.
    pub tensor_cache_bytes: u64,
    /// How many asynchronous jobs of one caller may wait.
    pub queued_jobs: u64,
    /// The size of the requests of one caller's waiting jobs.
    pub queued_bytes: u64,
    /// How many asynchronous jobs of one caller and one operation run at once.
    pub running_jobs: u64,
    /// The size of one caller's stored answers and transcripts.
    pub answer_bytes: u64,
    /// How long a job's answer, transcript and idempotency key are kept after its end.
    pub job_lifetime_s: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            tensor_bytes: MAX_TENSOR_BYTES as u64,
            // Two square matrices of the largest size.
            multiply_adds: 16_384u64.pow(3),
            in_flight_bytes: 4 * GIB,
            stored_bytes: 16 * GIB,
            tensor_lifetime_s: DAY_S,
            tensor_cache_bytes: GIB / 2,
            queued_jobs: 1024,
            queued_bytes: 2 * GIB,
            running_jobs: 8,
            answer_bytes: 4 * GIB,
            job_lifetime_s: DAY_S,
        }
    }
}

impl Limits {
    pub(crate) fn tensor_lifetime(&self) -> Duration {
        Duration::from_secs(self.tensor_lifetime_s.min(MAX_LIFETIME_S))
    }

    pub(crate) fn job_lifetime(&self) -> Duration {
        Duration::from_secs(self.job_lifetime_s.min(MAX_LIFETIME_S))
    }
}
