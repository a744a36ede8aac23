//! NVIDIA boards through NVML: the energy counter if it answers, or else power readings.

use std::sync::{Arc, OnceLock};

use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_POWER_INSTANT;
use nvml_wrapper::{Device, Nvml};

use crate::clock::{MILLISECOND_US, SECOND_US, now_us};
use crate::sensor::{
    Channel, Discovery, Hardware, IMPOSSIBLE_MW, Limitation, LoadCounters, Quantity, Sensor, SensorSpec,
};
use crate::{GpuIdentity, MeterSource};

/// Boards update every 20 to 100 ms, and NVML does not say which.
const TICK_US: u64 = 100 * MILLISECOND_US;
/// The plain power query is an average over this long on most boards since Ampere.
const AVERAGING_US: u64 = SECOND_US;
/// The list of processes takes milliseconds and a lock in the driver, so it is not asked for at every tick.
const PROCESS_POLL_US: u64 = 200 * MILLISECOND_US;

const OTHER_VENDORS: &str = "an AMD or Intel card needs its hwmon folder under /sys/bus/pci/devices";

type NvmlQuery = fn(&Device<'_>) -> Result<u64, NvmlError>;

pub(crate) struct Board {
    device: Device<'static>,
    uuid: String,
}

impl Board {
    /// Finds a card by UUID, or by address: under MIG, CUDA's UUID names a slice and not the board.
    pub(crate) fn find(gpu: &GpuIdentity) -> Result<Self, Limitation> {
        let uuid = gpu.canonical_uuid();
        let address = gpu.canonical_pci_address();
        if uuid.is_none() && address.is_none() {
            return Err(Limitation {
                reason: "the driver gave no UUID or PCI address to find this GPU's sensor by".to_owned(),
                fix: "use the GPU through CUDA, or a Vulkan driver that has VK_EXT_pci_bus_info".to_owned(),
            });
        }
        let nvml = library()?;
        let by_uuid = uuid.map(|uuid| nvml.device_by_uuid(format!("GPU-{uuid}")));
        let found = match (by_uuid, address) {
            (Some(Ok(device)), _) => Ok(device),
            (_, Some(address)) => nvml.device_by_pci_bus_id(address),
            (failed, None) => failed.unwrap_or(Err(NvmlError::NotFound)),
        };
        let board = found.and_then(|device| {
            let uuid = device.uuid()?.trim_start_matches("GPU-").to_ascii_lowercase();
            Ok(Self { device, uuid })
        });
        board.map_err(|error| Limitation {
            reason: format!("NVML cannot find this GPU: {error}"),
            fix: format!("{OTHER_VENDORS}; for an NVIDIA GPU, check that `nvidia-smi` lists it"),
        })
    }

    pub(crate) fn uuid(&self) -> &str {
        &self.uuid
    }

    fn power_limit_mw(&self) -> Option<u64> {
        let limit_mw = self.device.enforced_power_limit().or_else(|_| self.device.power_management_limit());
        limit_mw.ok().map(u64::from).filter(|limit_mw| (1_000..IMPOSSIBLE_MW).contains(limit_mw))
    }

    /// Steps down on any error, since drivers do not agree on how to say "not supported".
    pub(crate) fn discover(self) -> Discovery {
        let limit_mw = self.power_limit_mw();
        let Err(no_energy) = self.probe(energy_uj, u64::MAX) else {
            let sensor = self.into_sensor(energy_uj, Quantity::Energy { range_uj: None });
            return Discovery { sensor: Some(sensor), limitation: None, limit_mw };
        };
        // A reading describes up to one tick, and then stands for another.
        let instant = self.probe(instant_power_mw, IMPOSSIBLE_MW).map(|query| (query, 2 * TICK_US));
        let power = instant.or_else(|_| self.probe(average_power_mw, IMPOSSIBLE_MW).map(|query| (query, AVERAGING_US)));
        let (sensor, reason) = match power {
            Ok((query, lag_us)) => (
                Some(self.into_sensor(query, Quantity::Power { lag_us })),
                format!("NVML has no energy counter for this GPU ({no_energy}), so power is integrated"),
            ),
            Err(no_power) => (None, format!("NVML reports neither energy nor power for this GPU ({no_power})")),
        };
        let fix = "use a Volta or newer GPU, on bare metal or passed through whole".to_owned();
        Discovery { sensor, limitation: Some(Limitation { reason, fix }), limit_mw }
    }

    fn probe(&self, query: NvmlQuery, impossible: u64) -> Result<NvmlQuery, String> {
        match query(&self.device) {
            Ok(value) if (1..impossible).contains(&value) => Ok(query),
            Ok(value) => Err(format!("it reads {value}")),
            Err(error) => Err(error.to_string()),
        }
    }

    fn into_sensor(self, query: NvmlQuery, quantity: Quantity) -> Sensor {
        let (source, what, accuracy_percent) = match quantity {
            Quantity::Energy { .. } => (MeterSource::NvmlEnergy, "energy counter", 6),
            // Some boards sample their power for only part of each tick.
            Quantity::Power { .. } => (MeterSource::NvmlPower, "power reading", 10),
        };
        let channels = vec![Channel { name: format!("the {what} of GPU-{}", self.uuid), quantity }];
        let device = Arc::new(self.device);
        let mut monitor = ProcessMonitor {
            device: Arc::clone(&device),
            load: LoadCounters::default(),
            counted_us: now_us(),
            asked_us: 0,
            shared_percent: None,
        };
        Sensor {
            source,
            scope: "whole board".to_owned(),
            spec: SensorSpec { channels, tick_us: TICK_US, accuracy_percent, hardware: Hardware::Gpu },
            readers: vec![Box::new(move || query(&device).map_err(|error| error.to_string()))],
            load: Box::new(move || Ok(monitor.load())),
        }
    }
}

/// Watches for other processes that compute on a board. A desktop's graphics are left to the baseline.
struct ProcessMonitor {
    device: Arc<Device<'static>>,
    load: LoadCounters,
    counted_us: u64,
    asked_us: u64,
    /// The board's utilisation, if it was shared when last asked.
    shared_percent: Option<u64>,
}

impl ProcessMonitor {
    fn load(&mut self) -> LoadCounters {
        let now_us = now_us();
        if now_us - self.asked_us >= PROCESS_POLL_US {
            // This process is one of them, though in a container NVML knows it by another id.
            let is_shared = self.device.running_compute_processes().is_ok_and(|processes| processes.len() > 1);
            self.asked_us = now_us;
            self.shared_percent = if is_shared { Some(self.utilisation_percent()) } else { None };
        }
        let elapsed_ns = (now_us - std::mem::replace(&mut self.counted_us, now_us)) * 1_000;
        if let Some(percent) = self.shared_percent {
            self.load.shared_ns += elapsed_ns;
            self.load.everyone_ns += elapsed_ns * percent / 100;
        }
        self.load
    }

    fn utilisation_percent(&self) -> u64 {
        self.device.utilization_rates().map_or(100, |rates| rates.gpu.min(100).into())
    }
}

/// NVML stays loaded until the process ends, because every device borrows from it.
fn library() -> Result<&'static Nvml, Limitation> {
    static LIBRARY: OnceLock<Result<Nvml, NvmlError>> = OnceLock::new();
    LIBRARY.get_or_init(Nvml::init).as_ref().map_err(|error| Limitation {
        reason: format!("NVML did not start: {error}"),
        fix: format!(
            "{OTHER_VENDORS}; for an NVIDIA GPU, install the driver's libnvidia-ml.so.1 \
             (in a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES)"
        ),
    })
}

fn energy_uj(device: &Device<'_>) -> Result<u64, NvmlError> {
    Ok(device.total_energy_consumption()?.saturating_mul(1_000))
}

fn instant_power_mw(device: &Device<'_>) -> Result<u64, NvmlError> {
    let field = device.field_values_for(&[FieldId(NVML_FI_DEV_POWER_INSTANT)])?.pop().ok_or(NvmlError::NoData)??;
    match field.value? {
        SampleValue::U32(power_mw) => Ok(power_mw.into()),
        SampleValue::U64(power_mw) => Ok(power_mw),
        SampleValue::I64(_) | SampleValue::F64(_) => Err(NvmlError::NotSupported),
    }
}

fn average_power_mw(device: &Device<'_>) -> Result<u64, NvmlError> {
    device.power_usage().map(u64::from)
}
