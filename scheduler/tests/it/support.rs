use joulemux_scheduler::{Basis, Method, Offer, Operation, Power, Prediction, Quote, Time, Work};

pub(crate) fn softmax(size: u64) -> Work {
    Work { operation: Operation::Softmax, size }
}

pub(crate) fn time(busy_ns: u64, cpu_ns: u64) -> Time {
    Time { busy_ns, cpu_ns }
}

pub(crate) fn draw(basis: Basis, method: Method, active_mw: u64) -> Power {
    Power { domain: "host".into(), basis, method, active_mw, idle_mw: 1000, uncertainty_percent: 10, calibration: None }
}

/// A well-known cost.
pub(crate) fn way(energy_uj: u64, duration_ms: u64) -> Prediction {
    Prediction { samples: 50, ..Prediction::new(energy_uj, duration_ms * 1000, Method::Calibrated) }
}

pub(crate) fn offer_of(fabric: &str, ways: &[Prediction]) -> Offer {
    Offer::priced(fabric, Quote::new(ways.to_vec()).unwrap(), 0)
}

pub(crate) fn offer(fabric: &str, energy_uj: u64, duration_ms: u64) -> Offer {
    offer_of(fabric, &[way(energy_uj, duration_ms)])
}

pub(crate) fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
