//! Jobs' joules against simulated counters, whose truth is known.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::counters::{FakeRapl, bench, entries, fabric_cpu_ns, take_card_uj, with_tested_cards};
use crate::support::{
    Machine, Service, decode, eventually, gemm, need_program, need_simulator, statement, wait_until, with,
};

/// The default of `fake_rapl.py`, in µJ per ns.
const CORE_UJ_PER_NS: f64 = 0.015;

fn has_python() -> bool {
    need_program("python", "python3", "-V")
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// Figures, each with its truth.
#[derive(Default)]
struct Score(Vec<(Value, f64)>);

impl Score {
    #[track_caller]
    fn assert_each_within(&self, share: f64) {
        for (figure, truth_uj) in &self.0 {
            assert!(
                (number(&figure["above_idle_uj"]) / truth_uj - 1.0).abs() <= share,
                "{truth_uj} is the truth of {figure}"
            );
        }
    }

    #[track_caller]
    fn assert_honest(&self, median_uncertainty: f64) {
        let is_inside = |(figure, truth_uj): &&(Value, f64)| {
            (number(&figure["above_idle_uj"]) - truth_uj).abs() <= number(&figure["uncertainty_uj"])
        };
        assert!(10 * self.0.iter().filter(is_inside).count() >= 9 * self.0.len(), "{:?}", self.0);
        let relative =
            |(figure, _): &(Value, f64)| number(&figure["uncertainty_uj"]) / number(&figure["above_idle_uj"]);
        let mut uncertainties: Vec<f64> = self.0.iter().map(relative).collect();
        uncertainties.sort_by(f64::total_cmp);
        assert!(uncertainties[uncertainties.len() / 2] <= median_uncertainty, "{uncertainties:?}");
    }

    #[track_caller]
    fn assert_sum_within(&self, share: f64) {
        let billed_uj: f64 = self.0.iter().map(|(figure, _)| number(&figure["above_idle_uj"])).sum();
        let truth_uj: f64 = self.0.iter().map(|(_, truth_uj)| truth_uj).sum();
        assert!((billed_uj / truth_uj - 1.0).abs() <= share, "{billed_uj} against a truth of {truth_uj}");
    }
}

fn on_request_only() -> Machine {
    Machine::quiet().with("JOULEMUX_NO_IDLE_CALIBRATION", "true").with("JOULEMUX_CROSS_CHECK_RATE", "0")
}

fn generation() -> Value {
    with(&decode(1), json!({"model": "synthetic:135m", "ignore_eos": true, "prefix_cache": false}))
}

/// A job's energy on the `cpu` fabric, and its truth.
fn on_cpu(service: &Service, job: &Value) -> (Value, f64) {
    let (mut response, truth_uj) = response_on_cpu(service, job);
    (response["energy"].take(), truth_uj)
}

fn response_on_cpu(service: &Service, job: &Value) -> (Value, f64) {
    let before_ns = fabric_cpu_ns(service);
    let response = service.job(job);
    (response, (fabric_cpu_ns(service) - before_ns) as f64 * CORE_UJ_PER_NS)
}

/// A generation that is long enough for a counter, however the machine's speed has changed since it was timed.
struct LongGeneration {
    job: Value,
}

impl LongGeneration {
    /// A counter needs a second.
    const MIN_RUN_US: f64 = 1.5e6;

    fn new(service: &Service, fabric: &str, job: &Value) -> Self {
        let token_ns = number(&bench(service, fabric, json!({"decode": job["model"]}))["median_ns"]);
        Self { job: with(job, json!({"max_tokens": (2.5e9 / token_ns).ceil() as u32})) }
    }

    /// Calls `run`, which gives responses and their truth, with ever more tokens until each job has lasted.
    fn run(&mut self, run: impl Fn(&Value) -> (Vec<Value>, f64)) -> (Vec<Value>, f64) {
        loop {
            let (mut responses, truth_uj) = run(&self.job);
            if responses.iter().all(|response| number(&response["timing"]["run_us"]) >= Self::MIN_RUN_US) {
                return (responses.iter_mut().map(|response| response["energy"].take()).collect(), truth_uj);
            }
            self.job["max_tokens"] = json!(2 * self.job["max_tokens"].as_u64().unwrap());
        }
    }

    fn alone_on_cpu(&mut self, service: &Service) -> (Value, f64) {
        let (mut energies, truth_uj) = self.run(|job| {
            let (response, truth_uj) = response_on_cpu(service, job);
            (vec![response], truth_uj)
        });
        (energies.remove(0), truth_uj)
    }
}

fn at_once(service: &Service, job: &Value, count: usize) -> Vec<Value> {
    std::thread::scope(|scope| {
        let clients: Vec<_> = (0..count).map(|_| scope.spawn(|| service.job(job))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    })
}

#[test]
fn long_jobs_on_the_cpu_are_billed_what_the_counter_saw() {
    if !has_python() {
        return;
    }
    let machine = on_request_only();
    let _counters = FakeRapl::start(&machine, "--wrap-joules 5");
    let service = machine.serve("--fabric cpu --model synthetic:135m");
    let mut long = LongGeneration::new(&service, "cpu", &generation());

    let alone = Score((0..3).map(|_| long.alone_on_cpu(&service)).collect());
    let mut measured = Score::default();
    for size in [8, 32, 64, 128, 192, 256, 300] {
        let energy = service.job(&with(&gemm("int8", size, size, size), json!({"measure": true})))["energy"].take();
        assert!(number(&energy["parts"][0]["repeats"]) > 1.0, "{energy}");
        let truth_uj = number(&energy["parts"][0]["time_ns"]) * CORE_UJ_PER_NS;
        measured.0.push((energy, truth_uj));
    }
    measured.0.extend(alone.0);
    measured.assert_each_within(0.05);
    measured.assert_honest(0.10);
    let methods: Vec<&Value> = measured.0.iter().map(|(energy, _)| &energy["method"]).collect();
    assert!(methods.iter().all(|&method| method == "measured" || method == "apportioned"), "{:?}", measured.0);
    assert!(methods.contains(&&json!("measured")), "{:?}", measured.0);

    let (together, truth_uj) = long.run(|job| {
        let before_ns = fabric_cpu_ns(&service);
        (at_once(&service, job, 4), (fabric_cpu_ns(&service) - before_ns) as f64 * CORE_UJ_PER_NS)
    });
    let time_ns = |energy: &Value| number(&energy["parts"][0]["time_ns"]);
    let all_ns: f64 = together.iter().map(time_ns).sum();
    let together = Score(together.iter().map(|energy| (energy.clone(), truth_uj * time_ns(energy) / all_ns)).collect());
    assert!(together.0.iter().all(|(energy, _)| energy["method"] == "apportioned"), "{:?}", together.0);
    together.assert_each_within(0.05);
}

#[test]
fn measuring_keeps_a_cross_checks_part_and_a_cancel_shortens_no_repeat() {
    if !has_python() {
        return;
    }
    let machine = on_request_only();
    let _counters = FakeRapl::start(&machine, "");
    let service = machine.serve("--fabric cpu --model synthetic:tiny");
    let job = with(&decode(40), json!({"measure": true, "prefix_cache": false}));
    let whole = service.job(&with(&job, json!({"cross_check": true})))["energy"]["parts"].take();
    assert_eq!([&whole[0]["fabric"], &whole[1]["fabric"]], ["cpu", "reference"]);

    let request = service.agent.post(format!("{}/v1/jobs", service.url)).header("prefer", "respond-async");
    let location = request.send(job.to_string()).unwrap().headers()["location"].to_str().unwrap().to_owned();
    // The answer takes milliseconds, and the repeats a second.
    std::thread::sleep(std::time::Duration::from_millis(400));
    service.agent.delete(format!("{}{location}", service.url)).call().unwrap();
    let ended = eventually("the job", || Some(service.get_json(&location)).filter(|job| job["energy"].is_object()));
    let share = number(&ended["energy"]["parts"][0]["time_ns"]) / number(&whole[0]["time_ns"]);
    assert!(ended["status"] == "cancelled" || share > 0.25, "{ended} against {whole}");
}

#[test]
fn another_process_is_not_billed_to_a_job() {
    if !has_python() {
        return;
    }
    let machine = on_request_only();
    let _counters = FakeRapl::start(&machine, "");
    let service = machine.serve("--fabric cpu --threads 1 --model synthetic:135m");
    let mut long = LongGeneration::new(&service, "cpu", &generation());
    let (alone, _) = long.alone_on_cpu(&service);

    let spin = "import time\nend = time.time() + 60\nwhile time.time() < end: pass";
    let mut other = std::process::Command::new("python3").args(["-c", spin]).spawn().unwrap();
    let beside = Score(vec![long.alone_on_cpu(&service)]);
    other.kill().unwrap();
    other.wait().unwrap();
    beside.assert_each_within(0.05);
    let energy = &beside.0[0].0;
    let relative = |energy: &Value| number(&energy["uncertainty_uj"]) / number(&energy["above_idle_uj"]);
    assert!(
        energy["method"] == "apportioned" && relative(energy) > relative(&alone),
        "{energy} beside, and {alone} alone"
    );
    assert!(number(&energy["parts"][0]["share"]["window"]["other_load_cpu_ns"]) > 5e8, "{energy}");
}

#[test]
fn a_thousand_short_jobs_on_the_cpu_sum_to_the_truth() {
    if !has_python() {
        return;
    }
    let machine = on_request_only();
    let _counters = FakeRapl::start(&machine, "");
    let service = machine.serve("--fabric cpu --model synthetic:tiny");
    bench(&service, "cpu", json!({"prefill": "synthetic:tiny"}));
    // The threads' clocks also count the bookkeeping between steps, so these jobs are one step of a few milliseconds.
    let job = |index: usize| with(&decode(1), json!({"prompt": "x".repeat(100 + index % 28), "prefix_cache": false}));
    let score = Score((0..1000).map(|index| on_cpu(&service, &job(index))).collect());
    assert!(score.0.iter().all(|(energy, _)| energy["method"] == "calibrated"));
    score.assert_sum_within(0.15);
    score.assert_honest(0.30);
}

/// A job's energy on a simulated card's own meter, and its truth.
fn on_card(machine: &Machine, service: &Service, device: u64, job: &Value) -> (Value, f64) {
    take_card_uj(machine, device);
    let part = service.job(&with(job, json!({"fabric": format!("cuda:{device}")})))["energy"]["parts"][0].take();
    assert_eq!(part["basis"], "busy_time");
    (part, take_card_uj(machine, device))
}

#[test]
fn each_card_is_billed_its_own_joules() {
    if !need_simulator() {
        return;
    }
    let machine =
        with_tested_cards(Machine::quiet()).with("CUDASIM_DEVICES", "2").with("CUDASIM_NVML_ORDER", "reverse");
    let machine = machine.with("CUDASIM_TRUTH_FILE", "truth").with("CUDASIM_MIN_KERNEL_US", "1000");
    let service = machine.serve("--fabric cuda");
    let small = gemm("int8", 8, 8, 8);
    for device in ["cuda:0", "cuda:1"] {
        assert_eq!(bench(&service, device, json!({"gemm_i8": [8, 8, 8]}))["energy"]["device_method"], "measured");
    }

    // Kernels of a millisecond on a counter that moves every hundred.
    let short = Score((0..1000).map(|index| on_card(&machine, &service, index % 2, &small)).collect());
    assert!(short.0.iter().all(|(part, _)| part["method"] == "calibrated" && number(&part["above_idle_uj"]) > 1000.0));
    short.assert_sum_within(0.15);
    short.assert_honest(0.30);

    let measure = |device| {
        let (part, all_runs_uj) = on_card(&machine, &service, device, &with(&small, json!({"measure": true})));
        assert_eq!(part["method"], "measured", "{part}");
        // The run that gave the answer came before the repeats.
        let truth_uj = all_runs_uj / (number(&part["repeats"]) + 1.0);
        (part, truth_uj)
    };
    let measured = Score([0, 1].map(measure).into());
    measured.assert_each_within(0.05);
    measured.assert_honest(0.10);
    assert_ne!(measured.0[0].0["domain"], measured.0[1].0["domain"]);
}

#[test]
fn four_clients_on_one_card_share_its_counter() {
    if !need_simulator() {
        return;
    }
    let machine = with_tested_cards(Machine::quiet()).with("CUDASIM_TRUTH_FILE", "truth");
    let service = machine.serve("--fabric cuda --model synthetic:tiny");
    let job = with(&decode(1), json!({"prefix_cache": false, "ignore_eos": true, "fabric": "cuda:0"}));
    let mut long = LongGeneration::new(&service, "cuda:0", &job);
    let mut on_card = |clients| {
        let (energies, truth_uj) = long.run(|job| {
            take_card_uj(&machine, 0);
            (at_once(&service, job, clients), take_card_uj(&machine, 0))
        });
        let parts: Vec<Value> = energies.iter().map(|energy| energy["parts"][0].clone()).collect();
        assert!(parts.iter().all(|part| part["basis"] == "busy_time"), "{parts:?}");
        (parts, truth_uj)
    };

    let (mut parts, truth_uj) = on_card(1);
    let alone = Score(vec![(parts.remove(0), truth_uj)]);
    assert_eq!(alone.0[0].0["method"], "measured", "{:?}", alone.0);
    alone.assert_each_within(0.05);

    let (parts, truth_uj) = on_card(4);
    let all_ns = parts.iter().map(|part| number(&part["time_ns"])).sum::<f64>();
    let together =
        Score(parts.iter().map(|part| (part.clone(), truth_uj * number(&part["time_ns"]) / all_ns)).collect());
    assert!(parts.iter().all(|part| part["method"] == "apportioned"), "{parts:?}");
    together.assert_each_within(0.05);
}

#[test]
fn a_card_steps_down_from_its_counter_and_is_never_free() {
    if !need_simulator() {
        return;
    }
    let mut machine = with_tested_cards(Machine::new().without_vulkan());
    for (nvml, source, method) in [
        ("no-energy", "nvml_power", "measured"),
        ("no-power", "estimate", "estimated"),
        ("absent", "estimate", "estimated"),
    ] {
        machine = machine.with("CUDASIM_NVML", nvml);
        assert_eq!(machine.json("fabrics --fabric cuda")["fabrics"][1]["meter"]["source"], source);
        let response = machine.json("run decode --model synthetic:tiny hi --max-tokens 2 --fabric cuda --measure");
        let parts = response["energy"]["parts"].as_array().unwrap();
        assert_eq!(parts.iter().map(|part| &part["basis"]).collect::<Vec<_>>(), ["busy_time", "cpu_time"]);
        let power_mw = number(&parts[0]["above_idle_uj"]) * 1e6 / number(&parts[0]["time_ns"]);
        assert!(parts[0]["method"] == method && power_mw > 50_000.0, "{response}");
        // The host has no counter, and the job is told so.
        assert!(response["energy"]["method"] == "estimated" && response["warnings"].to_string().contains("counter"));
    }
}

#[test]
fn a_counter_that_vanishes_gives_no_reading_until_it_is_back() {
    if !has_python() {
        return;
    }
    let machine = on_request_only();
    let _counters = FakeRapl::start(&machine, "");
    let service = machine.serve("--fabric cpu");
    let job = with(&gemm("int8", 64, 64, 64), json!({"measure": true}));
    let is_counted = |response: &Value| response["energy"]["parts"][0]["share"].is_object();
    assert!(is_counted(&service.job(&job)));

    let zones = machine.path("sys/class/powercap");
    let hidden = machine.path("sys/class/hidden");
    std::fs::rename(&zones, &hidden).unwrap();
    let blind = service.job(&job);
    assert!(!is_counted(&blind) && blind["energy"]["method"] == "estimated", "{blind}");
    assert!(
        number(&blind["energy"]["above_idle_uj"]) > 1.0
            && blind["warnings"][0].as_str().unwrap().contains("cannot read")
    );
    std::fs::rename(&hidden, &zones).unwrap();
    wait_until("the counter's return", || is_counted(&service.job(&job)));
}

#[test]
fn an_idle_service_calibrates_and_its_receipts_cite_the_signed_entry_after_a_restart() {
    if !has_python() {
        return;
    }
    let machine = Machine::quiet();
    let _counters = FakeRapl::start(&machine, "");
    let service = machine.serve("--fabric cpu");
    let job = gemm("int8", 128, 128, 128);
    assert_eq!(service.job(&job)["energy"]["method"], "estimated");
    assert_eq!(service.fabric("cpu")["calibrating"], true, "it was ready, and ran a job, before it was calibrated");
    wait_until("calibration", || !entries(&service, "calibration").is_empty());
    // The power is in use just after its entry is logged.
    wait_until("its use", || service.job(&job)["energy"]["method"] == "calibrated");
    drop(service);

    let service = machine.serve("--fabric cpu");
    let part = service.job(&job)["energy"]["parts"][0].take();
    assert!(part["method"] == "calibrated" && (number(&part["active_mw"]) / 15_000.0 - 1.0).abs() < 0.05, "{part}");
    let is_cited = |entry: &&Value| {
        let payload = statement(&service.get_json(&format!("/v1/receipts/{}", entry["id"].as_str().unwrap())));
        let signed = format!("DSSEv1 28 application/vnd.in-toto+json {} {payload}", payload.len());
        part["calibration"] == format!("sha256:{}", hex::encode(Sha256::digest(signed)))
    };
    let calibrations = entries(&service, "calibration");
    let cited = calibrations.iter().find(is_cited).unwrap();
    assert_eq!(cited["draw"]["active_mw"], part["active_mw"]);
    assert!(cited["trials"].as_array().unwrap().len() > 1);
}
