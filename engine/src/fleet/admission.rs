//! A fabric earns its work by passing the conformance cases. The verdict is kept.

use joulemux_fabrics::conform::{self, Outcome};
use joulemux_fabrics::{Fabric, FabricError, FabricInfo, RunError};
use serde::{Deserialize, Serialize};

use super::worker::guarded;
use crate::calibration::{Sample, time_alone};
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

/// Leaves the fabric in its first variant that passes the cases, or if none does, in its first.
/// Stored verdicts are believed unless `afresh`. A fault is no verdict, because it may pass.
pub(crate) fn admit(fabric: &mut dyn Fabric, state: Option<&State>, afresh: bool) -> Result<Admission, RunError> {
    let (mut first_failure, mut passed_over) = (None, None);
    for variant in variants_by_speed(fabric, state) {
        fabric.select_variant(variant);
        let stored = state.filter(|_| !afresh).and_then(|state| state.get("verdict", &key(fabric.info())));
        let verdict = stored.map_or_else(|| guarded(|| Ok(Verdict::earn(fabric, state)?)), Ok);
        let Some(cause) = verdict.as_ref().map_or_else(|error| Some(error.to_string()), Verdict::refusal) else {
            return verdict.map(|verdict| Admission { verdict, passed_over });
        };
        passed_over.get_or_insert(format!("with {}, {cause}", fabric.info().driver));
        first_failure.get_or_insert((variant, verdict));
    }
    let (variant, verdict) = first_failure.expect("a fabric has a variant");
    fabric.select_variant(variant);
    verdict.map(|verdict| Admission { verdict, passed_over: None })
}

/// The variants in the fabric's own order of preference, unless a short race clearly disagrees.
fn variants_by_speed(fabric: &mut dyn Fabric, state: Option<&State>) -> Vec<usize> {
    let (mut order, key) = ((0..fabric.variants()).collect::<Vec<_>>(), race_key(fabric));
    if let Some(stored) = state.and_then(|state| state.get("variants", &key)) {
        return stored;
    }
    let mut handicap = 1.0;
    order.sort_by_cached_key(|&variant| {
        fabric.select_variant(variant);
        let times = Sample::RACE
            .map(|sample| guarded(|| time_alone(fabric, sample)).map_or(f64::MAX, |time_ns| time_ns as f64));
        handicap *= VARIANT_HANDICAP;
        ((times[0] * times[1]).sqrt() * handicap) as u64
    });
    state.inspect(|state| state.put("variants", &key, &order));
    order
}

fn race_key(fabric: &dyn Fabric) -> String {
    format!("{} | {} variants", key(fabric.info()), fabric.variants())
}

impl Verdict {
    pub(super) fn earn(fabric: &dyn Fabric, state: Option<&State>) -> Result<Self, FabricError> {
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use joulemux_fabrics::{Decoder, FabricKind, Kernel, Options, Usage, discover};
    use joulemux_kernels::Matrix;
    use joulemux_kernels::decode::Plan;

    use super::*;

    /// The reference, with a fault in each variant that is named for one.
    struct Variants {
        reference: Box<dyn Fabric>,
        names: &'static [&'static str],
        info: FabricInfo,
    }

    impl Variants {
        fn dawdle_if_slow(&self) {
            if self.info.driver == "slow" {
                std::thread::sleep(Duration::from_secs(1));
            }
        }
    }

    impl Fabric for Variants {
        fn info(&self) -> &FabricInfo {
            &self.info
        }
        fn usage(&self) -> Usage {
            self.reference.usage()
        }
        fn variants(&self) -> usize {
            self.names.len()
        }
        fn select_variant(&mut self, variant: usize) {
            self.info.driver = self.names[variant].into();
        }
        fn gemm_i8(&self, b: Matrix<'_, i8>) -> Result<Box<dyn Kernel<i8, i32>>, FabricError> {
            self.dawdle_if_slow();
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

    fn admit_among(names: &'static [&'static str], order: Option<[usize; 2]>) -> (String, Admission) {
        let reference = discover(FabricKind::Reference, &Options::default()).unwrap().remove(0)().unwrap();
        let silicon = joulemux_fabrics::Silicon::Gpu { integrated: false, uuid: None, pci_address: None };
        let mut fabric = Variants { info: FabricInfo { silicon, ..reference.info().clone() }, reference, names };
        let folder = tempfile::tempdir().unwrap();
        let state = State::open(folder.path()).unwrap();
        order.inspect(|order| state.put("variants", &race_key(&fabric), order));
        let admission = admit(&mut fabric, Some(&state), false).unwrap();
        (fabric.info.driver, admission)
    }

    #[test]
    fn a_variant_that_fails_a_case_is_never_used() {
        let (chosen, admission) = admit_among(&["wrong", "sound"], Some([0, 1]));
        assert_eq!((&*chosen, admission.verdict.refusal()), ("sound", None));
        assert!(admission.passed_over.unwrap().starts_with("with wrong, it failed the conformance case \"softmax"));
        assert_eq!(admit_among(&["panicking", "sound"], Some([0, 1])).0, "sound");
        assert!(admit_among(&["wrong", "wrong"], Some([0, 1])).1.verdict.refusal().is_some());
    }

    #[test]
    fn a_far_slower_first_choice_loses_the_race() {
        assert_eq!(admit_among(&["slow", "sound"], None).0, "sound");
    }
}
