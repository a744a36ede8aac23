//! Having a result cross-checked on another node, which signs for the energy that this takes.

use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_scheduler::{Policy, split_node};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::follow::{Follower, Relay};
use super::letter::{pack, read};
use super::order::{Order, Wishes};
use super::{Attempt, Demand, Nodes};
use crate::jobs::{Dispatch, Verdict, check_for_peer, random_bytes};
use crate::tensors::TensorRef;
use crate::transcript::Transcript;
use crate::{Engine, JobError, Request};

/// The result that is to be checked.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Claimed {
    Tensor(TensorRef),
    Generation(Box<Transcript>),
}

impl Claimed {
    /// The subject of the job's receipt.
    pub(crate) fn subject(&self) -> TensorRef {
        match self {
            Self::Tensor(digest) => *digest,
            Self::Generation(made) => TensorRef(Sha256::digest(serde_json::to_vec(made).expect("it is plain data")).into()),
        }
    }
}

impl Nodes {
    /// The verdict of `fabric`, or `None` if its node gives none.
    pub(crate) fn ask_second_opinion(
        &self,
        dispatch: &Dispatch<'_>,
        fabric: &str,
        demand: &Demand,
        claimed: Claimed,
    ) -> Option<Verdict> {
        let (node, (brief, caller)) = (split_node(fabric).0?, dispatch.brief.as_ref()?);
        let topic = format!("{}/check-{}", dispatch.id, hex::encode(random_bytes::<4>().ok()?));
        let order = Order {
            id: dispatch.id.clone(),
            topic: topic.clone(),
            attempt: Attempt { node: node.into(), number: 0, sent_by: Some(self.name.clone()) },
            caller: caller.clone(),
            seed: brief.seed,
            arithmetic_version: ARITHMETIC_VERSION,
            model_sha256: demand.model().map(|model| model.sha256.clone()),
            policy: Policy { pin: Some(fabric.into()), max_slowdown_percent: 0, ..Policy::default() }.read_on(node),
            wishes: Wishes::default(),
            decision: None,
            failures: Vec::new(),
            check: Some(claimed),
        };
        let (cancel, relay) = (&dispatch.cancel, &Relay::default());
        let follower = Follower { node, topic: &topic, job_id: None, cancel, is_queued: false, relay };
        read(&self.follow(&follower, Some(pack(&order, &brief.json))).ok()?).ok()
    }
}

impl Engine {
    pub(super) fn give_second_opinion(
        &self,
        request: Request,
        claimed: &Claimed,
        Attempt { node, sent_by, .. }: &Attempt,
    ) -> Result<Vec<u8>, JobError> {
        let verdict = check_for_peer(self, request, claimed, sent_by.as_deref())?.made_on(node);
        Ok(serde_json::to_vec(&verdict).expect("a verdict is plain data"))
    }
}
