//! What is left of a generation, as each fabric would have to do it.

use std::collections::BTreeMap;
use std::sync::Arc;

use joulemux_kernels::decode::Shape;
use joulemux_protocol::{FabricFailure, JobError};
use joulemux_scheduler::{Item, Later, Offer, Quote, RoutingContext};

use super::driver::DecodeDriver;
use super::router::{Placement, Router};
use crate::device::Device;
use crate::work::{load_work, move_work, prefill_items, step_work};

/// A generation as it stands at one decision.
pub(super) struct Pricing<'a> {
    pub(super) driver: &'a DecodeDriver,
    /// The KV rows on these fabrics are of no use.
    pub(super) failures: &'a [FabricFailure],
    pub(super) token_count: u32,
    /// The next step included.
    pub(super) expected_steps: u32,
}

/// What each fabric of a schedule does after the prefill, by its id.
type ScheduledItems<'a> = BTreeMap<&'a str, (&'a Device, Vec<Item>)>;

impl Pricing<'_> {
    /// Where the generation would start.
    pub(super) fn place_first(&self, router: &Router<'_>, context: RoutingContext) -> Result<Placement, JobError> {
        if self.driver.schedule.is_empty() {
            router.place(context, &|device| self.first_offer(device))
        } else {
            self.place_schedule(router)
        }
    }

    /// Prices all that is left on each fabric, which spreads the cost of moving there over it.
    pub(super) fn place_rest(&self, router: &Router<'_>, context: RoutingContext) -> Result<Placement, JobError> {
        router.place(context, &|device| Some(offer(device, self.quote(device, self.expected_steps - 1)?)))
    }

    /// The fabric that is best for the prefill may not be the one that goes on, so the two are priced apart.
    pub(super) fn first_offer(&self, device: &Device) -> Option<Offer> {
        let mut offer = offer(device, self.quote(device, 0)?);
        if self.expected_steps > 1 {
            let moving = Item::times(move_work(self.shape(), self.token_count), 1);
            offer.later = Some(Later {
                steps: device.quote(&[self.later_steps(self.expected_steps - 1)])?,
                leave: device.quote(&[moving])?,
                arrive: device.quote(&[self.loading(device), moving])?,
            });
        }
        offer.load_credit_uj = self.driver.served.load_credit.lock().unwrap().paid_uj(&device.id);
        Some(offer)
    }

    fn shape(&self) -> &Shape {
        self.driver.served.shape()
    }

    fn loading(&self, device: &Device) -> Item {
        let served = &self.driver.served;
        Item::times(load_work(served.model.plan()), u64::from(!device.has_model(served.weights.key)))
    }

    fn later_steps(&self, count: u32) -> Item {
        Item::times(step_work(self.shape(), self.token_count + count / 2, 1), count.into())
    }

    /// The next step on `device`, with all that must come there first, and `later_steps` more.
    fn quote(&self, device: &Device, later_steps: u32) -> Option<Quote> {
        let held = self.driver.held(device);
        let source = self.driver.source_for(device, self.failures);
        let cached = source.as_ref().map_or(held, |rows| rows.positions);
        let moving = Item::times(move_work(self.shape(), cached - held), u64::from(cached > held));
        let expected_ns = |work| device.expected_ns(work, device.all_threads());
        let [whole, last] = prefill_items(self.shape(), cached, self.token_count, expected_ns);
        let own = device.quote(&[self.loading(device), moving, whole, last, self.later_steps(later_steps)])?;
        match source {
            Some(rows) => Some(own.plus(&rows.kv.device.quote(&[moving])?)),
            None => Some(own),
        }
    }

    /// Checks every entry of the schedule, and prices the whole of it under its first.
    fn place_schedule(&self, router: &Router<'_>) -> Result<Placement, JobError> {
        let mut stops = Vec::new();
        for pin in &self.driver.schedule {
            // An incumbent is never refused for its deadline, which is checked once, on the whole.
            let context = RoutingContext { pin: Some(pin.clone()), incumbent: Some(pin.clone()), ..Default::default() };
            stops.push(self.place_rest(router, context)?.device);
        }
        let first_id = &stops[0].id;
        let later = self.scheduled_items(&stops);
        router.place(RoutingContext { pin: Some(first_id.clone()), ..Default::default() }, &|device| {
            if device.id == *first_id {
                let mut quote = self.quote(device, 0)?;
                for (stop, items) in later.values() {
                    quote = quote.plus(&stop.quote(items)?);
                }
                Some(offer(device, quote))
            } else if stops.iter().any(|stop| stop.id == device.id) {
                Some(Offer::unusable(&device.id, format!("its steps are priced under {first_id}")))
            } else {
                Some(Offer::unusable(&device.id, "it is not in fabric_schedule".into()))
            }
        })
    }

    fn scheduled_items<'a>(&self, stops: &'a [Arc<Device>]) -> ScheduledItems<'a> {
        let mut items = ScheduledItems::new();
        let mut add = |stop: &'a Device, item| items.entry(&stop.id).or_insert((stop, Vec::new())).1.push(item);
        let mut held = BTreeMap::from([(&stops[0].id, self.token_count)]);
        for step in 1..self.expected_steps {
            let source = &stops[(step as usize - 1) % stops.len()];
            let device = &stops[step as usize % stops.len()];
            let position = self.token_count + step - 1;
            let held_before = held.insert(&device.id, position + 1);
            if held_before.is_none() {
                add(device, self.loading(device));
            }
            if source.id != device.id {
                let moving = Item::times(move_work(self.shape(), position - held_before.unwrap_or(0)), 1);
                add(source, moving);
                add(device, moving);
            }
            add(device, Item::times(step_work(self.shape(), position, 1), 1));
        }
        items
    }
}

fn offer(device: &Device, quote: Quote) -> Offer {
    Offer::priced(&device.id, quote, device.queue_us())
}
