//! Names for hardware, in one spelling whichever API supplied them.

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

/// What a compute API knows about a GPU. There is no index, because each API numbers the cards its own way.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuIdentity {
    /// The product name, such as `Tesla T4`.
    pub name: String,
    /// The UUID that CUDA reports.
    pub uuid: Option<[u8; 16]>,
    /// Such as `0000:01:00.0`, with any padding or case.
    pub pci_address: Option<String>,
    /// An integrated GPU gets only rated watts, since its real energy is inside the host's counter.
    pub integrated: bool,
}

impl GpuIdentity {
    /// The UUID in lower case with hyphens. All zeros is a driver's way to say that it has none.
    pub(crate) fn canonical_uuid(&self) -> Option<String> {
        let number = self.uuid.map(u128::from_be_bytes).filter(|&number| number != 0)?;
        let hex = format!("{number:032x}");
        Some([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
    }

    /// The address as Linux spells it, or nothing if it is not an address.
    pub(crate) fn canonical_pci_address(&self) -> Option<String> {
        let hex = |text| u32::from_str_radix(text, 16).ok();
        let (rest, function) = self.pci_address.as_deref()?.trim().rsplit_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.rsplit_once(':').unwrap_or(("0", rest));
        Some(format!("{:04x}:{:02x}:{:02x}.{:x}", hex(domain)?, hex(bus)?, hex(device)?, hex(function)?))
    }

    /// The name in lower case, with hyphens between its words.
    pub(crate) fn canonical_name(&self) -> String {
        let name = words(&self.name).join("-");
        if name.is_empty() { "unnamed".to_owned() } else { name }
    }
}

pub(crate) struct HostCpu {
    pub(crate) name: String,
    pub(crate) logical_cores: u64,
}

impl HostCpu {
    pub(crate) fn identify() -> Self {
        let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let cpus = system.as_ref().map_or(&[][..], System::cpus);
        let brand = cpus.iter().map(|cpu| cpu.brand().trim()).find(|brand| !brand.is_empty());
        Self {
            name: brand.map_or_else(|| format!("unknown {} CPU", std::env::consts::ARCH), str::to_owned),
            logical_cores: cpus.len().max(1) as u64,
        }
    }
}

/// The CPU's product name, such as `AMD EPYC 7R32 48-Core Processor`.
pub fn host_cpu_name() -> String {
    HostCpu::identify().name
}

/// How many logical cores share the host's idle power. At least 1.
pub fn host_cores() -> u64 {
    HostCpu::identify().logical_cores
}

/// The machine's memory, or the limit of this process's container if that is less. `None` if it is not known.
pub fn host_memory_bytes() -> Option<u64> {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram())).ok()?;
    let total_bytes = Some(system.total_memory()).filter(|&bytes| bytes > 0)?;
    Some(system.cgroup_limits().map_or(total_bytes, |limits| limits.total_memory.min(total_bytes)))
}

/// The runs of letters and digits in a product name, in lower case.
pub(crate) fn words(name: &str) -> Vec<String> {
    let runs = name.split(|letter: char| !letter.is_ascii_alphanumeric());
    runs.filter(|run| !run.is_empty()).map(str::to_ascii_lowercase).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> Option<String> {
        GpuIdentity { pci_address: Some(text.to_owned()), ..GpuIdentity::default() }.canonical_pci_address()
    }

    #[test]
    fn every_spelling_of_an_address_is_the_same() {
        for text in ["0000:1a:00.0", "00000000:1A:00.0", "1a:00.0", "0:1A:0.0", " 0000:1a:00.0\n"] {
            assert_eq!(address(text).as_deref(), Some("0000:1a:00.0"), "{text:?}");
        }
        assert_eq!(address("00010000:01:00.1").as_deref(), Some("10000:01:00.1"));
    }

    #[test]
    fn other_text_is_not_an_address() {
        for text in ["", "0", "0000:1a:00", "0000:zz:00.0", "1:2:3:4.5", "é:é.é"] {
            assert_eq!(address(text), None, "{text:?}");
        }
    }
}
