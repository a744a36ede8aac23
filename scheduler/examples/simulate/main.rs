//! Drives the real cost model and router over simulated machines, and prints the energy that they
//! use beside the best choice in hindsight and each fixed fabric.
//!
//! `cargo run --release -p joulemux-scheduler --example simulate`

mod devices;
mod hindsight;
mod jobs;
mod machines;
mod random;
mod simulation;
#[cfg(test)]
mod tests;

use machines::{Drift, MACHINES, MachineSpec};
use simulation::{Results, Scenario, simulate};

const SEEDS: u64 = 20;

fn run_seeds(machine: &MachineSpec, scenario: impl Fn(Scenario) -> Scenario) -> Vec<Results> {
    (0..SEEDS).map(|seed| simulate(machine, &scenario(Scenario::usual(seed)))).collect()
}

/// The mean and the range, in percent.
fn summary(runs: &[Results], share: impl Fn(&Results) -> f64) -> String {
    let mut percents: Vec<f64> = runs.iter().map(|results| 100.0 * share(results)).collect();
    percents.sort_by(f64::total_cmp);
    let mean = percents.iter().sum::<f64>() / percents.len() as f64;
    format!("{mean:.1}% ({:.1} to {:.1})", percents[0], percents[percents.len() - 1])
}

fn main() {
    let row = |name: &str, cell: &dyn Fn(usize) -> String| {
        println!("| {name} | {} |", (0..MACHINES.len()).map(cell).collect::<Vec<_>>().join(" | "));
    };
    println!("SIMULATED, not measured: the mean and range over {SEEDS} seeds of {} jobs.\n", Scenario::usual(0).jobs);
    row("Simulated", &|machine| MACHINES[machine].name.into());
    row("---", &|_| "---".into());

    let usual = MACHINES.each_ref().map(|machine| run_seeds(machine, |usual| usual));
    for id in ["cpu", "cuda:0", "webgpu:0"] {
        row(&format!("Saved over always `{id}`"), &|machine| {
            let device = MACHINES[machine].devices.iter().position(|device| device.id == id);
            device.map_or(String::new(), |device| {
                summary(&usual[machine], |run| 1.0 - run.router_uj / run.fixed_uj[device])
            })
        });
    }
    row("Spent on exploration and cross-checks", &|machine| summary(&usual[machine], Results::overhead));
    row("Above the best in hindsight", &|machine| summary(&usual[machine], Results::regret));

    let variant = |name: &str, scenario: fn(Scenario) -> Scenario| {
        row(name, &|machine| summary(&run_seeds(&MACHINES[machine], scenario), Results::regret));
    };
    variant("The same, without learning", |usual| Scenario { learns: false, ..usual });
    variant("The same, over a third as many jobs", |usual| Scenario { jobs: usual.jobs / 3, ..usual });
    variant("The same, under severe drift", |usual| Scenario { drift: Drift::Severe, ..usual });
    variant("The same, under severe drift without learning", |usual| Scenario {
        drift: Drift::Severe,
        learns: false,
        ..usual
    });
}
