use joulemux_scheduler::{Basis, Method, Offer, Operation, Power, Prediction, Quote, Time, Work};

pub(crate) fn softmax(size: u64) -> Work {
    Work { operation: Operation::Softmax, size }
}

pub(crate) fn time(busy_ns: u64, cpu_ns: u64) -> Time {
    Time { busy_ns, cpu_ns }
}

pub(crate) fn power(basis: Basis, method: Method, active_mw: u64) -> Power {
    Power { domain: "host".into(), basis, method, active_mw, idle_mw: 1000, uncertainty_percent: 10, calibration: None }
}

/// A well-known cost.
pub(crate) fn prediction(energy_uj: u64, duration_ms: u64) -> Prediction {
    Prediction { samples: 50, ..Prediction::new(energy_uj, duration_ms * 1000, Method::Calibrated) }
}

pub(crate) fn offer_of(fabric: &str, predictions: &[Prediction]) -> Offer {
    Offer::priced(fabric, Quote::new(predictions.to_vec()).unwrap(), 0)
}

pub(crate) fn offer(fabric: &str, energy_uj: u64, duration_ms: u64) -> Offer {
    offer_of(fabric, &[prediction(energy_uj, duration_ms)])
}
