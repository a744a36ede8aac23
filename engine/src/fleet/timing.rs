//! The first half of calibration: how long each operation takes at each size. It is quick, and is
//! done before a fabric is given work.

use std::time::Duration;

use joulemux_fabrics::{Fabric, FabricError, Kind, RunError, Silicon};
use joulemux_scheduler::{Costs, Operation, Point, Time};

use super::worker::Stopwatch;
use super::workload::Sample;
use super::{Fleet, Member};

/// A size is left out, and extrapolated instead, if one run of it is expected to take longer.
const LONGEST_RUN_NS: u64 = 100_000_000;
/// The reference is never chosen, so a rough figure will do.
const LONGEST_REFERENCE_RUN_NS: u64 = 10_000_000;
const MOST_RUNS: usize = 7;
/// Runs of one size stop after this long in all, and at least two runs.
const ENOUGH_NS: u64 = 30_000_000;
/// While other processes hold the cores, up to this many runs wait for a quiet moment.
const MOST_RUNS_UNDER_LOAD: usize = 25;
/// Waking a fabric's threads may take this long on a quiet machine.
const WAKE_NS: u64 = 200_000;
/// A live job finds the fabric's threads asleep, so a timed run should too.
const PAUSE: Duration = Duration::from_micros(300);

/// Times the operations that this process needs and that no earlier one stored.
pub(super) fn calibrate(fleet: &Fleet, member: &Member, fabric: &dyn Fabric) -> Result<(), RunError> {
    let for_models = Sample::MODEL_OPERATIONS.into_iter().filter(|_| !fleet.config.models.is_empty());
    let longest_run_ns = if member.kind == Kind::Reference { LONGEST_REFERENCE_RUN_NS } else { LONGEST_RUN_NS };
    for operation in Sample::TENSOR_OPERATIONS.into_iter().chain(for_models) {
        if !member.costs.lock().unwrap().covers(operation) && !fleet.is_stopping() {
            let curve = time_sizes(fabric, operation, longest_run_ns)?;
            member.learn(fleet, |costs| curve.points().for_each(|(work, point)| costs.insert(work, point.clone())));
        }
    }
    Ok(())
}

fn time_sizes(fabric: &dyn Fabric, operation: Operation, longest_run_ns: u64) -> Result<Costs, RunError> {
    let mut curve = Costs::default();
    for (index, sample) in Sample::all(operation).enumerate() {
        // One point cannot tell a fixed cost from a cost per unit, so there are always two.
        if index >= 2 && curve.time(sample.work()).is_some_and(|time| time.busy_ns > longest_run_ns) {
            break;
        }
        match time_sample(fabric, sample) {
            Ok(time) => curve.insert(sample.work(), Point { time, draw: None }),
            Err(RunError::Fabric(FabricError::OutOfMemory(_))) if index >= 2 => break,
            Err(error) => return Err(error),
        }
    }
    Ok(curve)
}

/// The quickest run, since other load only ever adds time. A first run is not counted, because it
/// may compile or fault pages in.
pub(super) fn time_sample(fabric: &dyn Fabric, sample: Sample) -> Result<Time, RunError> {
    let mut run = sample.prepare(fabric)?;
    run()?;
    let (mut quickest, mut total_ns) = (Time { busy_ns: u64::MAX, cpu_ns: 0 }, 0);
    for runs in 1..=MOST_RUNS_UNDER_LOAD {
        std::thread::sleep(PAUSE);
        let stopwatch = Stopwatch::start(fabric);
        run()?;
        let time = stopwatch.read(fabric);
        quickest = std::cmp::min_by_key(quickest, time, |time| time.busy_ns);
        total_ns += time.busy_ns;
        // Work on the host that took far longer than its CPU time was waiting for a core.
        let was_starved = fabric.info().silicon == Silicon::Host && quickest.busy_ns > 2 * quickest.cpu_ns + WAKE_NS;
        if !was_starved && (runs >= MOST_RUNS || (runs >= 2 && total_ns >= ENOUGH_NS)) {
            break;
        }
    }
    Ok(quickest)
}
