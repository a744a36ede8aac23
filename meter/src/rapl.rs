//! Linux powercap: picks the RAPL zones that count each joule once.
//!
//! The sum is every package plus every `dram`. A package contains `core` and `uncore` but not `dram`, although all
//! three are its child directories. `psys` overlaps the packages, and `intel-rapl-mmio` repeats them.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::clock::MILLISECOND_US;
use crate::sensor::{
    Channel, ChannelReader, Discovery, Hardware, Limitation, Quantity, Sensor, SensorSpec, read_limit_mw, read_number,
};
use crate::{MeterSource, cpu_time};

/// In order of preference. AMD's counters are under `intel-rapl` too.
const CONTROL_TYPES: [&str; 2] = ["intel-rapl", "intel-rapl-mmio"];
const TICK_US: u64 = MILLISECOND_US;
const ACCURACY_PERCENT: u64 = 5;
/// Copies of one counter agree this closely. Separate counters are kilojoules apart.
const MIRROR_SLACK_UJ: u64 = 20_000_000;

/// An entry of `class/powercap`, such as `intel-rapl:0` or its child `intel-rapl:0:1`.
struct Zone {
    path: PathBuf,
    control_type: String,
    numbers: Vec<u32>,
    name: io::Result<String>,
}

/// A zone whose counter has been read once.
struct Counter {
    name: String,
    file: PathBuf,
    range_uj: u64,
    limit_mw: Option<u64>,
}

pub(crate) fn discover(sysfs_root: &Path, cores: u64) -> Discovery {
    let folder = sysfs_root.join("class/powercap");
    let zones = match list_zones(&folder) {
        Ok(zones) => zones,
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        Err(error) => return Discovery::nothing(unreadable(&folder, &error)),
    };
    // A zone without a name could be a package, and a sum that lacks one would pass for the whole host.
    if let Some((zone, error)) = zones.iter().find_map(|zone| Some((zone, zone.name.as_ref().err()?))) {
        let is_dangling = matches!(zone.path.try_exists(), Ok(false));
        return Discovery::nothing(if is_dangling { dangling(&folder) } else { unreadable(&zone.path, error) });
    }
    let packages = CONTROL_TYPES
        .iter()
        .map(|&control_type| zones.iter().filter(|zone| zone.is_package_of(control_type)).collect::<Vec<_>>())
        .find(|packages| !packages.is_empty());
    match packages {
        Some(packages) => choose_counters(&packages, &zones, cores).unwrap_or_else(Discovery::nothing),
        None => Discovery::nothing(absent(&folder)),
    }
}

/// Lists the folder without descending: every child is also linked here, and sysfs has cycles.
fn list_zones(folder: &Path) -> io::Result<Vec<Zone>> {
    let mut zones = Vec::new();
    for entry in fs::read_dir(folder)? {
        if let Some(zone) = Zone::at(entry?.path()) {
            zones.push(zone);
        }
    }
    zones.sort_by(|a, b| a.numbers.cmp(&b.numbers));
    Ok(zones)
}

fn choose_counters(packages: &[&Zone], zones: &[Zone], cores: u64) -> Result<Discovery, Limitation> {
    let mut counters: Vec<Counter> = Vec::new();
    let mut limitation = None;
    'packages: for package in packages {
        let counter = Counter::open(package)?;
        for earlier in &counters {
            if earlier.is_mirrored_by(&counter)? {
                continue 'packages;
            }
        }
        counters.push(counter);
        for dram in zones.iter().filter(|zone| zone.is_dram_of(package)) {
            match Counter::open(dram) {
                Ok(counter) => counters.push(counter),
                Err(Limitation { reason, fix }) => {
                    limitation = Some(Limitation { reason: format!("memory is left out: {reason}"), fix });
                }
            }
        }
    }
    let scope = counters.iter().map(|counter| counter.name.as_str()).collect::<Vec<_>>().join(" + ");
    let limit_mw = counters.iter().filter_map(|counter| counter.limit_mw).reduce(|sum, limit_mw| sum + limit_mw);
    let (channels, readers) = counters.into_iter().map(Counter::into_channel).unzip();
    let spec = SensorSpec {
        channels,
        tick_us: TICK_US,
        accuracy_percent: ACCURACY_PERCENT,
        hardware: Hardware::Host { cores },
    };
    let sensor = Sensor { source: MeterSource::Rapl, scope, spec, readers, load: Box::new(cpu_time::load) };
    Ok(Discovery { sensor: Some(sensor), limitation, limit_mw })
}

impl Zone {
    fn at(path: PathBuf) -> Option<Self> {
        let (control_type, numbers) = path.file_name()?.to_str()?.split_once(':')?;
        if !CONTROL_TYPES.contains(&control_type) {
            return None;
        }
        let numbers = numbers.split(':').map(|number| u32::from_str_radix(number, 16).ok()).collect::<Option<_>>()?;
        let name = fs::read_to_string(path.join("name")).map(|name| name.trim().to_owned());
        Some(Self { control_type: control_type.to_owned(), numbers, name, path })
    }

    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    fn is_package_of(&self, control_type: &str) -> bool {
        self.control_type == control_type && self.numbers.len() == 1 && self.name().starts_with("package-")
    }

    fn is_dram_of(&self, package: &Self) -> bool {
        self.control_type == package.control_type && self.numbers.starts_with(&package.numbers) && self.name() == "dram"
    }
}

impl Counter {
    /// Reads the counter, because its permissions do not show whether a read will work.
    fn open(zone: &Zone) -> Result<Self, Limitation> {
        let file = zone.path.join("energy_uj");
        let range_file = zone.path.join("max_energy_range_uj");
        read_number(&file).map_err(|error| unreadable(&file, &error))?;
        // The long-term and the short-term limit.
        let limit_mw =
            (0..2).filter_map(|n| read_limit_mw(&zone.path.join(format!("constraint_{n}_power_limit_uw")))).max();
        match read_number(&range_file) {
            Ok(0) => Err(unreadable(&range_file, &io::Error::other("the range is zero"))),
            Ok(range_uj) => Ok(Self { name: zone.name().to_owned(), file, range_uj, limit_mw }),
            Err(error) => Err(unreadable(&range_file, &error)),
        }
    }

    /// The dies of an Intel package have a counter each, but on AMD, Linux before 6.12 shows the socket's one
    /// counter once per die. The names look alike, so only the values tell the two apart.
    fn is_mirrored_by(&self, other: &Self) -> Result<bool, Limitation> {
        if self.socket() != other.socket() {
            return Ok(false);
        }
        let before_uj = self.read_uj()?;
        let between_uj = other.read_uj()?;
        let after_uj = self.read_uj()?;
        let slack_uj = i128::from(MIRROR_SLACK_UJ);
        let range_uj = i128::from(self.range_uj);
        let ahead_uj = |value_uj: i128| (value_uj - i128::from(before_uj)).rem_euclid(range_uj);
        Ok(ahead_uj(i128::from(between_uj) + slack_uj) <= ahead_uj(after_uj.into()) + 2 * slack_uj)
    }

    fn read_uj(&self) -> Result<u64, Limitation> {
        read_number(&self.file).map_err(|error| unreadable(&self.file, &error))
    }

    fn socket(&self) -> &str {
        self.name.split_once("-die-").map_or(&self.name, |(socket, _)| socket)
    }

    fn into_channel(self) -> (Channel, ChannelReader) {
        let quantity = Quantity::Energy { range_uj: Some(self.range_uj) };
        let channel = Channel { name: self.file.display().to_string(), quantity };
        (channel, Box::new(move || read_number(&self.file).map_err(|error| error.to_string())))
    }
}

fn unreadable(path: &Path, error: &io::Error) -> Limitation {
    let fix = if error.kind() == io::ErrorKind::PermissionDenied {
        "Linux lets only root read RAPL; open it to your group with `sudo chgrp $(id -gn) \
         /sys/class/powercap/*/energy_uj && sudo chmod g+r /sys/class/powercap/*/energy_uj`, then restart"
    } else {
        "check the file with `cat` and the RAPL driver with `sudo dmesg | grep -i rapl`, then restart"
    };
    Limitation { reason: format!("cannot read {}: {error}", path.display()), fix: fix.to_owned() }
}

fn dangling(folder: &Path) -> Limitation {
    Limitation {
        reason: format!("the RAPL links in {} lead nowhere, as in a container that masks them", folder.display()),
        fix: "mount the host's /sys/class/powercap and /sys/devices/virtual/powercap under one prefix, such as \
              /host/sys, and pass that as --sysfs"
            .to_owned(),
    }
}

fn absent(folder: &Path) -> Limitation {
    Limitation {
        reason: format!("there is no RAPL package zone in {}, as in most virtual machines", folder.display()),
        fix: "run on bare-metal Linux with an Intel or AMD CPU, after `sudo modprobe intel_rapl_msr`".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Root can read any file, so a test cannot rely on making this error for real.
    #[test]
    fn only_a_refusal_is_answered_with_permissions() {
        let file = Path::new("/sys/class/powercap/intel-rapl:0/energy_uj");
        let refused = unreadable(file, &io::ErrorKind::PermissionDenied.into());
        assert_eq!(refused.reason, "cannot read /sys/class/powercap/intel-rapl:0/energy_uj: permission denied");
        assert!(refused.fix.contains("chmod g+r"));
        assert!(!unreadable(file, &io::Error::other("input/output error")).fix.contains("chmod"));
    }
}
