//! When a job takes a way other than the best, so that the costs of that way stay true.

use crate::route::{Choice, Field};
use crate::{Objective, Prediction};

const MILLION: u128 = 1_000_000;
/// A time is trusted after this many runs.
const ENOUGH_SAMPLES: u32 = 3;
/// The odds of a way whose time is not yet trusted, and whose error leaves room for it to be the best.
const PROMISING_PPM: u128 = 250_000;
/// Every other way has odds between these. The floor is permanent, since any cost may change.
const FLOOR_PPM: u128 = 100;
const CEILING_PPM: u128 = 10_000;
/// Between them, the odds are such that a way costs this share of a job's energy on average, so that
/// many tiny jobs cannot use up what the large ones earn.
const RIVAL_SPEND_PPM: u128 = 2000;
const OUTSIDER_SPEND_PPM: u128 = 200;
/// A rival is another fabric within this factor of the best.
const RIVAL_RATIO: u128 = 3;
/// A job that asked for speed is never given a way that is worse by more than this factor.
const HURRIED_RATIO: u128 = 2;

/// The most that `way` should cost beyond `instead_of_uj`.
pub(crate) fn stake_uj(way: &Prediction, instead_of_uj: u64) -> u64 {
    way.energy_uj.saturating_add(way.uncertainty_uj).saturating_sub(instead_of_uj).max(1)
}

/// The way to try in place of `best`, if the draw picks one. Each takes its odds' worth of the draw's range.
pub(crate) fn explore<'a>(field: &Field<'a>, best: Choice<'a>) -> Option<Choice<'a>> {
    let (terms, objective) = (field.terms, field.terms.policy.objective);
    let chance = terms.situation.chance.filter(|_| terms.pin().is_none() && !terms.has_begun())?;
    let may_be_tried = |&Choice { fabric, index, way }: &Choice<'_>| {
        let latest_us = way.finish_us() * (100 + u128::from(way.time_error_percent)) / 100;
        let is_too_slow = way.score(objective) > best.way.score(objective).saturating_mul(HURRIED_RATIO);
        // Each node explores its own fabrics, from its own allowance.
        (fabric, index) != (best.fabric, best.index)
            && field.is_local(fabric)
            && (way.load_uj == 0 && way.then.is_none())
            && stake_uj(way, best.way.energy_uj) <= chance.allowance_uj
            && latest_us <= terms.deadline_us()
            && (objective == Objective::Energy || !is_too_slow)
    };
    let (draw_ppm, mut taken_ppm) = ((u128::from(chance.draw) * MILLION) >> 32, 0);
    field.open_ways().filter(may_be_tried).find(|&choice| {
        taken_ppm += odds_ppm(choice, best, objective);
        draw_ppm < taken_ppm
    })
}

fn odds_ppm(choice: Choice<'_>, best: Choice<'_>, objective: Objective) -> u128 {
    let (score, best_score) = (choice.way.score(objective), best.way.score(objective));
    let least_percent = 100_u128.saturating_sub(choice.way.time_error_percent.into());
    if choice.way.samples < ENOUGH_SAMPLES && score.saturating_mul(least_percent) < best_score.saturating_mul(100) {
        return PROMISING_PPM;
    }
    let is_rival = choice.fabric != best.fabric && score <= best_score.saturating_mul(RIVAL_RATIO);
    let spend_ppm = if is_rival { RIVAL_SPEND_PPM } else { OUTSIDER_SPEND_PPM };
    let extra_uj = choice.way.energy_uj.saturating_sub(best.way.energy_uj).max(1);
    (spend_ppm * u128::from(best.way.energy_uj) / u128::from(extra_uj)).clamp(FLOOR_PPM, CEILING_PPM)
}
