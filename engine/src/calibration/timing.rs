//! The first half of calibration: how long an operation takes at a size.

use std::sync::atomic::Ordering::SeqCst;

use joulemux_fabrics::{Fabric, FabricError, FabricKind, RunError, Silicon};
use joulemux_scheduler::Operation;

use crate::device::Device;
use crate::health;
use crate::machine::Machine;
use crate::workload::{OperandCopies, SampleSize, time_runs};

/// A size is left out, and extrapolated instead, if one run of it is expected to take longer.
const MAX_RUN_NS: u64 = 100_000_000;
const MAX_QUICK_RUN_NS: u64 = 2_000_000;

/// Which sizes are timed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sizes {
    /// For the reference, which is never chosen, and for a service that has yet to start.
    Quick,
    All,
}

/// The operations that this process may be asked for.
pub(super) fn operations(machine: &Machine) -> impl Iterator<Item = Operation> + use<> {
    let of_models = if machine.serves_models.load(SeqCst) { &SampleSize::MODEL_OPERATIONS[..] } else { &[] };
    SampleSize::TENSOR_OPERATIONS.into_iter().chain(of_models.iter().copied())
}

/// Whether a sample is quick enough to be worth running.
pub(super) fn is_affordable(device: &Device, sample: SampleSize, threads: u32) -> bool {
    device.expected_ns(sample.work(), threads) <= MAX_RUN_NS
}

/// The smallest first.
pub(super) fn samples(device: &Device, operation: Operation) -> impl Iterator<Item = SampleSize> + use<> {
    // A software adapter computes far more slowly than memory delivers, so cold copies would only take room.
    let is_software = device.info.silicon == Silicon::Host && device.kind == FabricKind::Webgpu;
    let copies = if is_software { OperandCopies::One } else { OperandCopies::Cold };
    SampleSize::all(operation, &device.info.silicon, copies)
}

/// Times what the router needs to price a new fabric. A service leaves the slow sizes until it is idle.
pub(crate) fn time_at_start(machine: &Machine, device: &Device, fabric: &dyn Fabric) -> Result<(), RunError> {
    let sizes = first_sizes(machine, device);
    for operation in operations(machine) {
        for &threads in &device.thread_counts {
            let is_known = device.read_costs(|learned| match sizes {
                Sizes::Quick => learned.costs.covers(operation, threads),
                Sizes::All => learned.fully_timed.contains(&(operation, threads)),
            });
            if !is_known && !machine.activity.is_stopping() {
                time_sizes(device, fabric, operation, threads, sizes)?;
            }
        }
    }
    device.save(&machine.state);
    Ok(())
}

/// The same for fabrics that are serving, and the operations that they cannot price. Jobs run between two of those.
pub(crate) fn time_what_is_unknown(machine: &Machine) {
    for device in machine.devices.admitted() {
        let sizes = first_sizes(machine, &device);
        let wanted = operations(machine)
            .flat_map(|operation| device.thread_counts.iter().map(move |&threads| (operation, threads)));
        let mut unknown = wanted
            .filter(|&(operation, threads)| !device.read_costs(|learned| learned.costs.covers(operation, threads)));
        let timed = unknown.try_for_each(|(operation, threads)| {
            device.call(move |worker| time_sizes(&worker.device, &*worker.fabric, operation, threads, sizes))
        });
        if let Err(error) = timed {
            tracing::warn!(fabric = device.id, "it cannot be timed for models: {error}");
            health::note_failure(machine, &device, &error);
        }
        device.save(&machine.state);
    }
}

fn first_sizes(machine: &Machine, device: &Device) -> Sizes {
    if machine.config.calibrate_when_idle || device.kind == FabricKind::Reference { Sizes::Quick } else { Sizes::All }
}

pub(crate) fn time_sizes(
    device: &Device,
    fabric: &dyn Fabric,
    operation: Operation,
    threads: u32,
    sizes: Sizes,
) -> Result<(), RunError> {
    let max_run_ns = if sizes == Sizes::Quick { MAX_QUICK_RUN_NS } else { MAX_RUN_NS };
    fabric.use_threads(threads);
    for (index, sample) in samples(device, operation).enumerate() {
        // One point cannot tell a fixed cost from a cost per unit, so there are always two.
        let is_optional = index >= 2;
        if is_optional && device.expected_ns(sample.work(), threads) > max_run_ns {
            break;
        }
        let prepared = (sample.workload()?.prepare)(fabric, None);
        match prepared.and_then(|mut repeat| time_runs(&mut *repeat, fabric, || true)) {
            Ok(times) => device.update_costs(|learned| learned.costs.calibrate(sample.work(), threads, &times)),
            Err(RunError::Fabric(FabricError::OutOfMemory(_))) if is_optional => break,
            Err(error) => return Err(error),
        }
    }
    if sizes == Sizes::All {
        device.update_costs(|learned| learned.fully_timed.insert((operation, threads)));
    }
    Ok(())
}
