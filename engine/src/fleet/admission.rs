//! A fabric earns its work by passing the conformance cases. The verdict is kept.

use joulemux_fabrics::conform::{self, Outcome};
use joulemux_fabrics::{Fabric, FabricError, FabricInfo};
use serde::{Deserialize, Serialize};

use super::timing::time_sample;
use super::workload::Sample;
use crate::state::State;

/// A variant must be this many times quicker than the one before it to go ahead, since a race is noisy.
const VARIANT_HANDICAP: f64 = 1.75;

/// What the conformance cases showed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub(crate) cases: usize,
    /// The cases that differed, required or not.
    pub(crate) differences: Vec<Outcome>,
}

/// The verdict on the variant that a fabric is left in.
pub(crate) struct Admission {
    pub(crate) verdict: Verdict,
    /// Why a variant that would have been preferred is not in use.
    pub(crate) passed_over: Option<String>,
}

/// Leaves the fabric in its quickest variant that passes the cases, or if none does, in its quickest.
/// Stored verdicts are believed unless `afresh`. A fault of the device is no verdict, because it may pass.
pub(crate) fn admit(fabric: &mut dyn Fabric, state: Option<&State>, afresh: bool) -> Result<Admission, FabricError> {
    let mut first_refused: Option<(usize, String, Verdict)> = None;
    for variant in variants_by_speed(fabric, state) {
        fabric.select_variant(variant);
        let stored = state.filter(|_| !afresh).and_then(|state| state.get("verdict", &key(fabric.info())));
        let verdict = stored.map_or_else(|| Verdict::earn(fabric, state), Ok)?;
        if verdict.refusal().is_none() {
            let passed_over =
                first_refused.and_then(|(_, name, verdict)| Some(format!("with {name}, {}", verdict.refusal()?)));
            return Ok(Admission { verdict, passed_over });
        }
        first_refused.get_or_insert((variant, fabric.info().driver.clone(), verdict));
    }
    let (variant, _, verdict) = first_refused.expect("a fabric has a variant");
    fabric.select_variant(variant);
    Ok(Admission { verdict, passed_over: None })
}

/// The variants in the fabric's own order of preference, unless a short race clearly disagrees.
fn variants_by_speed(fabric: &mut dyn Fabric, state: Option<&State>) -> Vec<usize> {
    let (mut order, key) =
        ((0..fabric.variants()).collect::<Vec<_>>(), format!("{} | {}", key(fabric.info()), fabric.variants()));
    if let Some(stored) = state.and_then(|state| state.get("variants", &key)) {
        return stored;
    }
    let mut handicap = 1.0;
    order.sort_by_cached_key(|&variant| {
        fabric.select_variant(variant);
        let times = Sample::RACE.map(|sample| time_sample(fabric, sample).map_or(f64::MAX, |time| time.busy_ns as f64));
        handicap *= VARIANT_HANDICAP;
        ((times[0] * times[1]).sqrt() * handicap) as u64
    });
    state.inspect(|state| state.put("variants", &key, &order));
    order
}

impl Verdict {
    fn earn(fabric: &dyn Fabric, state: Option<&State>) -> Result<Self, FabricError> {
        let outcomes = conform::run(fabric)?;
        let cases = outcomes.len();
        let verdict =
            Self { cases, differences: outcomes.into_iter().filter(|outcome| outcome.difference.is_some()).collect() };
        state.inspect(|state| state.put("verdict", &key(fabric.info()), &verdict));
        Ok(verdict)
    }

    /// Why the fabric is refused, if it is.
    pub(crate) fn refusal(&self) -> Option<String> {
        let first = self.differences.iter().find(|outcome| outcome.refuses())?;
        Some(format!("it failed the conformance case \"{}\": {}", first.name, first.difference.as_ref()?))
    }
}

/// Everything that a verdict or a cost depends on.
pub(super) fn key(FabricInfo { device, driver, kernel_digest, silicon }: &FabricInfo) -> String {
    let (version, corpus) = (env!("CARGO_PKG_VERSION"), conform::corpus_digest());
    format!("{device} | {silicon:?} | {driver} | kernels {kernel_digest} | corpus {corpus} | joulemux {version}")
}
