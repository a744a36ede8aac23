//! The share of the host's memory that models' weights may take, on all the fabrics that compute from it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use joulemux_fabrics::Silicon;

use super::{Device, DevicePool};
use crate::weights::{ModelKey, ModelWeights};

/// Whether idle models give way to one that is being put on a fabric.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Eviction {
    Allowed,
    Forbidden,
}

/// A fabric's id and a model.
type Placement = (String, ModelKey);

pub(crate) struct ModelMemory {
    limit_bytes: u64,
    /// The weights that have room and are on their way, with their sizes.
    arriving: Mutex<Vec<(Placement, u64)>>,
}

/// Room for some weights, until they are on their fabric.
pub(crate) struct Room<'a> {
    memory: &'a ModelMemory,
    placement: Placement,
}

impl ModelMemory {
    pub(crate) fn new(limit_bytes: u64) -> Self {
        Self { limit_bytes, arriving: Mutex::default() }
    }

    /// `None` if the room is taken by models that cannot give way. The caller must hold the weights.
    pub(crate) fn reserve(
        &self,
        pool: &DevicePool,
        device: &Device,
        weights: &ModelWeights,
        eviction: Eviction,
    ) -> Option<Room<'_>> {
        let placement = (device.id.clone(), weights.key);
        let size_bytes = if uses_host_memory(device) { weights.plan.weight_bytes() } else { 0 };
        let mut arriving = self.arriving.lock().unwrap();
        let mut sizes: BTreeMap<Placement, u64> = arriving.iter().filter(|(_, bytes)| *bytes > 0).cloned().collect();
        let mut idle = Vec::new();
        for holder in pool.opened().into_iter().filter(|holder| uses_host_memory(holder)) {
            for held in holder.models() {
                sizes.insert((holder.id.clone(), held.key), held.plan.weight_bytes());
                if held.is_idle() && eviction == Eviction::Allowed {
                    idle.push((Arc::clone(&holder), held));
                }
            }
        }
        if size_bytes > 0 && !sizes.contains_key(&placement) {
            let excess_bytes = (sizes.values().sum::<u64>() + size_bytes).saturating_sub(self.limit_bytes);
            // Two jobs that each waited for a second copy of their model would wait for each other.
            let may_exceed = eviction == Eviction::Allowed && sizes.keys().any(|(_, key)| *key == weights.key);
            let idle_bytes: u64 = idle.iter().map(|(_, held)| held.plan.weight_bytes()).sum();
            let is_freed = (may_exceed || idle_bytes >= excess_bytes) && evict(idle, excess_bytes);
            if !is_freed && !may_exceed {
                return None;
            }
        }
        arriving.push((placement.clone(), size_bytes));
        Some(Room { memory: self, placement })
    }
}

/// Takes models off their fabrics, the longest idle first. Returns whether that freed enough.
fn evict(mut idle: Vec<(Arc<Device>, Arc<ModelWeights>)>, mut excess_bytes: u64) -> bool {
    idle.sort_by_cached_key(|(_, weights)| weights.last_used_tick());
    for (device, weights) in idle {
        if excess_bytes > 0 && device.unload_if_idle(&weights) {
            tracing::info!(model = weights.name, fabric = device.id, "an idle model gave way to another");
            excess_bytes = excess_bytes.saturating_sub(weights.plan.weight_bytes());
        }
    }
    excess_bytes == 0
}

fn uses_host_memory(device: &Device) -> bool {
    !matches!(device.info.silicon, Silicon::Gpu { integrated: false, .. })
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        let mut arriving = self.memory.arriving.lock().unwrap();
        if let Some(index) = arriving.iter().position(|(placement, _)| *placement == self.placement) {
            arriving.swap_remove(index);
        }
    }
}
