//! Times one kernel on each fabric, with its weight resident and its output buffer reused.

use std::sync::Arc;
use std::time::{Duration, Instant};

use joulemux_fabrics::{Fabric, FabricError, Kernel, Kind, RunError};
use joulemux_kernels::{Matrix, Tensor, TensorPlan, TensorWork, Values, random};
use serde::Serialize;

use crate::JobError;
use crate::fleet::Fleet;
use crate::tensors::Ref;

const MIN_RUNS: usize = 3;
const MOST_DEVICE_RUNS: u128 = 100_000;

/// A kernel and its sizes. The operands are seeded.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Benchmark {
    /// M, K and N of an int8 GEMM.
    GemmI8([usize; 3]),
    /// M, K and N of an f32 GEMM.
    GemmF32([usize; 3]),
    /// Rows and columns.
    Softmax([usize; 2]),
}

/// How a [`Benchmark`] is run.
#[derive(Clone, Copy, Debug)]
pub struct BenchOptions {
    /// About how long to repeat it on each fabric.
    pub duration: Duration,
    /// Whether each run packs and uploads the weight again, as a job does.
    pub repack: bool,
}

/// How one fabric did.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct BenchResult {
    /// The fabric's id.
    pub fabric: String,
    /// The device and its driver.
    pub device: String,
    /// Timed runs, after one that is not timed.
    pub runs: usize,
    /// The median run, with the transfers of its input and its result.
    pub median_ns: u64,
    /// The quickest run.
    pub min_ns: u64,
    /// The slowest run.
    pub max_ns: u64,
    /// The mean run on the device's own clock, with input and output resident. Only CUDA has one.
    pub device_ns: Option<u64>,
    /// The output's digest, which must be the same on every fabric.
    pub digest: String,
}

impl Benchmark {
    fn plan(self) -> Result<TensorPlan<'static>, JobError> {
        let count = |shape: [usize; 2]| match Tensor::element_count(&shape)? {
            count if count <= joulemux_kernels::MAX_TENSOR_BYTES => Ok(count),
            _ => Err(JobError::new("too_large", format!("an operand of shape {shape:?} is too large"))),
        };
        let int8s = |seed, shape| {
            Ok::<_, JobError>(Tensor::new(Vec::from(shape), Values::Int8(random::int8s(seed, count(shape)?)))?)
        };
        let floats = |seed, shape| {
            Ok::<_, JobError>(Tensor::new(
                Vec::from(shape),
                Values::Float32(random::floats(seed, count(shape)?, [-2, 2])),
            )?)
        };
        Ok(match self {
            Self::GemmI8([m, k, n]) => TensorPlan::gemm(int8s(1, [m, k])?, int8s(2, [k, n])?)?,
            Self::GemmF32([m, k, n]) => TensorPlan::gemm(floats(1, [m, k])?, floats(2, [k, n])?)?,
            Self::Softmax(shape) => TensorPlan::softmax(floats(1, shape)?)?,
        })
    }

    /// Runs on each admitted fabric in turn; on the reference only if it is alone.
    pub(crate) fn run(self, fleet: &Fleet, options: BenchOptions) -> Result<Vec<BenchResult>, JobError> {
        let (plan, entries) = (Arc::new(self.plan()?), fleet.entries_when_settled(|_| true));
        let wanted = entries.iter().filter(|entry| entry.kind != Kind::Reference || entries.len() == 1);
        let time = |member: &Arc<crate::fleet::Member>| {
            let plan = Arc::clone(&plan);
            let timed = member.run(0, move |station| time_plan(&*station.fabric, &plan, options)).result;
            let Timed { mut times_ns, device_ns, output } =
                timed.map_err(|error| JobError::new("fabric_unavailable", format!("{}: {error}", member.id)))?;
            times_ns.sort_unstable();
            Ok(BenchResult {
                fabric: member.id.clone(),
                device: format!("{} ({})", member.info.device, member.info.driver),
                runs: times_ns.len(),
                median_ns: times_ns[times_ns.len() / 2],
                min_ns: times_ns[0],
                max_ns: times_ns[times_ns.len() - 1],
                device_ns,
                digest: Ref::of(&output).to_string(),
            })
        };
        wanted.filter_map(|entry| entry.admitted()).map(time).collect()
    }
}

struct Timed {
    times_ns: Vec<u64>,
    device_ns: Option<u64>,
    output: Tensor,
}

fn time_plan(fabric: &dyn Fabric, plan: &TensorPlan<'_>, options: BenchOptions) -> Result<Timed, RunError> {
    match plan.work() {
        TensorWork::GemmI8 { a, b, shape } => {
            repeat(|| fabric.gemm_i8(Matrix::new(b, shape.n)), a, plan, options, Values::Int32)
        }
        TensorWork::GemmF32 { a, b, shape } => {
            repeat(|| fabric.gemm_f32(Matrix::new(b, shape.n)), a, plan, options, Values::Float32)
        }
        TensorWork::Softmax { x, cols } => repeat(|| fabric.softmax(cols), x, plan, options, Values::Float32),
    }
}

fn repeat<Input, Output: Clone + Default>(
    pack: impl Fn() -> Result<Box<dyn Kernel<Input, Output>>, FabricError>,
    rows: &[Input],
    plan: &TensorPlan<'_>,
    BenchOptions { duration, repack }: BenchOptions,
    values: fn(Vec<Output>) -> Values,
) -> Result<Timed, RunError> {
    let (mut kernel, mut out) = (pack()?, vec![Output::default(); plan.output_len()]);
    kernel.run(rows, &mut out)?;
    let (first_started, mut times_ns) = (Instant::now(), Vec::new());
    while times_ns.len() < MIN_RUNS || first_started.elapsed() < duration {
        let started = Instant::now();
        if repack {
            drop(kernel);
            kernel = pack()?;
        }
        kernel.run(rows, &mut out)?;
        times_ns.push(started.elapsed().as_nanos() as u64);
    }
    let output = plan.finish(values(out))?;

    let mut out = vec![Output::default(); plan.output_len()];
    let device_ns = mean_device_ns(&mut *kernel, rows, &mut out, duration)?;
    if device_ns.is_some() && plan.finish(values(out))?.bytes() != output.bytes() {
        return Err(FabricError::Driver("the runs on resident data gave another result".into()).into());
    }
    Ok(Timed { times_ns, device_ns, output })
}

/// One run shows how many fill `duration`.
fn mean_device_ns<Input, Output>(
    kernel: &mut dyn Kernel<Input, Output>,
    rows: &[Input],
    out: &mut [Output],
    duration: Duration,
) -> Result<Option<u64>, FabricError> {
    let Some(once) = kernel.time_on_device(rows, out, 1)? else { return Ok(None) };
    let repeats = (duration.as_nanos() / once.as_nanos().max(1)).clamp(MIN_RUNS as u128, MOST_DEVICE_RUNS) as u32;
    Ok(kernel.time_on_device(rows, out, repeats)?.map(|total| (total / repeats).as_nanos() as u64))
}
