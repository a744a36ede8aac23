//! Whether the watts that an entry implies are possible.
//!
//! The signer chooses `most_mw`, so there are limits of our own too. They are far from any real device's
//! figures, so that they hold for hardware to come.

use joulemux_meter::{MeterSource, Share};
use joulemux_scheduler::{Basis, Power};

use super::claim::{Calibration, Device, Meter};
use super::content::{Outcome, device, length_us};
use super::{SECOND_US, require, scale};
use crate::Energy;
use crate::energy::{Evidence, Part};

/// For one core or one card. The hottest cards take under half of it.
const MAX_MW: u64 = 3_000_000;
/// For all of one host's processors and memory.
const MAX_HOST_MW: u64 = 100_000_000;
const MAX_CORES: u64 = 1 << 14;
/// What a busy core or card adds, at the least. A phone's smallest core adds several times as much.
const MIN_MW: u64 = 10;
const HOST: &str = "host";

fn watts(power_mw: u64) -> String {
    format!("{} W", power_mw as f64 / 1000.0)
}

/// The limits of one domain.
struct Limits<'a> {
    domain: &'a str,
    signed_mw: u64,
    whole_mw: u64,
}

impl<'a> Limits<'a> {
    fn of(device: &Device, domain: &'a str) -> Result<Self, String> {
        let Device { id, host_cores, .. } = device;
        require!((1..=MAX_CORES).contains(host_cores), "no host has {host_cores} cores");
        let signed_mw = *device.most_mw.get(domain).ok_or_else(|| format!("{id} does not draw on {domain}"))?;
        let whole_mw = if domain == HOST { (host_cores * MAX_MW).min(MAX_HOST_MW) } else { MAX_MW };
        Ok(Self { domain, signed_mw, whole_mw })
    }

    fn check_most(&self, what: &str, power_mw: u64, absolute_mw: u64) -> Result<(), String> {
        let Self { domain, signed_mw, .. } = *self;
        for (most_mw, whose) in [(absolute_mw, "any such device"), (signed_mw, "by its own word it")] {
            require!(
                power_mw <= most_mw,
                "{what} {} on {domain}, but {whose} draws at most {}",
                watts(power_mw),
                watts(most_mw)
            );
        }
        Ok(())
    }

    fn check_least(&self, power_mw: u64) -> Result<(), String> {
        require!(
            power_mw >= MIN_MW,
            "the work adds {} on {}, but no busy core or card adds under {}",
            watts(power_mw),
            self.domain,
            watts(MIN_MW)
        );
        Ok(())
    }

    fn check_draw(&self, draw: &Power) -> Result<(), String> {
        require!(draw.basis == Basis::BusyTime || self.domain == HOST, "only the host is charged by CPU time");
        self.check_most("the work draws", draw.active_mw.saturating_add(draw.idle_mw), MAX_MW)?;
        self.check_least(draw.active_mw)
    }

    fn check_window(&self, share: &Share) -> Result<(), String> {
        self.check_most("the counter shows", scale(share.window.energy_uj, 1000, length_us(share)), self.whole_mw)
    }
}

pub(super) fn check_parts(energy: &Energy, devices: &[Device]) -> Outcome {
    let mut found = Vec::new();
    for part in &energy.parts {
        let limits = Limits::of(device(devices, &part.fabric)?, part.domain())?;
        let active_mw = check_part(part, &limits)?;
        let described = describe(active_mw, part.basis(), &part.fabric);
        // A job may be charged at many powers. The first few give the idea.
        if found.len() < 4 && !found.contains(&described) {
            found.push(described);
        }
    }
    Ok(format!("possible: {}", found.join(", ")))
}

/// Returns the part's power above idle.
fn check_part(Part { evidence, time_ns, charge, .. }: &Part, limits: &Limits<'_>) -> Result<u64, String> {
    match evidence {
        Evidence::Power(draw) => limits.check_draw(draw).map(|()| draw.active_mw),
        Evidence::Counter { share, repeats, .. } => {
            limits.check_window(share)?;
            // Hardware stays awake between a job's bursts, so this only rules out what is far beyond it.
            let sure_uj = share.above_idle_uj.saturating_sub(share.uncertainty_uj);
            let all_ns = time_ns.saturating_mul(*repeats).max(20_000_000);
            limits.check_most(
                "the work adds",
                scale(sure_uj, 1_000_000, all_ns),
                limits.whole_mw.saturating_mul(10),
            )?;
            // A small share of a noisy window may come out as next to nothing, but then says so.
            limits.check_least(scale(
                charge.above_idle_uj.saturating_add(charge.uncertainty_uj),
                1_000_000,
                *time_ns,
            ))?;
            Ok(scale(charge.above_idle_uj, 1_000_000, *time_ns))
        }
    }
}

fn describe(active_mw: u64, basis: Basis, fabric: &str) -> String {
    format!("{} {} {fabric}", watts(active_mw), if basis == Basis::CpuTime { "a busy core for" } else { "on" })
}

pub(super) fn check_calibration(Calibration { fabrics: (device,), draw, trials, .. }: &Calibration) -> Outcome {
    let limits = Limits::of(device, &draw.domain)?;
    // A trial that had a core for part of the time gives a power that the counter has yet to show.
    Limits { signed_mw: MAX_MW, ..limits }.check_draw(draw)?;
    trials.iter().try_for_each(|trial| limits.check_window(&trial.share))?;
    Ok(format!("possible: {}", describe(draw.active_mw, draw.basis, &device.id)))
}

/// Checks what a meter says that it saw in some of its time.
pub(super) fn check_meter(Meter { statement, most_mw, .. }: &Meter, energy_uj: u64, covered_us: u64) -> Outcome {
    let whole_mw = if statement.source == MeterSource::Rapl { MAX_HOST_MW } else { MAX_MW };
    // A counter moves in bursts, and `most_mw` follows it late, so a short time meets only our own limit.
    let signed_mw = if covered_us < SECOND_US { whole_mw } else { *most_mw };
    let limits = Limits { domain: &statement.domain, signed_mw, whole_mw };
    limits.check_most("the counter shows", scale(energy_uj, 1000, covered_us.max(SECOND_US)), whole_mw)?;
    Ok(format!("possible: {} on {}", watts(scale(energy_uj, 1000, covered_us)), statement.domain))
}
