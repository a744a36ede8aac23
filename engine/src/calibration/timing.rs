//! The first half of calibration: how long an operation takes at a size.

use std::time::Duration;

use joulemux_fabrics::{Fabric, FabricError, FabricKind, RunError, Silicon};
use joulemux_scheduler::{Operation, Time};

use super::Sample;
use super::workload::{Operands, Repeat};
use crate::fleet::{Fleet, Member, Stopwatch};

/// A size is left out, and extrapolated instead, if one run of it is expected to take longer.
const LONGEST_RUN_NS: u64 = 100_000_000;
/// The same for the reference, which is never chosen, and for a service that has yet to start.
const LONGEST_QUICK_RUN_NS: u64 = 2_000_000;
const MAX_RUNS: usize = 7;
/// Runs of one size stop after this long in all, and at least two runs.
const ENOUGH_NS: u64 = 30_000_000;
/// While other processes hold the cores, up to this many runs wait for a quiet moment.
const MAX_RUNS_UNDER_LOAD: usize = 25;
/// Waking a fabric's threads may take this long on a quiet machine.
const WAKE_NS: u64 = 200_000;
/// A live job finds the fabric's threads asleep, so a timed run should too.
const PAUSE: Duration = Duration::from_micros(300);

/// The operations that this process may be asked for.
pub(super) fn operations(fleet: &Fleet) -> impl Iterator<Item = Operation> + use<> {
    let has_models = !fleet.config.models.is_empty();
    Sample::TENSOR_OPERATIONS.into_iter().chain(Sample::MODEL_OPERATIONS.into_iter().filter(move |_| has_models))
}

/// Whether a sample is quick enough to be worth running.
pub(super) fn is_affordable(member: &Member, sample: Sample, threads: u32) -> bool {
    member.expected_ns(sample.work(), threads) <= LONGEST_RUN_NS
}

pub(super) fn samples(member: &Member, operation: Operation) -> impl DoubleEndedIterator<Item = Sample> + use<> {
    let is_on_host = member.info.silicon == Silicon::Host;
    // A software adapter computes far more slowly than memory delivers, so cold copies would only take room.
    let operands = if is_on_host && member.kind == FabricKind::Webgpu { Operands::Anywhere } else { Operands::Cold };
    Sample::all(operation, is_on_host, operands)
}

/// Times what the router needs to price a new fabric. A service leaves the slow sizes until it is idle.
pub(crate) fn time_at_start(fleet: &Fleet, member: &Member, fabric: &dyn Fabric) -> Result<(), RunError> {
    let is_quick = fleet.config.calibrate_when_idle || member.kind == FabricKind::Reference;
    for operation in operations(fleet) {
        for &threads in &member.thread_counts {
            let is_known = member.recall(|learned| match is_quick {
                true => learned.costs.covers(operation, threads),
                false => learned.fully_timed.contains(&(operation, threads)),
            });
            if !is_known && !fleet.is_stopping() {
                time_sizes(member, fabric, operation, threads, is_quick)?;
            }
        }
    }
    member.save(fleet);
    Ok(())
}

pub(crate) fn time_sizes(
    member: &Member,
    fabric: &dyn Fabric,
    operation: Operation,
    threads: u32,
    is_quick: bool,
) -> Result<(), RunError> {
    let longest_run_ns = if is_quick { LONGEST_QUICK_RUN_NS } else { LONGEST_RUN_NS };
    fabric.use_threads(threads);
    for (index, sample) in samples(member, operation).enumerate() {
        // One point cannot tell a fixed cost from a cost per unit, so there are always two.
        if index >= 2 && member.expected_ns(sample.work(), threads) > longest_run_ns {
            break;
        }
        match (sample.workload()?.prepare)(fabric, None).and_then(|mut repeat| time_runs(&mut *repeat, fabric, || true))
        {
            Ok(times) => member.learn(|learned| learned.costs.calibrate(sample.work(), threads, &times)),
            Err(RunError::Fabric(FabricError::OutOfMemory(_))) if index >= 2 => break,
            Err(error) => return Err(error),
        }
    }
    if !is_quick {
        member.learn(|learned| learned.fully_timed.insert((operation, threads)));
    }
    Ok(())
}

/// The quickest run of a sample on a fabric that has no member yet.
pub(crate) fn time_alone(fabric: &dyn Fabric, sample: Sample) -> Result<u64, RunError> {
    Ok(time_runs(&mut *(sample.workload()?.prepare)(fabric, None)?, fabric, || true)?[0].busy_ns)
}

/// The three quickest of a few runs, since other load only ever adds time; none if `may_go_on`
/// stops them. A first run is not counted, because it may compile or fault pages in.
pub(super) fn time_runs(
    repeat: &mut dyn Repeat,
    fabric: &dyn Fabric,
    may_go_on: impl Fn() -> bool,
) -> Result<Vec<Time>, RunError> {
    repeat.run()?;
    let mut times: Vec<Time> = Vec::new();
    for runs in 1..=MAX_RUNS_UNDER_LOAD {
        if !may_go_on() {
            return Ok(Vec::new());
        }
        std::thread::sleep(PAUSE);
        let stopwatch = Stopwatch::start(fabric);
        repeat.run()?;
        times.push(stopwatch.read(fabric));
        times.sort_by_key(|time| time.busy_ns);
        // Work on the host that took far longer than its CPU time was waiting for a core.
        let was_starved = fabric.info().silicon == Silicon::Host && times[0].busy_ns > 2 * times[0].cpu_ns + WAKE_NS;
        let total_ns: u64 = times.iter().map(|time| time.busy_ns).sum();
        let enough_ns = if was_starved { 10 * ENOUGH_NS } else { ENOUGH_NS };
        if (runs >= MAX_RUNS && !was_starved) || (runs >= 2 && total_ns >= enough_ns) {
            break;
        }
    }
    let quickest_ns = times[0].busy_ns;
    Ok(times.into_iter().take(3).filter(|time| time.busy_ns <= 2 * quickest_ns).collect())
}
