//! Sends one job's work to fabrics, and keeps its account of time and energy.

use std::cell::Cell;
use std::sync::Arc;

use joulemux_fabrics::conform::Probe;
use joulemux_fabrics::{FabricError, RunError};
use joulemux_meter::now_us;
use joulemux_scheduler::{Decision, Grant, Offer, Policy, RoutingContext, Work, names, route};

use super::random_bytes;
use crate::fleet::{Done, Entry, Fault, Fleet, Member, Station, Tab, Ticket};
use crate::nodes::{Attempt, Brief};
use crate::{Cancel, Energy, JobError};

/// A decision, and the fabric that it picked.
#[derive(Clone)]
pub(crate) struct Placement {
    pub(crate) decision: Decision,
    pub(super) member: Arc<Member>,
}

pub(crate) struct Dispatch<'a> {
    pub(super) fleet: &'a Arc<Fleet>,
    pub(crate) id: String,
    pub(crate) policy: Policy,
    pub(crate) cancel: Cancel,
    /// In a cluster, which attempt at the job this is.
    pub(super) attempt: Option<Attempt>,
    /// The job's text and its caller, if another node may be asked to check it.
    pub(crate) brief: Option<(Brief, String)>,
    /// The first decision, if it has been made among the fabrics of all nodes.
    pub(super) given: Cell<Option<Decision>>,
    /// The fabrics that failed this job, and how.
    pub(super) failures: Vec<(String, String)>,
    /// Those of them that gave a wrong int8 product, or failed a probe.
    pub(super) caught: Vec<String>,
    /// The kind of work that the job's result counts as, in its fabrics' schedules of checks.
    pub(super) counted_as: Option<Probe>,
    /// Whether one of those schedules asks for a check of this job.
    pub(super) is_check_due: bool,
    pub(super) used: Vec<Arc<Member>>,
    /// The first decision that was acted on.
    pub(super) route: Option<Decision>,
    pub(super) warnings: Vec<String>,
    pub(super) started_us: u64,
    pub(super) queue_ns: u64,
    pub(super) run_ns: u64,
    /// What the allowance for exploring and sampling has advanced.
    pub(super) grant: Option<Grant>,
    /// Whether a generation keeps its first fabric unless that fails.
    pub(super) must_stay: bool,
    tabs: Vec<Tab>,
}

impl<'a> Dispatch<'a> {
    pub(crate) fn new(fleet: &'a Arc<Fleet>, id: String, mut policy: Policy, cancel: Cancel) -> Self {
        policy.pin = policy.pin.or_else(|| fleet.default_pin());
        Self {
            fleet,
            id,
            policy,
            cancel,
            attempt: None,
            brief: None,
            given: Cell::new(None),
            failures: Vec::new(),
            caught: Vec::new(),
            counted_as: None,
            is_check_due: false,
            used: Vec::new(),
            route: None,
            warnings: Vec::new(),
            started_us: now_us(),
            queue_ns: 0,
            run_ns: 0,
            grant: None,
            must_stay: false,
            tabs: Vec::new(),
        }
    }

    /// Makes this one attempt at a job, after others that had these `failures`.
    pub(crate) fn take_up(&mut self, attempt: Attempt, decision: Option<Decision>, failures: Vec<(String, String)>) {
        if !failures.is_empty() {
            self.started_us = now_us();
        }
        (self.attempt, self.given, self.failures) = (Some(attempt), Cell::new(decision), failures);
    }

    /// This node's name, if the job is another's. Its receipt then names every fabric with its node.
    pub(super) fn host_node(&self) -> Option<&str> {
        self.attempt.as_ref().filter(|attempt| attempt.sent_by.is_some()).map(|attempt| &*attempt.node)
    }

    /// Only a job's first decision may explore, and only on the job's own node.
    pub(super) fn first_situation(&self, may_explore: bool) -> Result<RoutingContext, JobError> {
        let draw = u32::from_le_bytes(random_bytes()?);
        let may_explore = may_explore && self.host_node().is_none();
        let chance = may_explore.then(|| self.fleet.allowance.lock().unwrap().chance(draw));
        Ok(RoutingContext { chance, ..RoutingContext::default() })
    }

    /// The situation of a job that has begun under `first`.
    pub(crate) fn later_situation(&self, first: &RoutingContext, after_failure: bool) -> RoutingContext {
        let elapsed_us = now_us() - self.started_us;
        RoutingContext { pin: first.pin.clone(), after_failure, elapsed_us, ..RoutingContext::default() }
    }

    pub(super) fn check_not_cancelled(&self) -> Result<(), JobError> {
        if self.cancel.is_cancelled() { Err(JobError::new(ErrorCode::Cancelled, "the job was cancelled")) } else { Ok(()) }
    }

    /// Takes each sound fabric's offer, and routes among them.
    pub(super) fn decide(
        &self,
        situation: RoutingContext,
        offer: impl Fn(&Member) -> Option<Offer>,
    ) -> Result<Placement, JobError> {
        if let Some(decision) = self.given.take()
            && let Some(member) = self.admitted(&decision.fabric)
            && member.thread_counts.contains(&decision.threads)
        {
            return Ok(Placement { decision, member });
        }
        let (decision, member) = self.decide_among(situation, &[], offer)?;
        Ok(Placement { decision, member: member.expect("only an open fabric is priced") })
    }

    /// The same, with the offers of other nodes too. If one of those wins, there is no member.
    pub(super) fn decide_among(
        &self,
        situation: RoutingContext,
        abroad: &[Offer],
        offer: impl Fn(&Member) -> Option<Offer>,
    ) -> Result<(Decision, Option<Arc<Member>>), JobError> {
        // A job does not wait for a GPU's first tests, unless nothing else may run it.
        let pin = situation.pin.as_ref().or(self.policy.pin.as_ref());
        let is_pinned_to = |pin: &String, entry: &Entry| self.policy.names(pin, &entry.id) || names(&entry.id, pin);
        let awaited = |entry: &Entry| pin.map_or(entry.is_host(), |pin| is_pinned_to(pin, entry));
        let attempt = |entries: Vec<Entry>| {
            let offers = entries.iter().map(|entry| self.offer(entry, &offer)).chain(abroad.iter().cloned()).collect();
            let decision = route(offers, &self.policy, situation.clone())?;
            let winner = entries.into_iter().find(|entry| entry.id == decision.fabric).and_then(|entry| entry.member);
            Ok((decision, winner))
        };
        attempt(self.fleet.entries_when_settled(awaited)).or_else(|error: JobError| match pin {
            None if error.code == ErrorCode::FabricUnavailable => attempt(self.fleet.entries_when_settled(|_| true)),
            _ => Err(error),
        })
    }

    /// The fabric of this node that `name` stands for, if it is admitted.
    pub(super) fn admitted(&self, name: &str) -> Option<Arc<Member>> {
        self.fleet.admitted().into_iter().find(|member| self.policy.names(name, &member.id))
    }

    fn offer(&self, entry: &Entry, offer: impl Fn(&Member) -> Option<Offer>) -> Offer {
        let failure = self.failures.iter().find(|(id, _)| *id == entry.id);
        let offered = match (failure, entry.admitted()) {
            (Some((_, failure)), _) => Err(format!("it failed this job: {failure}")),
            (None, None) => Err(entry.reason.clone().unwrap_or_default()),
            (None, Some(member)) => offer(member).ok_or_else(|| "it is not calibrated for this".into()),
        };
        offered.unwrap_or_else(|reason| Offer::unusable(&entry.id, reason))
    }

    /// Notes that the job acts on a decision.
    pub(super) fn follow(&mut self, decision: &Decision) {
        if self.route.is_none() {
            self.grant = self.grant.take().or_else(|| self.fleet.allowance.lock().unwrap().book(decision));
            self.route = Some(decision.clone());
        }
    }

    /// Runs `work` under another policy, on the same account.
    pub(super) fn under<T>(&mut self, policy: Policy, work: impl FnOnce(&mut Self) -> T) -> T {
        let own = std::mem::replace(&mut self.policy, policy);
        let result = work(self);
        self.policy = own;
        result
    }

    pub(super) fn has_failed(&self, member: &Member) -> bool {
        self.failures.iter().any(|(id, _)| *id == member.id)
    }

    pub(super) fn ticket(&mut self, member: &Arc<Member>, threads: u32) -> Ticket {
        self.tab(member).ticket(threads)
    }

    fn tab(&mut self, member: &Arc<Member>) -> &mut Tab {
        if !self.used.iter().any(|used| used.id == member.id) {
            self.used.push(Arc::clone(member));
        }
        let index = self.tabs.iter().position(|tab| tab.member.id == member.id).unwrap_or_else(|| {
            self.tabs.push(Tab::open(member));
            self.tabs.len() - 1
        });
        &mut self.tabs[index]
    }

    /// Runs `task`, which does `work` with all of the fabric's threads, and accounts for it.
    pub(super) fn run<T: Send + 'static>(
        &mut self,
        member: &Arc<Member>,
        work: Work,
        task: impl FnOnce(&mut Station) -> Result<T, RunError> + Send + 'static,
    ) -> Result<Option<T>, JobError> {
        let ticket = self.ticket(member, member.thread_counts[0]);
        self.account(member, member.run(ticket, work, task))
    }

    /// Charges what a task took. `None` means that the fabric failed, and will not be offered to
    /// this job again.
    pub(super) fn account<T>(&mut self, member: &Arc<Member>, done: Done<T>) -> Result<Option<T>, JobError> {
        // A failed attempt spent energy too.
        self.tab(member).bill.add(&done.bill);
        self.queue_ns += done.queue_ns;
        self.run_ns += done.run_ns;
        match done.result {
            Ok(value) => Ok(Some(value)),
            Err(RunError::Refused(refusal)) => Err(refusal.into()),
            Err(error) => {
                if let RunError::Fabric(FabricError::WrongResult(reason)) = &error {
                    let fault = Fault { job_id: Some(&self.id), ..Fault::new(reason) };
                    self.fleet.tally.add_mismatch();
                    self.fleet.quarantine(member, fault);
                    self.caught.push(member.id.clone());
                } else {
                    self.fleet.note_failure(member, &error);
                }
                self.failures.push((member.id.clone(), error.to_string()));
                Ok(None)
            }
        }
    }

    /// Notes that `authors` made the job's result, unless one has been quarantined meanwhile. Then
    /// it counts as having failed. A quarantine names every job that got past this.
    pub(super) fn accept_from(&mut self, authors: &[Arc<Member>]) -> bool {
        authors.iter().for_each(|author| author.note_job(&self.id));
        self.probe_if_due(authors);
        let spoiled: Vec<_> = authors.iter().filter(|author| author.was_quarantined_since(self.started_us)).collect();
        let failure = FabricError::Driver("it was quarantined while it ran the job".into()).to_string();
        self.failures.extend(spoiled.iter().map(|author| (author.id.clone(), failure.clone())));
        spoiled.is_empty()
    }

    /// The energy of all that has run since the last call, if anything has.
    pub(super) fn settle(&mut self) -> Option<Energy> {
        let energy = Energy::of(self.tabs.drain(..).flat_map(|tab| tab.settle(1).0).collect());
        if let Some(grant) = self.grant.take() {
            self.fleet
                .allowance
                .lock()
                .unwrap()
                .settle(grant, energy.as_ref().map_or(0, |energy| energy.above_idle_uj));
        }
        energy
    }
}
