//! Opens the fabrics under test.

use std::num::NonZeroUsize;

use joulemux_fabrics::{Fabric, FabricKind, Options, discover};
use joulemux_kernels::conformance::first_difference;
use joulemux_kernels::cpu::Isa;
pub(crate) use joulemux_testing::skip;

pub(crate) fn open(kind: FabricKind, options: &Options) -> Vec<Box<dyn Fabric>> {
    match discover(kind, options).and_then(|openers| openers.into_iter().map(|open| open()).collect()) {
        Ok(fabrics) => fabrics,
        Err(unavailable) => {
            skip(&kind.to_string(), &unavailable.reason);
            Vec::new()
        }
    }
}

pub(crate) fn reference() -> Box<dyn Fabric> {
    open(FabricKind::Reference, &Options::default()).remove(0)
}

/// Every device of a kind; for the CPU, every instruction set here, not only the best.
pub(crate) fn variants(kind: FabricKind) -> Vec<Box<dyn Fabric>> {
    match kind {
        FabricKind::Cpu => Isa::available().into_iter().flat_map(|isa| cpu(isa, 3)).collect(),
        // A driver that its own cases refuse is never given work, so nothing more is asked of it.
        _ => open(kind, &Options::default()).into_iter().filter(|fabric| usable(kind, &**fabric)).collect(),
    }
}

fn usable(kind: FabricKind, fabric: &dyn Fabric) -> bool {
    let Some(outcome) = fabric.own_cases().unwrap().into_iter().find(|outcome| outcome.refuses()) else { return true };
    skip(&kind.to_string(), format!("the driver is refused: {outcome:?}"));
    false
}

pub(crate) fn cpu(isa: Isa, threads: usize) -> Vec<Box<dyn Fabric>> {
    open(FabricKind::Cpu, &Options { isa: Some(isa), threads: NonZeroUsize::new(threads), ..Options::default() })
}

#[track_caller]
pub(crate) fn assert_same_bytes(fabric: &dyn Fabric, expected: &[u8], actual: &[u8]) {
    assert_eq!(first_difference(expected, actual), None, "on {:?}", fabric.info());
}

/// Makes a module with one test for each kind of fabric, which calls `$check` with each variant.
macro_rules! on_every_fabric {
    ($check:ident) => {
        mod $check {
            fn on(kind: joulemux_fabrics::FabricKind) {
                for fabric in crate::support::variants(kind).iter() {
                    super::$check(&**fabric);
                }
            }
            #[test]
            fn cpu() {
                on(joulemux_fabrics::FabricKind::Cpu);
            }
            #[test]
            fn cuda() {
                on(joulemux_fabrics::FabricKind::Cuda);
            }
            #[test]
            fn webgpu() {
                on(joulemux_fabrics::FabricKind::Webgpu);
            }
        }
    };
}
pub(crate) use on_every_fabric;
