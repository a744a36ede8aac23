//! From each fabric's quotes to the ways in which a job could run.

use crate::policy::Terms;
use crate::prediction::best_way;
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
    /// What [`LoadCredit`](crate::LoadCredit) has been paid toward loading the job's model there.
    pub rent_uj: u64,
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

/// A fabric's id, and its ways to run a job or the reason that it has none.
pub(crate) type Ways = (String, Result<Vec<Prediction>, String>);

impl Offer {
    /// A fabric that can run the job.
    pub fn priced(fabric: &str, quote: Quote, queue_us: u64) -> Self {
        Self { fabric: fabric.into(), quote: Ok(quote), queue_us, rent_uj: 0, later: None }
    }

    /// A fabric that cannot.
    pub fn unusable(fabric: &str, reason: String) -> Self {
        Self { fabric: fabric.into(), quote: Err(reason), queue_us: 0, rent_uj: 0, later: None }
    }

    fn apply_queue_and_rent(&mut self) {
        let later = self.later.iter_mut().flat_map(|later| [&mut later.steps, &mut later.arrive]);
        for way in self.quote.iter_mut().chain(later).flat_map(|quote| &mut quote.0) {
            (way.queue_us, way.credit_uj) = (self.queue_us, way.load_uj.min(self.rent_uj));
        }
    }

    /// The best way to run the decode steps here, without getting here.
    fn best_steps(&self, terms: Terms<'_>) -> Option<(&Later, &Prediction)> {
        let later = self.later.as_ref().filter(|_| self.quote.is_ok())?;
        Some((later, &later.steps.0[best_way(&later.steps.0, terms.policy.objective, |_| true)?]))
    }

    /// The best way to go on from a prefill here, by the rule that the next decision will apply.
    fn sequel(&self, offers: &[Self], terms: Terms<'_>) -> Option<Prediction> {
        let (own, staying) = self.best_steps(terms)?;
        let others = offers.iter().filter(|other| other.fabric != self.fabric && terms.allows(&other.fabric));
        let moves = others.filter_map(|other| {
            let (later, steps) = other.best_steps(terms)?;
            Some((other, steps.clone().plus(own.leave.with_all_threads()).plus(later.arrive.with_all_threads())))
        });
        let objective = terms.policy.objective;
        let best =
            moves.filter(|(_, way)| way.clearly_beats(staying, objective)).min_by_key(|(_, way)| way.score(objective));
        let (offer, way) = best.unwrap_or((self, staying.clone()));
        Some(Prediction { then: Some(Onward { fabric: offer.fabric.clone(), threads: way.threads }), ..way })
    }

    /// At each thread count a generation may stay as it began, or take its `sequel`.
    fn into_ways(self, sequel: Option<Prediction>) -> Ways {
        let whole_generations = |prefills: Vec<Prediction>, later: &Later, sequel: &Prediction| {
            let mut ways = Vec::with_capacity(2 * prefills.len());
            for prefill in prefills {
                let is_as_begun = |then: &Onward| then.fabric == self.fabric && then.threads == prefill.threads;
                if !sequel.then.as_ref().is_some_and(is_as_begun) {
                    ways.push(Prediction { then: sequel.then.clone(), ..prefill.clone().plus(sequel) });
                }
                let steps = later.steps.0.iter().find(|steps| steps.threads == prefill.threads);
                ways.extend(steps.map(|steps| prefill.plus(steps)));
            }
            ways
        };
        let ways = self.quote.map(|Quote(ways)| match (&self.later, &sequel) {
            (Some(later), Some(sequel)) => whole_generations(ways, later, sequel),
            _ => ways,
        });
        (self.fabric, ways)
    }
}

pub(crate) fn ways(mut offers: Vec<Offer>, terms: Terms<'_>) -> Vec<Ways> {
    offers.iter_mut().for_each(Offer::apply_queue_and_rent);
    let sequels: Vec<_> = offers.iter().map(|offer| offer.sequel(&offers, terms)).collect();
    offers.into_iter().zip(sequels).map(|(offer, sequel)| offer.into_ways(sequel)).collect()
}
