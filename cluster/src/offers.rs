//! What the fabrics of other nodes ask for a job, worked out from their cards.

use joulemux_scheduler::{CostModel, Item, Link, Offer, Operation, Power, Quote, Work};

use super::Nodes;
use super::card::{Card, FabricCard, Load, ModelCard};
use super::peers::Peer;
use crate::Status;
use crate::fleet::SLICE_NS;
use crate::fleet::work::step_work;
use crate::jobs::prefill_items;
use crate::tensors::TensorRef;

/// A token's part of a response and its transcript.
const BYTES_PER_TOKEN: u64 = 24;

/// What a job needs of whichever node runs it.
pub(crate) enum Demand {
    Tensor {
        work: Work,
        /// Beside the request: the result, and a stored left operand.
        moved_bytes: u64,
        /// A stored right operand's key and size, and the work where it is resident.
        weight: Option<(TensorRef, u64, Work)>,
    },
    Generation {
        name: String,
        model: ModelCard,
        prompt_tokens: u32,
        steps: u32,
    },
}

impl Demand {
    pub(super) fn model(&self) -> Option<&ModelCard> {
        if let Self::Generation { model, .. } = self { Some(model) } else { None }
    }

    fn moved_bytes(&self, card: &Card) -> u64 {
        match *self {
            Self::Tensor { moved_bytes, weight, .. } => {
                let is_absent =
                    |(key, ..): &(TensorRef, _, _)| !card.fabrics.iter().any(|fabric| fabric.weights.contains(key));
                moved_bytes + weight.filter(is_absent).map_or(0, |(_, size_bytes, _)| size_bytes)
            }
            Self::Generation { prompt_tokens, steps, .. } => u64::from(prompt_tokens + steps) * BYTES_PER_TOKEN,
        }
    }

    /// The price on a fabric, and the time that the job would wait there.
    fn quote(&self, card: &Card, fabric: &FabricCard, load: Load) -> Result<(Quote, u64), String> {
        let FabricCard { costs, device, threads, .. } = fabric;
        let cost_model = CostModel { costs, host: &card.host, device: device.as_ref(), threads };
        let quote = |items: &[Item]| cost_model.quote(items).ok_or("it is not calibrated for this");
        match self {
            Self::Tensor { work, weight, .. } => {
                let resident = weight.filter(|(key, ..)| fabric.weights.contains(key));
                let quote = quote(&[Item::times(resident.map_or(*work, |(.., work)| work), 1)])?;
                let is_long = quote.with_all_threads().duration_us > SLICE_NS / 1000;
                Ok((quote, if is_long { load.long_queue_us } else { load.queue_us }))
            }
            Self::Generation { name, model, prompt_tokens, steps } => {
                check_model(name, model, card)?;
                let loading = Work { operation: Operation::LoadWeights, size: model.weight_bytes };
                let loading = Item::times(loading, (!fabric.report.models.contains(name)).into());
                let expected_ns =
                    |work| threads.first().and_then(|&all| costs.time(work, all)).map(|time| time.busy_ns);
                let [whole, last] =
                    prefill_items(&model.shape, 0, *prompt_tokens, |work| expected_ns(work).unwrap_or(0));
                let later = Item::times(step_work(&model.shape, prompt_tokens + steps / 2, 1), (steps - 1).into());
                Ok((quote(&[loading, whole, last, later])?, load.queue_us))
            }
        }
    }
}

pub(super) fn check_model(name: &str, wanted: &ModelCard, card: &Card) -> Result<(), String> {
    let theirs = card.models.get(name).ok_or("its node does not serve the model")?;
    let mut digests = wanted.sha256.as_object().into_iter().flatten();
    match digests.find(|(part, digest)| theirs.sha256[part] != **digest) {
        Some((part, digest)) => {
            let difference = format!("the {part} digest is {}, not {digest}", theirs.sha256[part]);
            Err(format!("its node has another model of that name: {difference}"))
        }
        None => Ok(()),
    }
}

impl Nodes {
    /// An offer for each fabric of each other node. `avoid` may give a reason to leave a node out.
    pub(crate) fn offers(
        &self,
        host: &Power,
        demand: &Demand,
        request_bytes: u64,
        avoid: impl Fn(&str) -> Option<String>,
    ) -> Vec<Offer> {
        let joined = self.peers.check_joined();
        let link = Link { host, round_trip_us: self.peers.link().map_or(0, |(_, time_us)| time_us) };
        let mut offers = Vec::new();
        for (name, peer @ Peer { card, pulse, sent_us, .. }) in self.peers.all().iter() {
            let Some(card) = card else { continue };
            let barred = peer.exclusion(&joined).map(|exclusion| exclusion.reason).or_else(|| avoid(name));
            let transfer = link.quote(request_bytes + demand.moved_bytes(card));
            for fabric @ FabricCard { report, .. } in &card.fabrics {
                let id = format!("{name}/{}", report.id);
                let quoted = match (&barred, pulse.loads.get(&report.id)) {
                    (Some(reason), _) => Err(reason.clone()),
                    (None, Some(&load)) if report.status == Status::Admitted => demand.quote(card, fabric, load),
                    (None, _) => Err(report.reason.clone().unwrap_or("it is not admitted".into())),
                };
                offers.push(match quoted {
                    Ok((quote, queue_us)) => {
                        Offer::priced(&id, quote.plus(&transfer), queue_us + sent_us.get(&report.id).unwrap_or(&0))
                    }
                    Err(reason) => Offer::unusable(&id, reason),
                });
            }
        }
        offers
    }

    /// A model that only other nodes serve, as most of them have it.
    pub(crate) fn remote_model(&self, name: &str) -> Option<ModelCard> {
        let (joined, peers) = (self.peers.check_joined(), self.peers.all());
        let usable = peers.values().filter(|peer| peer.exclusion(&joined).is_none());
        let mut versions: Vec<(&ModelCard, usize)> = Vec::new();
        for model in usable.filter_map(|peer| peer.card.as_ref()?.models.get(name)) {
            match versions.iter_mut().find(|(known, _)| *known == model) {
                Some((_, count)) => *count += 1,
                None => versions.push((model, 1)),
            }
        }
        versions.into_iter().rev().max_by_key(|&(_, count)| count).map(|(model, _)| model.clone())
    }
}
