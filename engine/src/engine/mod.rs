//! The engine: the owner of a data folder, its fabrics and its models.

mod models;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use joulemux_fabrics::FabricKind;
use joulemux_protocol::{
    BenchRequest, BenchResult, CostReport, CrossCheckEntry, CrossCheckVerdict, ErrorCode, FabricReport, FabricStatus,
    JobError, JobResponse, Operand, Predicate, Statistics, TensorRef,
};
use joulemux_receipts::Log;
use joulemux_scheduler::{Decision, Offer, Power, RoutingContext};
use joulemux_storage::{FolderLock, StorageError};

use crate::activity::{Activity, ActivityTracker, BackgroundThreads};
use crate::calibration::{self, CalibrationQueue, Scope};
use crate::device::{Command, DevicePool, DeviceStatus, Eviction, Host, ModelMemory};
use crate::execute::{self, ClaimedResult, ExecuteOptions, PreparedJob, SpotChecks, UnrunnableWork, UnsignedJob};
use crate::journal::Journal;
use crate::machine::Machine;
use crate::models::ServedModels;
use crate::state::StateStore;
use crate::statistics::RunningTotals;
use crate::{Config, EngineError, FabricDescriptor, FabricQueue, Job, ModelName};
use crate::{bench, report, startup, statements};

/// Runs jobs. Dropping it waits for its threads.
pub struct Engine {
    machine: Arc<Machine>,
    models: Arc<ServedModels>,
    /// Held while they are loaded, so that reloads take turns.
    configured_models: Mutex<Vec<ModelName>>,
    are_models_placed: AtomicBool,
    calibration: Arc<CalibrationQueue>,
    spot_checks: SpotChecks,
    threads: Arc<BackgroundThreads>,
    /// Declared last, so that it is released after everything else is closed.
    _lock: FolderLock,
}

/// Starting and stopping.
impl Engine {
    /// Takes the data folder, making it and its keys if need be. The fabrics start in the background.
    pub fn start(config: Config) -> Result<Self, EngineError> {
        let lock = FolderLock::acquire(&config.data_dir)?;
        let log = Log::open(&config.data_dir).map_err(StorageError::from)?;
        let journal = Journal::new(log, config.machine_name.clone());
        let state = StateStore::open(&config.data_dir)?;
        let host = Arc::new(Host::new(&config.sysfs, &state, journal.origin()));
        let kinds = FabricKind::ALL.into_iter().filter(|&kind| kind == FabricKind::Reference || config.wants(kind));
        let machine = Arc::new(Machine {
            devices: DevicePool::new(kinds),
            activity: ActivityTracker::new(Arc::clone(&host.domain)),
            budget: Mutex::new(state.get("allowance", "").unwrap_or_default()),
            model_memory: ModelMemory::new(config.model_memory_bytes),
            serves_models: AtomicBool::new(!config.models.is_empty()),
            totals: RunningTotals::default(),
            config,
            host,
            state,
            journal,
        });

        let threads = Arc::new(BackgroundThreads::default());
        startup::start_fabrics(&machine, &threads);
        let own = Arc::clone(&machine);
        threads.spawn("statements", move || statements::flush_periodically(&own));
        let configured_models = ModelName::parse_list(&machine.config.models);
        Ok(Self {
            models: Arc::new(ServedModels::new(&configured_models)),
            configured_models: Mutex::new(configured_models),
            are_models_placed: AtomicBool::new(machine.config.models.is_empty()),
            calibration: Arc::default(),
            spot_checks: SpotChecks::start(Arc::clone(&machine)),
            threads,
            machine,
            _lock: lock,
        })
    }

    /// Returns when no fabric is still starting.
    pub fn wait_for_fabrics(&self) {
        self.machine.devices.wait_for_all();
    }

    /// Succeeds while a job could run and get its receipt. It never waits for the disk.
    pub fn check_ready(&self) -> Result<(), JobError> {
        self.check_started()?;
        match self.log().write_fault() {
            Some(cause) => Err(not_ready(&format!("the log takes no receipts: {cause}"))),
            None => Ok(()),
        }
    }

    /// Succeeds once the fabrics have been tested, one is admitted, and the models are loaded.
    pub fn check_started(&self) -> Result<(), JobError> {
        let statuses = self.machine.devices.statuses();
        if let Some(entry) = statuses.iter().find(|entry| entry.status == FabricStatus::Starting) {
            return Err(not_ready(&format!("{} is still being tested", entry.id)));
        }
        let serves_on_reference = self.machine.config.default_pin().is_some();
        let mut admitted = statuses.iter().filter_map(DeviceStatus::admitted);
        if !admitted.any(|device| device.kind != FabricKind::Reference || serves_on_reference) {
            return Err(not_ready("no fabric but the reference is admitted"));
        }
        if !self.are_models_placed.load(SeqCst) {
            return Err(not_ready("the models are still being loaded"));
        }
        Ok(())
    }

    /// Logs the meters' totals and stores what has been learned, as dropping the engine does.
    pub fn flush(&self) {
        statements::flush(&self.machine);
    }

    /// Closes the log and `state.db`, so that neither leaves anything in a side file. It is for a process that ends
    /// without dropping the engine. To a job that still runs, this is a crash.
    pub fn close(&self) -> Result<(), StorageError> {
        let log_closed = self.log().close();
        let state_closed = self.machine.state.close();
        log_closed?;
        state_closed
    }
}

/// Jobs.
impl Engine {
    /// Prepares, executes and signs a job that has no stored tensor.
    pub fn run(&self, mut job: Job) -> Result<JobResponse, JobError> {
        let no_store = |name| Err(JobError::new(ErrorCode::NotFound, format!("there is no tensor {name}")));
        let prepared = self.prepare(&job, &no_store)?;
        let options = ExecuteOptions { sink: job.sink.take(), ..ExecuteOptions::default() };
        drop(job);
        self.sign(self.execute(prepared, options)?)
    }

    /// Reads the operands, or tokenizes the prompt. `find` gives the caller's stored tensors.
    /// Only the kernels' own limits are checked.
    pub fn prepare(
        &self,
        job: &Job,
        find: &dyn Fn(TensorRef) -> Result<Arc<Operand>, JobError>,
    ) -> Result<PreparedJob, JobError> {
        let _busy = self.activity();
        PreparedJob::new(job, &self.machine.config, &self.models, find)
    }

    /// A job that can only be routed among outside offers.
    pub fn prepare_unrunnable(&self, job: &Job, work: UnrunnableWork) -> PreparedJob {
        PreparedJob::unrunnable(job, &self.machine.config, work)
    }

    /// The context of a job's first decision, which may explore.
    pub fn first_context(&self, job: &PreparedJob) -> Result<RoutingContext, JobError> {
        if job.may_explore() { execute::first_context(&self.machine.budget) } else { Ok(RoutingContext::default()) }
    }

    /// Where a job would start on this machine now.
    pub fn route(&self, job: &PreparedJob, context: RoutingContext) -> Result<Decision, JobError> {
        let _busy = self.activity();
        job.route(&self.machine.devices, context)
    }

    /// The same among these `outside` offers too. It does not price a `fabric_schedule`.
    pub fn route_among(
        &self,
        job: &PreparedJob,
        context: RoutingContext,
        outside: &[Offer],
    ) -> Result<Decision, JobError> {
        let _busy = self.activity();
        job.route_among(&self.machine.devices, context, outside)
    }

    /// Runs a job to its end, well or not, after which it must be signed. An error means that it was refused before
    /// any fabric saw it, and gets no receipt.
    pub fn execute(&self, job: PreparedJob, options: ExecuteOptions<'_>) -> Result<UnsignedJob, JobError> {
        execute::execute(&self.machine, job, options)
    }

    /// Logs a job's receipt. Returns the response with its bundle, or the job's own error, or the log's.
    pub fn sign(&self, job: UnsignedJob) -> Result<JobResponse, JobError> {
        execute::sign(&self.machine, &self.spot_checks, job)
    }

    /// Checks a result that was made elsewhere, on the fabric that the job is pinned to, and logs what that took.
    /// `amend` may add to the entry before it is signed.
    pub fn check_result(
        &self,
        job: PreparedJob,
        claimed: &ClaimedResult,
        amend: &dyn Fn(&mut CrossCheckEntry),
    ) -> Result<CrossCheckVerdict, JobError> {
        execute::check_outside_result(&self.machine, job, claimed, amend)
    }

    /// Signs and logs an entry that the engine does not make itself.
    pub fn append(
        &self,
        id: &str,
        subject_name: &str,
        subject_sha256: [u8; 32],
        predicate: &impl Predicate,
    ) -> Result<(), JobError> {
        self.machine.journal.append(id, subject_name, subject_sha256, predicate)?;
        Ok(())
    }

    /// For work beside jobs, such as an upload. While it lives, the machine does not count as idle.
    pub fn activity(&self) -> Activity {
        self.machine.activity.begin()
    }
}

/// What an operator asks for.
impl Engine {
    /// Has every fabric timed and its power measured afresh, whenever the machine is idle. It
    /// returns at once, and [`FabricReport::calibrating`] shows the progress.
    pub fn calibrate(&self) {
        self.wait_for_fabrics();
        self.start_calibration(Scope::Everything);
    }

    fn start_calibration(&self, scope: Scope) {
        let models = Arc::clone(&self.models);
        // The first placement rested on a few small sizes.
        self.calibration.request(&self.machine, &self.threads, scope, move |machine| {
            for served in models.loaded() {
                // If this fails, so will a job, and say why.
                _ = execute::preload(machine, &served, Eviction::Forbidden);
            }
        });
    }

    /// What the last round of calibration could not measure.
    pub fn calibration_faults(&self) -> Vec<String> {
        self.calibration.faults()
    }

    /// Tests a quarantined fabric again, and gives it work if it passes.
    pub fn readmit(&self, id: &str) -> Result<(), JobError> {
        startup::readmit(&self.machine, id)?;
        // The first model may have come while it was out of service.
        calibration::time_what_is_unknown(&self.machine);
        self.calibrate_if_wanted();
        Ok(())
    }

    /// Repeats some work alone on one fabric. Jobs wait for each trial. It leaves no receipt, but
    /// with a counter it leaves a calibration.
    pub fn bench(&self, request: &BenchRequest) -> Result<BenchResult, JobError> {
        bench::bench(&self.machine, &self.models, request)
    }
}

/// What it can tell of itself.
impl Engine {
    /// The folder that it holds.
    pub fn data_dir(&self) -> &Path {
        &self.machine.config.data_dir
    }

    /// As in its [`Config`].
    pub fn machine_name(&self) -> Option<&str> {
        self.machine.config.machine_name.as_deref()
    }

    /// The log of receipts and other signed entries.
    pub fn log(&self) -> &Log {
        &self.machine.journal.log
    }

    /// Every fabric, and every kind that has none.
    pub fn fabrics(&self) -> Vec<FabricReport> {
        self.machine.devices.statuses().iter().map(|entry| self.fabric_report(entry)).collect()
    }

    /// What prices each open fabric.
    pub fn fabric_descriptors(&self) -> Vec<FabricDescriptor> {
        let describe =
            |entry: &DeviceStatus| Some(report::fabric_descriptor(entry.device.as_ref()?, self.fabric_report(entry)));
        self.machine.devices.statuses().iter().filter_map(describe).collect()
    }

    fn fabric_report(&self, entry: &DeviceStatus) -> FabricReport {
        report::fabric_report(entry, &self.machine, &self.calibration)
    }

    /// How busy each admitted fabric is, by its id.
    pub fn fabric_queues(&self) -> BTreeMap<String, FabricQueue> {
        self.machine.devices.admitted().iter().map(|device| (device.id.clone(), report::fabric_queue(device))).collect()
    }

    /// The power of a busy core.
    pub fn host_power(&self) -> Arc<Power> {
        self.machine.host.power()
    }

    /// What the router has learned.
    pub fn costs(&self) -> Vec<CostReport> {
        self.machine.devices.admitted().iter().flat_map(|device| report::cost_reports(device)).collect()
    }

    /// Totals since the start.
    pub fn statistics(&self) -> Statistics {
        self.machine.totals.read(self.machine.devices.admitted().iter().map(|device| device.load()).collect())
    }
}

impl Drop for Engine {
    /// Ends every thread, after the work that it has begun.
    fn drop(&mut self) {
        self.spot_checks.stop();
        self.machine.activity.stop();
        self.wait_for_fabrics();
        for device in self.machine.devices.opened() {
            device.send(Command::Stop);
        }
        self.threads.join();
        self.flush();
    }
}

fn not_ready(cause: &str) -> JobError {
    JobError::new(ErrorCode::Unavailable, format!("not ready: {cause}"))
}
