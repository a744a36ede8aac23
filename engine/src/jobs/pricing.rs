//! What is left of a generation, as each fabric would have to do it.

use std::collections::BTreeMap;
use std::sync::Arc;

use joulemux_kernels::decode::Shape;
use joulemux_scheduler::{Item, Later, Offer, Quote, RoutingContext, Work};

use super::dispatch::{Dispatch, Placement};
use super::journey::{CHUNK_ROWS, Journey};
use super::request::OPEN_ENDED_STEPS;
use crate::JobError;
use crate::fleet::Member;
use crate::fleet::work::{load_work, move_work, step_work};

/// The prefill from `cached` tokens to `len`: its whole chunks, and its last.
pub(crate) fn prefill_items(shape: &Shape, cached: u32, len: u32, expected_ns: impl Fn(Work) -> u64) -> [Item; 2] {
    let (whole_chunks, last_rows) = ((len - cached - 1) / CHUNK_ROWS, (len - cached - 1) % CHUNK_ROWS + 1);
    let middle_chunk = step_work(shape, (cached + len - last_rows).saturating_sub(CHUNK_ROWS) / 2, CHUNK_ROWS);
    // A step of a few rows still reads every weight once.
    let [one_row, all_rows] = [1, last_rows].map(|rows| step_work(shape, len - rows, rows));
    let last_chunk = std::cmp::max_by_key(one_row, all_rows, |&work| expected_ns(work));
    [Item::times(middle_chunk, whole_chunks.into()), Item::times(last_chunk, 1)]
}

impl Journey {
    /// Where the generation would start.
    pub(super) fn route(&self, dispatch: &Dispatch<'_>, situation: RoutingContext) -> Result<Placement, JobError> {
        if !self.schedule.is_empty() {
            return self.route_schedule(dispatch);
        }
        dispatch.decide(situation, |member| self.first_offer(dispatch, member))
    }

    /// The fabric that is best for the prefill may not be the one that goes on, so the two are priced apart.
    pub(super) fn first_offer(&self, dispatch: &Dispatch<'_>, member: &Member) -> Option<Offer> {
        let ((len, ..), later_steps) = (self.progress(), self.expected_steps() - 1);
        let moving = Item::times(move_work(self.served.shape(), len), 1);
        let mut offer = self.offer(member, self.quote(dispatch, member, 0)?);
        if later_steps > 0 {
            offer.later = Some(Later {
                steps: member.quote(&[self.later_steps(later_steps)])?,
                leave: member.quote(&[moving])?,
                arrive: member.quote(&[self.loading(member), moving])?,
            });
        }
        offer.rent_uj = self.served.rent.lock().unwrap().paid_uj(&member.id);
        Some(offer)
    }

    /// Prices all that is left on each fabric, which spreads the cost of moving there over it.
    pub(super) fn reroute(&self, dispatch: &Dispatch<'_>, situation: RoutingContext) -> Result<Placement, JobError> {
        let later_steps = self.expected_steps() - 1;
        dispatch.decide(situation, |member| Some(self.offer(member, self.quote(dispatch, member, later_steps)?)))
    }

    fn expected_steps(&self) -> u32 {
        self.progress().2.min(if self.is_open_ended { OPEN_ENDED_STEPS } else { u32::MAX })
    }

    fn offer(&self, member: &Member, quote: Quote) -> Offer {
        if self.may_load || member.has_model(&self.served.name) {
            return Offer::priced(&member.id, quote, member.queue_us(false));
        }
        Offer::unusable(&member.id, "the model is not on it".into())
    }

    fn loading(&self, member: &Member) -> Item {
        Item::times(load_work(self.served.model.plan()), (!member.has_model(&self.served.name)).into())
    }

    fn later_steps(&self, count: u32) -> Item {
        Item::times(step_work(self.served.shape(), self.progress().0 + count / 2, 1), count.into())
    }

    /// The next step on `member`, with all that must come there first, and `later_steps` more.
    fn quote(&self, dispatch: &Dispatch<'_>, member: &Member, later_steps: u32) -> Option<Quote> {
        let ((len, ..), shape) = (self.progress(), self.served.shape());
        let (source, cached) = self.source_for(dispatch, member).unzip();
        let cached = cached.unwrap_or(self.held(member));
        let missing = cached - self.held(member);
        let moving = Item::times(move_work(shape, missing), (missing > 0).into());
        let [whole, last] = prefill_items(shape, cached, len, |work| member.expected_ns(work, member.thread_counts[0]));
        let own = member.quote(&[self.loading(member), moving, whole, last, self.later_steps(later_steps)])?;
        match source {
            Some(cache) => Some(own.plus(&cache.member.quote(&[moving])?)),
            None => Some(own),
        }
    }

    /// Checks every entry of the schedule, and prices the whole of it under its first.
    pub(super) fn route_schedule(&self, dispatch: &Dispatch<'_>) -> Result<Placement, JobError> {
        let pinned = |pin: &String| RoutingContext { pin: Some(pin.clone()), ..RoutingContext::default() };
        // An incumbent is never refused for its deadline, which is checked once, on the whole.
        let resolve = |pin: &String| {
            Ok(self.reroute(dispatch, RoutingContext { incumbent: Some(pin.clone()), ..pinned(pin) })?.member)
        };
        let stops = self.schedule.iter().map(resolve).collect::<Result<Vec<_>, JobError>>()?;
        let later = self.scheduled_items(&stops);
        dispatch.decide(pinned(&stops[0].id), |member| {
            if member.id == stops[0].id {
                let add =
                    |quote: Quote, (stop, items): &(&Arc<Member>, Vec<Item>)| Some(quote.plus(&stop.quote(items)?));
                return Some(self.offer(member, later.values().try_fold(self.quote(dispatch, member, 0)?, add)?));
            }
            let reason = match stops.iter().any(|stop| stop.id == member.id) {
                true => format!("its steps are priced under {}", stops[0].id),
                false => "it is not in fabric_schedule".into(),
            };
            Some(Offer::unusable(&member.id, reason))
        })
    }

    /// What each stop does after the prefill.
    fn scheduled_items<'a>(&self, stops: &'a [Arc<Member>]) -> BTreeMap<&'a str, (&'a Arc<Member>, Vec<Item>)> {
        let ((len, ..), shape) = (self.progress(), self.served.shape());
        let (mut held, mut items) = (BTreeMap::from([(&stops[0].id, len)]), BTreeMap::new());
        let mut add = |stop: &'a Arc<Member>, item| items.entry(&*stop.id).or_insert((stop, Vec::new())).1.push(item);
        let hops = stops.iter().cycle().zip(stops.iter().cycle().skip(1));
        for (step, (source, member)) in (1..self.expected_steps()).zip(hops) {
            let held = held.insert(&member.id, len + step);
            if held.is_none() {
                add(member, self.loading(member));
            }
            if source.id != member.id {
                let moving = Item::times(move_work(shape, len + step - 1 - held.unwrap_or(0)), 1);
                [source, member].into_iter().for_each(|end| add(end, moving));
            }
            add(member, Item::times(step_work(shape, len + step - 1, 1), 1));
        }
        items
    }
}
