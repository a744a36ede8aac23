//! AMD and Intel cards in hand-made sysfs trees.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use joulemux_meter::{Domain, GpuIdentity, MeterError, MeterSource, Meters};
use tempfile::TempDir;

const ABSURD: u64 = 4_294_967_295_000;

struct FakeGpu {
    meters: Meters,
    root: TempDir,
}

/// A hwmon device's name, and its files.
type HwmonDevice<'a> = (&'a str, &'a [(&'a str, u64)]);

fn discrete_at(address: &str) -> GpuIdentity {
    GpuIdentity { pci_address: Some(address.to_owned()), ..GpuIdentity::default() }
}

impl FakeGpu {
    fn with(devices: &[HwmonDevice]) -> Self {
        let root = TempDir::new().unwrap();
        let card = Self { meters: Meters::discover(root.path()), root };
        for (index, (name, files)) in devices.iter().enumerate() {
            fs::create_dir_all(card.folder(index)).unwrap();
            fs::write(card.folder(index).join("name"), format!("{name}\n")).unwrap();
            for &(file, value) in files.iter() {
                card.set(index, file, value);
            }
        }
        card
    }

    fn folder(&self, index: usize) -> PathBuf {
        self.root.path().join(format!("bus/pci/devices/0000:0c:00.0/hwmon/hwmon{index}"))
    }

    fn set(&self, index: usize, file: &str, value: u64) {
        let temporary = self.root.path().join("next-value");
        fs::write(&temporary, format!("{value}\n")).unwrap();
        fs::rename(temporary, self.folder(index).join(file)).unwrap();
    }

    fn domain(&self) -> Arc<Domain> {
        self.meters.gpu(&discrete_at("00000000:0C:00.0"))
    }

    /// The files that are read, from the folder of their device on.
    fn channels(&self) -> Vec<String> {
        let counters = self.domain().statement().unwrap().counters;
        counters.iter().map(|counter| counter.channel.rsplit_once("/hwmon/").unwrap().1.to_owned()).collect()
    }
}

#[test]
fn one_file_is_read_and_its_parts_are_not_added() {
    let part: HwmonDevice = ("i915_gt0", &[("energy1_input", 5)]);
    let cases: [(&[HwmonDevice], MeterSource, &str); 7] = [
        (&[("amdgpu", &[("power1_average", 30_000_000)])], MeterSource::HwmonPower, "hwmon0/power1_average"),
        (&[("amdgpu", &[("power1_input", 30_000_000)])], MeterSource::HwmonPower, "hwmon0/power1_input"),
        (
            &[("amdgpu", &[("power1_average", ABSURD), ("power1_input", 9_000)])],
            MeterSource::HwmonPower,
            "hwmon0/power1_input",
        ),
        (&[part, ("i915", &[("energy1_input", 9)]), part], MeterSource::HwmonEnergy, "hwmon1/energy1_input"),
        (&[("i915", &[("energy1_input", 9)])], MeterSource::HwmonEnergy, "hwmon0/energy1_input"),
        (&[("xe", &[("energy1_input", 9), ("energy2_input", 5)])], MeterSource::HwmonEnergy, "hwmon0/energy1_input"),
        (&[("xe", &[("energy2_input", 5)])], MeterSource::HwmonEnergy, "hwmon0/energy2_input"),
    ];
    for (devices, source, channel) in cases {
        let card = FakeGpu::with(devices);
        assert_eq!((card.domain().info().source, card.channels()), (source, vec![channel.to_owned()]));
    }
}

#[test]
fn without_a_usable_reading_there_is_an_estimate_at_the_power_limit() {
    for (file, value, cause) in [
        ("temp1_input", 40_000, "power1_input"),
        ("power1_average", ABSURD, "4294967295000"),
        ("power1_input", 0, " 0 µW"),
    ] {
        let card = FakeGpu::with(&[("amdgpu", &[(file, value), ("power1_cap", 130_000_000)])]);
        let gpu = card.domain();
        assert_eq!((gpu.info().source, gpu.has_counter()), (MeterSource::Estimate, false));
        assert!(gpu.info().reason.as_ref().unwrap().contains(cause) && gpu.info().fix.is_some(), "{gpu:?}");
        assert_eq!((gpu.rating().active_mw + gpu.rating().idle_mw, gpu.most_mw()), (130_000, 260_000));
    }
}

#[test]
fn a_sensor_belongs_only_to_the_discrete_card_at_its_address() {
    let card = FakeGpu::with(&[("amdgpu", &[("power1_input", 30_000_000)])]);
    assert!(!card.meters.gpu(&discrete_at("0000:0d:00.0")).has_counter());
    assert!(!card.meters.gpu(&GpuIdentity { integrated: true, ..discrete_at("0000:0c:00.0") }).has_counter());
}

#[test]
fn power_is_integrated_and_an_absurd_value_is_left_out() {
    let card = FakeGpu::with(&[("amdgpu", &[("power1_input", 30_000_000)])]);
    let gpu = card.domain();
    crate::eventually(|| gpu.recent_mw().is_some_and(|power_mw| power_mw.abs_diff(30_000) <= 1));
    card.set(0, "power1_input", ABSURD);
    crate::eventually(|| matches!(gpu.wait_for_tick(), Err(MeterError::Absurd { .. })));
    assert_eq!(gpu.recent_mw(), None);
    card.set(0, "power1_input", 30_000_000);
    crate::eventually(|| gpu.wait_for_tick().is_ok());

    let statement = gpu.statement().unwrap();
    assert!(
        statement.uncovered_us > 0 && statement.energy_uj.abs_diff(30 * statement.covered_us) < 1_000,
        "{statement:?}"
    );
}

#[test]
fn dropping_the_meters_ends_the_sampling() {
    let card = FakeGpu::with(&[("amdgpu", &[("power1_input", 30_000_000)])]);
    let gpu = card.domain();
    gpu.wait_for_tick().unwrap();
    let FakeGpu { meters, root: _root } = card;
    drop(meters);
    assert_eq!(gpu.wait_for_tick(), Err(MeterError::Stopped));
    assert_eq!(gpu.wait_for_baseline(|| false), Err(MeterError::Stopped));
    assert_eq!(gpu.statement(), gpu.statement());
}
