//! NVIDIA boards through NVML: the energy counter if it answers, or else power readings.

use std::sync::OnceLock;
use std::time::Duration;

use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_POWER_INSTANT;
use nvml_wrapper::{Device, Nvml};

use crate::sensor::{Channel, Discovery, IMPOSSIBLE_MW, Quantity, Sensor, Shortfall};
use crate::{GpuIdentity, Source};

/// Boards update every 20 to 100 ms, and NVML does not say which.
const TICK: Duration = Duration::from_millis(100);
/// The plain power query is an average over this long on most boards since Ampere.
const AVERAGING: Duration = Duration::from_secs(1);

type Query = fn(&Device<'_>) -> Result<u64, NvmlError>;

pub(crate) struct Board {
    device: Device<'static>,
    uuid: String,
}

impl Board {
    /// Finds a card by UUID, or by address: under MIG, CUDA's UUID names a slice and not the board.
    pub(crate) fn find(gpu: &GpuIdentity) -> Result<Self, Shortfall> {
        let (uuid, address) = (gpu.canonical_uuid(), gpu.canonical_pci_address());
        if uuid.is_none() && address.is_none() {
            return Err(Shortfall {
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
        board.map_err(|error| Shortfall {
            reason: format!("NVML cannot find this GPU: {error}"),
            fix: "only NVIDIA GPUs are metered; if this is one, check that `nvidia-smi` lists it".to_owned(),
        })
    }

    pub(crate) fn uuid(&self) -> &str {
        &self.uuid
    }

    pub(crate) fn power_limit_mw(&self) -> Option<u64> {
        let limit_mw = self.device.enforced_power_limit().or_else(|_| self.device.power_management_limit());
        limit_mw.ok().map(u64::from).filter(|limit_mw| (1_000..IMPOSSIBLE_MW).contains(limit_mw))
    }

    /// Steps down on any error, since drivers do not agree on how to say "not supported".
    pub(crate) fn discover(self) -> Discovery {
        let Err(no_energy) = self.probe(energy_uj, u64::MAX) else {
            let sensor = self.into_sensor(energy_uj, Quantity::Energy { range_uj: None });
            return Discovery { sensor: Some(sensor), shortfall: None };
        };
        let instant = self.probe(instant_power_mw, IMPOSSIBLE_MW).map(|query| (query, TICK));
        let power = instant.or_else(|_| self.probe(average_power_mw, IMPOSSIBLE_MW).map(|query| (query, AVERAGING)));
        let fix = "use a Volta or newer GPU, on bare metal or passed through whole".to_owned();
        match power {
            Ok((query, lag)) => {
                let reason = format!("NVML has no energy counter for this GPU ({no_energy}), so power is integrated");
                let sensor = self.into_sensor(query, Quantity::Power { lag });
                Discovery { sensor: Some(sensor), shortfall: Some(Shortfall { reason, fix }) }
            }
            Err(no_power) => {
                let reason = format!("NVML reports neither energy nor power for this GPU ({no_power})");
                Discovery::nothing(Shortfall { reason, fix })
            }
        }
    }

    fn probe(&self, query: Query, impossible: u64) -> Result<Query, String> {
        match query(&self.device) {
            Ok(value) if (1..impossible).contains(&value) => Ok(query),
            Ok(value) => Err(format!("it reads {value}")),
            Err(error) => Err(error.to_string()),
        }
    }

    fn into_sensor(self, query: Query, quantity: Quantity) -> Sensor {
        let (source, what, poll_interval, accuracy_percent) = match quantity {
            Quantity::Energy { .. } => (Source::NvmlEnergy, "energy counter", TICK, 6),
            // Some boards sample their power for only part of each tick.
            Quantity::Power { .. } => (Source::NvmlPower, "power reading", TICK / 2, 10),
        };
        let name = format!("the {what} of GPU-{}", self.uuid);
        let read = Box::new(move || query(&self.device).map_err(|error| error.to_string()));
        let channels = vec![Channel { name, quantity, read }];
        Sensor { source, scope: "whole board".to_owned(), channels, tick: TICK, poll_interval, accuracy_percent }
    }
}

/// NVML stays loaded until the process ends, so that a window's thread can outlive whatever started it.
fn library() -> Result<&'static Nvml, Shortfall> {
    static LIBRARY: OnceLock<Result<Nvml, NvmlError>> = OnceLock::new();
    LIBRARY.get_or_init(Nvml::init).as_ref().map_err(|error| Shortfall {
        reason: format!("NVML did not start: {error}"),
        fix: "only NVIDIA GPUs are metered; if this is one, install the driver's libnvidia-ml.so.1 \
              (in a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES)"
            .to_owned(),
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
