//! The second half of calibration: the power that explains what a counter saw in some trials.

use std::sync::Arc;

use joulemux_fabrics::FabricKind;
use joulemux_meter::Share;
use joulemux_scheduler::{Basis, Method, Power, Work};
use serde_json::json;

use super::trial::Trial;
use crate::energy::Evidence;
use crate::fleet::{Fleet, Member};
use crate::statistics::CALIBRATION;

/// A live job is not the calibrated kernel in a warm loop. This is a judgement, not a measurement.
const LIVE_JOB_PERCENT: u64 = 10;

/// What the fabric's own meter saw of one trial.
struct Reading<'a> {
    trial: &'a Trial,
    share: &'a Share,
    /// On the basis of the fabric's power.
    time_ns: u64,
    above_idle_uj: u64,
}

fn scale(value: u64, by: u64, per: u64) -> u64 {
    (u128::from(value) * u128::from(by) / u128::from(per.max(1))) as u64
}

impl Fleet {
    /// Logs the calibration that the trials make, and only then lets jobs be charged by it.
    pub(crate) fn learn_power(
        &self,
        member: &Member,
        work: Work,
        threads: u32,
        trials: &[Trial],
    ) -> Result<(), String> {
        let readings: Vec<Reading<'_>> = trials.iter().filter_map(|trial| reading(member, trial)).collect();
        if readings.len() < trials.len().min(2) || readings.is_empty() {
            let fault = trials.iter().flat_map(|trial| &trial.faults).last();
            return Err(fault.map_or("the counter saw no more power than at idle".into(), ToString::to_string));
        }
        let mut draw = draw(member, &readings);
        let trial = |&Reading { trial, share, time_ns, above_idle_uj }| json!({"runs": trial.runs, "time_ns": time_ns, "above_idle_uj": above_idle_uj, "share": share});
        let entry = json!({
            "fabric": member.id,
            "fabrics": [member.describe()],
            "operation": work.operation,
            "size": work.size,
            "threads": threads,
            "draw": draw,
            "trials": readings.iter().map(trial).collect::<Vec<_>>(),
        });
        draw.calibration = Some(self.record("calibration", &member.id, entry).map_err(|error| error.detail)?);
        trials.iter().for_each(|trial| self.tally.add_energy(CALIBRATION, &trial.energy, trial.runs));

        let host = self.host.draw();
        let is_better =
            host.method != Method::Calibrated || draw.uncertainty_percent <= host.uncertainty_percent.max(30);
        if member.rated_device_draw.is_none()
            && is_better
            && (member.kind == FabricKind::Cpu || host.calibration.is_none())
        {
            self.host.set_draw(draw.clone(), &self.state);
        }
        member.learn(|learned| learned.costs.set_draw(work, threads, draw));
        member.save(self);
        Ok(())
    }
}

fn reading<'a>(member: &Member, trial: &'a Trial) -> Option<Reading<'a>> {
    let part = trial.energy.parts.iter().find(|part| part.domain() == member.meter.info().domain)?;
    let Evidence::Counter { share, .. } = &part.evidence else { return None };
    let (time_ns, host_uj) = match member.rated_device_draw {
        None => (trial.time.cpu_ns, 0),
        // The counter of an integrated GPU also saw the cores that drove it.
        Some(_) if Arc::ptr_eq(&member.meter, &member.host.domain) => {
            (trial.time.busy_ns, member.host.draw().charge(trial.time.cpu_ns).above_idle_uj)
        }
        Some(_) => (trial.time.busy_ns, 0),
    };
    let above_idle_uj = share.above_idle_uj.checked_sub(host_uj).filter(|&energy_uj| energy_uj > 0)?;
    Some(Reading { trial, share, time_ns, above_idle_uj })
}

fn draw(member: &Member, readings: &[Reading<'_>]) -> Power {
    let sum = |figure: fn(&Reading<'_>) -> u64| readings.iter().map(figure).sum::<u64>();
    let above_idle_uj = sum(|reading| reading.above_idle_uj);
    let active_mw = scale(above_idle_uj, 1_000_000, sum(|reading| reading.time_ns)).max(1);
    let trial_mw = readings.iter().map(|reading| scale(reading.above_idle_uj, 1_000_000, reading.time_ns));
    let spread_percent =
        scale(trial_mw.map(|power_mw| power_mw.abs_diff(active_mw)).max().unwrap_or(0), 100, active_mw);
    let counter_percent = scale(sum(|reading| reading.share.uncertainty_uj), 100, above_idle_uj);
    let domain_idle_mw = readings[0].share.window.idle_mw;
    let (basis, idle_mw) = match member.rated_device_draw {
        None => (Basis::CpuTime, domain_idle_mw / member.host.cores),
        // An integrated GPU has no idle power of its own.
        Some(_) if Arc::ptr_eq(&member.meter, &member.host.domain) => (Basis::BusyTime, 0),
        Some(_) => (Basis::BusyTime, domain_idle_mw),
    };
    Power {
        domain: member.meter.info().domain.clone(),
        basis,
        method: Method::Calibrated,
        active_mw,
        idle_mw,
        uncertainty_percent: u32::try_from(counter_percent + spread_percent + LIVE_JOB_PERCENT).unwrap_or(u32::MAX),
        calibration: None,
    }
}
