//! What a node publishes of itself: a small heartbeat every second, and a larger descriptor when that changes.
//!
//! Every release reads both in the shape that protocol 1 gave them, so that it can say why it leaves a node out.

use std::collections::BTreeMap;

use joulemux_engine::{FabricDescriptor, FabricQueue, ModelDescriptor};
use joulemux_receipts::SignedKeys;
use joulemux_scheduler::Power;
use serde::{Deserialize, Serialize};

/// Nodes work together only if they have the same. A change that an older node would misread is a new one.
pub(crate) const PROTOCOL_VERSION: u32 = 2;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Heartbeat {
    pub(crate) protocol: u32,
    /// The name of the node's log.
    pub(crate) origin: String,
    /// Tells a node that has been restarted.
    pub(crate) started_us: u64,
    #[serde(rename = "card_digest")]
    pub(crate) descriptor_digest: String,
    /// The latest of its log.
    pub(crate) checkpoint: String,
    /// Why it takes no job.
    pub(crate) closed: Option<String>,
    /// Of each admitted fabric.
    #[serde(rename = "loads")]
    pub(crate) queues: BTreeMap<String, FabricQueue>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct NodeDescriptor {
    /// A node that keeps a log trusts no descriptor without them.
    pub(crate) keys: Option<SignedKeys>,
    /// The heartbeat's `started_us`, once the node has its fabrics and its models.
    pub(crate) ready_since_start_us: Option<u64>,
    pub(crate) arithmetic_version: u32,
    /// Of a busy core.
    #[serde(rename = "host")]
    pub(crate) host_power: Power,
    pub(crate) fabrics: Vec<FabricDescriptor>,
    pub(crate) models: BTreeMap<String, ModelDescriptor>,
}

impl NodeDescriptor {
    /// Fails with the reason unless the node serves these very files under this name.
    pub(crate) fn check_model(&self, name: &str, wanted: &ModelDescriptor) -> Result<(), String> {
        let served = self.models.get(name).ok_or("its node does not serve the model")?;
        for (part, wanted_digest) in &wanted.sha256 {
            let wanted_digest = wanted_digest.as_deref();
            let served_digest = served.sha256.get(part).and_then(Option::as_deref);
            if served_digest != wanted_digest {
                let difference = format!("the {part} digest is {}, not {}", quote(served_digest), quote(wanted_digest));
                return Err(format!("its node has another model of that name: {difference}"));
            }
        }
        Ok(())
    }
}

fn quote(digest: Option<&str>) -> String {
    digest.map_or_else(|| "null".into(), |digest| format!("{digest:?}"))
}
