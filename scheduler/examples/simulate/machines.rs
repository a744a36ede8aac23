//! The true time and energy of each device, which the router never sees.
//!
//! The figures are round numbers of the order that such hardware has. None was measured.

use crate::jobs::Submission;

pub(crate) struct MachineSpec {
    pub(crate) name: &'static str,
    /// The CPU, then the main GPU, then any other fabric.
    pub(crate) devices: &'static [DeviceSpec],
    /// The mean time between two jobs.
    pub(crate) gap_ns: f64,
}

pub(crate) const CPU: usize = 0;
pub(crate) const GPU: usize = 1;

/// Rates are per nanosecond, and for a CPU per thread. Watts are above idle.
pub(crate) struct DeviceSpec {
    pub(crate) id: &'static str,
    pub(crate) threads: &'static [u32],
    /// Waking a CPU's threads, or a round trip to a GPU.
    start_ns: f64,
    launch_ns: f64,
    float_macs: f64,
    int_macs: f64,
    memory_bytes: f64,
    /// All of a CPU's threads together, or the link to a GPU.
    shared_bytes: f64,
    /// Drawn whenever it works.
    awake_w: f64,
    /// On top of that, for each busy core or for a fully loaded GPU.
    working_w: f64,
}

pub(crate) const MACHINES: [MachineSpec; 3] = [LAPTOP, DESKTOP, SERVER];

#[rustfmt::skip]
const LAPTOP: MachineSpec = MachineSpec { name: "laptop, integrated GPU", gap_ns: 100e6, devices: &[
    DeviceSpec { id: "cpu", threads: &[8, 4, 1], start_ns: 20e3, launch_ns: 2e3, float_macs: 35.0, int_macs: 100.0, memory_bytes: 15.0, shared_bytes: 50.0, awake_w: 4.0, working_w: 3.0 },
    // WGSL does float arithmetic on bit patterns, which is slow.
    DeviceSpec { id: "webgpu:0", threads: &[1], start_ns: 200e3, launch_ns: 10e3, float_macs: 30.0, int_macs: 1500.0, memory_bytes: 50.0, shared_bytes: 10.0, awake_w: 4.0, working_w: 10.0 },
]};

#[rustfmt::skip]
const DESKTOP: MachineSpec = MachineSpec { name: "desktop, graphics card", gap_ns: 30e6, devices: &[
    DeviceSpec { id: "cpu", threads: &[8, 4, 1], start_ns: 15e3, launch_ns: 1e3, float_macs: 60.0, int_macs: 240.0, memory_bytes: 20.0, shared_bytes: 60.0, awake_w: 15.0, working_w: 10.0 },
    DeviceSpec { id: "cuda:0", threads: &[1], start_ns: 30e3, launch_ns: 3e3, float_macs: 10e3, int_macs: 40e3, memory_bytes: 450.0, shared_bytes: 12.0, awake_w: 40.0, working_w: 160.0 },
    DeviceSpec { id: "webgpu:0", threads: &[1], start_ns: 200e3, launch_ns: 10e3, float_macs: 300.0, int_macs: 8e3, memory_bytes: 400.0, shared_bytes: 6.0, awake_w: 40.0, working_w: 160.0 },
]};

#[rustfmt::skip]
const SERVER: MachineSpec = MachineSpec { name: "server, data-centre GPU", gap_ns: 15e6, devices: &[
    DeviceSpec { id: "cpu", threads: &[32, 8, 1], start_ns: 30e3, launch_ns: 3e3, float_macs: 50.0, int_macs: 200.0, memory_bytes: 12.0, shared_bytes: 200.0, awake_w: 30.0, working_w: 6.0 },
    DeviceSpec { id: "cuda:0", threads: &[1], start_ns: 30e3, launch_ns: 3e3, float_macs: 20e3, int_macs: 200e3, memory_bytes: 2000.0, shared_bytes: 20.0, awake_w: 70.0, working_w: 430.0 },
]};

/// One run, without noise.
#[derive(Clone, Copy)]
pub(crate) struct TrueCost {
    pub(crate) busy_ns: f64,
    pub(crate) cpu_ns: f64,
    /// What the fabric's own meter would see, and what the host adds to drive a GPU.
    pub(crate) own_uj: f64,
    pub(crate) host_uj: f64,
}

/// What a slowdown does to a device. Its power stays the same.
#[derive(Clone, Copy, Default)]
pub(crate) enum Drift {
    /// Kernels take twice as long, and launches and transfers do not change.
    #[default]
    Mild,
    /// Everything takes four times as long.
    Severe,
}

/// The state of the machine at some point of the run.
#[derive(Clone, Copy, Default)]
pub(crate) struct Conditions {
    drift: Drift,
    cpu_is_slow: bool,
    gpu_is_slow: bool,
    pub(crate) gpu_is_lost: bool,
}

impl Conditions {
    /// The GPU throttles, and later vanishes for a while. Then another program crowds the CPU's caches.
    pub(crate) fn at(percent: usize, drift: Drift) -> Self {
        let during = |range: std::ops::Range<usize>| range.contains(&percent);
        Self { drift, gpu_is_slow: during(15..35), gpu_is_lost: during(47..50), cpu_is_slow: during(60..80) }
    }

    pub(crate) fn has(self, device: usize) -> bool {
        !(self.gpu_is_lost && device == GPU)
    }
}

/// A device's index, and a thread count.
pub(crate) type DeviceThreads = (usize, u32);

impl MachineSpec {
    /// The power of one busy core on an otherwise idle host.
    pub(crate) fn core_w(&self) -> f64 {
        self.devices[CPU].awake_w + self.devices[CPU].working_w
    }

    pub(crate) fn places(&self) -> impl Iterator<Item = DeviceThreads> {
        self.devices
            .iter()
            .enumerate()
            .flat_map(|(index, device)| device.threads.iter().map(move |&count| (index, count)))
    }

    pub(crate) fn truth(&self, task: &Submission, (index, threads): DeviceThreads, conditions: Conditions) -> TrueCost {
        let device = &self.devices[index];
        let threads = f64::from(threads);
        let is_slow = if index == CPU { conditions.cpu_is_slow } else { conditions.gpu_is_slow };
        let (slowdown, overhead_slowdown) = match conditions.drift {
            _ if !is_slow => (1.0, 1.0),
            Drift::Mild => (2.0, 1.0),
            Drift::Severe => (4.0, 4.0),
        };
        let overhead_ns = device.start_ns + task.launches * device.launch_ns;
        let compute_ns = task.float_macs / device.float_macs + task.int_macs / device.int_macs;
        if index == CPU {
            // Each doubling of threads loses 7% to lower clocks and imbalance.
            let compute_ns = compute_ns / threads.powf(0.9);
            let memory_ns = task.memory_bytes / (threads * device.memory_bytes).min(device.shared_bytes);
            let busy_ns = slowdown * compute_ns.max(memory_ns)
                + overhead_slowdown * if threads > 1.0 { overhead_ns } else { 1e3 };
            let own_uj = busy_ns * (device.awake_w + threads * device.working_w) / 1e3;
            return TrueCost { busy_ns, cpu_ns: busy_ns * threads, own_uj, host_uj: 0.0 };
        }
        let memory_ns = task.memory_bytes / device.memory_bytes;
        let link_ns = task.link_bytes / device.shared_bytes;
        let busy_ns = overhead_slowdown * (overhead_ns + link_ns) + slowdown * compute_ns.max(memory_ns);
        // Waiting for memory draws less than computing.
        let loaded_ns = slowdown * compute_ns.max(0.6 * memory_ns);
        // The host copies and submits, and sleeps through the kernels.
        let cpu_ns = overhead_ns / 2.0 + link_ns;
        let own_uj = (busy_ns * device.awake_w + loaded_ns * device.working_w) / 1e3;
        TrueCost { busy_ns, cpu_ns, own_uj, host_uj: cpu_ns * self.core_w() / 1e3 }
    }

    pub(crate) fn energy_uj(&self, tasks: &[(Submission, u64)], place: DeviceThreads, conditions: Conditions) -> f64 {
        let energy_uj = |(task, count): &(Submission, u64)| {
            let truth = self.truth(task, place, conditions);
            *count as f64 * (truth.own_uj + truth.host_uj)
        };
        tasks.iter().map(energy_uj).sum()
    }
}
