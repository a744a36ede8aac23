//! How an engine is set up.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use joulemux_fabrics::{FabricKind, Opener, Options, Unavailable, discover};
use joulemux_kernels::cpu::Isa;
use joulemux_scheduler::{names, split_node};

use crate::{Limits, is_node_name};

/// The settings of an [`crate::Engine`]. Start from [`Config::new`].
#[derive(Clone, Debug)]
pub struct Config {
    /// Holds the keys, the log, stored tensors, verdicts and costs.
    pub data_dir: PathBuf,
    /// Stands for `/sys`.
    pub sysfs: PathBuf,
    /// Opens only this fabric or kind, beside the reference. The default is all of them.
    pub fabric: Option<String>,
    /// Threads of the `cpu` fabric. The default is one per core.
    pub threads: Option<NonZeroUsize>,
    /// The instruction set of the `cpu` fabric. The default is the best one here.
    pub isa: Option<Isa>,
    /// The only models that jobs may name.
    pub models: Vec<String>,
    /// How much KV memory each model may keep from finished jobs. The default follows its size.
    pub prefix_cache_bytes: Option<u64>,
    /// Whether to start after timing only the quick sizes, and calibrate the rest when the machine is idle.
    pub calibrate_when_idle: bool,
    /// The share of jobs, in millionths, that is computed again on a second fabric in the background.
    /// 0 also ends the scheduled checks of GPUs.
    pub cross_check_ppm: u32,
    /// How much memory each fabric may use to keep uploaded weights packed.
    pub resident_weight_bytes: u64,
    /// What a job or a caller may ask for.
    pub limits: Limits,
    /// Its name in a cluster, which it joins through a [`crate::Node`].
    pub node: Option<String>,
}

impl Config {
    /// Every kind of fabric, and no model.
    pub fn new(data_dir: &Path) -> Self {
        let sysfs = "/sys".into();
        Self {
            data_dir: data_dir.into(),
            sysfs,
            fabric: None,
            threads: None,
            isa: None,
            models: Vec::new(),
            prefix_cache_bytes: None,
            calibrate_when_idle: false,
            cross_check_ppm: 2000,
            resident_weight_bytes: 256 << 20,
            limits: Limits::default(),
            node: None,
        }
    }

    /// Whether this kind is worth looking for.
    pub(crate) fn wants(&self, kind: FabricKind) -> bool {
        self.fabric.as_ref().is_none_or(|name| names(&kind.to_string(), name))
    }

    /// The wanted devices of one kind, with their ids.
    pub(crate) fn devices(&self, kind: FabricKind) -> Result<Vec<(String, Opener)>, Unavailable> {
        let options = Options { cpu_name: joulemux_meter::host_cpu_name(), threads: self.threads, isa: self.isa };
        let mut devices: Vec<_> = (0..).map(|index| kind.fabric_id(index)).zip(discover(kind, &options)?).collect();
        if let Some(name) = self.fabric.as_ref().filter(|_| self.wants(kind)) {
            devices.retain(|(id, _)| names(name, id));
            if devices.is_empty() {
                return Err(Unavailable { reason: format!("there is no {name}"), fix: format!("use --fabric {kind}") });
            }
        }
        Ok(devices)
    }
}

/// Whether `name` is a kind of fabric, or could be the id of one.
pub fn is_fabric_name(name: &str) -> bool {
    let index = name.split_once(':').and_then(|(_, index)| index.parse().ok());
    FabricKind::ALL.into_iter().any(|kind| name == index.map_or(kind.to_string(), |index| kind.fabric_id(index)))
}

/// The same, with `NODE/` before it or not. Either half may then be `*`.
pub fn is_cluster_fabric_name(name: &str) -> bool {
    match split_node(name) {
        (Some(node), fabric) => (node == "*" || is_node_name(node)) && (fabric == "*" || is_fabric_name(fabric)),
        (None, fabric) => is_fabric_name(fabric),
    }
}
