//! A fabric earns its work by passing the conformance cases. The verdict is kept.

use joulemux_fabrics::conform::{self, CaseOutcome};
use joulemux_fabrics::{Fabric, FabricError, RunError};
use serde::{Deserialize, Serialize};

use crate::device::{catch_panic, fabric_key};
use crate::state::StateStore;
use crate::workload::{SampleSize, time_runs};

/// A variant must be this many times quicker than the one before it to go ahead, since a race is noisy.
const VARIANT_HANDICAP: f64 = 1.75;

/// What the conformance cases showed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ConformanceVerdict {
    pub(crate) cases: usize,
    /// The cases that differed, required or not.
    pub(crate) differences: Vec<CaseOutcome>,
}

/// The verdict on the variant that a fabric is left in.
pub(crate) struct Admission {
    pub(crate) verdict: ConformanceVerdict,
    /// Why a variant that would have been preferred is not in use.
    pub(crate) passed_over: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StoredVerdicts {
    Believed,
    Replaced,
}

/// Leaves the fabric in its first variant that passes the cases, or if none does, in its first.
pub(crate) fn admit(
    fabric: &mut dyn Fabric,
    state: Option<&StateStore>,
    stored: StoredVerdicts,
) -> Result<Admission, RunError> {
    let mut first_failure = None;
    let mut passed_over = None;
    for variant in variants_by_speed(fabric, state) {
        fabric.select_variant(variant);
        let verdict = verdict_on(fabric, state, stored);
        let cause = match &verdict {
            Ok(verdict) => verdict.refusal(),
            Err(error) => Some(error.to_string()),
        };
        let Some(cause) = cause else { return Ok(Admission { verdict: verdict?, passed_over }) };
        passed_over.get_or_insert(format!("with {}, {cause}", fabric.info().driver));
        first_failure.get_or_insert((variant, verdict));
    }
    let (variant, verdict) = first_failure.expect("a fabric has a variant");
    fabric.select_variant(variant);
    Ok(Admission { verdict: verdict?, passed_over: None })
}

/// A fault is no verdict, and is not stored, because it may pass.
fn verdict_on(
    fabric: &dyn Fabric,
    state: Option<&StateStore>,
    stored: StoredVerdicts,
) -> Result<ConformanceVerdict, RunError> {
    let key = fabric_key(fabric.info());
    if stored == StoredVerdicts::Believed
        && let Some(verdict) = state.and_then(|state| state.get("verdict", &key))
    {
        return Ok(verdict);
    }
    let verdict = catch_panic(|| Ok(ConformanceVerdict::run(fabric)?))?;
    if let Some(state) = state {
        state.put("verdict", &key, &verdict);
    }
    Ok(verdict)
}

fn variants_by_speed(fabric: &mut dyn Fabric, state: Option<&StateStore>) -> Vec<usize> {
    if !fabric.variants_need_timing() {
        return (0..fabric.variants()).collect();
    }
    let key = race_key(fabric);
    if let Some(stored) = state.and_then(|state| state.get("variants", &key)) {
        return stored;
    }
    let order = order_by_speed(fabric.variants(), |variant| {
        fabric.select_variant(variant);
        let [gemm_ns, step_ns] = SampleSize::RACE.map(|sample| quickest_run_ns(fabric, sample));
        (gemm_ns * step_ns).sqrt()
    });
    if let Some(state) = state {
        state.put("variants", &key, &order);
    }
    order
}

/// The variants in the fabric's own order of preference, unless their times clearly disagree. One alone is not timed.
fn order_by_speed(count: usize, mut time_ns: impl FnMut(usize) -> f64) -> Vec<usize> {
    let mut order: Vec<usize> = (0..count).collect();
    order.sort_by_cached_key(|&variant| (time_ns(variant) * VARIANT_HANDICAP.powi(variant as i32 + 1)) as u64);
    order
}

/// A variant that fails comes last.
fn quickest_run_ns(fabric: &dyn Fabric, sample: SampleSize) -> f64 {
    let times = catch_panic(|| time_runs(&mut *(sample.workload()?.prepare)(fabric, None)?, fabric, || true));
    times.map_or(f64::MAX, |times| times[0].busy_ns as f64)
}

fn race_key(fabric: &dyn Fabric) -> String {
    format!("{} | {} variants", fabric_key(fabric.info()), fabric.variants())
}

impl ConformanceVerdict {
    /// Runs the cases.
    pub(crate) fn run(fabric: &dyn Fabric) -> Result<Self, FabricError> {
        let mut outcomes = conform::run(fabric)?;
        let cases = outcomes.len();
        outcomes.retain(|outcome| outcome.difference.is_some());
        Ok(Self { cases, differences: outcomes })
    }

    /// Why the fabric is refused, if it is.
    pub(crate) fn refusal(&self) -> Option<String> {
        let first = self.differences.iter().find(|outcome| outcome.refuses())?;
        Some(format!("it failed the conformance case \"{}\": {}", first.name, first.difference.as_ref()?))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use joulemux_fabrics::{Decoder, FabricInfo, FabricKind, FabricUsage, Kernel, Options, discover};
    use joulemux_kernels::Matrix;
    use joulemux_kernels::decode::Plan;

    use super::*;

    /// The reference, with a fault in each variant that is named for one.
    struct Variants {
        reference: Box<dyn Fabric>,
        names: &'static [&'static str],
        info: FabricInfo,
    }

    impl Fabric for Variants {
        fn info(&self) -> &FabricInfo {
            &self.info
        }
        fn usage(&self) -> FabricUsage {
            self.reference.usage()
        }
        fn variants(&self) -> usize {
            self.names.len()
        }
        fn select_variant(&mut self, variant: usize) {
            self.info.driver = self.names[variant].into();
        }
        fn gemm_i8(&self, b: Matrix<'_, i8>) -> Result<Box<dyn Kernel<i8, i32>>, FabricError> {
            self.reference.gemm_i8(b)
        }
        fn gemm_f32(&self, b: Matrix<'_, f32>) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
            self.reference.gemm_f32(b)
        }
        fn softmax(&self, cols: usize) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
            assert_ne!(self.info.driver, "panicking");
            self.reference.softmax(if self.info.driver == "wrong" { 1 } else { cols })
        }
        fn decoder(&self, plan: &Arc<Plan>) -> Result<Box<dyn Decoder>, FabricError> {
            self.reference.decoder(plan)
        }
    }

    fn admit_among(names: &'static [&'static str], order: [usize; 2]) -> (String, Admission) {
        let reference = discover(FabricKind::Reference, &Options::default()).unwrap().remove(0)().unwrap();
        let silicon = joulemux_fabrics::Silicon::Gpu { integrated: false, uuid: None, pci_address: None };
        let mut fabric = Variants { info: FabricInfo { silicon, ..reference.info().clone() }, reference, names };
        let folder = tempfile::tempdir().unwrap();
        let state = StateStore::open(folder.path()).unwrap();
        state.put("variants", &race_key(&fabric), &order);
        let admission = admit(&mut fabric, Some(&state), StoredVerdicts::Believed).unwrap();
        (fabric.info.driver, admission)
    }

    #[test]
    fn a_variant_that_fails_a_case_is_never_used() {
        let (chosen, admission) = admit_among(&["wrong", "sound"], [0, 1]);
        assert_eq!((&*chosen, admission.verdict.refusal()), ("sound", None));
        assert!(admission.passed_over.unwrap().starts_with("with wrong, it failed the conformance case \"softmax"));
        assert_eq!(admit_among(&["panicking", "sound"], [0, 1]).0, "sound");
        assert!(admit_among(&["wrong", "wrong"], [0, 1]).1.verdict.refusal().is_some());
    }

    #[test]
    fn a_far_slower_first_choice_loses_the_race() {
        let order = |times_ns: &[f64]| order_by_speed(times_ns.len(), |variant| times_ns[variant]);
        assert_eq!(order(&[1800.0, 1000.0]), [1, 0]);
        assert_eq!(order(&[1700.0, 1000.0]), [0, 1], "a small lead may be noise");
        assert_eq!(order(&[f64::MAX, 1000.0, 900.0]), [1, 2, 0], "one that fails comes last");
    }
}
