//! Times single runs of a workload.

use std::time::{Duration, Instant};

use joulemux_fabrics::{Fabric, RunError, Silicon};
use joulemux_scheduler::Time;

use super::Repeat;

const MAX_RUNS: usize = 7;
/// Runs of one size stop after this long in all, and at least two runs.
const ENOUGH_NS: u64 = 30_000_000;
/// While other processes hold the cores, up to this many runs wait for a quiet moment.
const MAX_RUNS_UNDER_LOAD: usize = 25;
/// Waking a fabric's threads may take this long on a quiet machine.
const WAKE_NS: u64 = 200_000;
/// A live job finds the fabric's threads asleep, so a timed run should too.
const PAUSE: Duration = Duration::from_micros(300);

/// Reads both of a fabric's clocks.
pub(crate) struct Stopwatch {
    started: Instant,
    cpu_ns: u64,
}

impl Stopwatch {
    pub(crate) fn start(fabric: &dyn Fabric) -> Self {
        Self { cpu_ns: fabric.usage().host_cpu_ns, started: Instant::now() }
    }

    pub(crate) fn read(&self, fabric: &dyn Fabric) -> Time {
        let busy_ns = self.started.elapsed().as_nanos() as u64;
        Time { busy_ns, cpu_ns: fabric.usage().host_cpu_ns.saturating_sub(self.cpu_ns) }
    }
}

/// The three quickest of a few runs, since other load only ever adds time; none if `may_go_on`
/// stops them. A first run is not counted, because it may compile or fault pages in.
pub(crate) fn time_runs(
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
