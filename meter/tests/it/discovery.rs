//! What discovery makes of hand-made sysfs trees and of GPUs that NVML does not know.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use joulemux_meter::{
    ActivityGuard, BusyGuard, Domain, GpuIdentity, MeterError, MeterInfo, MeterSource, Meters, Span, host_cpu_name,
};
use tempfile::TempDir;

const KILOJOULE: u64 = 1_000_000_000;

struct Sysfs(TempDir);

impl Sysfs {
    /// Each zone is a folder's name, the zone's name and its counter.
    fn with(zones: &[(&str, &str, u64)]) -> Self {
        let sysfs = Self(TempDir::new().unwrap());
        fs::create_dir_all(sysfs.path("")).unwrap();
        for (id, name, energy_uj) in zones {
            let zone = sysfs.path(id);
            fs::create_dir(&zone).unwrap();
            fs::write(zone.join("name"), format!("{name}\n")).unwrap();
            fs::write(zone.join("energy_uj"), format!("{energy_uj}\n")).unwrap();
            fs::write(zone.join("max_energy_range_uj"), "262143328850\n").unwrap();
        }
        sysfs
    }

    fn desktop() -> Self {
        Self::with(&[("intel-rapl:0", "package-0", KILOJOULE), ("intel-rapl:0:0", "dram", KILOJOULE)])
    }

    fn path(&self, entry: &str) -> PathBuf {
        self.0.path().join("class/powercap").join(entry)
    }

    /// Puts a folder in a file's place, which even root cannot read.
    fn make_unreadable(self, file: &str) -> Self {
        fs::remove_file(self.path(file)).unwrap();
        fs::create_dir(self.path(file)).unwrap();
        self
    }

    fn host(&self) -> Arc<Domain> {
        Meters::discover(self.0.path()).host()
    }

    fn info(&self) -> MeterInfo {
        self.host().info().clone()
    }
}

#[test]
fn unreadable_dangling_and_empty_each_have_their_own_reason_and_fix() {
    let unreadable = Sysfs::desktop().make_unreadable("intel-rapl:0/energy_uj");
    let dangling = Sysfs::with(&[]);
    std::os::unix::fs::symlink("../../devices/virtual/powercap/intel-rapl:0", dangling.path("intel-rapl:0")).unwrap();
    let mut fixes = HashSet::new();
    for (sysfs, reason) in [(unreadable, "cannot read"), (dangling, "lead nowhere"), (Sysfs::with(&[]), "no RAPL")] {
        let host = sysfs.host();
        assert_eq!((host.info().source, host.has_counter()), (MeterSource::Estimate, false));
        assert!(host.info().reason.as_ref().unwrap().contains(reason), "{host:?}");
        assert!(fixes.insert(host.info().fix.clone().unwrap()), "{host:?}");
        let _activity = host.hold();
        let _busy = host.begin();
        let owner = 1;
        host.record(Span {
            owner,
            start_us: 0,
            end_us: 1,
            cpu_ns: 1,
            expected_uj: 1,
            expected_uncertainty_uj: 1,
            calibrated: false,
        });
        assert!(host.baseline().is_none() && host.statement().is_none() && host.recent_mw().is_none());
        assert!(host.most_mw() > host.rating().idle_mw + host.rating().active_mw);
        let error = host.settle(owner).unwrap_err();
        assert!(matches!(error, MeterError::NoCounter { .. }) && error.to_string().contains(reason), "{error}");
    }
}

#[test]
fn a_missing_root_gives_an_estimate_for_this_cpu() {
    let host = Meters::discover(&TempDir::new().unwrap().path().join("missing")).host();
    let info = serde_json::to_value(host.info()).unwrap();
    assert_eq!((&info["domain"], &info["source"]), (&"host".into(), &"estimate".into()));
    assert!(host.rating().active_mw > 0 && host.rating().idle_mw > 0);
    assert!(!host_cpu_name().is_empty() && host.rating().basis.ends_with(&host_cpu_name()));
}

#[test]
fn one_bad_package_is_not_passed_off_as_the_whole_host() {
    let sockets = || Sysfs::with(&[("intel-rapl:0", "package-0", 1), ("intel-rapl:1", "package-1", 1)]);
    assert_eq!(sockets().info().scope, "package-0 + package-1");
    for file in ["name", "energy_uj", "max_energy_range_uj"] {
        assert_eq!(
            sockets().make_unreadable(&format!("intel-rapl:1/{file}")).info().source,
            MeterSource::Estimate,
            "{file}"
        );
    }
    for (file, text) in [("energy_uj", ""), ("energy_uj", "-1"), ("max_energy_range_uj", "0")] {
        let sysfs = sockets();
        fs::write(sysfs.path("intel-rapl:1").join(file), text).unwrap();
        assert!(sysfs.info().reason.unwrap().contains(file), "{file} holding {text:?}");
    }
}

#[test]
fn unreadable_memory_is_left_out_and_said_to_be() {
    let info = Sysfs::desktop().make_unreadable("intel-rapl:0:0/energy_uj").info();
    assert_eq!((info.source, info.scope.as_str()), (MeterSource::Rapl, "package-0"));
    assert!(info.reason.unwrap().starts_with("memory is left out"));
}

#[test]
fn zones_are_chosen_by_name_and_never_by_number() {
    let psys_first =
        Sysfs::with(&[("intel-rapl:0", "psys", 1), ("intel-rapl:a", "package-0", 1), ("dtpm:0", "soc", 1)]);
    assert_eq!(psys_first.info().scope, "package-0");
    let only_mmio = Sysfs::with(&[("intel-rapl-mmio:0", "package-0", 1), ("intel-rapl-mmio:0:0", "dram", 1)]);
    assert_eq!(only_mmio.info().scope, "package-0 + dram");
    assert_eq!(Sysfs::with(&[("intel-rapl:0", "psys", 1)]).info().source, MeterSource::Estimate);
}

#[test]
fn dies_are_added_unless_they_show_one_counter() {
    let scope = |first_uj, second_uj| {
        let dies = [("intel-rapl:0", "package-0-die-0", first_uj), ("intel-rapl:1", "package-0-die-1", second_uj)];
        Sysfs::with(&dies).info().scope
    };
    assert_eq!(scope(KILOJOULE, 2 * KILOJOULE), "package-0-die-0 + package-0-die-1");
    assert_eq!(scope(2 * KILOJOULE, KILOJOULE), "package-0-die-0 + package-0-die-1");
    assert_eq!(scope(KILOJOULE, KILOJOULE + 61), "package-0-die-0");
    assert_eq!(scope(61, 262_143_328_850), "package-0-die-0");
}

#[test]
fn a_counter_that_never_moves_gives_no_baseline_and_covers_no_time() {
    let sysfs = Sysfs::desktop();
    let meters = Meters::discover(sysfs.0.path());
    let host = meters.host();
    assert_eq!(host.wait_for_baseline(|| true), Err(MeterError::Interrupted));
    assert!(matches!(host.wait_for_baseline(|| false), Err(MeterError::Frozen { .. })));
    let statement = host.statement().unwrap();
    assert!(statement.covered_us == 0 && statement.uncovered_us > 0 && statement.counters[0].value.is_none());
}

#[test]
fn the_power_limits_bound_what_the_host_can_draw() {
    let sysfs = Sysfs::desktop();
    fs::write(sysfs.path("intel-rapl:0/constraint_0_power_limit_uw"), "65000000\n").unwrap();
    fs::write(sysfs.path("intel-rapl:0/constraint_1_power_limit_uw"), "4095000000\n").unwrap();
    assert!(sysfs.host().most_mw() >= 2 * 4_095_000);
}

#[test]
fn a_gpu_without_a_sensor_has_one_domain_and_is_never_free() {
    let meters = Meters::discover(Sysfs::with(&[]).0.path());
    let gpu = |uuid, address: Option<&str>| {
        let pci_address = address.map(str::to_owned);
        meters.gpu(&GpuIdentity { name: "Radeon RX 7600".to_owned(), uuid, pci_address, integrated: false })
    };
    let card = gpu(Some([7; 16]), Some("0000FFFE:0A:00.0"));
    assert_eq!((card.info().domain.as_str(), card.info().source), ("gpu-fffe:0a:00.0", MeterSource::Estimate));
    assert!(card.info().reason.is_some() && card.info().fix.is_some() && card.rating().active_mw > 0);
    assert!(Arc::ptr_eq(&card, &gpu(None, Some("fffe:0a:00.0"))));
    assert!(Arc::ptr_eq(&card, &gpu(Some([7; 16]), None)));
    assert!(!Arc::ptr_eq(&card, &gpu(None, Some("fffe:0b:00.0"))));
    assert_eq!(gpu(Some([0; 16]), Some("")).info().domain, "gpu-radeon-rx-7600");
}

const _: () = {
    const fn shared<T: Send + Sync>() {}
    const fn sent<T: Send + 'static>() {}
    shared::<Meters>();
    shared::<Domain>();
    sent::<ActivityGuard>();
    sent::<BusyGuard>();
};
