use joulemux_scheduler::Observed::{Drifted, Learned, Outlier};
use joulemux_scheduler::{Basis, Costs, Method, Observed, Operation, Work};
use proptest::prelude::*;

use crate::support::{power, softmax, time};

const MS: u64 = 1_000_000;

fn calibrated(points: &[(u64, u64)]) -> Costs {
    let mut costs = Costs::default();
    for &(size, ns) in points.iter() {
        costs.calibrate(softmax(size), 1, &[time(ns, 2 * ns); 5]);
    }
    costs
}

fn busy_ns(costs: &Costs, size: u64) -> u64 {
    costs.time(softmax(size), 1).unwrap().busy_ns
}

fn observe(costs: &mut Costs, size: u64, ns: u64) -> Observed {
    costs.observe(softmax(size), 1, time(ns, 2 * ns))
}

#[test]
fn time_is_flat_below_linear_between_and_sloped_beyond_the_cells() {
    let costs = calibrated(&[(10, 100), (110, 200), (1110, 3200)]);
    assert_eq!([1, 10, 60, 110, 610, 2110].map(|size| busy_ns(&costs, size)), [100, 100, 150, 200, 1700, 6083]);
    assert_eq!(costs.time(softmax(60), 1).unwrap().cpu_ns, 300);
    assert_eq!(busy_ns(&costs, u64::MAX), u64::MAX);
}

#[test]
fn two_tiny_noisy_cells_never_make_large_work_free() {
    for smaller_ns in [1, 199, 200, 300] {
        let large_ns = busy_ns(&calibrated(&[(10, smaller_ns), (100, 200)]), 100_000_000);
        assert!((50 * MS..=200 * MS).contains(&large_ns), "{large_ns} after {smaller_ns}");
    }
    assert_eq!(busy_ns(&calibrated(&[(100, 200)]), 1000), 2000);
    assert_eq!(busy_ns(&calibrated(&[(100, 0)]), 1000), 1);
}

#[test]
fn what_never_ran_has_no_cost_rather_than_a_cost_of_zero() {
    let mut costs = calibrated(&[(10, 100)]);
    let decode = Work { operation: Operation::Decode, size: 10 };
    assert_eq!(costs.draw(softmax(10), 1), None);
    costs.calibrate(decode, 1, &[]);
    costs.set_draw(decode, 1, power(Basis::CpuTime, Method::Calibrated, 1));
    assert_eq!((costs.time(decode, 1), costs.covers(Operation::Decode, 1)), (None, false));
}

#[test]
fn the_smallest_sizes_share_a_class() {
    let costs = calibrated(&[(0, 100), (1, 100), (2, 100), (3, 150)]);
    assert_eq!(costs.cells().map(|cell| cell.size).collect::<Vec<_>>(), [2, 3]);
}

#[test]
fn the_mean_starts_at_the_first_sample() {
    let mut costs = Costs::default();
    assert_eq!((observe(&mut costs, 1000, 9 * MS), busy_ns(&costs, 1000)), (Learned, 9 * MS));
    assert_eq!((observe(&mut costs, 1000, 11 * MS), busy_ns(&costs, 1000)), (Learned, 10 * MS));
    let cell = costs.cells().next().unwrap();
    assert_eq!((cell.size, cell.threads, cell.samples, cell.spread_percent), (1000, 1, 2, 10));
}

#[test]
fn sizes_in_one_class_share_a_cell_without_blurring_it() {
    let mut costs = Costs::default();
    for size in [1024, 1500, 1100, 1400].repeat(10) {
        assert_eq!(observe(&mut costs, size, 1000 * size), Learned);
    }
    assert_eq!((costs.cells().count(), busy_ns(&costs, 1300)), (1, 1_300_000));
}

#[test]
fn a_preempted_run_changes_nothing_but_three_in_a_row_are_a_drift() {
    let mut costs = calibrated(&[(1000, MS)]);
    assert_eq!(
        [50, 1, 9, 30, 1].map(|ms| observe(&mut costs, 1000, ms * MS)),
        [Outlier, Learned, Outlier, Outlier, Learned]
    );
    assert_eq!(busy_ns(&costs, 1000), MS);
    assert_eq!([3, 40, 3].map(|ms| observe(&mut costs, 1000, ms * MS)), [Outlier, Outlier, Drifted]);
    assert_eq!(busy_ns(&costs, 1000), 3 * MS);
    assert_eq!([1, 1, 1].map(|ms| observe(&mut costs, 1000, ms * MS)), [Outlier, Outlier, Drifted]);
    assert_eq!(busy_ns(&costs, 1000), MS);
}

#[test]
fn equal_samples_do_not_make_a_small_change_a_drift() {
    let mut costs = calibrated(&[(1000, MS)]);
    for ns in [[MS; 100], [MS + MS / 20; 100]].concat() {
        assert_eq!(observe(&mut costs, 1000, ns), Learned);
    }
    assert!(busy_ns(&costs, 1000).abs_diff(MS + MS / 20) < 1000);
}

#[test]
fn a_cold_first_run_does_not_stick() {
    let mut fitted = calibrated(&[(1000, MS), (100_000, 100 * MS)]);
    assert_eq!((observe(&mut fitted, 10_000, 900 * MS), busy_ns(&fitted, 10_000)), (Outlier, 10 * MS));
    assert_eq!((observe(&mut fitted, 10_000, 800 * MS), busy_ns(&fitted, 10_000)), (Drifted, 800 * MS));

    let mut empty = Costs::default();
    assert_eq!([900, 10].map(|ms| observe(&mut empty, 10_000, ms * MS)), [Learned, Drifted]);
    assert_eq!(busy_ns(&empty, 10_000), 10 * MS);
}

#[test]
fn calibration_takes_the_median_and_replaces_what_was_learned() {
    let mut costs = calibrated(&[(1000, 7 * MS)]);
    costs.calibrate(softmax(1000), 1, &[90, 2, 1, 3, 2].map(|ms| time(ms * MS, 0)));
    assert_eq!((costs.cells().count(), busy_ns(&costs, 1000)), (1, 2 * MS));
}

#[test]
fn when_several_cells_change_speed_the_others_follow_once() {
    let sizes = [1, 2, 4, 8, 16, 32];
    let mut costs = calibrated(&sizes.map(|size| (1000 * size, size * MS)));
    let mut run = |slowdown: u64, sizes: &[u64]| {
        for size in sizes.iter() {
            observe(&mut costs, 1000 * size, slowdown * size * MS);
        }
        [16, 32].map(|size| busy_ns(&costs, 1000 * size) / MS)
    };
    assert_eq!(run(1, &sizes), [16, 32]);
    assert_eq!(run(3, &[16; 5]), [48, 32]);
    assert_eq!(run(3, &[1, 2, 4, 8]), [48, 96]);
    assert_eq!(run(1, &[1, 2, 4, 8]), [16, 32]);
}

#[test]
fn tiny_runs_do_not_set_the_speed_of_large_ones() {
    let mut costs = calibrated(&[(10, 9000), (40, 9000), (160, 9000), (640, 9000), (1 << 30, 50 * MS)]);
    for (ns, size) in [9000, 90_000, 90_000].into_iter().flat_map(|ns| [10, 40, 160, 640].map(|size| (ns, size))) {
        observe(&mut costs, size, ns);
    }
    assert_eq!(busy_ns(&costs, 1 << 30), 50 * MS);
}

#[test]
fn an_untimed_thread_count_is_never_assumed_to_save_anything() {
    let mut costs = Costs::default();
    costs.calibrate(softmax(1000), 4, &[time(MS, 4 * MS)]);
    assert_eq!(
        [1, 8].map(|threads| costs.time(softmax(1000), threads).unwrap()),
        [time(4 * MS, 4 * MS), time(MS, 4 * MS)]
    );
}

#[test]
fn power_comes_from_the_nearest_cell() {
    let mut costs = Costs::default();
    let gemm = Work { operation: Operation::GemmI8, size: 1024 };
    for (work, threads, active_mw) in [(softmax(16), 8, 9), (softmax(16), 8, 1), (softmax(4096), 8, 2), (gemm, 1, 3)] {
        costs.set_draw(work, threads, power(Basis::CpuTime, Method::Calibrated, active_mw));
    }
    let asked = [(softmax(30), 8), (softmax(1024), 8), (gemm, 8), (softmax(16), 1), (gemm, 2)];
    assert_eq!(asked.map(|(work, threads)| costs.draw(work, threads).unwrap().active_mw), [1, 2, 2, 3, 3]);
    assert_eq!([16, 30].map(|size| costs.own_draw(softmax(size), 8).is_some()), [true, false]);
}

fn any_magnitude() -> impl Strategy<Value = u64> {
    (any::<u64>(), 0..=64_u32).prop_map(|(bits, shift)| bits.checked_shr(shift).unwrap_or(0))
}

proptest! {
    #![proptest_config(joulemux_testing::proptest_config(256))]

    #[test]
    fn any_samples_leave_costs_that_give_a_time_and_survive_json(
        samples in prop::collection::vec((prop_oneof![0..40_u64, any_magnitude()], any_magnitude(), any_magnitude()), 1..80),
        size in any_magnitude(),
    ) {
        let mut costs = Costs::default();
        for (size, busy_ns, cpu_ns) in samples {
            costs.observe(softmax(size), 1, time(busy_ns, cpu_ns));
        }
        prop_assert!(busy_ns(&costs, size) > 0);
        prop_assert_eq!(serde_json::from_str::<Costs>(&serde_json::to_string(&costs).unwrap()).unwrap(), costs);
    }
}

/// Makes runs of one size with whichever of 1 and 2 threads is expected to be quicker, and returns the choices.
fn choose_threads(costs: &mut Costs, runs: usize, true_ms: [u64; 2]) -> Vec<u32> {
    let run = |_| {
        let threads = [1, 2].into_iter().min_by_key(|&threads| costs.time(softmax(1000), threads).unwrap().busy_ns);
        let threads = threads.unwrap();
        let busy_ns = true_ms[threads as usize - 1] * MS;
        costs.observe(softmax(1000), threads, time(busy_ns, busy_ns * u64::from(threads)));
        threads
    };
    (0..runs).map(run).collect()
}

fn timed_under_load(size: u64) -> Costs {
    let mut costs = Costs::default();
    costs.calibrate(softmax(size), 1, &[time(size * MS, size * MS); 3]);
    costs.calibrate(softmax(size), 2, &[time(50 * size * MS, 4 * size * MS); 3]);
    costs
}

#[test]
fn threads_that_were_timed_under_load_are_used_once_it_is_gone() {
    for timed_size in [1, 1000] {
        let mut costs = timed_under_load(timed_size);
        assert_eq!(choose_threads(&mut costs, 20, [1000, 520]), [2; 20]);
        assert_eq!(costs.time(softmax(1000), 2).unwrap().busy_ns, 520 * MS);
    }
}

#[test]
fn threads_that_prove_slower_give_way_and_are_tried_again_later() {
    let mut costs = timed_under_load(1);
    let under_load = choose_threads(&mut costs, 110, [1000, 3000]);
    let tries = under_load.iter().filter(|&&threads| threads == 2).count();
    assert!((9..=14).contains(&tries), "{under_load:?}");
    assert_eq!(choose_threads(&mut costs, 31, [1000, 520])[11..], [2; 20]);
}

#[test]
fn short_work_is_not_assumed_to_gain_from_threads() {
    assert_eq!(timed_under_load(1).time(softmax(1), 2).unwrap().busy_ns, 50 * MS);
}
