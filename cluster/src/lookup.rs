//! What a caller is told of fabrics, models, keys, receipts and jobs that may be on other nodes.

use std::collections::BTreeSet;

use joulemux_receipts::PublicKeys;
use serde_json::Value;

use super::card::{FabricCard, ModelCard};
use super::letter::read;
use super::offers::check_model;
use super::order::Outcome;
use super::peers::Peer;
use super::{Membership, Nodes, Question, Unreachable};
use crate::verification::unchecked_predicate;
use crate::{Engine, FabricReport, JobError, Status};

impl Engine {
    /// `None` if this is no node of a cluster.
    pub fn membership(&self) -> Option<Membership> {
        self.fleet.nodes.as_ref().map(|nodes| nodes.peers.membership(&nodes.name))
    }

    /// The open fabrics of the other nodes.
    pub fn remote_fabrics(&self) -> Vec<FabricReport> {
        let Some(nodes) = &self.fleet.nodes else { return Vec::new() };
        let model = |name: String| self.model(&name).ok().map(|served| (name, ModelCard::of(&served)));
        let (joined, own_models): (_, Vec<_>) =
            (nodes.peers.check_joined(), self.model_names().into_iter().filter_map(model).collect());
        let mut reports = Vec::new();
        for (node, peer) in nodes.peers.all().iter() {
            let Some(card) = &peer.card else { continue };
            let mut shared_models = own_models.iter().filter(|(name, _)| card.models.contains_key(name));
            let other_model = shared_models.find_map(|(name, model)| check_model(name, model, card).err());
            for FabricCard { report, .. } in &card.fabrics {
                let mut report = report.clone();
                report.power_mw = peer.pulse.loads.get(&report.id).and_then(|load| load.power_mw);
                (report.id, report.node) = (format!("{node}/{}", report.id), Some(node.clone()));
                report.meter.iter_mut().for_each(|meter| meter.domain.insert_str(0, &format!("{node}/")));
                if let Some(exclusion) = peer.exclusion(&joined) {
                    (report.status, report.power_mw) = (exclusion.status, None);
                    (report.reason, report.fix) = (Some(exclusion.reason), Some(exclusion.fix.into()));
                } else if let (Some(difference), Status::Admitted) = (&other_model, report.status) {
                    report.reason = Some(format!("it gets no job for one model, because {difference}"));
                    report.fix = Some("serve the same files under that name on every node".into());
                }
                reports.push(report);
            }
        }
        reports
    }

    /// The names that jobs may give as their `model`, on this node or another.
    pub fn all_model_names(&self) -> Vec<String> {
        let mut names = BTreeSet::from_iter(self.model_names());
        if let Some(nodes) = &self.fleet.nodes {
            let cards: Vec<_> = nodes.peers.all().values().filter_map(|peer| peer.card.clone()).collect();
            let remote: BTreeSet<_> = cards.iter().flat_map(|card| card.models.keys()).collect();
            names.extend(remote.into_iter().filter(|name| nodes.remote_model(name).is_some()).cloned());
        }
        names.into_iter().collect()
    }

    /// The most tokens of a prompt and its answer together. Fails if no node can run the model now.
    pub fn model_context(&self, name: &str) -> Result<usize, JobError> {
        match self.model(name) {
            Ok(served) => Ok(served.model.plan().shape().context),
            Err(error) => Ok(self.model_elsewhere(name, error)?.shape.context),
        }
    }

    /// A model that this node lacks for the reason in `error`.
    pub(crate) fn model_elsewhere(&self, name: &str, error: JobError) -> Result<ModelCard, JobError> {
        let Some(nodes) = self.fleet.nodes.as_ref().filter(|_| error.code == ErrorCode::NotFound) else { return Err(error) };
        nodes.remote_model(name).ok_or_else(|| {
            // One view answers both, or a node that became ready in between would be missed by each.
            let peers = nodes.peers.all();
            let is_on_a_card = peers.values().flat_map(|peer| &peer.card).any(|card| card.models.contains_key(name));
            let is_one_starting = peers.values().any(Peer::is_starting);
            drop(peers);
            let cause = match nodes.peers.check_joined() {
                Err(Unreachable(cause)) => cause,
                Ok(()) if is_on_a_card => "no node that serves it takes jobs now".into(),
                Ok(()) if is_one_starting => "another node is still starting".into(),
                Ok(()) if !nodes.peers.is_settled() => "the other nodes may not all have been heard yet".into(),
                Ok(()) => return error,
            };
            JobError::new(ErrorCode::Unavailable, format!("the model {name:?} is not served on this node, and {cause}"))
        })
    }

    /// This node's keys, and those of every node that it has met.
    pub fn public_keys(&self) -> PublicKeys {
        let own = self.log().public_keys();
        self.fleet.nodes.as_ref().map_or_else(|| own.clone(), |nodes| nodes.witness.all_keys(own))
    }

    /// The bundle of a log entry, or of the attempt that gave a job's result on whichever node. If `caller`
    /// is given, only what names it is found.
    pub fn receipt(&self, id: &str, caller: Option<&str>) -> Result<Option<String>, JobError> {
        let (own, mut bundles) = (self.log().bundle_for(id, caller)?, self.log().bundles_under(id, caller)?);
        if own.is_some() && bundles.is_empty() {
            return Ok(own);
        }
        bundles.extend(own);
        if let Some(nodes) = &self.fleet.nodes {
            let question = Question::Receipts { caller: caller.map(String::from), id: id.into() };
            let answers = nodes.ask(None, &question, |_| false).into_iter();
            bundles.extend(answers.filter_map(|(_, answer)| read::<Vec<String>>(&answer.ok()?).ok()).flatten());
        }
        Ok(chosen(bundles))
    }

    pub(super) fn own_bundles(&self, id: &str, caller: Option<&str>) -> Result<Vec<String>, JobError> {
        Ok(self.log().bundle_for(id, caller)?.into_iter().chain(self.log().bundles_under(id, caller)?).collect())
    }
}

/// The receipt that a settlement names. Without one, that of the first attempt to succeed, or else of the last.
fn chosen(bundles: Vec<String>) -> Option<String> {
    let entries = bundles.into_iter().filter_map(|bundle| Some((unchecked_predicate(&bundle)?, bundle)));
    let (settlements, receipts): (Vec<_>, Vec<_>) = entries.partition(|(claims, _)| claims["attempts"].is_array());
    let mut tries = settlements.iter().flat_map(|(claims, _)| claims["attempts"].as_array()).flatten();
    let winner = tries.find(|attempt| attempt["ending"] == "chosen");
    let is_winner = |claims: &Value| {
        winner.is_none_or(|won| ["node", "attempt", "sent_by"].iter().all(|key| won[key] == claims[key]))
    };
    let rank = |claims: &Value| {
        let number = claims["attempt"].as_i64().unwrap_or(0);
        if claims["status"] == "succeeded" { (0, number) } else { (1, -number) }
    };
    let receipts = receipts.into_iter().filter(|(claims, _)| is_winner(claims));
    receipts.min_by_key(|(claims, _)| rank(claims)).map(|(_, bundle)| bundle)
}

impl Nodes {
    /// What the broker has of a job that no node answers for, as when its owner has just gone.
    pub(crate) fn trace(&self, caller: &str, id: &str) -> Result<Option<Vec<u8>>, Unreachable> {
        // Nothing else can be a key.
        if !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(None);
        }
        let outcome = self.result(id)?.and_then(|outcome| Outcome::unpack(outcome).ok());
        match outcome.filter(|outcome| outcome.caller == caller && outcome.error.is_none()) {
            Some(outcome) => Ok(Some(outcome.response)),
            None => self.held_summary(caller, id),
        }
    }
}
