//! Puts a model's weights on a fabric: for a job, or ahead of any.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use joulemux_protocol::JobError;
use joulemux_scheduler::{Item, Offer, Policy, RoutingContext};

use super::execution::Execution;
use crate::Cancel;
use crate::device::{Device, Eviction};
use crate::machine::Machine;
use crate::models::ServedModel;
use crate::weights::ModelWeights;
use crate::work::{OPEN_ENDED_STEPS, load_work, step_work};

/// How often a job looks whether the models that fill the memory have become idle.
const ROOM_POLL_PERIOD: Duration = Duration::from_millis(20);

/// Returns whether the weights are now on the fabric. The caller must hold them.
pub(super) fn load_for_job(
    execution: &mut Execution<'_>,
    weights: &Arc<ModelWeights>,
    device: &Arc<Device>,
) -> Result<bool, JobError> {
    let machine = execution.machine;
    weights.note_use();
    while !device.has_model(weights.key) {
        if let Some(_room) = machine.model_memory.reserve(&machine.devices, device, weights, Eviction::Allowed) {
            return load(execution, weights, device, Eviction::Allowed);
        }
        execution.check_not_cancelled()?;
        let waiting_since = Instant::now();
        thread::sleep(ROOM_POLL_PERIOD);
        execution.spent.add_wait(waiting_since.elapsed());
    }
    Ok(true)
}

/// Puts the weights where a long generation would run, so that the first job need not wait for them. If there is no
/// room, that is left to the job.
pub(crate) fn preload(machine: &Arc<Machine>, served: &ServedModel, eviction: Eviction) -> Result<(), JobError> {
    let weights = &served.weights;
    let _in_use = weights.hold();
    let policy = Policy { pin: machine.config.default_pin(), ..Policy::default() };
    let steps = [Item::times(step_work(served.shape(), 0, 1), OPEN_ENDED_STEPS.into())];
    let mut execution = Execution::begin(machine, "", Cancel::default());
    loop {
        let holder = machine.devices.admitted().into_iter().find(|device| device.has_model(weights.key));
        let context = RoutingContext { incumbent: holder.map(|device| device.id.clone()), ..RoutingContext::default() };
        let offer = |device: &Device| Some(Offer::priced(&device.id, device.quote(&steps)?, 0));
        let device = execution.router(&policy).place(context, &offer)?.device;
        let Some(_room) = machine.model_memory.reserve(&machine.devices, &device, weights, eviction) else {
            return Ok(());
        };
        if device.has_model(weights.key) || load(&mut execution, weights, &device, eviction)? {
            return Ok(());
        }
    }
}

fn load(
    execution: &mut Execution<'_>,
    weights: &Arc<ModelWeights>,
    device: &Arc<Device>,
    eviction: Eviction,
) -> Result<bool, JobError> {
    let work = load_work(&weights.plan);
    let weights = Arc::clone(weights);
    Ok(execution.run(device, work, move |worker| Ok(worker.load(&weights, eviction)?))?.is_some())
}
