//! From each fabric's quotes to a prediction for each way in which a job could run.

use super::current::{Constraints, best_index, clearly_beats, score};
use super::rule::PricedFabric;
use crate::{Onward, Prediction, Quote};

/// What one fabric asks for a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The fabric's id.
    pub fabric: String,
    /// The price of the job, or only of its prefill if there is a `later`. Otherwise, why it cannot run here.
    pub quote: Result<Quote, String>,
    /// Work that is ahead of the job there.
    pub queue_us: u64,
    /// The [`LoadCredit`](crate::LoadCredit) toward loading the job's model there.
    pub load_credit_uj: u64,
    /// The rest of a generation whose prefill is yet to run.
    pub later: Option<Later>,
}

/// What one fabric asks for the part of a generation that follows its prefill.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Later {
    /// The decode steps.
    pub steps: Quote,
    /// Reading the prompt's KV rows, if the steps run elsewhere.
    pub leave: Quote,
    /// Writing those rows, and loading weights that are not resident, if the prefill ran elsewhere.
    pub arrive: Quote,
}

impl Offer {
    /// A fabric that can run the job.
    pub fn priced(fabric: &str, quote: Quote, queue_us: u64) -> Self {
        Self { fabric: fabric.into(), quote: Ok(quote), queue_us, load_credit_uj: 0, later: None }
    }

    /// A fabric that cannot.
    pub fn unusable(fabric: &str, reason: String) -> Self {
        Self { fabric: fabric.into(), quote: Err(reason), queue_us: 0, load_credit_uj: 0, later: None }
    }

    fn apply_queue_and_credit(&mut self) {
        let decode_quotes = self.later.iter_mut().flat_map(|decode| [&mut decode.steps, &mut decode.arrive]);
        for quote in self.quote.iter_mut().chain(decode_quotes) {
            for prediction in &mut quote.0 {
                prediction.queue_us = self.queue_us;
                prediction.credit_uj = prediction.load_uj.min(self.load_credit_uj);
            }
        }
    }

    /// The best prediction for the decode steps here, without the cost of getting here.
    fn best_steps(&self, constraints: Constraints<'_>) -> Option<(&Later, &Prediction)> {
        if self.quote.is_err() {
            return None;
        }
        let decode = self.later.as_ref()?;
        let index = best_index(&decode.steps.0, constraints.policy.objective, |_| true)?;
        Some((decode, &decode.steps.0[index]))
    }

    /// The best place for the decode steps after a prefill here, by the rule that the next decision will apply.
    fn best_decode(&self, offers: &[Self], constraints: Constraints<'_>) -> Option<Prediction> {
        let objective = constraints.policy.objective;
        let (here, staying) = self.best_steps(constraints)?;
        let mut best_fabric = &self.fabric;
        let mut best = staying.clone();
        for other in offers.iter().filter(|other| other.fabric != self.fabric && constraints.allows(&other.fabric)) {
            let Some((there, steps)) = other.best_steps(constraints) else { continue };
            let moving = steps.clone().plus(here.leave.with_all_threads()).plus(there.arrive.with_all_threads());
            if clearly_beats(&moving, staying, objective) && score(&moving, objective) < score(&best, objective) {
                best_fabric = &other.fabric;
                best = moving;
            }
        }
        Some(Prediction { then: Some(Onward { fabric: best_fabric.clone(), threads: best.threads }), ..best })
    }

    fn into_priced(self, best_decode: Option<Prediction>) -> PricedFabric {
        let predictions = self.quote.map(|Quote(predictions)| match (&self.later, &best_decode) {
            (Some(decode), Some(best_decode)) => {
                whole_generations(&self.fabric, predictions, &decode.steps, best_decode)
            }
            _ => predictions,
        });
        PricedFabric { id: self.fabric, predictions }
    }
}

/// After each prefill on `fabric`, a generation may take `best_decode`, or run its `steps` as it began.
fn whole_generations(
    fabric: &str,
    prefills: Vec<Prediction>,
    steps: &Quote,
    best_decode: &Prediction,
) -> Vec<Prediction> {
    let mut predictions = Vec::with_capacity(2 * prefills.len());
    for prefill in prefills {
        let is_as_begun =
            best_decode.then.as_ref().is_some_and(|then| then.fabric == fabric && then.threads == prefill.threads);
        if !is_as_begun {
            predictions.push(Prediction { then: best_decode.then.clone(), ..prefill.clone().plus(best_decode) });
        }
        if let Some(steps) = steps.0.iter().find(|steps| steps.threads == prefill.threads) {
            predictions.push(prefill.plus(steps));
        }
    }
    predictions
}

pub(super) fn price_fabrics(mut offers: Vec<Offer>, constraints: Constraints<'_>) -> Vec<PricedFabric> {
    for offer in &mut offers {
        offer.apply_queue_and_credit();
    }
    let best_decodes: Vec<_> = offers.iter().map(|offer| offer.best_decode(&offers, constraints)).collect();
    offers.into_iter().zip(best_decodes).map(|(offer, best_decode)| offer.into_priced(best_decode)).collect()
}
