//! The fabrics of this machine: bringing them up, and what is known about each.

mod admission;
mod batch;
mod bring_up;
mod member;
mod power;
mod timing;
mod worker;
pub(crate) mod workload;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;

use joulemux_fabrics::Kind;
use joulemux_meter::{Domain, MeterInfo, Meters};
use joulemux_scheduler::Draw;
use serde::{Deserialize, Serialize};

pub(crate) use admission::{Admission, admit};
pub(crate) use member::{Done, Member};
pub(crate) use worker::Station;

use crate::Config;
use crate::state::State;

/// Whether a fabric is given work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It is being opened, tested or timed.
    Starting,
    /// It passed the conformance cases.
    Admitted,
    /// It failed one.
    Refused,
    /// It cannot be opened, or was lost.
    Unavailable,
}

/// One entry of `GET /v1/fabrics`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FabricReport {
    /// Such as `cuda:0`. A kind without devices goes by the kind's name.
    pub id: String,
    /// The kind of fabric.
    pub kind: Kind,
    /// The device's name, once it is open.
    pub device: Option<String>,
    /// The driver; on the CPU, the instruction set and the threads.
    pub driver: Option<String>,
    /// Whether it is given work.
    pub status: Status,
    /// Why it is not admitted, or why not with its preferred kernels.
    pub reason: Option<String>,
    /// What to do about that.
    pub fix: Option<String>,
    /// The meter of the silicon that it computes on.
    pub meter: Option<MeterInfo>,
    /// Whether a counter has measured its power at every calibrated size.
    pub power_measured: bool,
    /// Modules and pipelines compiled in this process.
    pub compilations: Option<u64>,
}

/// A fabric, or the absence of one.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) id: String,
    pub(crate) kind: Kind,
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
        matches!(self.kind, Kind::Cpu | Kind::Reference)
    }
}

pub(crate) struct Fleet {
    config: Config,
    state: State,
    meters: Meters,
    host: Arc<Domain>,
    host_cores: u64,
    /// The power of a busy core, once the host's counter has measured it.
    host_draw: Mutex<Option<Draw>>,
    entries: Mutex<Vec<Entry>>,
    changed: Condvar,
    jobs_begun: AtomicU64,
    jobs_ended: AtomicU64,
    stopping: AtomicBool,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

/// While one of these lives, the machine is not idle.
pub(crate) struct Activity<'a>(&'a Fleet);

impl Drop for Activity<'_> {
    fn drop(&mut self) {
        self.0.jobs_ended.fetch_add(1, Ordering::SeqCst);
    }
}

impl Fleet {
    /// Returns at once. The fabrics come up on their own threads.
    pub(crate) fn start(config: Config, state: State) -> Arc<Self> {
        let meters = Meters::discover(&config.sysfs);
        let host = meters.host();
        let kinds = Kind::ALL.into_iter().filter(|&kind| kind == Kind::Reference || config.wants(kind));
        let fleet = Arc::new(Self {
            host_draw: Mutex::new(state.get("host power", &power::host_key(&host)).filter(|_| !config.recalibrate)),
            entries: Mutex::new(kinds.map(|kind| Entry::starting(kind, kind.to_string())).collect()),
            config,
            state,
            meters,
            host,
            host_cores: joulemux_meter::host_cores(),
            changed: Condvar::new(),
            jobs_begun: AtomicU64::new(0),
            jobs_ended: AtomicU64::new(0),
            stopping: AtomicBool::new(false),
            threads: Mutex::default(),
        });
        for entry in fleet.entries() {
            fleet.spawn(&entry.id, move |fleet| bring_up::kind(fleet, entry.kind));
        }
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
    }

    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::SeqCst)
    }

    fn spawn(self: &Arc<Self>, name: &str, run: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let (fleet, mut threads) = (Arc::clone(self), self.threads.lock().unwrap());
        let thread = std::thread::Builder::new().name(format!("jmx-{name}")).spawn(move || run(&fleet));
        threads.push(thread.expect("the system has room for one more thread"));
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
        self.config.fabric.clone().filter(|_| self.config.wants(Kind::Reference))
    }

    /// Gives the fabric no more work.
    pub(crate) fn mark_lost(&self, id: &str, reason: String) {
        let fix = "check the device and its driver, then restart joulemux".into();
        self.replace(id, |entry| {
            vec![Entry { status: Status::Unavailable, reason: Some(reason), fix: Some(fix), ..entry }]
        });
    }

    pub(crate) fn activity(&self) -> Activity<'_> {
        self.jobs_begun.fetch_add(1, Ordering::SeqCst);
        Activity(self)
    }

    /// While the machine is idle, a number that changes as soon as it no longer is.
    fn idle_epoch(&self) -> Option<u64> {
        let ended = self.jobs_ended.load(Ordering::SeqCst);
        (ended == self.jobs_begun.load(Ordering::SeqCst) && !self.is_stopping()).then_some(ended)
    }

    pub(crate) fn reports(&self) -> Vec<FabricReport> {
        let report = |Entry { id, kind, status, reason, fix, member }| {
            let member: Option<&Member> = Option::as_deref(&member);
            FabricReport {
                id,
                kind,
                device: member.map(|member| member.info.device.clone()),
                driver: member.map(|member| member.info.driver.clone()),
                status,
                reason,
                fix,
                meter: member.map(|member| member.meter.info().clone()),
                power_measured: member.is_some_and(|member| status == Status::Admitted && self.power_measured(member)),
                compilations: member.map(Member::compilations),
            }
        };
        self.entries().into_iter().map(report).collect()
    }
}
