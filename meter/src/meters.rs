//! The machine's power domains, each made once.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use crate::identity::HostCpu;
use crate::nvml::Board;
use crate::sampler::SamplerThread;
use crate::sensor::Discovery;
use crate::{Domain, GpuIdentity, hwmon, rapl, rating};

/// The machine's power domains. One thread reads all their counters until this is dropped.
#[derive(Debug)]
pub struct Meters {
    sysfs_root: PathBuf,
    host: Arc<Domain>,
    gpus: Mutex<Gpus>,
}

#[derive(Debug)]
struct Gpus {
    /// Each card under every UUID and address that it has been called by.
    by_name: HashMap<String, Arc<Domain>>,
    sampler: SamplerThread,
}

impl Meters {
    /// Looks for the host's counters under `sysfs_root`, which is normally `/sys`. What is missing becomes an
    /// estimate with a reason. NVML can be slow to start, so it is left alone until a GPU is asked for.
    pub fn discover(sysfs_root: &Path) -> Self {
        let cpu = HostCpu::identify();
        let mut sampler = SamplerThread::default();
        let discovery = rapl::discover(sysfs_root, cpu.logical_cores);
        let host = Arc::new(Domain::new("host".to_owned(), discovery, rating::Rated::host(&cpu), &mut sampler));
        Self { sysfs_root: sysfs_root.to_owned(), host, gpus: Mutex::new(Gpus { by_name: HashMap::new(), sampler }) }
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

        let Gpus { by_name, sampler } = &mut *self.gpus.lock().unwrap_or_else(PoisonError::into_inner);
        let domain = names.iter().find_map(|name| by_name.get(name)).cloned().unwrap_or_else(|| {
            let discovery = match board {
                Ok(board) => board.discover(),
                Err(missing) => self.hwmon(gpu).unwrap_or(Discovery::nothing(missing)),
            };
            let rated = rating::Rated::gpu(gpu, discovery.limit_mw);
            Arc::new(Domain::new(format!("gpu-{}", names[0]), discovery, rated, sampler))
        });
        for name in names {
            by_name.entry(name).or_insert_with(|| Arc::clone(&domain));
        }
        domain
    }

    /// An integrated GPU is left out, because its sensor includes the CPU, which the host already counts.
    fn hwmon(&self, gpu: &GpuIdentity) -> Option<Discovery> {
        if gpu.integrated {
            return None;
        }
        hwmon::discover(&self.sysfs_root, &gpu.canonical_pci_address()?)
    }
}
