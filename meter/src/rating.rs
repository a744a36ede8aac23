//! Published watts, for estimates where nothing can be measured.
//!
//! The tables are Cloud Carbon Footprint's of March 2024. Its CPU figures derive from SPECpower server results.

use serde::{Deserialize, Serialize};

use crate::GpuIdentity;
use crate::identity::{HostCpu, words};

/// Watts to estimate a domain's energy with. They are never a measurement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rating {
    /// Power above idle: per busy logical core for the host, and for the whole board of a busy GPU. Never 0.
    pub active_mw: u64,
    /// Power of the whole domain at rest.
    pub idle_mw: u64,
    /// How far the truth may be from an estimate. It can exceed 100, as the truth can be several times higher.
    pub uncertainty_percent: u32,
    /// Which figure this is, and for which chip.
    pub basis: String,
}

/// Load-based models have given 0.34 to 2.9 times what RAPL counted, even when they knew the chip.
const KNOWN_CHIP_PERCENT: u32 = 100;
const UNKNOWN_CHIP_PERCENT: u32 = 200;

#[derive(Clone, Copy)]
struct PublishedWatts {
    chip: &'static str,
    idle_mw: u64,
    full_load_mw: u64,
}

const fn published(chip: &'static str, idle_mw: u64, full_load_mw: u64) -> PublishedWatts {
    PublishedWatts { chip, idle_mw, full_load_mw }
}

// Per logical core.
const SANDY_BRIDGE: PublishedWatts = published("Sandy Bridge", 2_170, 8_580);
const IVY_BRIDGE: PublishedWatts = published("Ivy Bridge", 3_040, 8_250);
const HASWELL: PublishedWatts = published("Haswell", 1_000, 4_740);
const BROADWELL: PublishedWatts = published("Broadwell", 710, 3_690);
const SKYLAKE: PublishedWatts = published("Skylake", 650, 4_260);
const CASCADE_LAKE: PublishedWatts = published("Cascade Lake", 640, 3_970);
const COFFEE_LAKE: PublishedWatts = published("Coffee Lake", 1_140, 5_420);
const EPYC_1: PublishedWatts = published("EPYC 1st generation", 820, 2_550);
const EPYC_2: PublishedWatts = published("EPYC 2nd generation", 470, 1_690);
const EPYC_3: PublishedWatts = published("EPYC 3rd generation", 450, 2_020);
const GRAVITON_2: PublishedWatts = published("Graviton 2", 470, 1_690);
const AVERAGE_CPU: PublishedWatts = published("the average server CPU", 740, 3_500);

// Per board.
const GPUS: [PublishedWatts; 4] = [
    published("T4", 8_000, 71_000),
    published("A10G", 18_000, 153_000),
    published("V100", 35_000, 306_000),
    published("A100", 46_000, 407_000),
];
/// Every board in [`GPUS`] idles at 11 to 12% of its full load.
const GPU_IDLE_PERMILLE: u64 = 115;
const DEFAULT_DISCRETE_GPU_MW: u64 = 200_000;
const DEFAULT_INTEGRATED_GPU_MW: u64 = 15_000;
/// A desktop core at its highest clock draws about this much, which is several times the servers' figures above.
const MAX_CORE_MW: u64 = 25_000;

/// What a domain falls back on where its hardware says nothing.
pub(crate) struct Rated {
    pub(crate) rating: Rating,
    /// What an estimate counts.
    pub(crate) scope: &'static str,
    /// A generous figure for the whole domain at full load.
    pub(crate) full_load_mw: u64,
}

impl Rated {
    pub(crate) fn host(cpu: &HostCpu) -> Self {
        let rating = for_host(cpu);
        let full_load_mw = rating.idle_mw + cpu.logical_cores * MAX_CORE_MW;
        Self { rating, scope: "CPU time at published watts per core", full_load_mw }
    }

    pub(crate) fn gpu(gpu: &GpuIdentity, power_limit_mw: Option<u64>) -> Self {
        let rating = for_gpu(gpu, power_limit_mw);
        let generous_mw = (rating.idle_mw + rating.active_mw) * u64::from(100 + rating.uncertainty_percent) / 100;
        Self {
            rating,
            scope: "busy time at the board's rated watts",
            full_load_mw: power_limit_mw.unwrap_or(generous_mw),
        }
    }
}

fn for_host(cpu: &HostCpu) -> Rating {
    let (figure, uncertainty_percent) = match cpu_family(&cpu.name) {
        Some(figure) => (figure, KNOWN_CHIP_PERCENT),
        None => (AVERAGE_CPU, UNKNOWN_CHIP_PERCENT),
    };
    Rating {
        active_mw: figure.full_load_mw - figure.idle_mw,
        idle_mw: figure.idle_mw * cpu.logical_cores,
        uncertainty_percent,
        basis: format!("Cloud Carbon Footprint's watts per vCPU for {}, applied to {}", figure.chip, cpu.name),
    }
}

fn for_gpu(gpu: &GpuIdentity, power_limit_mw: Option<u64>) -> Rating {
    let rated = |full_load_mw: u64, uncertainty_percent, basis| {
        let idle_mw = full_load_mw * GPU_IDLE_PERMILLE / 1_000;
        Rating { active_mw: full_load_mw - idle_mw, idle_mw, uncertainty_percent, basis }
    };
    let name = &gpu.name;
    if let Some(limit_mw) = power_limit_mw {
        let basis = format!("the {} W power limit that the driver reports for {name}", limit_mw / 1_000);
        return rated(limit_mw, KNOWN_CHIP_PERCENT, basis);
    }
    // Whole words only: an RTX A1000 is not an A100. Virtual GPUs add letters, as in "GRID V100D-8Q".
    let is_named = |chip: &str| {
        let chip = chip.to_ascii_lowercase();
        words(name).iter().any(|word| word.trim_end_matches(['d', 's', 'x']) == chip)
    };
    if let Some(figure) = GPUS.iter().find(|figure| is_named(figure.chip)) {
        return Rating {
            active_mw: figure.full_load_mw - figure.idle_mw,
            idle_mw: figure.idle_mw,
            uncertainty_percent: KNOWN_CHIP_PERCENT,
            basis: format!("Cloud Carbon Footprint's watts for the {}, applied to {name}", figure.chip),
        };
    }
    let (kind, default_mw) = if gpu.integrated {
        ("an integrated", DEFAULT_INTEGRATED_GPU_MW)
    } else {
        ("a discrete", DEFAULT_DISCRETE_GPU_MW)
    };
    let basis = format!("a default of {} W for {kind} GPU, with no figure known for {name}", default_mw / 1_000);
    rated(default_mw, UNKNOWN_CHIP_PERCENT, basis)
}

/// Reads the family from a server CPU's model number, or from the code name that a hypervisor shows in its place.
fn cpu_family(name: &str) -> Option<PublishedWatts> {
    let words = words(name);
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let is_xeon = words.contains(&"xeon");
    (0..words.len()).find_map(|start| match words[start..] {
        ["platinum" | "gold" | "silver" | "bronze", model, ..] if is_xeon => match model.as_bytes() {
            [b'3'..=b'9', b'1', _, _, ..] => Some(SKYLAKE),
            [b'3'..=b'9', b'2', _, _, ..] => Some(CASCADE_LAKE),
            _ => None,
        },
        ["e3" | "e5" | "e7", _, "v2", ..] | ["ivybridge", ..] | ["ivy", "bridge", ..] => Some(IVY_BRIDGE),
        ["e3" | "e5" | "e7", _, "v3", ..] | ["haswell", ..] => Some(HASWELL),
        ["e3" | "e5" | "e7", _, "v4", ..] | ["broadwell", ..] => Some(BROADWELL),
        ["e5", _, "0", ..] | ["sandybridge", ..] | ["sandy", "bridge", ..] => Some(SANDY_BRIDGE),
        ["e3", _, "v5", ..] | ["skylake", ..] => Some(SKYLAKE),
        ["cascadelake", ..] => Some(CASCADE_LAKE),
        ["e", model, ..] if is_xeon && ["21", "22"].iter().any(|series| model.starts_with(series)) => Some(COFFEE_LAKE),
        ["epyc", model, ..] => match model.as_bytes() {
            [b'7', _, _, b'1', ..] => Some(EPYC_1),
            [b'7', _, _, b'2', ..] | b"rome" => Some(EPYC_2),
            [b'7', _, _, b'3', ..] | b"milan" => Some(EPYC_3),
            _ => None,
        },
        ["neoverse", "n1", ..] => Some(GRAVITON_2),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_are_placed_by_model_number() {
        for (name, family) in [
            ("Intel(R) Xeon(R) CPU E5-2670 0 @ 2.60GHz", Some("Sandy Bridge")),
            ("Intel(R) Xeon(R) CPU E5-2680 v2 @ 2.80GHz", Some("Ivy Bridge")),
            ("Intel(R) Xeon(R) CPU E7-8880 v3 @ 2.30GHz", Some("Haswell")),
            ("Intel(R) Xeon(R) CPU E5-2686 v4 @ 2.30GHz", Some("Broadwell")),
            ("Intel(R) Xeon(R) Platinum 8175M CPU @ 2.50GHz", Some("Skylake")),
            ("Intel Xeon Processor (Skylake, IBRS)", Some("Skylake")),
            ("Intel(R) Xeon(R) Gold 6248R CPU @ 3.00GHz", Some("Cascade Lake")),
            ("Intel(R) Xeon(R) E-2288G CPU @ 3.70GHz", Some("Coffee Lake")),
            ("AMD EPYC 7571", Some("EPYC 1st generation")),
            ("AMD EPYC 7702P 64-Core Processor", Some("EPYC 2nd generation")),
            ("AMD EPYC 7R13 Processor", Some("EPYC 3rd generation")),
            ("AMD EPYC-Milan Processor", Some("EPYC 3rd generation")),
            ("Neoverse-N1", Some("Graviton 2")),
            ("Intel(R) Xeon(R) Platinum 8375C CPU @ 2.90GHz", None),
            ("Intel(R) Xeon(R) Processor @ 2.00GHz", None),
            ("AMD EPYC 9654 96-Core Processor", None),
            ("AMD Athlon Gold 3150U with Radeon Graphics", None),
            ("", None),
        ] {
            assert_eq!(cpu_family(name).map(|figure| figure.chip), family, "{name}");
        }
    }

    #[test]
    fn the_host_is_active_per_core_and_idle_as_a_whole() {
        let rate = |name: &str| for_host(&HostCpu { name: name.to_owned(), logical_cores: 8 });
        let known = rate("AMD EPYC 7R32");
        let unknown = rate("Apple M2");
        assert_eq!((known.active_mw, known.idle_mw, known.uncertainty_percent), (1_220, 3_760, 100));
        assert_eq!((unknown.active_mw, unknown.idle_mw, unknown.uncertainty_percent), (2_760, 5_920, 200));
        assert!(unknown.basis.contains("average") && unknown.basis.contains("Apple M2"), "{}", unknown.basis);
    }

    #[test]
    fn a_gpu_is_rated_by_its_limit_then_its_name_then_a_default() {
        for (name, integrated, limit_mw, expected_mw, basis) in [
            ("Tesla T4", false, Some(60_000), (53_100, 6_900), "60 W power limit"),
            ("Tesla T4", false, None, (63_000, 8_000), "for the T4"),
            ("NVIDIA A100-SXM4-80GB", false, None, (361_000, 46_000), "for the A100"),
            ("GRID V100D-8Q", false, None, (271_000, 35_000), "for the V100"),
            ("NVIDIA RTX A1000", false, None, (177_000, 23_000), "default of 200 W"),
            ("NVIDIA T400", false, None, (177_000, 23_000), "default of 200 W"),
            ("Intel(R) UHD Graphics 630", true, None, (13_275, 1_725), "default of 15 W"),
        ] {
            let rating =
                for_gpu(&GpuIdentity { name: name.to_owned(), integrated, ..GpuIdentity::default() }, limit_mw);
            assert_eq!((rating.active_mw, rating.idle_mw), expected_mw, "{name}");
            assert!(rating.basis.contains(basis), "{}", rating.basis);
        }
    }
}
