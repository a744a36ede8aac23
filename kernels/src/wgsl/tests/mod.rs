//! What can be checked without a device.

mod jobs;
mod rules;
mod tint;

use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

use super::{KernelSet, Shader};

fn every_shader() -> impl Iterator<Item = (KernelSet, Shader)> {
    KernelSet::ALL.into_iter().flat_map(|set| Shader::ALL.map(|shader| (set, shader)))
}

/// Validates with no optional capability, so 64-bit integers, subgroups and immediates are errors.
fn compile(source: &str) -> (naga::Module, ModuleInfo) {
    let module =
        naga::front::wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::empty()).validate(&module);
    let info = info.unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    (module, info)
}
