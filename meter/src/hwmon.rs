//! AMD and Intel cards through Linux hwmon, which is found under the card's PCI address.
//!
//! Only one file is ever read. The others repeat it or are parts of it: `i915_gtN` of `i915`, and on `xe` the package
//! of the card.

use std::fs;
use std::path::{Path, PathBuf};

use crate::MeterSource;
use crate::clock::{MILLISECOND_US, SECOND_US};
use crate::sensor::{
    Channel, Discovery, Hardware, IMPOSSIBLE_MW, Limitation, LoadCounters, Quantity, Sensor, SensorSpec, read_limit_mw,
    read_number,
};

/// The drivers do not say how often they update, so they are taken to be as slow as NVML.
const TICK_US: u64 = 100 * MILLISECOND_US;
const ACCURACY_PERCENT: u64 = 10;

/// The name of a file that a driver may have, what it holds, and what that counts.
type SensorFile = (&'static str, Quantity, &'static str);

const COUNTER: Quantity = Quantity::Energy { range_uj: None };
/// Each driver's files in order of preference, and the file of its power limit.
const DRIVERS: [(&str, &[SensorFile], &str); 3] = [
    (
        "amdgpu",
        &[
            // An average misses nothing between two reads. Firmware chooses its length.
            ("power1_average", Quantity::Power { lag_us: 2 * SECOND_US / 5 }, "GPU as its firmware reports it"),
            ("power1_input", Quantity::Power { lag_us: 2 * TICK_US }, "GPU as its firmware reports it"),
        ],
        "power1_cap",
    ),
    ("i915", &[("energy1_input", COUNTER, "GPU package")], "power1_max"),
    ("xe", &[("energy1_input", COUNTER, "whole board"), ("energy2_input", COUNTER, "GPU package")], "power1_max"),
];

/// Returns nothing unless one of the known drivers has a sensor at this address.
pub(crate) fn discover(sysfs_root: &Path, pci_address: &str) -> Option<Discovery> {
    let folder = sysfs_root.join("bus/pci/devices").join(pci_address).join("hwmon");
    fs::read_dir(folder).ok()?.flatten().find_map(|entry| {
        let device = entry.path();
        let name = fs::read_to_string(device.join("name")).ok()?;
        let (_, files, limit_file) = DRIVERS.iter().find(|(driver, ..)| *driver == name.trim())?;
        Some(Discovery { limit_mw: read_limit_mw(&device.join(limit_file)), ..choose(&device, files) })
    })
}

fn choose(device: &Path, files: &[SensorFile]) -> Discovery {
    let mut causes = Vec::new();
    for &(name, quantity, scope) in files {
        let file = device.join(name);
        match (read_number(&file), quantity) {
            (Err(error), _) => causes.push(format!("{name}: {error}")),
            (Ok(power_uw), Quantity::Power { .. }) if !(1..IMPOSSIBLE_MW).contains(&(power_uw / 1_000)) => {
                causes.push(format!("{name}: it reads an impossible {power_uw} µW"));
            }
            (Ok(_), _) => {
                return Discovery { sensor: Some(sensor(file, quantity, scope)), limitation: None, limit_mw: None };
            }
        }
    }
    Discovery::nothing(Limitation {
        reason: format!("{} has no usable power or energy reading ({})", device.display(), causes.join("; ")),
        fix: "check those files with `cat`; a newer kernel or GPU firmware may add them, then restart".to_owned(),
    })
}

fn sensor(file: PathBuf, quantity: Quantity, scope: &str) -> Sensor {
    let (source, per_unit) = match quantity {
        Quantity::Energy { .. } => (MeterSource::HwmonEnergy, 1),
        Quantity::Power { .. } => (MeterSource::HwmonPower, 1_000),
    };
    let channels = vec![Channel { name: file.display().to_string(), quantity }];
    Sensor {
        source,
        scope: scope.to_owned(),
        spec: SensorSpec { channels, tick_us: TICK_US, accuracy_percent: ACCURACY_PERCENT, hardware: Hardware::Gpu },
        readers: vec![Box::new(move || {
            read_number(&file).map(|value| value / per_unit).map_err(|error| error.to_string())
        })],
        // hwmon does not say who uses the card.
        load: Box::new(|| Ok(LoadCounters::default())),
    }
}
