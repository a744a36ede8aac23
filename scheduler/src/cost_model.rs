//! From a fabric's costs and a list of work to a prediction for each thread count.

use serde::{Deserialize, Serialize};

use crate::energy::{MAX_FIGURE, capped_sum};
use crate::{Basis, Costs, Method, Operation, Power, Prediction, Work};

/// No time is given a larger error than this share of itself.
const MAX_TIME_ERROR: f64 = 10.0;

/// Some work, and how many times it is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "described above")]
pub struct Item {
    pub work: Work,
    pub count: u64,
}

impl Item {
    /// `count` runs of `work`. With a count of 0 the item is ignored.
    pub fn times(work: Work, count: u64) -> Self {
        Self { work, count }
    }
}

/// All that sets one fabric's prices.
#[derive(Clone, Copy, Debug)]
pub struct CostModel<'a> {
    /// Its times, and the powers that were measured on it.
    pub costs: &'a Costs,
    /// The power of one of the host's cores. All fabrics share it until they have their own, so that
    /// none looks cheap for being unmeasured.
    pub host: &'a Power,
    /// A GPU's rated power, which stands in until one is measured. `None` if the fabric runs on the host.
    pub device: Option<&'a Power>,
    /// The thread counts on offer.
    pub threads: &'a [u32],
}

impl<'a> CostModel<'a> {
    /// The powers that work is charged at. A GPU pays for its own time, and then for the host's.
    pub fn draws(&self, work: Work, threads: u32) -> impl Iterator<Item = &'a Power> + use<'a> {
        self.powers_with(self.costs.draw(work, threads))
    }

    fn powers_with(&self, measured: Option<&'a Power>) -> impl Iterator<Item = &'a Power> + use<'a> {
        let (own, host) = match self.device {
            Some(rated) => (measured.unwrap_or(rated), Some(self.host)),
            None => (measured.unwrap_or(self.host), None),
        };
        std::iter::once(own).chain(host)
    }

    /// The price of all the items. There is none if one's time or power is unknown.
    pub fn quote(&self, items: &[Item]) -> Option<Quote> {
        let mut predictions = Vec::with_capacity(self.threads.len());
        for &threads in self.threads {
            let mut sum: Option<Prediction> = None;
            for item in items.iter().filter(|item| item.count > 0) {
                let part = self.predict(item, threads)?;
                sum = Some(match sum {
                    Some(sum) => sum.plus(&part),
                    None => part,
                });
            }
            predictions.push(Prediction { threads, ..sum.unwrap_or(Prediction::new(0, 0, Method::Calibrated)) });
        }
        Quote::new(predictions)
    }

    fn predict(&self, &Item { work, count }: &Item, threads: u32) -> Option<Prediction> {
        let expected = self.costs.estimate(work, threads)?;
        let mut time = expected.time().times(count);
        // A coarse CPU clock can miss a short run altogether.
        if time.cpu_ns == 0 && self.device.is_none() {
            time.cpu_ns = time.busy_ns;
        }
        let measured = self.costs.nearest_power(work, threads);
        let mut sum = Prediction {
            samples: expected.samples,
            borrowed_power: self.device.is_none() && !measured.is_some_and(|(_, at_threads)| at_threads),
            ..Prediction::new(0, time.busy_ns.div_ceil(1000).min(MAX_FIGURE), Method::Calibrated)
        };
        let mut power_error_uj = 0.0;
        let mut time_error_uj = 0.0;
        for power in self.powers_with(measured.map(|(power, _)| power)) {
            if power.active_mw == 0 {
                return None;
            }
            let charge = power.charge(power.time_ns(time));
            let clock = expected.clocks[usize::from(power.basis == Basis::CpuTime)];
            power_error_uj += charge.uncertainty_uj as f64;
            time_error_uj += charge.above_idle_uj as f64 * clock.error.min(MAX_TIME_ERROR);
            sum.energy_uj = capped_sum(sum.energy_uj, charge.above_idle_uj);
            sum.method = sum.method.max(power.method);
        }
        // Time and power err independently.
        let error_uj: f64 = (power_error_uj * power_error_uj + time_error_uj * time_error_uj).sqrt();
        sum.uncertainty_uj = (error_uj as u64).clamp(1, MAX_FIGURE);
        sum.time_error_percent = (100.0 * time_error_uj / sum.energy_uj as f64 + 0.5) as u32;
        sum.borrowed_power &= sum.method != Method::Estimated;
        if work.operation == Operation::LoadWeights {
            sum.load_uj = sum.energy_uj;
        }
        Some(sum)
    }
}

/// What some work costs on one fabric, at each thread count that it offers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quote(pub(crate) Vec<Prediction>);

impl Quote {
    /// A quote needs at least one prediction.
    pub fn new(predictions: Vec<Prediction>) -> Option<Self> {
        if predictions.is_empty() { None } else { Some(Self(predictions)) }
    }

    /// Adds work that the job needs on another fabric, which does it with all its threads.
    pub fn plus(self, elsewhere: &Self) -> Self {
        Self(self.0.into_iter().map(|prediction| prediction.plus(elsewhere.with_all_threads())).collect())
    }

    /// The prediction at the largest thread count.
    pub fn with_all_threads(&self) -> &Prediction {
        self.0.iter().max_by_key(|prediction| prediction.threads).expect("a quote is never empty")
    }
}

impl From<Prediction> for Quote {
    fn from(prediction: Prediction) -> Self {
        Self(vec![prediction])
    }
}
