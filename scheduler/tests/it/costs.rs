use joulemux_scheduler::{Basis, Bill, Costs, Draw, Method, Operation, Point, Time, Work};

fn softmax(size: u64) -> Work {
    Work { operation: Operation::Softmax, size }
}

fn costs(points: &[(u64, u64)]) -> Costs {
    let mut costs = Costs::default();
    for &(size, busy_ns) in points {
        costs.insert(softmax(size), Point { time: Time { busy_ns, cpu_ns: 2 * busy_ns }, draw: None });
    }
    costs
}

fn draw(basis: Basis, method: Method, active_mw: u64) -> Draw {
    Draw { domain: "host".into(), basis, method, active_mw, idle_mw: 1000, uncertainty_percent: 10 }
}

#[test]
fn time_is_flat_below_linear_between_and_sloped_beyond_the_points() {
    let costs = costs(&[(10, 100), (110, 200), (210, 500)]);
    let busy_ns = [1, 10, 60, 110, 160, 310].map(|size| costs.time(softmax(size)).unwrap().busy_ns);
    assert_eq!(busy_ns, [100, 100, 150, 200, 350, 800]);
    assert_eq!(costs.time(softmax(60)).unwrap().cpu_ns, 300);
    assert_eq!(costs.time(softmax(u64::MAX)).unwrap().busy_ns, u64::MAX);
}

#[test]
fn noise_never_makes_large_work_free() {
    for points in [&[(10, 300), (100, 200)][..], &[(100, 200)]] {
        assert_eq!(costs(points).time(softmax(1000)).unwrap().busy_ns, 2000);
    }
}

#[test]
fn what_was_never_calibrated_has_no_cost_rather_than_a_cost_of_zero() {
    assert_eq!(costs(&[(10, 100)]).time(Work { operation: Operation::Decode, size: 10 }), None);
    assert_eq!(costs(&[(10, 100)]).draw(softmax(10)), None);
    assert_eq!(Bill::default().energy(), None);
}

#[test]
fn power_comes_from_the_nearest_size_of_the_same_operation() {
    let mut costs = Costs::default();
    for (operation, size, active_mw) in
        [(Operation::Softmax, 16, 1), (Operation::Softmax, 4096, 2), (Operation::GemmI8, 1024, 3)]
    {
        let draw = Some(draw(Basis::CpuTime, Method::Calibrated, active_mw));
        costs.insert(Work { operation, size }, Point { time: Time::default(), draw });
    }
    let active_mw = |work| costs.draw(work).unwrap().active_mw;
    assert_eq!([active_mw(softmax(20)), active_mw(softmax(1024))], [1, 2]);
    assert_eq!(active_mw(Work { operation: Operation::MoveKv, size: 1024 }), 3);
}

#[test]
fn a_bill_sums_its_parts_and_carries_the_weakest_method() {
    let (host, card) =
        (draw(Basis::CpuTime, Method::Estimated, 3000), draw(Basis::BusyTime, Method::Calibrated, 200_000));
    let mut bill = Bill::default();
    for _ in 0..1000 {
        bill.charge("cuda:0", &card, Time { busy_ns: 1000, cpu_ns: 100 });
    }
    assert_eq!(bill.energy().unwrap().method, Method::Calibrated);
    for _ in 0..1000 {
        bill.charge("cuda:0", &host, Time { busy_ns: 1000, cpu_ns: 100 });
    }
    let energy = bill.energy().unwrap();
    assert_eq!((energy.method, energy.parts.len()), (Method::Estimated, 2));
    assert_eq!((energy.above_idle_uj, energy.total_uj, energy.uncertainty_uj), (200_300, 201_400, 20_030));
}

#[test]
fn energy_is_rounded_up_to_a_microjoule() {
    let mut bill = Bill::default();
    bill.charge("cpu", &draw(Basis::CpuTime, Method::Estimated, 3000), Time::default());
    assert_eq!(bill.energy().unwrap().above_idle_uj, 1);
}
