//! Having a result cross-checked on another node, which signs for the energy that this takes.

use joulemux_engine::{ClaimedResult, Job, JobCost, OutsideChecker};
use joulemux_jobs::JobMode;
use joulemux_protocol::CrossCheckVerdict;
use joulemux_scheduler::{Offer, split_node};

use crate::context::NodeContext;
use crate::follow::{Follower, TokenRelay};
use crate::message::{WorkKind, WorkResult};
use crate::offers::remote_offers;

pub(super) struct RemoteChecker<'a> {
    pub(super) context: &'a NodeContext,
    pub(super) job: &'a Job,
}

impl OutsideChecker for RemoteChecker<'_> {
    fn offers(&self, cost: &JobCost) -> Vec<Offer> {
        let NodeContext { network, machine, .. } = self.context;
        remote_offers(network, &machine.host_power(), &self.job.request, cost, |_| None)
    }

    fn check(&self, fabric: &str, cost: &JobCost, claimed: ClaimedResult) -> Option<CrossCheckVerdict> {
        let follower = Follower {
            context: self.context,
            node: split_node(fabric).0?,
            topic: &format!("{}/check-{}", self.job.id, self.context.network.unique_id()),
            result_key: None,
            cancel: &self.job.cancel,
            mode: JobMode::Synchronous,
            relay: &TokenRelay::default(),
        };
        match follower.send_and_wait(self.job, cost, WorkKind::CrossCheck { fabric: fabric.into(), claimed }) {
            Ok(WorkResult::Verdict(verdict)) => Some(verdict),
            _ => None,
        }
    }
}
