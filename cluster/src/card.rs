//! What a node publishes of itself: a small pulse every second, and a larger card when that changes.

use std::collections::BTreeMap;

use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_kernels::decode::Shape;
use joulemux_receipts::Introduction;
use joulemux_scheduler::{Costs, Power};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Nodes;
use crate::jobs::ServedModel;
use crate::tensors::TensorRef;
use crate::{Engine, FabricKind, FabricReport};

/// Nodes work together only if they have the same. A change that an older node would misread is a new one.
pub(super) const PROTOCOL: u32 = 2;
const MAX_LISTED_WEIGHTS: usize = 256;

/// Every version reads the first two fields, so that it can say why it leaves a node out.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Pulse {
    pub(super) protocol: u32,
    /// The name of the node's log.
    pub(super) origin: String,
    /// Tells a node that has been restarted.
    pub(super) started_us: u64,
    pub(super) card_digest: String,
    pub(super) checkpoint: String,
    /// Why it takes no job.
    pub(super) closed: Option<String>,
    pub(super) loads: BTreeMap<String, Load>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Load {
    pub(super) queue_us: u64,
    /// What a long GEMM or softmax would wait.
    pub(super) long_queue_us: u64,
    pub(super) power_mw: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Card {
    pub(super) keys: Introduction,
    /// The pulse's `started_us`, once the node has its fabrics and its models.
    pub(super) ready_since_start_us: Option<u64>,
    pub(super) arithmetic_version: u32,
    /// The power of a busy core.
    pub(super) host: Power,
    pub(super) fabrics: Vec<FabricCard>,
    pub(super) models: BTreeMap<String, ModelCard>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct FabricCard {
    pub(super) report: FabricReport,
    pub(super) threads: Vec<u32>,
    pub(super) device: Option<Power>,
    pub(super) costs: Costs,
    /// The uploaded weights that are packed on it, by keys that name no caller and no content.
    pub(super) weights: Vec<TensorRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ModelCard {
    pub(super) sha256: Value,
    pub(crate) shape: Shape,
    pub(super) weight_bytes: u64,
}

impl ModelCard {
    pub(crate) fn of(served: &ServedModel) -> Self {
        let plan = served.model.plan();
        let mut sha256 = json!(served.model.digests());
        // The same files are the same model, from whichever commit or folder they came.
        sha256.as_object_mut().expect("the digests are named").remove("commit");
        Self { sha256, shape: *plan.shape(), weight_bytes: plan.weight_bytes() }
    }
}

impl Pulse {
    pub(super) fn of(engine: &Engine, nodes: &Nodes) -> Self {
        let loads = engine.fleet.admitted().into_iter().map(|member| {
            let (queue_us, long_queue_us) = (member.queue_us(false), member.queue_us(true));
            (member.id.clone(), Load { queue_us, long_queue_us, power_mw: member.meter.recent_mw() })
        });
        let not_ready = || engine.check_ready().err().map(|error| format!("its node is {}", error.detail));
        Self {
            protocol: PROTOCOL,
            origin: engine.log().public_keys().origin().into(),
            started_us: nodes.started_us,
            card_digest: nodes.card_digest.lock().unwrap().clone(),
            checkpoint: engine.log().reader().checkpoint().unwrap_or_default(),
            closed: if nodes.guests.is_closed() { Some("its node is stopping".into()) } else { not_ready() },
            loads: loads.collect(),
        }
    }
}

impl Card {
    /// Costs change with every job, so a card without them shows whether anything else has.
    pub(super) fn of(engine: &Engine, nodes: &Nodes, with_costs: bool) -> Self {
        let ready_since_start_us = engine.check_ready().ok().map(|()| nodes.started_us);
        let entries = engine.fleet.entries();
        let fabric = |report: FabricReport| {
            let member = entries.iter().find(|entry| entry.id == report.id)?.member.as_ref()?;
            let mut weights = member.weights.lock().unwrap().clone();
            weights.sort_unstable();
            weights.truncate(MAX_LISTED_WEIGHTS);
            Some(FabricCard {
                report: FabricReport { power_mw: None, calibrating: false, ..report },
                threads: member.thread_counts.clone(),
                device: member.rated_device_draw.clone(),
                costs: if with_costs { member.recall(|learned| learned.costs.clone()) } else { Costs::default() },
                weights,
            })
        };
        let reports = engine.fabrics().into_iter().filter(|report| report.kind != FabricKind::Reference);
        let model = |name: String| engine.model(&name).ok().map(|served| (name, ModelCard::of(&served)));
        Self {
            keys: nodes.witness.introduce(engine.log().public_keys()),
            ready_since_start_us,
            arithmetic_version: ARITHMETIC_VERSION,
            host: Power::clone(&engine.fleet.host.draw()),
            fabrics: reports.filter_map(fabric).collect(),
            models: engine.model_names().into_iter().filter_map(model).collect(),
        }
    }
}
