//! A job's joules: its parts, each with the method and the evidence that produced it.

use joulemux_meter::{Attribution, Share};
use joulemux_scheduler::{Basis, Charge, Method, Power, Time, absolute_id};
use serde::{Deserialize, Serialize};

use crate::audit::require;

/// A sum of parts, which carries the method of the weakest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Energy {
    /// The weakest part's method.
    pub method: Method,
    /// What the work added to the machine's draw. At least 1.
    pub above_idle_uj: u64,
    /// With the work's share of idle power.
    pub total_uj: u64,
    /// The half-width of a 90% interval around `above_idle_uj`. The parts' errors are added whole,
    /// because parts that share a counter or a rating err together.
    pub uncertainty_uj: u64,
    pub(crate) parts: Vec<Part>,
}

/// What one fabric drew from one domain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) fabric: String,
    #[serde(flatten)]
    pub(crate) evidence: Evidence,
    pub(crate) time_ns: u64,
    #[serde(flatten)]
    pub(crate) charge: Charge,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Evidence {
    /// A share of a counter's window, in which the work ran `repeats` times.
    Counter { domain: String, basis: Basis, method: Method, idle_mw: u64, repeats: u64, share: Box<Share> },
    /// The power at which the time is charged.
    Power(Power),
}

impl Energy {
    /// `None` if there is no part: no reading is never zero joules.
    pub(crate) fn of(parts: Vec<Part>) -> Option<Self> {
        let Charge { above_idle_uj, total_uj, uncertainty_uj } = parts.iter().map(|part| part.charge).sum();
        Some(Self { method: parts.iter().map(Part::method).max()?, above_idle_uj, total_uj, uncertainty_uj, parts })
    }

    pub(crate) fn name_node(&mut self, node: &str) {
        self.parts.iter_mut().for_each(|part| part.fabric = absolute_id(node, &part.fabric));
    }

    /// Confirms that each figure follows from the evidence, or names the first that does not.
    pub(crate) fn check(&self) -> Result<(), String> {
        for (index, part) in self.parts.iter().enumerate() {
            part.check().map_err(|detail| format!("part {index}: {detail}"))?;
        }
        let weakest = self.parts.iter().map(Part::method).max().ok_or("it has no part")?;
        require!(self.method == weakest, "its method is not that of its weakest part");
        let Self { above_idle_uj, total_uj, uncertainty_uj, .. } = *self;
        let sum = self.parts.iter().map(|part| part.charge).sum();
        check_charge(Charge { above_idle_uj, total_uj, uncertainty_uj }, sum, "its parts")
    }
}

fn check_charge(stated: Charge, computed: Charge, evidence: &str) -> Result<(), String> {
    for (name, stated, computed) in [
        ("above_idle_uj", stated.above_idle_uj, computed.above_idle_uj),
        ("total_uj", stated.total_uj, computed.total_uj),
        ("uncertainty_uj", stated.uncertainty_uj, computed.uncertainty_uj),
    ] {
        require!(stated == computed, "{name} is {stated}, but {evidence} give {computed}");
    }
    Ok(())
}

pub(crate) fn counter_method(share: &Share) -> Method {
    match share.method {
        Attribution::Measured => Method::Measured,
        Attribution::Apportioned => Method::Apportioned,
    }
}

/// One run's charge, from the counter's share for `repeats` of them.
pub(crate) fn counter_charge(share: &Share, repeats: u64) -> Charge {
    Charge {
        above_idle_uj: share.above_idle_uj.div_ceil(repeats),
        total_uj: share.total_uj.div_ceil(repeats),
        uncertainty_uj: share.uncertainty_uj.div_ceil(repeats),
    }
}

impl Part {
    pub(crate) fn at_power(fabric: &str, draw: Power, time_ns: u64) -> Self {
        Self { fabric: fabric.into(), charge: draw.charge(time_ns), evidence: Evidence::Power(draw), time_ns }
    }

    /// One run's part, from the counter's share for `repeats` of them. It replaces `self`.
    pub(crate) fn counted(&self, share: Share, repeats: u64) -> Self {
        Self {
            fabric: self.fabric.clone(),
            time_ns: self.time_ns,
            charge: counter_charge(&share, repeats),
            evidence: Evidence::Counter {
                domain: self.domain().into(),
                basis: self.basis(),
                method: counter_method(&share),
                idle_mw: share.window.idle_mw,
                repeats,
                share: Box::new(share),
            },
        }
    }

    fn check(&self) -> Result<(), String> {
        match &self.evidence {
            Evidence::Counter { method, idle_mw, repeats, share, .. } => {
                share.check()?;
                require!(*method == counter_method(share), "its method is not its share's");
                require!(*idle_mw == share.window.idle_mw, "its idle_mw is not its window's");
                require!(*repeats > 0, "repeats is 0");
                check_charge(self.charge, counter_charge(share, *repeats), "its readings")
            }
            Evidence::Power(draw) => {
                match (draw.method, &draw.calibration) {
                    (Method::Calibrated, Some(_)) | (Method::Estimated, None) => {}
                    (Method::Calibrated, None) => return Err("it is called calibrated, but cites no entry".into()),
                    (Method::Estimated, Some(_)) => return Err("it is called estimated, but cites an entry".into()),
                    _ => return Err("it is called a counter's reading, but has no readings".into()),
                }
                require!(draw.uncertainty_percent > 0, "uncertainty_percent is 0, which no power allows");
                check_charge(self.charge, draw.charge(self.time_ns), "its time and power")
            }
        }
    }

    pub(crate) fn method(&self) -> Method {
        match &self.evidence {
            Evidence::Counter { method, .. } | Evidence::Power(Power { method, .. }) => *method,
        }
    }

    pub(crate) fn domain(&self) -> &str {
        match &self.evidence {
            Evidence::Counter { domain, .. } | Evidence::Power(Power { domain, .. }) => domain,
        }
    }

    pub(crate) fn basis(&self) -> Basis {
        match &self.evidence {
            Evidence::Counter { basis, .. } | Evidence::Power(Power { basis, .. }) => *basis,
        }
    }
}

/// One fabric's time by power, so that rounding happens once per part.
#[derive(Clone, Debug, Default)]
pub(crate) struct Bill(Vec<(Power, u64)>);

impl Bill {
    pub(crate) fn charge(&mut self, draw: &Power, time: Time) {
        self.add_line(draw, draw.time_ns(time));
    }

    pub(crate) fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(draw, time_ns)| self.add_line(draw, *time_ns));
    }

    fn add_line(&mut self, draw: &Power, time_ns: u64) {
        match self.0.iter_mut().find(|(known, _)| known == draw) {
            Some((_, total_ns)) => *total_ns = total_ns.saturating_add(time_ns),
            None => self.0.push((draw.clone(), time_ns)),
        }
    }

    /// The parts of one run, if the bill is for `repeats` of them.
    pub(crate) fn parts(&self, fabric: &str, repeats: u64) -> Vec<Part> {
        self.0.iter().map(|(draw, time_ns)| Part::at_power(fabric, draw.clone(), time_ns.div_ceil(repeats))).collect()
    }
}
