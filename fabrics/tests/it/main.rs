//! Every fabric on this machine, against the corpus and the reference.

mod arithmetic_1;
mod corpus;
#[cfg(feature = "cuda")]
mod cuda;
mod known_answers;
mod properties;
mod resources;
mod support;
#[cfg(feature = "webgpu")]
mod webgpu;
mod windows;
