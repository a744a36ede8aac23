//! The time of one whole decision over five fabrics: pricing, routing and dropping the record.
//!
//! `cargo bench -p joulemux-scheduler`

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use joulemux_scheduler::Operation::{Decode, GemmF32, GemmI8, LoadWeights, MoveKv, Prefill, Softmax};
use joulemux_scheduler::{
    Basis, Chance, CostModel, Costs, Item, Later, Method, Offer, Policy, Power, RoutingContext, Time, Work, route,
};

const TARGET_NS: u128 = 20_000;
const DECISIONS: u64 = 10_000;
const FABRICS: [(&str, &[u32]); 5] =
    [("reference", &[1]), ("cpu", &[16, 8, 4, 1]), ("cuda:0", &[1]), ("cuda:1", &[1]), ("webgpu:0", &[1])];

fn power(basis: Basis, active_mw: u64) -> Power {
    let domain = "domain".into();
    let method = Method::Calibrated;
    Power { domain, basis, method, active_mw, idle_mw: 1000, uncertainty_percent: 6, calibration: None }
}

/// The costs of a service that has run for long: every size class has a time, and some a power.
fn learned(threads: &[u32], power: &Power, units_per_ns: u64) -> Costs {
    let mut costs = Costs::default();
    for operation in [GemmI8, GemmF32, Softmax, Prefill, Decode, LoadWeights, MoveKv] {
        for (&threads, class) in threads.iter().flat_map(|threads| (8..72).map(move |class| (threads, class))) {
            let work = Work { operation, size: (2 + class % 2) << (class / 2) };
            let cpu_ns = 5000 + work.size / units_per_ns;
            costs.calibrate(work, threads, &[Time { busy_ns: cpu_ns / u64::from(threads), cpu_ns }; 5]);
            if class % 8 == 0 {
                costs.set_draw(work, threads, power.clone());
            }
        }
    }
    costs
}

fn gemm(id: &str, cost_model: &CostModel<'_>, index: u64) -> Option<Offer> {
    let work = Work { operation: GemmI8, size: (1000 + index) << (index % 24) };
    Some(Offer::priced(id, cost_model.quote(&[Item::times(work, 1)])?, 0))
}

/// A generation's first decision is the largest, since it weighs a move between each pair of fabrics.
fn generation(id: &str, cost_model: &CostModel<'_>, index: u64) -> Option<Offer> {
    let item = |operation, size, count| Item::times(Work { operation, size }, count);
    let weights = 135_000_000;
    let rows = 2 + index % 100;
    let load = item(LoadWeights, weights, u64::from(id != "cpu"));
    let kv = item(MoveKv, 10_000 * (256 + rows), 1);
    let prefill = cost_model.quote(&[load, item(Prefill, 128 * weights, 2), item(Prefill, rows * weights, 1)])?;
    let steps = cost_model.quote(&[item(Decode, weights, 100)])?;
    let later = Later { steps, leave: cost_model.quote(&[kv])?, arrive: cost_model.quote(&[load, kv])? };
    Some(Offer { later: Some(later), ..Offer::priced(id, prefill, 0) })
}

fn main() -> ExitCode {
    let host = power(Basis::CpuTime, 5000);
    let gpu = power(Basis::BusyTime, 150_000);
    let device = |id: &str| if id.contains(':') { Some(&gpu) } else { None };
    let costs = FABRICS.map(|(id, threads)| learned(threads, device(id).unwrap_or(&host), 100 << (id.len() % 9)));
    let policy = Policy::default();
    let mut is_in_time = true;

    type Pricing = fn(&str, &CostModel<'_>, u64) -> Option<Offer>;
    for (name, price) in [("GEMM", gemm as Pricing), ("generation", generation)] {
        let time_ns = |index: u64| {
            let started = Instant::now();
            let offers = FABRICS.iter().zip(&costs).map(|(&(id, threads), costs)| {
                price(id, &CostModel { costs, host: &host, device: device(id), threads }, index)
                    .expect("it is calibrated")
            });
            let chance = Some(Chance { draw: (index as u32).wrapping_mul(0x9e37_79b9), allowance_uj: 1 << 30 });
            black_box(
                route(offers.collect(), &policy, RoutingContext { chance, ..RoutingContext::default() })
                    .expect("a route"),
            );
            started.elapsed().as_nanos()
        };
        let mut times_ns: Vec<u128> = (0..DECISIONS).map(time_ns).collect();
        times_ns.sort_unstable();
        let [median_ns, p99_ns] = [50, 99].map(|percent| times_ns[times_ns.len() * percent / 100]);
        println!("{name}: median {median_ns} ns, 99th percentile {p99_ns} ns (target: a median under {TARGET_NS} ns)");
        is_in_time &= median_ns < TARGET_NS;
    }
    // `cargo test --benches` runs this too, without optimisation.
    if is_in_time || cfg!(debug_assertions) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
