//! What the results say when they are put side by side.

use joulemux_protocol::{BenchResult, FabricReport, Method};
use serde::Serialize;

use super::suite::BenchCase;

#[derive(Serialize)]
pub(super) struct Findings {
    /// By case, and then by fabric.
    pub(super) results: Vec<BenchRow>,
    pub(super) skipped: Vec<Skipped>,
    pub(super) crossovers: Vec<Crossover>,
    /// False if any two fabrics differed.
    pub(super) digests_agree: bool,
    pub(super) fabrics: Vec<FabricReport>,
}

#[derive(Serialize)]
pub(super) struct BenchRow {
    pub(super) operation: &'static str,
    pub(super) size: String,
    #[serde(flatten)]
    pub(super) result: BenchResult,
    pub(super) throughput: f64,
    pub(super) throughput_unit: &'static str,
    pub(super) energy_per_token_uj: Option<u64>,
    /// `None` if no other fabric ran the case.
    pub(super) digests_agree: Option<bool>,
    pub(super) cheapest: bool,
    #[serde(skip)]
    pub(super) scale: f64,
    #[serde(skip)]
    pub(super) scale_unit: &'static str,
}

#[derive(Serialize)]
pub(super) struct Skipped {
    pub(super) fabric: String,
    pub(super) operation: &'static str,
    pub(super) size: String,
    pub(super) reason: String,
    /// Whether the fabric tried, and was not merely too slow.
    pub(super) failed: bool,
}

/// Where the cheapest fabric changes.
#[derive(Serialize)]
pub(super) struct Crossover {
    pub(super) operation: &'static str,
    pub(super) from: String,
    pub(super) to: String,
    /// The sizes that were run on either side.
    pub(super) between: [String; 2],
    /// Where straight lines on logarithmic axes cross, if both fabrics ran both sizes.
    pub(super) about: Option<f64>,
    pub(super) unit: &'static str,
    /// Whether counters stand behind the figures, and they differ by more than their uncertainties.
    pub(super) is_certain: bool,
}

impl BenchRow {
    pub(super) fn energy_uj(&self) -> f64 {
        self.result.energy.above_idle_uj as f64
    }
}

impl Findings {
    /// `results` has a list for each case, with an entry for each fabric that ran it.
    pub(super) fn new(
        cases: &[BenchCase],
        results: &[Vec<BenchResult>],
        skipped: Vec<Skipped>,
        fabrics: Vec<FabricReport>,
    ) -> Self {
        let groups: Vec<Vec<BenchRow>> = cases.iter().zip(results).map(|(case, results)| rows(case, results)).collect();
        let crossovers = groups.windows(2).filter_map(|pair| crossover(&pair[0], &pair[1])).collect();
        let results: Vec<BenchRow> = groups.into_iter().flatten().collect();
        let digests_agree = results.iter().all(|row| row.digests_agree != Some(false));
        Self { results, skipped, crossovers, digests_agree, fabrics }
    }
}

fn rows(case: &BenchCase, results: &[BenchResult]) -> Vec<BenchRow> {
    let cheapest = results.iter().min_by_key(|result| result.energy.above_idle_uj);
    let row = |result: &BenchResult| BenchRow {
        operation: case.operation,
        size: case.size.clone(),
        throughput: case.work.or(result.tokens.map(f64::from)).unwrap_or(1.0) * 1e9 / result.median_ns.max(1) as f64,
        throughput_unit: case.rate_unit,
        energy_per_token_uj: result.tokens.map(|tokens| result.energy.above_idle_uj.div_ceil(tokens.into())),
        digests_agree: (results.len() > 1).then(|| results.iter().all(|other| other.digest == result.digest)),
        cheapest: cheapest.is_some_and(|cheapest| cheapest.fabric == result.fabric),
        scale: case.scale,
        scale_unit: case.scale_unit,
        result: result.clone(),
    };
    results.iter().map(row).collect()
}

fn crossover(smaller: &[BenchRow], larger: &[BenchRow]) -> Option<Crossover> {
    let before = smaller.iter().find(|row| row.cheapest)?;
    let after = larger.iter().find(|row| row.cheapest)?;
    if before.operation != after.operation || before.result.fabric == after.result.fabric {
        return None;
    }
    let mut crossover = Crossover {
        operation: before.operation,
        from: before.result.fabric.clone(),
        to: after.result.fabric.clone(),
        between: [before.size.clone(), after.size.clone()],
        about: None,
        unit: before.scale_unit,
        is_certain: false,
    };
    let loser_before = smaller.iter().find(|row| row.result.fabric == crossover.to);
    let loser_after = larger.iter().find(|row| row.result.fabric == crossover.from);
    if let (Some(loser_before), Some(loser_after)) = (loser_before, loser_after) {
        let lead = (loser_before.energy_uj() / before.energy_uj()).ln();
        let lag = (loser_after.energy_uj() / after.energy_uj()).ln();
        let share = lead / (lead + lag).max(f64::MIN_POSITIVE);
        crossover.about = Some(before.scale * (after.scale / before.scale).powf(share));
        crossover.is_certain = is_clear_win(before, loser_before) && is_clear_win(after, loser_after);
    }
    Some(crossover)
}

fn is_clear_win(winner: &BenchRow, loser: &BenchRow) -> bool {
    let low = &winner.result.energy;
    let high = &loser.result.energy;
    low.method.max(high.method) != Method::Estimated
        && low.above_idle_uj + low.uncertainty_uj + high.uncertainty_uj < high.above_idle_uj
}

#[cfg(test)]
mod tests {
    use joulemux_protocol::{BenchMode, Benchmark};
    use serde_json::json;

    use super::*;

    fn findings(method: &str, energies_uj: [[u64; 2]; 2]) -> Findings {
        let cases = [10, 1000].map(|side| BenchCase::new(Benchmark::GemmI8([side; 3]), BenchMode::Job));
        let result = |fabric: &str, energy_uj: u64| {
            let energy = json!({"method": method, "device_method": method, "above_idle_uj": energy_uj,
                "total_uj": energy_uj, "uncertainty_uj": 1, "trials_uj": [energy_uj]});
            let result = json!({"fabric": fabric, "device": "", "runs": 1, "median_ns": 1000, "min_ns": 1,
                "max_ns": 1, "energy": energy, "digest": "", "warnings": []});
            serde_json::from_value(result).unwrap()
        };
        let results = energies_uj.map(|[cpu, gpu]| vec![result("cpu", cpu), result("cuda:0", gpu)]);
        Findings::new(&cases, &results, Vec::new(), Vec::new())
    }

    #[test]
    fn a_crossover_lies_where_the_lines_cross() {
        let found = findings("measured", [[10, 100], [10_000, 1000]]);
        let [Crossover { from, to, about: Some(side), is_certain: true, .. }] = &found.crossovers[..] else { panic!() };
        assert_eq!((&**from, &**to, side.round()), ("cpu", "cuda:0", 100.0));
        assert!((found.results[0].throughput - 2.0).abs() < 1e-9);
        assert!(!findings("estimated", [[10, 100], [10_000, 1000]]).crossovers[0].is_certain);
        assert!(!findings("measured", [[10, 11], [10_000, 1000]]).crossovers[0].is_certain);
        assert!(findings("measured", [[10, 100], [1000, 10_000]]).crossovers.is_empty());
    }
}
