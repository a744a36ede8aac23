//! What one job, and one caller, may ask for.

/// The stated limits of an engine.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Limits {}
