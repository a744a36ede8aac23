//! The `cuda` fabric.

use crate::{Opener, Unavailable};

pub(crate) fn discover() -> Result<Vec<Opener>, Unavailable> {
    Err(Unavailable { reason: "the cuda fabric is not built yet".into(), fix: "use the cpu fabric".into() })
}
