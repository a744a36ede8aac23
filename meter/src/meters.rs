//! The machine's power domains, each made once.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use crate::identity::HostCpu;
use crate::nvml::Board;
use crate::sensor::Discovery;
use crate::{Domain, GpuIdentity, rapl, rating};

const HOST_ESTIMATE: &str = "CPU time at published watts per core";
const GPU_ESTIMATE: &str = "busy time at the board's rated watts";

/// The machine's power domains.
#[derive(Debug)]
pub struct Meters {
    host: Arc<Domain>,
    /// Each card under every UUID and address that it has been called by.
    gpus: Mutex<HashMap<String, Arc<Domain>>>,
}

impl Meters {
    /// Looks for the host's counters under `sysfs_root`, which is normally `/sys`. What is missing becomes an
    /// estimate with a reason. NVML can be slow to start, so it is left alone until a GPU is asked for.
    pub fn discover(sysfs_root: &Path) -> Self {
        let rating = rating::for_host(&HostCpu::identify());
        let host = Domain::new("host".to_owned(), rapl::discover(sysfs_root), rating, HOST_ESTIMATE);
        Self { host: Arc::new(host), gpus: Mutex::default() }
    }

    /// The CPU packages and their memory, with any integrated or software GPU.
    pub fn host(&self) -> Arc<Domain> {
        Arc::clone(&self.host)
    }

    /// A GPU's domain. A card has only one, whether it is named by UUID or by PCI address. Without NVML, it takes
    /// an identity that holds both to connect the two.
    pub fn gpu(&self, gpu: &GpuIdentity) -> Arc<Domain> {
        let board = Board::find(gpu);
        // The address comes before the UUID because every API reports it, so the id is the same whoever asks first.
        let board_uuid = board.as_ref().ok().map(|board| board.uuid().to_owned());
        let mut names: Vec<_> =
            [board_uuid, gpu.canonical_pci_address(), gpu.canonical_uuid()].into_iter().flatten().collect();
        if names.is_empty() {
            names.push(gpu.canonical_name());
        }

        let mut gpus = self.gpus.lock().unwrap_or_else(PoisonError::into_inner);
        let domain = names.iter().find_map(|name| gpus.get(name)).cloned().unwrap_or_else(|| {
            let rating = rating::for_gpu(gpu, board.as_ref().ok().and_then(Board::power_limit_mw));
            let discovery = board.map_or_else(Discovery::nothing, Board::discover);
            Arc::new(Domain::new(format!("gpu-{}", names[0]), discovery, rating, GPU_ESTIMATE))
        });
        for name in names {
            gpus.entry(name).or_insert_with(|| Arc::clone(&domain));
        }
        domain
    }
}
