//! Routing rule 2. **It is released and frozen**: stored receipts are audited against it.
//!
//! No decision of this module may ever change. It reads only the fields of the types that it imports, and has its own
//! copy of every constant and helper, so that a change elsewhere cannot alter it. It uses only integers, so that it
//! repeats on any machine. `tests/it/rules.rs` pins its decisions with a digest.

use std::cmp::Reverse;

use super::decision::{Candidate, Decision, Reason};
use super::rule::{PricedFabric, RouteError, Rule};
use crate::{Method, Objective, Policy, Prediction, RoutingContext};

pub(crate) const RULE: Rule = Rule { version: 2, decide };

/// `max_slowdown` allows this much on top, so that it never decides between quick jobs.
const SLOWDOWN_GRACE_US: u128 = 50_000;
/// Fewer threads, or a move in mid-generation, must gain this much. Less could be noise, and the choice would flap.
const MIN_MARGIN_PERCENT: u128 = 10;
/// Even a wild guess does not hold a generation against a greater gain than this.
const MAX_MARGIN_PERCENT: u128 = 75;

const MILLION: u128 = 1_000_000;
/// A time is trusted after this many runs.
const MIN_TRUSTED_SAMPLES: u32 = 3;
/// The odds of exploring a choice whose time is not yet trusted, and whose error leaves room for it to be the best.
const PROMISING_ODDS_PPM: u128 = 250_000;
/// Every other choice has odds between these. They never fall to zero, since any cost may change.
const MIN_ODDS_PPM: u128 = 100;
const MAX_ODDS_PPM: u128 = 10_000;
/// Between them, the odds are such that a choice costs this share of a job's energy on average, so that many tiny jobs
/// cannot use up what the large ones earn.
const CLOSE_SPEND_PPM: u128 = 2000;
const DISTANT_SPEND_PPM: u128 = 200;
/// A choice is close if it is on another fabric, and within this factor of the best.
const CLOSE_RATIO: u128 = 3;
/// A job that asked for speed never explores a choice that is worse by more than this factor.
const MAX_EXPLORED_SLOWDOWN: u128 = 2;

/// Picks the fabric and thread count that do best on the objective, among those that the policy allows, unless the
/// job explores. Ties go to the earlier fabric.
fn decide(mut fabrics: Vec<PricedFabric>, policy: &Policy, context: RoutingContext) -> Result<Decision, RouteError> {
    // A record lists each fabric's best prediction first, so the order that breaks ties is made here.
    for fabric in &mut fabrics {
        if let Ok(predictions) = &mut fabric.predictions {
            predictions.sort_by(|a, b| tie_order(a).cmp(&tie_order(b)));
        }
    }
    let choices = Choices::within_limits(&fabrics, Constraints { policy, context: &context })?;
    let best = choices.best();
    let (winner, reason, instead_of_uj) = match choices.explore(best) {
        Some(explored) => (explored, Reason::Exploring, Some(best.prediction.energy_uj)),
        None => (best, choices.reason(best.prediction), None),
    };
    let listings: Vec<Listing> = (0..fabrics.len()).map(|fabric| choices.listing(fabric, winner)).collect();
    Ok(Decision {
        fabric: fabrics[winner.fabric].id.clone(),
        threads: winner.prediction.threads,
        objective: policy.objective,
        reason,
        instead_of_uj,
        context,
        candidates: fabrics.into_iter().zip(listings).map(|(fabric, listing)| listing.candidate(fabric)).collect(),
    })
}

fn tie_order(prediction: &Prediction) -> (Reverse<u32>, Option<(&str, u32)>) {
    (Reverse(prediction.threads), prediction.then.as_ref().map(|then| (then.fabric.as_str(), then.threads)))
}

/// The indices of the fabrics of other nodes, from the one that bears most on the decision to the one that bears least.
/// The decision stays the same without all but the first two.
pub(super) fn rank_remote(fabrics: &[PricedFabric], constraints: Constraints<'_>) -> Vec<usize> {
    let unlimited = Choices::unlimited(fabrics, constraints);
    let quickest = unlimited.quickest().map(|choice| choice.fabric);
    let winner = Choices::within_limits(fabrics, constraints).ok().map(|choices| choices.best().fabric);
    let mut remote: Vec<usize> = (0..fabrics.len()).filter(|&fabric| !is_local(&fabrics[fabric].id)).collect();
    remote.sort_by_cached_key(|&fabric| {
        let is_decisive = [quickest, winner].contains(&Some(fabric));
        let is_considered = constraints.considers(&fabrics[fabric].id);
        let best = unlimited.best_on(fabric, |_| true);
        let best_score = best.map_or(u128::MAX, |best| score(best.prediction, constraints.policy.objective));
        (Reverse(is_decisive), Reverse(is_considered), best_score)
    });
    remote
}

/// A job's policy, in the context of one decision.
#[derive(Clone, Copy)]
pub(super) struct Constraints<'a> {
    pub(super) policy: &'a Policy,
    pub(super) context: &'a RoutingContext,
}

impl<'a> Constraints<'a> {
    fn pin(self) -> Option<&'a str> {
        self.context.pin.as_deref().or(self.policy.pin.as_deref())
    }

    /// Whether the fabric is the pinned one or, without a pin, one that may be chosen.
    fn considers(self, id: &str) -> bool {
        match self.pin() {
            Some(pin) => self.matches(pin, id),
            None => split_node(id).1 != REFERENCE,
        }
    }

    pub(super) fn allows(self, id: &str) -> bool {
        self.considers(id) && !self.policy.exclude.iter().any(|name| self.matches(name, id))
    }

    fn why_not_allowed(self, id: &str) -> Option<String> {
        if self.allows(id) {
            None
        } else if self.considers(id) {
            Some("the job excludes it".into())
        } else if let Some(pin) = self.pin() {
            Some(format!("the job is pinned to {pin}"))
        } else {
            Some("the reference runs only when pinned".into())
        }
    }

    fn has_begun(self) -> bool {
        self.context.incumbent.is_some() || self.context.after_failure
    }

    /// What is left of the deadline.
    fn time_left_us(self) -> u128 {
        match self.policy.deadline_ms {
            Some(deadline_ms) => (u128::from(deadline_ms) * 1000).saturating_sub(self.context.elapsed_us.into()),
            None => u128::MAX,
        }
    }

    /// Whether `name` stands for the fabric `id`, when both are read on the policy's node.
    fn matches(self, name: &str, id: &str) -> bool {
        let home = self.policy.node.as_deref();
        let (wanted_node, wanted) = split_node(name);
        let (node, fabric) = split_node(id);
        let is_any_node = match wanted_node {
            Some(wanted_node) => wanted_node == ANY,
            None => !wanted.contains(':') && !HOST_KINDS.contains(&wanted),
        };
        let is_any_fabric = wanted_node.is_some() && wanted == ANY && fabric != REFERENCE;
        let fabric_matches = is_any_fabric || wanted == fabric || wanted == kind_of(fabric);
        fabric_matches && (is_any_node || wanted_node.or(home) == node.or(home))
    }
}

const ANY: &str = "*";
const REFERENCE: &str = "reference";
/// Each node has one of these. Any other kind is a GPU's, which stands for that kind on every node.
const HOST_KINDS: [&str; 2] = ["cpu", REFERENCE];

fn split_node(name: &str) -> (Option<&str>, &str) {
    name.split_once('/').map_or((None, name), |(node, rest)| (Some(node), rest))
}

fn kind_of(id: &str) -> &str {
    id.split_once(':').map_or(id, |(kind, _)| kind)
}

/// Whether the id is one of the node that decides.
fn is_local(id: &str) -> bool {
    !id.contains('/')
}

/// One prediction of one fabric, with the index of each.
#[derive(Clone, Copy)]
struct Choice<'a> {
    fabric: usize,
    index: usize,
    prediction: &'a Prediction,
}

/// All that a job may choose from.
struct Choices<'a> {
    fabrics: &'a [PricedFabric],
    constraints: Constraints<'a>,
    /// The longest that a choice may take, with its queue.
    limit_us: u128,
}

impl<'a> Choices<'a> {
    fn unlimited(fabrics: &'a [PricedFabric], constraints: Constraints<'a>) -> Self {
        Self { fabrics, constraints, limit_us: u128::MAX }
    }

    /// Applies the deadline and `max_slowdown`. The quickest choice is always left.
    fn within_limits(fabrics: &'a [PricedFabric], constraints: Constraints<'a>) -> Result<Self, RouteError> {
        let unlimited = Self::unlimited(fabrics, constraints);
        let quickest = unlimited.quickest().ok_or_else(|| unlimited.unavailable())?;
        let quickest_us = finish_us(quickest.prediction);
        // A deadline does not end a job that has begun: one that is late takes the quickest choice.
        if let Some(deadline_ms) = constraints.policy.deadline_ms
            && quickest_us > constraints.time_left_us()
            && !constraints.has_begun()
        {
            let expected_ms = (quickest_us + u128::from(constraints.context.elapsed_us)).div_ceil(1000);
            return Err(RouteError::Deadline { deadline_ms, fabric: fabrics[quickest.fabric].id.clone(), expected_ms });
        }
        let slowest_us = match constraints.policy.max_slowdown_percent {
            0 => u128::MAX,
            percent => quickest_us * u128::from(percent.max(100)) / 100 + SLOWDOWN_GRACE_US,
        };
        Ok(Self { limit_us: slowest_us.min(constraints.time_left_us().max(quickest_us)), ..unlimited })
    }

    fn objective(&self) -> Objective {
        self.constraints.policy.objective
    }

    fn predictions(&self, fabric: usize) -> &'a [Prediction] {
        self.fabrics[fabric].predictions.as_deref().unwrap_or_default()
    }

    fn allowed_fabrics(&self) -> impl Iterator<Item = usize> {
        (0..self.fabrics.len()).filter(|&fabric| self.constraints.allows(&self.fabrics[fabric].id))
    }

    fn is_eligible(&self, prediction: &Prediction) -> bool {
        finish_us(prediction) <= self.limit_us
            && prediction.then.as_ref().is_none_or(|then| self.constraints.allows(&then.fabric))
    }

    /// Every choice that the job may take.
    fn eligible(&self) -> impl Iterator<Item = Choice<'a>> {
        let all = self.allowed_fabrics().flat_map(|fabric| {
            self.predictions(fabric).iter().enumerate().map(move |(index, prediction)| Choice {
                fabric,
                index,
                prediction,
            })
        });
        all.filter(|choice| self.is_eligible(choice.prediction))
    }

    fn quickest(&self) -> Option<Choice<'a>> {
        self.eligible().min_by_key(|choice| finish_us(choice.prediction))
    }

    fn best_on(&self, fabric: usize, is_allowed: impl Fn(&Prediction) -> bool) -> Option<Choice<'a>> {
        let index = best_index(self.predictions(fabric), self.objective(), is_allowed)?;
        Some(Choice { fabric, index, prediction: &self.predictions(fabric)[index] })
    }

    fn best_eligible_on(&self, fabric: usize) -> Option<Choice<'a>> {
        self.best_on(fabric, |prediction| self.is_eligible(prediction))
    }

    fn best(&self) -> Choice<'a> {
        let finalists = self.allowed_fabrics().filter_map(|fabric| self.best_eligible_on(fabric));
        let best = finalists.min_by_key(|choice| {
            let stays = self.constraints.context.incumbent.as_ref() == Some(&self.fabrics[choice.fabric].id);
            let margin_percent = if stays { move_margin_percent(choice.prediction) } else { 0 };
            score(choice.prediction, self.objective()).saturating_mul(100 - margin_percent)
        });
        best.expect("the quickest choice is always eligible")
    }

    /// The choice to try in place of `best`, so that its costs stay true, if the random number picks one. Each takes
    /// its odds' worth of that number's range.
    fn explore(&self, best: Choice<'a>) -> Option<Choice<'a>> {
        let exploration = self.constraints.context.chance?;
        if self.constraints.pin().is_some() || self.constraints.has_begun() {
            return None;
        }
        let random_ppm = (u128::from(exploration.draw) * MILLION) >> 32;
        let mut cumulative_ppm = 0;
        for choice in self.eligible().filter(|&choice| self.may_explore(choice, best, exploration.allowance_uj)) {
            cumulative_ppm += odds_ppm(choice, best, self.objective());
            if random_ppm < cumulative_ppm {
                return Some(choice);
            }
        }
        None
    }

    fn may_explore(&self, choice: Choice<'_>, best: Choice<'_>, budget_uj: u64) -> bool {
        let Choice { fabric, index, prediction } = choice;
        let objective = self.objective();
        let latest_us = finish_us(prediction) * (100 + u128::from(prediction.time_error_percent)) / 100;
        let max_score = score(best.prediction, objective).saturating_mul(MAX_EXPLORED_SLOWDOWN);
        // Each node explores its own fabrics, from its own budget.
        (fabric, index) != (best.fabric, best.index)
            && is_local(&self.fabrics[fabric].id)
            && prediction.load_uj == 0
            && prediction.then.is_none()
            && max_extra_uj(prediction, best.prediction.energy_uj) <= budget_uj
            && latest_us <= self.constraints.time_left_us()
            && (objective == Objective::Energy || score(prediction, objective) <= max_score)
    }

    fn reason(&self, winner: &Prediction) -> Reason {
        if self.constraints.context.after_failure {
            Reason::Failover
        } else if self.constraints.pin().is_some() {
            Reason::Pinned
        } else if self.any_scores_below(winner, score) {
            Reason::Constrained
        } else if winner.credit_uj > 0 && self.any_scores_below(winner, score_without_credit) {
            Reason::Amortized
        } else {
            Reason::Cheapest
        }
    }

    /// Whether any fabric would do better than the winner, but for exclusions, limits and margins.
    fn any_scores_below(&self, winner: &Prediction, score: fn(&Prediction, Objective) -> u128) -> bool {
        (0..self.fabrics.len())
            .filter(|&fabric| self.constraints.considers(&self.fabrics[fabric].id))
            .filter_map(|fabric| self.best_on(fabric, |_| true))
            .any(|other| score(other.prediction, self.objective()) < score(winner, self.objective()))
    }

    fn listing(&self, fabric: usize, winner: Choice<'_>) -> Listing {
        if fabric == winner.fabric {
            return Listing { index: winner.index, excluded: None };
        }
        let Some(best) = self.best_on(fabric, |_| true) else { return Listing { index: 0, excluded: None } };
        if let Some(reason) = self.constraints.why_not_allowed(&self.fabrics[fabric].id) {
            return Listing { index: best.index, excluded: Some(reason) };
        }
        if let Some(eligible) = self.best_eligible_on(fabric) {
            return Listing { index: eligible.index, excluded: None };
        }
        let time_left_us = self.constraints.time_left_us();
        let is_late = self.predictions(fabric).iter().all(|prediction| finish_us(prediction) > time_left_us);
        let reason = if is_late { "it would miss deadline_ms" } else { "it is slower than max_slowdown allows" };
        Listing { index: best.index, excluded: Some(reason.into()) }
    }

    fn unavailable(&self) -> RouteError {
        let Some(pin) = self.constraints.pin() else {
            let reasons = self.why_unavailable(|id| self.constraints.considers(id));
            return RouteError::Unavailable(format!("no fabric can run the job ({reasons})"));
        };
        // A kind without devices is listed under the kind's own name, with the reason.
        let reasons = self.why_unavailable(|id| self.constraints.matches(pin, id) || id == kind_of(pin));
        if reasons.is_empty() {
            let ids: Vec<&str> = self.fabrics.iter().map(|fabric| fabric.id.as_str()).collect();
            return RouteError::Unavailable(format!("there is no fabric `{pin}`; the fabrics are {}", ids.join(", ")));
        }
        RouteError::Unavailable(format!("the pinned fabric `{pin}` cannot run the job ({reasons})"))
    }

    fn why_unavailable(&self, is_wanted: impl Fn(&str) -> bool) -> String {
        let mut reasons = Vec::new();
        for PricedFabric { id, predictions } in self.fabrics.iter().filter(|fabric| is_wanted(&fabric.id)) {
            if let Err(reason) = predictions {
                reasons.push(format!("{id}: {reason}"));
            } else if let Some(reason) = self.constraints.why_not_allowed(id) {
                reasons.push(format!("{id}: {reason}"));
            }
        }
        reasons.join("; ")
    }
}

/// How a record lists a fabric.
struct Listing {
    /// The prediction that comes first.
    index: usize,
    /// Why the rule excludes the fabric, if it does.
    excluded: Option<String>,
}

impl Listing {
    fn candidate(self, fabric: PricedFabric) -> Candidate {
        match fabric.predictions {
            Ok(mut alternatives) => {
                let prediction = Some(alternatives.remove(self.index));
                Candidate { fabric: fabric.id, prediction, alternatives, excluded: self.excluded }
            }
            Err(reason) => {
                Candidate { fabric: fabric.id, prediction: None, alternatives: Vec::new(), excluded: Some(reason) }
            }
        }
    }
}

/// The index of the best of one fabric's allowed predictions. The most threads win, unless fewer are clearly better,
/// and either no slower or shown to be better by a counter.
pub(super) fn best_index(
    predictions: &[Prediction],
    objective: Objective,
    is_allowed: impl Fn(&Prediction) -> bool,
) -> Option<usize> {
    if let [only] = predictions {
        return if is_allowed(only) { Some(0) } else { None };
    }
    let allowed = predictions.iter().enumerate().filter(|(_, prediction)| is_allowed(prediction));
    let (default_index, default) =
        allowed.clone().min_by_key(|(_, prediction)| (Reverse(prediction.threads), score(prediction, objective)))?;
    let better = allowed.filter(|(_, other)| {
        let is_proven = other.duration_us <= default.duration_us || (has_own_power(other) && has_own_power(default));
        is_proven && clearly_beats(other, default, objective)
    });
    Some(better.min_by_key(|(_, other)| score(other, objective)).map_or(default_index, |(index, _)| index))
}

/// Whether a counter measured its power, on this fabric and at this thread count.
fn has_own_power(prediction: &Prediction) -> bool {
    prediction.method != Method::Estimated && !prediction.borrowed_power
}

pub(super) fn clearly_beats(prediction: &Prediction, other: &Prediction, objective: Objective) -> bool {
    let own = score(prediction, objective);
    let others = score(other, objective);
    own < others && own.saturating_mul(100) <= others.saturating_mul(100 - MIN_MARGIN_PERCENT)
}

/// What the rule minimises.
pub(super) fn score(prediction: &Prediction, objective: Objective) -> u128 {
    let credit_uj = prediction.credit_uj.min(prediction.load_uj);
    objective_value(objective, prediction.energy_uj.saturating_sub(credit_uj), finish_us(prediction))
}

fn score_without_credit(prediction: &Prediction, objective: Objective) -> u128 {
    objective_value(objective, prediction.energy_uj, finish_us(prediction))
}

fn objective_value(objective: Objective, energy_uj: u64, finish_us: u128) -> u128 {
    match objective {
        Objective::Energy => energy_uj.into(),
        Objective::Latency => finish_us,
        Objective::Edp => finish_us.saturating_mul(energy_uj.into()),
    }
}

fn finish_us(prediction: &Prediction) -> u128 {
    u128::from(prediction.duration_us) + u128::from(prediction.queue_us)
}

/// The gain that a generation moves for. If its time here is only a guess, the gain must exceed the guess's error: a
/// fabric that is left on too high a guess never gets to correct it.
fn move_margin_percent(staying: &Prediction) -> u128 {
    let error_percent = if staying.samples == 0 { staying.time_error_percent.into() } else { 0 };
    u128::clamp(error_percent, MIN_MARGIN_PERCENT, MAX_MARGIN_PERCENT)
}

/// The most that exploring should cost beyond `instead_of_uj`.
pub(crate) fn max_extra_uj(explored: &Prediction, instead_of_uj: u64) -> u64 {
    explored.energy_uj.saturating_add(explored.uncertainty_uj).saturating_sub(instead_of_uj).max(1)
}

fn odds_ppm(choice: Choice<'_>, best: Choice<'_>, objective: Objective) -> u128 {
    let own_score = score(choice.prediction, objective);
    let best_score = score(best.prediction, objective);
    let lowest_percent = 100_u128.saturating_sub(choice.prediction.time_error_percent.into());
    let may_be_best = own_score.saturating_mul(lowest_percent) < best_score.saturating_mul(100);
    if choice.prediction.samples < MIN_TRUSTED_SAMPLES && may_be_best {
        return PROMISING_ODDS_PPM;
    }
    let is_close = choice.fabric != best.fabric && own_score <= best_score.saturating_mul(CLOSE_RATIO);
    let spend_ppm = if is_close { CLOSE_SPEND_PPM } else { DISTANT_SPEND_PPM };
    let extra_uj = choice.prediction.energy_uj.saturating_sub(best.prediction.energy_uj).max(1);
    (spend_ppm * u128::from(best.prediction.energy_uj) / u128::from(extra_uj)).clamp(MIN_ODDS_PPM, MAX_ODDS_PPM)
}
