//! Gathers the offers of this machine's fabrics for one decision, and applies the routing rule.

use std::sync::{Arc, Mutex};

use joulemux_protocol::{ErrorCode, FabricFailure, JobError};
use joulemux_scheduler::{Decision, ExplorationBudget, Offer, Policy, RoutingContext, names, route};

use crate::device::{Device, DevicePool, DeviceStatus};
use crate::random_bytes;

/// A decision, and the fabric that it picked.
#[derive(Clone)]
pub(super) struct Placement {
    pub(super) decision: Decision,
    pub(super) device: Arc<Device>,
}

/// What a fabric asks for the work, unless it has not been timed for it.
pub(super) type MakeOffer<'a> = &'a dyn Fn(&Device) -> Option<Offer>;

pub(super) struct Router<'a> {
    pub(super) devices: &'a DevicePool,
    pub(super) policy: &'a Policy,
    /// These fabrics are out of the running.
    pub(super) failures: &'a [FabricFailure],
}

/// Only a job's first decision may explore.
pub(crate) fn first_context(budget: &Mutex<ExplorationBudget>) -> Result<RoutingContext, JobError> {
    let draw = u32::from_le_bytes(random_bytes()?);
    Ok(RoutingContext { chance: Some(budget.lock().unwrap().chance(draw)), ..RoutingContext::default() })
}

impl Router<'_> {
    pub(super) fn place(&self, context: RoutingContext, offer: MakeOffer<'_>) -> Result<Placement, JobError> {
        let (decision, device) = self.decide(context, &[], offer)?;
        Ok(Placement { decision, device: device.expect("only an open fabric is priced") })
    }

    /// The same, with offers from outside too. If one of those wins, there is no device.
    pub(super) fn decide(
        &self,
        context: RoutingContext,
        outside: &[Offer],
        offer: MakeOffer<'_>,
    ) -> Result<(Decision, Option<Arc<Device>>), JobError> {
        let decide_among = |statuses: Vec<DeviceStatus>| -> Result<_, JobError> {
            let own = statuses.iter().map(|entry| self.offer_of(entry, offer));
            let decision = route(own.chain(outside.iter().cloned()).collect(), self.policy, context.clone())?;
            let winner = statuses.into_iter().find(|entry| entry.id == decision.fabric);
            Ok((decision, winner.and_then(|entry| entry.device)))
        };
        if let Some(pin) = context.pin.as_ref().or(self.policy.pin.as_ref()) {
            let is_pinned = |entry: &DeviceStatus| self.policy.names(pin, &entry.id) || names(&entry.id, pin);
            return decide_among(self.devices.wait_for(is_pinned));
        }
        // A job does not wait for a GPU's first tests, unless nothing else may run it.
        match decide_among(self.devices.wait_for(DeviceStatus::is_host)) {
            Err(error) if error.code == ErrorCode::FabricUnavailable => decide_among(self.devices.wait_for_all()),
            decided => decided,
        }
    }

    /// A decision that was made earlier, if its fabric can still act on it.
    pub(super) fn follow(&self, decision: &Decision) -> Option<Placement> {
        let device = self.admitted(&decision.fabric)?;
        device.thread_counts.contains(&decision.threads).then(|| Placement { decision: decision.clone(), device })
    }

    /// The fabric that `name` stands for, if it is admitted.
    pub(super) fn admitted(&self, name: &str) -> Option<Arc<Device>> {
        self.devices.admitted().into_iter().find(|device| self.policy.names(name, &device.id))
    }

    fn offer_of(&self, entry: &DeviceStatus, offer: MakeOffer<'_>) -> Offer {
        if let Some(failure) = self.failures.iter().find(|failure| failure.fabric == entry.id) {
            return Offer::unusable(&entry.id, format!("it failed this job: {}", failure.error));
        }
        let Some(device) = entry.admitted() else {
            return Offer::unusable(&entry.id, entry.reason.clone().unwrap_or_default());
        };
        offer(device).unwrap_or_else(|| Offer::unusable(&entry.id, "it is not calibrated for this".into()))
    }
}

pub(super) fn has_failed(failures: &[FabricFailure], device: &Device) -> bool {
    failures.iter().any(|failure| failure.fabric == device.id)
}
