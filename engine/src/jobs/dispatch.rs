//! Sends one job's work to fabrics, and keeps its account of time and energy.

use std::sync::Arc;

use joulemux_fabrics::{FabricError, RunError};
use joulemux_scheduler::{Bill, Candidate, Decision, Policy, Prediction, Time, Work, names, route};

use crate::JobError;
use crate::fleet::{Done, Entry, Fleet, Member, Station};

/// Some work, and how many times it is needed.
#[derive(Clone)]
pub(super) struct Item {
    /// Where it happens, if not on the fabric that is being priced.
    pub(super) elsewhere: Option<Arc<Member>>,
    pub(super) work: Work,
    pub(super) count: u64,
}

impl Item {
    pub(super) fn times(work: Work, count: u64) -> Self {
        Self { elsewhere: None, work, count }
    }
}

pub(crate) struct Dispatch<'a> {
    fleet: &'a Fleet,
    pub(super) policy: Policy,
    /// The fabrics that failed this job, and how.
    pub(super) failures: Vec<(String, String)>,
    pub(super) used: Vec<Arc<Member>>,
    pub(super) bill: Bill,
    pub(super) queue_ns: u64,
    pub(super) run_ns: u64,
}

impl<'a> Dispatch<'a> {
    pub(crate) fn new(fleet: &'a Fleet, mut policy: Policy) -> Self {
        policy.pin = policy.pin.or_else(|| fleet.default_pin());
        Self { fleet, policy, failures: Vec::new(), used: Vec::new(), bill: Bill::default(), queue_ns: 0, run_ns: 0 }
    }

    /// Prices `items` on every fabric, and routes by `policy`.
    pub(super) fn decide(
        &self,
        policy: &Policy,
        items: impl Fn(&Member) -> Vec<Item>,
    ) -> Result<(Decision, Arc<Member>), JobError> {
        // A job does not wait for a GPU's first tests, unless nothing else may run it.
        let is_pinned_to = |pin: &String, entry: &Entry| names(pin, &entry.id) || names(&entry.id, pin);
        let awaited = |entry: &Entry| policy.pin.as_ref().map_or(entry.is_host(), |pin| is_pinned_to(pin, entry));
        let attempt = |entries: Vec<Entry>| {
            let decision = route(entries.iter().map(|entry| self.candidate(entry, &items)).collect(), policy)?;
            let winner = entries.into_iter().find(|entry| entry.id == decision.fabric).and_then(|entry| entry.member);
            Ok((decision, winner.expect("only an open fabric is priced")))
        };
        attempt(self.fleet.entries_when_settled(awaited)).or_else(|error: JobError| match policy.pin {
            None if error.code == "fabric_unavailable" => attempt(self.fleet.entries_when_settled(|_| true)),
            _ => Err(error),
        })
    }

    fn candidate(&self, entry: &Entry, items: impl Fn(&Member) -> Vec<Item>) -> Candidate {
        let failure = self.failures.iter().find(|(id, _)| *id == entry.id);
        let priced = match (failure, entry.admitted()) {
            (Some((_, failure)), _) => Err(format!("it failed this job: {failure}")),
            (None, None) => Err(entry.reason.clone().unwrap_or_default()),
            (None, Some(member)) => {
                self.predict(member, items(member)).ok_or_else(|| "it is not calibrated for this".into())
            }
        };
        priced.map_or_else(
            |reason| Candidate::unusable(&entry.id, reason),
            |prediction| Candidate::priced(&entry.id, prediction),
        )
    }

    fn predict(&self, member: &Member, items: Vec<Item>) -> Option<Prediction> {
        let (mut bill, mut total) = (Bill::default(), Time::default());
        for Item { elsewhere, work, count } in items.into_iter().filter(|item| item.count > 0) {
            let member = elsewhere.as_deref().unwrap_or(member);
            let time = member.expected_time(work)?.times(count);
            self.fleet.charge(&mut bill, member, work, time);
            total = total + time;
        }
        let energy = bill.energy()?;
        Some(Prediction {
            energy_uj: energy.above_idle_uj,
            uncertainty_uj: energy.uncertainty_uj,
            method: energy.method,
            // The cap keeps the figure exact in JSON.
            duration_us: total.busy_ns.div_ceil(1000).min(1 << 48),
            queue_us: member.queued_ns() / 1000,
        })
    }

    /// The policy for the next decision.
    pub(super) fn next_policy(&self, failures_before: usize) -> Policy {
        Policy { after_failure: self.failures.len() > failures_before, ..self.policy.clone() }
    }

    pub(super) fn has_failed(&self, member: &Member) -> bool {
        self.failures.iter().any(|(id, _)| *id == member.id)
    }

    /// Runs `task`, which does `work`, and accounts for it.
    pub(super) fn run<T: Send + 'static>(
        &mut self,
        member: &Arc<Member>,
        work: Work,
        task: impl FnOnce(&mut Station) -> Result<T, RunError> + Send + 'static,
    ) -> Result<Option<T>, JobError> {
        self.account(member, work, member.run(member.expected_ns(work), task))
    }

    /// Charges what a task took. `None` means that the fabric failed, and will not be offered to
    /// this job again.
    pub(super) fn account<T>(
        &mut self,
        member: &Arc<Member>,
        work: Work,
        done: Done<T>,
    ) -> Result<Option<T>, JobError> {
        // A failed attempt spent energy too.
        self.fleet.charge(&mut self.bill, member, work, done.time);
        self.queue_ns += done.queue_ns;
        self.run_ns += done.run_ns;
        if !self.used.iter().any(|used| used.id == member.id) {
            self.used.push(Arc::clone(member));
        }
        match done.result {
            Ok(value) => Ok(Some(value)),
            Err(RunError::Refused(refusal)) => Err(refusal.into()),
            Err(RunError::Fabric(error)) => {
                if matches!(error, FabricError::Lost(_)) {
                    self.fleet.mark_lost(&member.id, error.to_string());
                }
                self.failures.push((member.id.clone(), error.to_string()));
                Ok(None)
            }
        }
    }
}
