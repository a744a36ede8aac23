//! The fabrics of this machine: bringing them up, and what is known about each.

mod admission;
mod batch;
mod bring_up;
mod host;
mod member;
mod quarantine;
mod records;
mod report;
mod slices;
mod tab;
mod trust;
pub(crate) mod work;
mod worker;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{JoinHandle, Thread};

use joulemux_fabrics::{FabricError, FabricKind, RunError};
use joulemux_meter::{ActivityGuard, Meters};
use joulemux_receipts::Log;
use joulemux_scheduler::ExplorationBudget;

pub(crate) use admission::{Admission, admit};
pub(crate) use member::{Done, Member};
pub(crate) use quarantine::Fault;
pub(crate) use records::time_text;
pub use report::{CostReport, FabricReport, Status};
pub(crate) use slices::{SLICE_NS, TensorOrder};
pub(crate) use tab::{Lap, Stopwatch, Tab, Ticket};
pub(crate) use worker::Station;

use crate::Config;
use crate::calibration::Agenda;
use crate::nodes::Nodes;
use crate::state::State;
use crate::statistics::Tally;
use host::Host;

const DEVICE_FIX: &str = "check the device and its driver, then restart joulemux";

/// A fabric, or the absence of one.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) id: String,
    pub(crate) kind: FabricKind,
    pub(crate) status: Status,
    pub(crate) reason: Option<String>,
    fix: Option<String>,
    pub(crate) member: Option<Arc<Member>>,
}

impl Entry {
    pub(crate) fn admitted(&self) -> Option<&Arc<Member>> {
        self.member.as_ref().filter(|_| self.status == Status::Admitted)
    }

    /// The cpu and the reference start within a second or two, so jobs wait for them.
    pub(crate) fn is_host(&self) -> bool {
        matches!(self.kind, FabricKind::Cpu | FabricKind::Reference)
    }
}

pub(crate) struct Fleet {
    pub(crate) config: Config,
    pub(crate) state: State,
    pub(crate) log: Log,
    /// The cluster, if this is a node of one.
    pub(crate) nodes: Option<Nodes>,
    pub(crate) host: Arc<Host>,
    pub(crate) agenda: Agenda,
    /// What exploration and sampled cross-checks may still spend.
    pub(crate) allowance: Mutex<ExplorationBudget>,
    pub(crate) tally: Tally,
    origin: String,
    meters: Meters,
    entries: Mutex<Vec<Entry>>,
    changed: Condvar,
    /// By meter. Fabrics that share a device take turns to start, or each would spoil the other's timing.
    start_turns: Mutex<BTreeMap<String, Arc<Mutex<()>>>>,
    jobs_begun: AtomicU64,
    jobs_ended: AtomicU64,
    stopping: AtomicBool,
    books: Mutex<records::Books>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

/// While one of these lives, the machine is not idle.
pub(crate) struct Activity<'a> {
    fleet: &'a Fleet,
    _hold: Option<ActivityGuard>,
}

impl Drop for Activity<'_> {
    fn drop(&mut self) {
        self.fleet.jobs_ended.fetch_add(1, Ordering::SeqCst);
    }
}

impl Fleet {
    /// Returns at once. The fabrics come up on their own threads.
    pub(crate) fn start(config: Config, state: State, log: Log, nodes: Option<Nodes>) -> Arc<Self> {
        let (meters, origin) = (Meters::discover(&config.sysfs), log.public_keys().origin().to_owned());
        let kinds = FabricKind::ALL.into_iter().filter(|&kind| kind == FabricKind::Reference || config.wants(kind));
        let fleet = Arc::new(Self {
            host: Arc::new(Host::new(meters.host(), &state, &origin)),
            entries: Mutex::new(kinds.map(|kind| Entry::starting(kind, kind.to_string())).collect()),
            allowance: Mutex::new(state.get("allowance", "").unwrap_or_default()),
            config,
            state,
            log,
            nodes,
            agenda: Agenda::default(),
            tally: Tally::default(),
            origin,
            meters,
            changed: Condvar::new(),
            start_turns: Mutex::default(),
            jobs_begun: AtomicU64::new(0),
            jobs_ended: AtomicU64::new(0),
            stopping: AtomicBool::new(false),
            books: Mutex::default(),
            threads: Mutex::default(),
        });
        for entry in fleet.entries() {
            fleet.spawn(&entry.id, move |fleet| bring_up::kind(fleet, entry.kind));
        }
        fleet.spawn("books", |fleet| fleet.keep_books());
        fleet
    }

    /// Ends every thread, after the work that it has begun.
    pub(crate) fn stop(&self) {
        self.stopping.store(true, Ordering::SeqCst);
        self.entries_when_settled(|_| true).iter().flat_map(|entry| &entry.member).for_each(|member| member.stop());
        let threads = std::mem::take(&mut *self.threads.lock().unwrap());
        for thread in threads {
            thread.thread().unpark();
            // A panic was printed when it happened.
            let _ = thread.join();
        }
        self.close_books();
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::SeqCst)
    }

    pub(crate) fn spawn(self: &Arc<Self>, name: &str, run: impl FnOnce(&Arc<Self>) + Send + 'static) -> Thread {
        let (fleet, mut threads) = (Arc::clone(self), self.threads.lock().unwrap());
        let spawned = std::thread::Builder::new().name(format!("jmx-{name}")).spawn(move || run(&fleet));
        let handle = spawned.expect("the system has room for one more thread");
        let thread = handle.thread().clone();
        threads.push(handle);
        thread
    }

    pub(crate) fn entries(&self) -> Vec<Entry> {
        self.entries_when_settled(|_| false)
    }

    /// Every entry, once none of the `awaited` ones is still starting.
    pub(crate) fn entries_when_settled(&self, awaited: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        let starting =
            |entries: &mut Vec<Entry>| entries.iter().any(|entry| entry.status == Status::Starting && awaited(entry));
        self.changed.wait_while(self.entries.lock().unwrap(), starting).unwrap().clone()
    }

    /// Replaces the entry with this id by any number of others.
    fn replace(&self, id: &str, with: impl FnOnce(Entry) -> Vec<Entry>) {
        let mut entries = self.entries.lock().unwrap();
        let index =
            entries.iter().position(|entry| entry.id == id).expect("entries are replaced only by their threads");
        let old = entries.remove(index);
        entries.splice(index..index, with(old));
        self.changed.notify_all();
    }

    /// A job that names no fabric gets the reference only if nothing else was to be opened.
    pub(crate) fn default_pin(&self) -> Option<String> {
        self.config.fabric.clone().filter(|_| self.config.wants(FabricKind::Reference))
    }

    pub(crate) fn admitted(&self) -> Vec<Arc<Member>> {
        self.entries.lock().unwrap().iter().filter_map(Entry::admitted).cloned().collect()
    }

    /// Gives a fabric no more work if the error is a wrong result, or the loss of its device.
    pub(crate) fn note_failure(&self, member: &Arc<Member>, error: &RunError) {
        if let RunError::Fabric(FabricError::WrongResult(reason)) = error {
            self.quarantine(member, Fault::new(reason));
        }
        if matches!(error, RunError::Fabric(FabricError::Lost(_))) {
            tracing::warn!(fabric = member.id, "{error}");
            let (reason, fix) = (Some(error.to_string()), Some(DEVICE_FIX.into()));
            self.replace(&member.id, |entry| vec![Entry { status: Status::Unavailable, reason, fix, ..entry }]);
            let own = Arc::clone(member);
            member.post(move |station| station.empty(&own));
        }
    }

    /// Calibration gives way while this lives, and the host's power is not taken for idle power.
    pub(crate) fn activity(&self) -> Activity<'_> {
        self.jobs_begun.fetch_add(1, Ordering::SeqCst);
        Activity { fleet: self, _hold: Some(self.host.domain.hold()) }
    }

    /// Calibration gives way while this lives, so that the machine is truly idle.
    pub(crate) fn hush(&self) -> Activity<'_> {
        self.jobs_begun.fetch_add(1, Ordering::SeqCst);
        Activity { fleet: self, _hold: None }
    }

    /// While the machine is idle, a number that changes as soon as it no longer is.
    pub(crate) fn idle_epoch(&self) -> Option<u64> {
        let ended = self.jobs_ended.load(Ordering::SeqCst);
        (ended == self.jobs_begun.load(Ordering::SeqCst) && !self.is_stopping()).then_some(ended)
    }
}
