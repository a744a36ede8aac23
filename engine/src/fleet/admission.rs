//! A fabric earns its work by passing the conformance cases. The verdict is kept.

use joulemux_fabrics::conform::{self, Outcome};
use joulemux_fabrics::{Fabric, FabricError, FabricInfo};
use serde::{Deserialize, Serialize};

use crate::state::State;

/// What the conformance cases showed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub(crate) cases: usize,
    /// The cases that differed, required or not.
    pub(crate) differences: Vec<Outcome>,
}

impl Verdict {
    /// Runs the cases. A fault of the device is no verdict, because it may pass.
    pub(crate) fn earn(fabric: &dyn Fabric, state: Option<&State>) -> Result<Self, FabricError> {
        let outcomes = conform::run(fabric)?;
        let cases = outcomes.len();
        let verdict =
            Self { cases, differences: outcomes.into_iter().filter(|outcome| outcome.difference.is_some()).collect() };
        state.inspect(|state| state.put("verdict", &key(fabric.info()), &verdict));
        Ok(verdict)
    }

    pub(super) fn stored_or_earned(fabric: &dyn Fabric, state: &State) -> Result<Self, FabricError> {
        state.get("verdict", &key(fabric.info())).map_or_else(|| Self::earn(fabric, Some(state)), Ok)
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
