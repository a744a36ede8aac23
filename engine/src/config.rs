//! How an engine is set up.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use joulemux_fabrics::{Fabric, FabricKind, Opener, Options, Unavailable, discover};
use joulemux_kernels::cpu::Isa;
use joulemux_scheduler::names;

/// Where an engine gets its fabrics. A test passes in fabrics that fail as it says.
pub trait FabricSource: fmt::Debug + Send + Sync {
    /// One opener for each device of this kind, in the order of their ids.
    fn discover(&self, kind: FabricKind) -> Result<Vec<Opener>, Unavailable>;
}

/// The devices of this machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemFabrics {
    /// Threads of the `cpu` fabric. The default is one per core.
    pub threads: Option<NonZeroUsize>,
    /// The instruction set of the `cpu` fabric. The default is the best one here.
    pub isa: Option<Isa>,
}

impl FabricSource for SystemFabrics {
    fn discover(&self, kind: FabricKind) -> Result<Vec<Opener>, Unavailable> {
        discover(kind, &Options { cpu_name: joulemux_meter::host_cpu_name(), threads: self.threads, isa: self.isa })
    }
}

/// The settings of an engine. Start from [`Config::new`].
#[derive(Clone, Debug)]
pub struct Config {
    /// Holds the keys, the log, verdicts and costs.
    pub data_dir: PathBuf,
    /// Stands for `/sys`.
    pub sysfs: PathBuf,
    /// Opens only this fabric or kind, beside the reference. The default is all of them.
    pub fabric: Option<String>,
    /// Where the fabrics come from.
    pub fabric_source: Arc<dyn FabricSource>,
    /// The models to serve from the start, each as `NAME` or `ALIAS=NAME`.
    pub models: Vec<String>,
    /// How much of the host's memory the weights of all models may take. A larger model is refused.
    pub model_memory_bytes: u64,
    /// How much KV memory each model may keep from finished jobs. The default follows its size.
    pub prefix_cache_bytes: Option<u64>,
    /// Whether to start after timing only the quick sizes, and calibrate the rest when the machine is idle.
    pub calibrate_when_idle: bool,
    /// The share of jobs, in millionths, that is computed again on a second fabric in the background.
    /// 0 also ends the scheduled checks of GPUs.
    pub cross_check_ppm: u32,
    /// How much memory each fabric may use to keep uploaded weights packed.
    pub resident_weight_bytes: u64,
    /// The `node` of the log's entries about this machine.
    pub machine_name: Option<String>,
}

impl Config {
    /// Every kind of fabric that this machine has, and no model.
    pub fn new(data_dir: &Path) -> Self {
        Self {
            data_dir: data_dir.into(),
            sysfs: "/sys".into(),
            fabric: None,
            fabric_source: Arc::new(SystemFabrics::default()),
            models: Vec::new(),
            // The rest is for KV rows, operands and other programs.
            model_memory_bytes: joulemux_meter::host_memory_bytes().map_or(u64::MAX, |bytes| bytes / 5 * 4),
            prefix_cache_bytes: None,
            calibrate_when_idle: false,
            cross_check_ppm: 2000,
            resident_weight_bytes: 256 << 20,
            machine_name: None,
        }
    }

    /// Opens the fabric that is named, or else `cpu`, without testing it. Returns its id too.
    pub fn open_one_fabric(&self) -> Result<(String, Box<dyn Fabric>), Unavailable> {
        let named = FabricKind::ALL.into_iter().find(|&kind| self.fabric.is_some() && self.wants(kind));
        let (id, open) = self.devices(named.unwrap_or(FabricKind::Cpu))?.swap_remove(0);
        Ok((id, open()?))
    }

    /// Whether this kind is worth looking for.
    pub(crate) fn wants(&self, kind: FabricKind) -> bool {
        self.fabric.as_ref().is_none_or(|name| names(&kind.to_string(), name))
    }

    /// A job that names no fabric gets the reference only if nothing else was to be opened.
    pub(crate) fn default_pin(&self) -> Option<String> {
        self.fabric.clone().filter(|_| self.wants(FabricKind::Reference))
    }

    /// The wanted devices of one kind, with their ids.
    pub(crate) fn devices(&self, kind: FabricKind) -> Result<Vec<(String, Opener)>, Unavailable> {
        let ids = (0..).map(|index| kind.fabric_id(index));
        let mut devices: Vec<_> = ids.zip(self.fabric_source.discover(kind)?).collect();
        if let Some(name) = &self.fabric
            && self.wants(kind)
        {
            devices.retain(|(id, _)| names(name, id));
            if devices.is_empty() {
                return Err(Unavailable { reason: format!("there is no {name}"), fix: format!("use --fabric {kind}") });
            }
        }
        Ok(devices)
    }
}
