//! The routing rule. It uses integers only, so that it repeats on any machine.

use std::cmp::Reverse;

use crate::explore::explore;
use crate::names::{kind_of, split_node};
use crate::offer::{Ways, ways};
use crate::policy::Terms;
use crate::prediction::{MARGIN_PERCENT, best_way};
use crate::{Candidate, Decision, Offer, Policy, Prediction, Reason, RoutingContext};

/// Names the rule in receipts. A change of any decision is a new version.
pub const RULE_VERSION: u32 = 2;

/// `max_slowdown` allows this much on top, so that it never decides between quick jobs.
const SLOWDOWN_GRACE_US: u128 = 50_000;
/// Even a wild guess does not hold a generation against a greater gain than this.
const MAX_MARGIN_PERCENT: u128 = 75;

/// A record lists at most this many fabrics of other nodes, so that a receipt does not grow with the cluster.
const MAX_REMOTE_CANDIDATES: usize = 16;

/// No fabric may run the job.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RouteError {
    /// None is both usable and allowed.
    #[error("{0}")]
    Unavailable(String),
    /// Some are, but none in time.
    #[error(
        "deadline_ms is {deadline_ms}, but the quickest fabric, {fabric}, is expected to take {expected_ms} ms; allow more time"
    )]
    #[expect(missing_docs, reason = "the message describes them")]
    Deadline { deadline_ms: u32, fabric: String, expected_ms: u128 },
}

/// Picks the fabric and thread count that do best on the objective, among those that the policy
/// allows. Ties go to the earlier offer.
pub fn route(offers: Vec<Offer>, policy: &Policy, situation: RoutingContext) -> Result<Decision, RouteError> {
    let terms = Terms { policy, situation: &situation };
    decide(shortlist(ways(offers, terms), terms), policy, situation)
}

/// Leaves out the fabrics of other nodes that bear least on the decision, which stays the same.
fn shortlist(fabrics: Vec<Ways>, terms: Terms<'_>) -> Vec<Ways> {
    let is_remote = |fabric: &usize| split_node(&fabrics[*fabric].0).0.is_some();
    let mut remote: Vec<usize> = (0..fabrics.len()).filter(is_remote).collect();
    if remote.len() <= MAX_REMOTE_CANDIDATES {
        return fabrics;
    }
    let unlimited = Field { terms, fabrics: &fabrics, limit_us: u128::MAX };
    let quickest = unlimited.quickest().map(|choice| choice.fabric);
    let winner = Field::new(&fabrics, terms).ok().map(|field| field.best().fabric);
    remote.sort_by_cached_key(|&fabric| {
        let score =
            unlimited.best_on(fabric, |_| true).map_or(u128::MAX, |best| best.way.score(terms.policy.objective));
        (![quickest, winner].contains(&Some(fabric)), !terms.considers(&fabrics[fabric].0), score)
    });
    let mut is_kept = vec![true; fabrics.len()];
    remote[MAX_REMOTE_CANDIDATES..].iter().for_each(|&fabric| is_kept[fabric] = false);
    fabrics.into_iter().zip(is_kept).filter_map(|(ways, is_kept)| is_kept.then_some(ways)).collect()
}

/// One way on one fabric, by their indices.
#[derive(Clone, Copy)]
pub(crate) struct Choice<'a> {
    pub(crate) fabric: usize,
    pub(crate) index: usize,
    pub(crate) way: &'a Prediction,
}

/// The fabrics' ways, and the terms that they compete on.
pub(crate) struct Field<'a> {
    pub(crate) terms: Terms<'a>,
    fabrics: &'a [Ways],
    /// The longest that a way may take, with its queue.
    limit_us: u128,
}

pub(crate) fn decide(
    mut fabrics: Vec<Ways>,
    policy: &Policy,
    situation: RoutingContext,
) -> Result<Decision, RouteError> {
    // A record lists each fabric's best way first, so the order that breaks ties is made here.
    for ways in fabrics.iter_mut().filter_map(|(_, ways)| ways.as_mut().ok()) {
        ways.sort_by(|a, b| (Reverse(a.threads), &a.then).cmp(&(Reverse(b.threads), &b.then)));
    }
    let field = Field::new(&fabrics, Terms { policy, situation: &situation })?;
    let best = field.best();
    let explored = explore(&field, best);
    let (winner, reason) = explored.map_or_else(|| (best, field.reason(best.way)), |way| (way, Reason::Exploring));

    let verdict = |fabric| if fabric == winner.fabric { (winner.index, None) } else { field.verdict(fabric) };
    let verdicts: Vec<_> = (0..fabrics.len()).map(verdict).collect();
    let (fabric, threads) = (fabrics[winner.fabric].0.clone(), winner.way.threads);
    let instead_of_uj = explored.map(|_| best.way.energy_uj);
    let candidate = |((fabric, ways), (index, excluded)): (Ways, _)| match ways {
        Ok(mut ways) => Candidate { fabric, prediction: Some(ways.remove(index)), alternatives: ways, excluded },
        Err(reason) => Candidate { fabric, prediction: None, alternatives: Vec::new(), excluded: Some(reason) },
    };
    let candidates = fabrics.into_iter().zip(verdicts).map(candidate).collect();
    Ok(Decision { fabric, threads, objective: policy.objective, reason, instead_of_uj, situation, candidates })
}

/// The gain that a generation moves for. If its time here is only a guess, the gain must exceed the
/// guess's error: a fabric that is left on too high a guess never gets to correct it.
fn move_margin_percent(staying: &Prediction) -> u128 {
    let error_percent = if staying.samples == 0 { staying.time_error_percent.into() } else { 0 };
    u128::clamp(error_percent, MARGIN_PERCENT, MAX_MARGIN_PERCENT)
}

impl<'a> Field<'a> {
    fn new(fabrics: &'a [Ways], terms: Terms<'a>) -> Result<Self, RouteError> {
        let unlimited = Self { terms, fabrics, limit_us: u128::MAX };
        let quickest = unlimited.quickest().ok_or_else(|| unlimited.unavailable())?;
        let quickest_us = quickest.way.finish_us();
        // A deadline does not end a job that has begun: one that is late takes the quickest way.
        if let Some(deadline_ms) = terms.policy.deadline_ms
            && quickest_us > terms.deadline_us()
            && !terms.has_begun()
        {
            let expected_ms = (quickest_us + u128::from(terms.situation.elapsed_us)).div_ceil(1000);
            return Err(RouteError::Deadline { deadline_ms, fabric: fabrics[quickest.fabric].0.clone(), expected_ms });
        }
        let slowest_us = match terms.policy.max_slowdown_percent {
            0 => u128::MAX,
            percent => quickest_us * u128::from(percent.max(100)) / 100 + SLOWDOWN_GRACE_US,
        };
        Ok(Self { limit_us: slowest_us.min(terms.deadline_us().max(quickest_us)), ..unlimited })
    }

    fn ways(&self, fabric: usize) -> &'a [Prediction] {
        self.fabrics[fabric].1.as_deref().unwrap_or_default()
    }

    fn allowed_fabrics(&self) -> impl Iterator<Item = usize> {
        (0..self.fabrics.len()).filter(|&fabric| self.terms.allows(&self.fabrics[fabric].0))
    }

    fn is_open(&self, way: &Prediction) -> bool {
        way.finish_us() <= self.limit_us && way.then.as_ref().is_none_or(|then| self.terms.allows(&then.fabric))
    }

    /// Every way that the job may take.
    pub(crate) fn open_ways(&self) -> impl Iterator<Item = Choice<'a>> {
        let on = |fabric| self.ways(fabric).iter().enumerate().map(move |(index, way)| Choice { fabric, index, way });
        self.allowed_fabrics().flat_map(on).filter(|choice| self.is_open(choice.way))
    }

    fn quickest(&self) -> Option<Choice<'a>> {
        self.open_ways().min_by_key(|choice| choice.way.finish_us())
    }

    /// Whether the fabric has an id of the node that decides.
    pub(crate) fn is_local(&self, fabric: usize) -> bool {
        split_node(&self.fabrics[fabric].0).0.is_none()
    }

    fn best_on(&self, fabric: usize, allowed: impl Fn(&Prediction) -> bool) -> Option<Choice<'a>> {
        let index = best_way(self.ways(fabric), self.terms.policy.objective, allowed)?;
        Some(Choice { fabric, index, way: &self.ways(fabric)[index] })
    }

    fn best(&self) -> Choice<'a> {
        let with_margin = |choice: &Choice<'_>| {
            let stays = self.terms.situation.incumbent.as_ref() == Some(&self.fabrics[choice.fabric].0);
            let margin_percent = if stays { move_margin_percent(choice.way) } else { 0 };
            choice.way.score(self.terms.policy.objective).saturating_mul(100 - margin_percent)
        };
        let finalists = self.allowed_fabrics().filter_map(|fabric| self.best_on(fabric, |way| self.is_open(way)));
        finalists.min_by_key(with_margin).expect("the quickest way is always open")
    }

    fn reason(&self, winner: &Prediction) -> Reason {
        let is_beaten = |score: &dyn Fn(&Prediction) -> u128| {
            let considered = (0..self.fabrics.len()).filter(|&fabric| self.terms.considers(&self.fabrics[fabric].0));
            considered.filter_map(|fabric| self.best_on(fabric, |_| true)).any(|other| score(other.way) < score(winner))
        };
        let objective = self.terms.policy.objective;
        if self.terms.situation.after_failure {
            Reason::Failover
        } else if self.terms.pin().is_some() {
            Reason::Pinned
        } else if is_beaten(&|way| way.score(objective)) {
            Reason::Constrained
        } else if winner.credit_uj > 0 && is_beaten(&|way| way.own_score(objective)) {
            Reason::Amortized
        } else {
            Reason::Cheapest
        }
    }

    /// The index of the way to show for a fabric, and why the rule excludes the fabric, if it does.
    fn verdict(&self, fabric: usize) -> (usize, Option<String>) {
        let barred = self.barred(&self.fabrics[fabric].0);
        if let (None, Some(choice)) = (&barred, self.best_on(fabric, |way| self.is_open(way))) {
            return (choice.index, None);
        }
        let Some(choice) = self.best_on(fabric, |_| true) else { return (0, None) };
        let is_late = self.ways(fabric).iter().all(|way| way.finish_us() > self.terms.deadline_us());
        let too_slow = if is_late { "it would miss deadline_ms" } else { "it is slower than max_slowdown allows" };
        (choice.index, barred.or_else(|| Some(too_slow.into())))
    }

    fn barred(&self, id: &str) -> Option<String> {
        match self.terms.pin() {
            _ if self.terms.allows(id) => None,
            _ if self.terms.considers(id) => Some("the job excludes it".into()),
            Some(pin) => Some(format!("the job is pinned to {pin}")),
            None => Some("the reference runs only when pinned".into()),
        }
    }

    fn unavailable(&self) -> RouteError {
        let reasons = |wanted: &dyn Fn(&str) -> bool| {
            let describe = |(id, ways): &Ways| {
                Some(format!("{id}: {}", ways.as_ref().err().cloned().or_else(|| self.barred(id))?))
            };
            self.fabrics.iter().filter(|(id, _)| wanted(id)).filter_map(describe).collect::<Vec<_>>().join("; ")
        };
        RouteError::Unavailable(match self.terms.pin() {
            None => format!("no fabric can run the job ({})", reasons(&|id| self.terms.considers(id))),
            // A kind without devices is listed under the kind's own name, with the reason.
            Some(pin) => match reasons(&|id| self.terms.policy.names(pin, id) || id == kind_of(pin)) {
                none if none.is_empty() => {
                    let ids: Vec<&str> = self.fabrics.iter().map(|(id, _)| id.as_str()).collect();
                    format!("there is no fabric `{pin}`; the fabrics are {}", ids.join(", "))
                }
                reasons => format!("the pinned fabric `{pin}` cannot run the job ({reasons})"),
            },
        })
    }
}
