//! What one job has spent on fabrics, and which of them have failed it.

use std::sync::Arc;
use std::time::Duration;

use joulemux_fabrics::conform::{self, Probe};
use joulemux_fabrics::{FabricError, RunError};
use joulemux_meter::now_us;
use joulemux_protocol::{Energy, EnergyUse, ErrorCode, FabricFailure, FabricIdentity, JobError, Timing};
use joulemux_scheduler::{Decision, Grant, Operation, Policy, Work};

use super::router::{Router, has_failed};
use crate::Cancel;
use crate::activity::Activity;
use crate::device::{AccountId, Device, EnergyAccount, TaskResult, Worker, is_gpu};
use crate::health::{self, WrongResult};
use crate::machine::Machine;

pub(super) struct Execution<'a> {
    pub(super) machine: &'a Arc<Machine>,
    pub(super) job_id: String,
    pub(super) cancel: Cancel,
    pub(super) started_us: u64,
    /// The first decision that was acted on.
    pub(super) route: Option<Decision>,
    /// The fabrics that failed this job, and how.
    pub(super) failures: Vec<FabricFailure>,
    /// Those that gave a wrong int8 product, or failed a probe.
    pub(super) found_wrong: Vec<String>,
    /// Whether a fabric's schedule asks for a check of this job.
    pub(super) is_check_due: bool,
    pub(super) spent: Spending,
    _busy: Activity,
}

/// A job's time and energy.
#[derive(Default)]
pub(super) struct Spending {
    /// What the budget for exploring and sampling has advanced.
    pub(super) grant: Option<Grant>,
    /// Every fabric that was given work.
    used: Vec<Arc<Device>>,
    /// Those that have not been settled.
    accounts: Vec<EnergyAccount>,
    queue_ns: u64,
    run_ns: u64,
}

impl Spending {
    pub(super) fn account(&mut self, device: &Arc<Device>) -> AccountId {
        self.open_account(device).id
    }

    fn open_account(&mut self, device: &Arc<Device>) -> &mut EnergyAccount {
        if !self.used.iter().any(|used| used.id == device.id) {
            self.used.push(Arc::clone(device));
        }
        let known = self.accounts.iter().position(|account| account.device.id == device.id);
        let index = known.unwrap_or(self.accounts.len());
        if known.is_none() {
            self.accounts.push(EnergyAccount::open(device));
        }
        &mut self.accounts[index]
    }

    /// For a wait that is in no fabric's queue.
    pub(super) fn add_wait(&mut self, wait: Duration) {
        self.queue_ns += wait.as_nanos() as u64;
    }

    pub(super) fn last_used(&self) -> Option<&Arc<Device>> {
        self.used.last()
    }

    pub(super) fn identities(&self) -> Vec<FabricIdentity> {
        self.used.iter().map(|device| device.identity()).collect()
    }

    pub(super) fn timing(&self) -> Timing {
        Timing { queue_us: self.queue_ns.div_ceil(1000), run_us: self.run_ns.div_ceil(1000), prefill_us: None }
    }
}

impl<'a> Execution<'a> {
    pub(super) fn begin(machine: &'a Arc<Machine>, job_id: &str, cancel: Cancel) -> Self {
        Self {
            machine,
            job_id: job_id.into(),
            cancel,
            started_us: now_us(),
            route: None,
            failures: Vec::new(),
            found_wrong: Vec::new(),
            is_check_due: false,
            spent: Spending::default(),
            _busy: machine.activity.begin(),
        }
    }

    pub(super) fn elapsed_us(&self) -> u64 {
        now_us() - self.started_us
    }

    pub(super) fn check_not_cancelled(&self) -> Result<(), JobError> {
        if self.cancel.is_cancelled() {
            return Err(JobError::new(ErrorCode::Cancelled, "the job was cancelled"));
        }
        Ok(())
    }

    pub(super) fn router<'b>(&'b self, policy: &'b Policy) -> Router<'b> {
        Router { devices: &self.machine.devices, policy, failures: &self.failures }
    }

    pub(super) fn has_failed(&self, device: &Device) -> bool {
        has_failed(&self.failures, device)
    }

    /// Notes the job's first decision, and books it if it explores.
    pub(super) fn act_on(&mut self, decision: &Decision) {
        self.spent.grant = self.machine.budget.lock().unwrap().book(decision);
        self.route = Some(decision.clone());
    }

    /// Runs `task`, which does `work` with all of the fabric's threads. The result is as that of [`Self::charge`].
    pub(super) fn run<T: Send + 'static>(
        &mut self,
        device: &Arc<Device>,
        work: Work,
        task: impl FnOnce(&mut Worker) -> Result<T, RunError> + Send + 'static,
    ) -> Result<Option<T>, JobError> {
        let account = self.spent.account(device);
        self.charge(device, device.run(account, work, task))
    }

    /// Charges what a task took, even if it failed. `None` means that the fabric failed, and will not be offered to
    /// this job again. An error is the job's own, and would be the same on any fabric.
    pub(super) fn charge<T>(&mut self, device: &Arc<Device>, done: TaskResult<T>) -> Result<Option<T>, JobError> {
        self.spent.open_account(device).usage.add(&done.usage);
        self.spent.queue_ns += done.queue_ns;
        self.spent.run_ns += done.run_ns;
        let error = match done.result {
            Ok(value) => return Ok(Some(value)),
            Err(RunError::Refused(refusal)) => return Err(refusal.into()),
            Err(error) => error,
        };
        if let RunError::Fabric(FabricError::WrongResult(reason)) = &error {
            self.machine.totals.add_mismatch();
            let fault = WrongResult { job_id: Some(&self.job_id), ..WrongResult::new(reason) };
            health::quarantine(self.machine, device, fault);
            self.found_wrong.push(device.id.clone());
        } else {
            health::note_failure(self.machine, device, &error);
        }
        self.failures.push(FabricFailure { fabric: device.id.clone(), error: error.to_string() });
        Ok(None)
    }

    /// Notes that `authors` made the job's result, and returns whether it stands. It does not if one has been
    /// quarantined meanwhile, which then counts as having failed. A quarantine names every job that got past this.
    pub(super) fn accept_from(&mut self, authors: &[Arc<Device>], counted_as: Option<Probe>) -> bool {
        for author in authors {
            author.trust.note_job(&self.job_id);
        }
        for author in authors.iter().filter(|author| is_gpu(author.kind)) {
            if let Some(kind) = counted_as
                && author.trust.count_result(kind)
            {
                self.is_check_due = true;
                self.probe(author, kind);
            }
        }
        let failures_before = self.failures.len();
        for author in authors.iter().filter(|author| author.trust.was_quarantined_since(self.started_us)) {
            let error = FabricError::Driver("it was quarantined while it ran the job".into()).to_string();
            self.failures.push(FabricFailure { fabric: author.id.clone(), error });
        }
        self.failures.len() == failures_before
    }

    /// A GPU's scheduled probe has an account of its own, since the job did not ask for it.
    fn probe(&mut self, device: &Arc<Device>, kind: Probe) {
        let operation = match kind {
            Probe::GemmI8 => Operation::GemmI8,
            Probe::GemmF32 => Operation::GemmF32,
            Probe::Softmax => Operation::Softmax,
            Probe::Decode => Operation::Decode,
        };
        let mut probe = Execution::begin(self.machine, &self.job_id, Cancel::default());
        // A failure that is no wrong result says nothing of the job's.
        _ = probe.run(device, Work { operation, size: 1 }, move |worker| Ok(conform::probe(&*worker.fabric, kind)?));
        if let Some(energy) = probe.settle() {
            self.machine.totals.add_energy(EnergyUse::CrossCheck, &energy, 1);
        }
        self.found_wrong.append(&mut probe.found_wrong);
    }

    /// The energy of all that has run since the last call, if anything has.
    pub(super) fn settle(&mut self) -> Option<Energy> {
        let energy = Energy::of(self.spent.accounts.drain(..).flat_map(|account| account.settle(1).0).collect());
        if let Some(grant) = self.spent.grant.take() {
            let spent_uj = energy.as_ref().map_or(0, |energy| energy.above_idle_uj);
            self.machine.budget.lock().unwrap().settle(grant, spent_uj);
        }
        energy
    }
}
