use joulemux_scheduler::{Basis, Charge, CostModel, Costs, Item, Method, Operation, Power, Prediction, Quote, Work};

use crate::support::{power, softmax, time};

const LOAD: Work = Work { operation: Operation::LoadWeights, size: 1000 };

/// Each run takes 1 ms, and a tenth of that in CPU time.
fn costs() -> Costs {
    let mut costs = Costs::default();
    for work in [softmax(1000), LOAD] {
        costs.calibrate(work, 1, &[time(1_000_000, 100_000); 9]);
    }
    costs
}

fn quote(costs: &Costs, device: Option<&Power>, items: &[Item]) -> Option<Quote> {
    CostModel { costs, host: &power(Basis::CpuTime, Method::Calibrated, 3000), device, threads: &[1] }.quote(items)
}

fn one_run(costs: &Costs, device: Option<&Power>, size: u64) -> Prediction {
    quote(costs, device, &[Item::times(softmax(size), 1)]).unwrap().with_all_threads().clone()
}

#[test]
fn a_charge_is_time_by_power_rounded_up_and_capped() {
    let gpu = power(Basis::BusyTime, Method::Calibrated, 200_000);
    let figures = |charge: Charge| [charge.above_idle_uj, charge.total_uj, charge.uncertainty_uj];
    assert_eq!(figures(gpu.charge(gpu.time_ns(time(1_000_001, 5)))), [200_001, 201_001, 20_001]);
    assert_eq!(figures(gpu.charge(0)), [1, 1, 1]);
    let absurd = Power { active_mw: u64::MAX, uncertainty_percent: u32::MAX, ..gpu }.charge(u64::MAX);
    assert_eq!(figures([absurd; 2].into_iter().sum()), [1 << 48; 3]);
}

#[test]
fn a_gpu_pays_its_rating_until_it_is_measured_and_always_the_hosts_time() {
    let mut costs = costs();
    let rated = power(Basis::BusyTime, Method::Estimated, 200_000);
    let priced = |costs: &Costs, device| (one_run(costs, device, 1000).energy_uj, one_run(costs, device, 1000).method);
    assert_eq!(priced(&costs, None), (300, Method::Calibrated));
    assert_eq!(priced(&costs, Some(&rated)), (200_300, Method::Estimated));
    costs.set_draw(LOAD, 1, power(Basis::BusyTime, Method::Calibrated, 50_000));
    assert_eq!(priced(&costs, Some(&rated)), (50_300, Method::Calibrated));
}

#[test]
fn what_is_unknown_is_never_free() {
    let mut costs = costs();
    let softmax_once = [Item::times(softmax(1000), 1)];
    assert_eq!(quote(&Costs::default(), None, &softmax_once), None);
    assert_eq!(quote(&costs, Some(&power(Basis::BusyTime, Method::Estimated, 0)), &softmax_once), None);
    costs.calibrate(softmax(1000), 1, &[time(1_000_000, 0)]);
    assert_eq!(one_run(&costs, None, 1000).energy_uj, 3000);
}

#[test]
fn uncertainty_covers_time_as_well_as_power() {
    let timed = one_run(&costs(), None, 1000);
    let fitted = one_run(&costs(), None, 64_000);
    assert_eq!((timed.uncertainty_uj, timed.time_error_percent, timed.samples), (35, 7, 9));
    assert!(fitted.uncertainty_uj > fitted.energy_uj && fitted.samples == 0, "{fitted:?}");
}

#[test]
fn items_add_up_across_fabrics_and_a_load_is_told_apart() {
    let never = Item::times(Work { operation: Operation::Decode, size: 1 }, 0);
    let here = quote(&costs(), None, &[Item::times(LOAD, 1), Item::times(softmax(1000), 10), never]).unwrap();
    let rated = power(Basis::BusyTime, Method::Estimated, 1000);
    let both = here.plus(&quote(&costs(), Some(&rated), &[Item::times(softmax(1000), 1)]).unwrap());
    let Prediction { energy_uj, load_uj, duration_us, method, .. } = *both.with_all_threads();
    assert_eq!((energy_uj, load_uj, duration_us, method), (4600, 300, 12_000, Method::Estimated));
}

#[test]
fn power_from_another_thread_count_is_marked_as_borrowed() {
    let mut costs = costs();
    costs.set_draw(softmax(1000), 8, power(Basis::CpuTime, Method::Calibrated, 2000));
    assert!(one_run(&costs, None, 1000).borrowed_power);
    costs.set_draw(softmax(1000), 1, power(Basis::CpuTime, Method::Calibrated, 9000));
    assert!(!one_run(&costs, None, 1000).borrowed_power);
}
