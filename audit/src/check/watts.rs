//! Whether the watts that an entry implies are possible.
//!
//! The signer states the most that each domain can draw, so there are limits of our own too. They are far from any
//! real device's figures, so that they hold for hardware to come.

use joulemux_meter::{MeterSource, Share};
use joulemux_protocol::{CalibrationEntry, Energy, EnergyEvidence, EnergyPart, FabricIdentity, MeterEntry};
use joulemux_scheduler::{Basis, Power};
use joulemux_util::scale;

use super::{CheckResult, SECOND_US, find_fabric, window_length_us};
use crate::untrusted::require;

/// For one core or one card. The hottest cards take under half of it.
const MAX_DEVICE_MW: u64 = 3_000_000;
/// For all of one host's processors and memory.
const MAX_HOST_MW: u64 = 100_000_000;
const MAX_CORES: u64 = 1 << 14;
/// What a busy core or card adds, at the least. A phone's smallest core adds several times as much.
const MIN_ACTIVE_MW: u64 = 10;
/// A job may be charged at many powers. The first few give the idea.
const MAX_DESCRIBED_POWERS: usize = 4;
const HOST: &str = "host";

/// The most that one domain can draw.
#[derive(Clone, Copy)]
pub(crate) struct PowerLimits<'a> {
    pub(crate) domain: &'a str,
    /// By the entry's own word.
    pub(crate) signed_mw: u64,
    /// Whatever the entry says.
    pub(crate) absolute_mw: u64,
}

impl<'a> PowerLimits<'a> {
    fn of_fabric(fabric: &FabricIdentity, domain: &'a str) -> Result<Self, String> {
        let FabricIdentity { id, host_cores, max_power_mw, .. } = fabric;
        require!((1..=MAX_CORES).contains(host_cores), "no host has {host_cores} cores");
        let signed_mw = *max_power_mw.get(domain).ok_or_else(|| format!("{id} does not draw on {domain}"))?;
        let absolute_mw = if domain == HOST { (host_cores * MAX_DEVICE_MW).min(MAX_HOST_MW) } else { MAX_DEVICE_MW };
        Ok(Self { domain, signed_mw, absolute_mw })
    }

    pub(crate) fn of_meter(meter: &'a MeterEntry) -> Self {
        let absolute_mw = if meter.statement.source == MeterSource::Rapl { MAX_HOST_MW } else { MAX_DEVICE_MW };
        Self { domain: &meter.statement.domain, signed_mw: meter.max_power_mw, absolute_mw }
    }

    /// Checks what a meter says that it saw in some of its time.
    pub(crate) fn check_reading(mut self, energy_uj: u64, covered_us: u64) -> Result<(), String> {
        // A counter moves in bursts, and the signed limit follows it late, so a short time meets only our own.
        if covered_us < SECOND_US {
            self.signed_mw = self.absolute_mw;
        }
        self.check_max("the counter shows", scale(energy_uj, 1000, covered_us.max(SECOND_US)))
    }

    fn check_window(self, share: &Share) -> Result<(), String> {
        self.check_max("the counter shows", scale(share.window.energy_uj, 1000, window_length_us(share)))
    }

    fn check_power(self, power: &Power) -> Result<(), String> {
        require!(power.basis == Basis::BusyTime || self.domain == HOST, "only the host is charged by CPU time");
        let of_one_device = Self { absolute_mw: MAX_DEVICE_MW, ..self };
        of_one_device.check_max("the work draws", power.active_mw.saturating_add(power.idle_mw))?;
        self.check_min(power.active_mw)
    }

    /// Returns the part's power above idle.
    fn check_part(self, part: &EnergyPart) -> Result<u64, String> {
        let EnergyPart { time_ns, charge, .. } = *part;
        match &part.evidence {
            EnergyEvidence::Power(power) => {
                self.check_power(power)?;
                Ok(power.active_mw)
            }
            EnergyEvidence::Counter { share, repeats, .. } => {
                self.check_window(share)?;
                // Hardware stays awake between a job's bursts, so this only rules out what is far beyond it.
                let lenient = Self { absolute_mw: self.absolute_mw.saturating_mul(10), ..self };
                let min_uj = share.above_idle_uj.saturating_sub(share.uncertainty_uj);
                let all_runs_ns = time_ns.saturating_mul(*repeats).max(20_000_000);
                lenient.check_max("the work adds", scale(min_uj, 1_000_000, all_runs_ns))?;
                // A small share of a noisy window may come out as next to nothing, but then says so.
                let max_uj = charge.above_idle_uj.saturating_add(charge.uncertainty_uj);
                self.check_min(scale(max_uj, 1_000_000, time_ns))?;
                Ok(scale(charge.above_idle_uj, 1_000_000, time_ns))
            }
        }
    }

    fn check_max(self, what: &str, power_mw: u64) -> Result<(), String> {
        for (max_mw, whose) in [(self.absolute_mw, "any such device"), (self.signed_mw, "by its own word it")] {
            require!(
                power_mw <= max_mw,
                "{what} {} on {}, but {whose} draws at most {}",
                watts(power_mw),
                self.domain,
                watts(max_mw)
            );
        }
        Ok(())
    }

    fn check_min(self, active_mw: u64) -> Result<(), String> {
        require!(
            active_mw >= MIN_ACTIVE_MW,
            "the work adds {} on {}, but no busy core or card adds under {}",
            watts(active_mw),
            self.domain,
            watts(MIN_ACTIVE_MW)
        );
        Ok(())
    }
}

pub(super) fn check_parts(energy: &Energy, fabrics: &[FabricIdentity]) -> CheckResult {
    let mut powers = Vec::new();
    for part in &energy.parts {
        let limits = PowerLimits::of_fabric(find_fabric(fabrics, &part.fabric)?, part.domain())?;
        let active_mw = limits.check_part(part)?;
        let power = describe(active_mw, part.basis(), &part.fabric);
        if powers.len() < MAX_DESCRIBED_POWERS && !powers.contains(&power) {
            powers.push(power);
        }
    }
    Ok(format!("possible: {}", powers.join(", ")))
}

pub(super) fn check_calibration(calibration: &CalibrationEntry) -> CheckResult {
    let CalibrationEntry { fabrics: [fabric], power, trials, .. } = calibration;
    let limits = PowerLimits::of_fabric(fabric, &power.domain)?;
    // A trial that had a core for part of the time gives a power that the counter has yet to show.
    PowerLimits { signed_mw: MAX_DEVICE_MW, ..limits }.check_power(power)?;
    for trial in trials {
        limits.check_window(&trial.share)?;
    }
    Ok(format!("possible: {}", describe(power.active_mw, power.basis, &fabric.id)))
}

pub(super) fn check_meter(meter: &MeterEntry) -> CheckResult {
    let statement = &meter.statement;
    PowerLimits::of_meter(meter).check_reading(statement.energy_uj, statement.covered_us)?;
    let mean_mw = scale(statement.energy_uj, 1000, statement.covered_us);
    Ok(format!("possible: {} on {}", watts(mean_mw), statement.domain))
}

fn describe(active_mw: u64, basis: Basis, fabric: &str) -> String {
    match basis {
        Basis::CpuTime => format!("{} a busy core for {fabric}", watts(active_mw)),
        Basis::BusyTime => format!("{} on {fabric}", watts(active_mw)),
    }
}

fn watts(power_mw: u64) -> String {
    format!("{} W", power_mw as f64 / 1000.0)
}
