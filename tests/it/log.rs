//! The log as operators and auditors meet it: over HTTP, in exports, and after crashes.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

use joulemux_receipts::{Audit, AuditError, ExportFolder, Trust};
use serde_json::{Value, json};

use crate::support::{Machine, Mounted, Service, gemm, tensor, wait_until, with};

const NOTE: &str = "/receipt/verificationMaterial/tlogEntries/0/inclusionProof/checkpoint/envelope";

fn machine() -> Machine {
    Machine::without_drivers().with("JOULEMUX_STATE", "state")
}

fn small_job() -> Value {
    gemm("int8", 2, 2, 2)
}

fn checkpoint(service: &Service) -> String {
    String::from_utf8(service.get("/log/checkpoint").1).unwrap()
}

/// Audits the data folder's log, which must hold each answered job and extend each checkpoint.
fn assert_nothing_is_lost(machine: &Machine, answers: &[Value], checkpoints: &[String]) {
    machine.expect(0, "keys export trust");
    machine.expect(0, "log export export");
    let export = ExportFolder(machine.path("export"));
    let trust = Trust::load(&machine.path("trust")).unwrap();
    let mut audit = Audit::open(&export, &trust).unwrap();
    let mut logged = BTreeSet::new();
    let note_digest = |entry: joulemux_receipts::AuditedEntry| {
        logged.insert((entry.index, entry.digest));
        Ok::<_, AuditError>(())
    };
    audit.check_entries(note_digest).unwrap();
    for answer in answers {
        let receipt = joulemux_receipts::verify(answer["receipt"].to_string().as_bytes(), &trust).unwrap();
        assert!(logged.contains(&(receipt.log_index, receipt.digest)), "job {} is lost", answer["id"]);
    }
    let in_receipts = answers.iter().map(|answer| answer.pointer(NOTE).unwrap().as_str().unwrap());
    for note in checkpoints.iter().map(String::as_str).chain(in_receipts).collect::<BTreeSet<_>>() {
        audit.check_extends(note).unwrap();
    }
}

#[test]
fn the_service_publishes_what_an_export_holds_and_both_pass_an_audit() {
    let machine = machine();
    assert!(machine.expect(1, "log export export").1.contains("has no receipt log"));
    let service = machine.serve("");
    service.job(&small_job());
    machine.expect(0, "keys export trust");
    let size = machine.json("log export export")["entries"].as_u64().unwrap();

    let fetch = |path: &str| {
        let mut response = service.agent.get(format!("{}/log/{path}", service.url)).call().unwrap();
        let caching = response.headers()["cache-control"].to_str().unwrap().to_owned();
        (response.status().as_u16(), caching, response.body_mut().read_to_vec().unwrap())
    };
    for (layer, scope) in [("tile/0", "public"), ("tile/entries", "public"), ("envelopes", "private")] {
        let path = format!("{layer}/000.p/{size}");
        let exported = fs::read(machine.path("export").join(&path)).unwrap();
        assert_eq!(fetch(&path), (200, format!("{scope}, max-age=31536000, immutable"), exported));
    }
    for (path, expected) in [("checkpoint", 200), ("envelopes/0", 200), ("tile/0/000", 404), ("tile/9/x", 404)] {
        let (status, caching, _) = fetch(path);
        assert_eq!(status, expected, "{path}");
        assert_eq!(caching, "no-store", "{path}");
    }

    let (report, _) = machine.expect(0, "audit export --trust trust");
    assert!(report.contains("1 urn:joulemux:receipt:v1") && report.contains("no earlier checkpoint"), "{report}");
    service.job(&small_job());
    for path in ["", "/", "/log", "/log/checkpoint"] {
        let findings = machine.json(&format!("audit {}{path} --trust trust --since export/checkpoint", service.url));
        assert_eq!(findings["entries_by_type"]["urn:joulemux:receipt:v1"], 2);
        assert_eq!(findings["extends"][0], json!({"file": "export/checkpoint", "entries": size}));
    }
    assert!(machine.expect(1, &format!("audit {}/v1 --trust trust", service.url)).1.contains("there is no log at"));
    assert!(machine.expect(1, "audit data --trust trust").1.contains("log export"));
    assert!(machine.expect(2, "audit export --trust trust --state export/state").1.contains("inside the audited"));
}

#[test]
fn an_audit_remembers_only_a_log_that_passed_and_so_catches_a_restored_backup() {
    let machine = machine();
    machine.write_matrix("a.npy", &[1, 2, 3, 4]);
    let run =
        |data: &str| machine.expect(0, &format!("run gemm a.npy a.npy -o c.npy --receipt {data}.json --data {data}"));
    let fault = |arguments: &str| {
        let failure: Value =
            serde_json::from_str(&machine.expect(1, &format!("audit {arguments} --trust trust --json")).0).unwrap();
        (failure["fault"].as_str().unwrap().to_owned(), failure["entry"].as_u64())
    };
    run("data");
    assert!(
        Command::new("cp").args(["-a", "data", "backup"]).current_dir(machine.path("")).status().unwrap().success()
    );
    run("data");
    machine.expect(0, "keys export trust");
    machine.expect(0, "log export export");
    let remembered = machine.path(machine.json("audit export --trust trust")["remembered_in"].as_str().unwrap());
    let kept = fs::read(machine.path("export/checkpoint")).unwrap();

    machine.expect(0, "log export restored --data backup");
    assert_eq!(fault("restored"), ("rollback".into(), None));
    assert_eq!(fault("restored --state elsewhere --since data.json"), ("rollback".into(), None));
    let size = machine.json("log export export")["entries"].as_u64();
    while machine.json("log export restored --data backup")["entries"].as_u64() < size {
        run("backup");
    }
    assert_eq!(fault("restored"), ("fork".into(), None));

    run("data");
    let size = machine.json("log export export")["entries"].as_u64().unwrap();
    let envelopes = machine.path(&format!("export/envelopes/000.p/{size}"));
    let sound = fs::read_to_string(&envelopes).unwrap();
    fs::write(&envelopes, sound.split_once('\n').unwrap().1).unwrap();
    assert_eq!(fault("export"), ("dropped".into(), Some(0)));
    assert_eq!(fs::read(&remembered).unwrap(), kept);

    fs::write(&envelopes, sound).unwrap();
    machine.expect(0, "audit export --trust trust --since data.json");
    assert_eq!(fs::read(&remembered).unwrap(), fs::read(machine.path("export/checkpoint")).unwrap());
}

#[test]
fn keys_rotate_with_or_without_a_service_and_old_receipts_still_verify() {
    let machine = machine();
    assert!(machine.expect(1, "keys rotate").1.contains("has no keys"));
    let service = machine.serve("");
    let mut answers = vec![service.job(&small_job())];
    machine.expect(0, "keys export before");
    assert_eq!(machine.json("keys rotate"), service.get_json("/v1/keys"));
    answers.push(service.job(&small_job()));
    drop(service);
    assert_eq!(machine.json("keys rotate")["past_receipt_keys"].as_array().unwrap().len(), 2);
    answers.push(machine.serve("").job(&small_job()));

    assert_nothing_is_lost(&machine, &answers, &[]);
    for (age, answer) in answers.iter().enumerate() {
        fs::write(machine.path("job.json"), answer.to_string()).unwrap();
        machine.expect(0, "verify job.json --trust trust");
        machine.expect(i32::from(age > 0), "verify job.json --trust before");
    }
    assert!(machine.expect(1, "audit export --trust before").1.contains("export the keys again"));

    fs::remove_dir_all(machine.path("data/keys")).unwrap();
    assert!(machine.expect(1, "fabrics").1.contains("Keys are never made again"));
}

#[test]
fn receipts_are_listed_by_page_and_by_label() {
    let machine = machine();
    let service = machine.serve("");
    let softmax = json!({"op": "softmax", "x": tensor("float32", 1, 3)});
    let jobs = [small_job(), softmax, with(&small_job(), json!({"fabric": "reference"})), small_job()];
    let answers = jobs.map(|job| service.job(&job));
    service.post("/v1/keys/rotate", b"");

    let listed = |query: &str| {
        let mut found = Vec::new();
        let mut cursor = String::new();
        loop {
            let page = service.get_json(&format!("/v1/receipts?limit=2{query}{cursor}"));
            let place = |summary: &Value| answers.iter().position(|answer| answer["id"] == summary["id"]).unwrap();
            found.extend(page["receipts"].as_array().unwrap().iter().map(place));
            let Some(next) = page["next_cursor"].as_str() else { return found };
            cursor = format!("&cursor={next}");
        }
    };
    assert_eq!(listed(""), [3, 2, 1, 0]);
    assert_eq!(listed("&op=gemm&status=succeeded&method=estimated"), [3, 2, 0]);
    assert_eq!(listed("&op=gemm&fabric=cpu"), [3, 0]);
    assert!(listed("&status=failed").is_empty());
    assert_eq!(service.get_json("/v1/receipts?kind=key_rotation")["receipts"].as_array().unwrap().len(), 2);

    let summary = &service.get_json("/v1/receipts")["receipts"][0];
    for pointer in ["/fabric", "/status", "/energy/above_idle_uj", "/energy/method", "/timing/run_us"] {
        assert_eq!(summary.pointer(pointer).unwrap(), answers[3].pointer(pointer).unwrap());
    }
    assert_eq!(service.get_json(&format!("/v1/receipts/{}", summary["id"].as_str().unwrap())), answers[3]["receipt"]);
    for query in ["limit=0", "limit=501", "limit=x", "cursor=-1", "colour=red"] {
        assert!(matches!(service.get(&format!("/v1/receipts?{query}")).0, 400 | 422), "{query}");
    }
}

#[test]
fn tokens_decide_who_sees_receipts_and_envelopes_and_who_rotates() {
    let machine = machine();
    let token = |name: &str| format!("{name}-0123456789abcdef");
    let lines = [("ada", ""), ("bo", ""), ("audrey", "auditor"), ("olga", "operator")];
    let lines = lines.map(|(name, role)| format!("{name} {} {role}\n", token(name)));
    fs::write(machine.path("tokens"), lines.concat()).unwrap();
    let service = machine.serve("--tokens tokens");
    let ask = |name: &str, path: &str, body: Option<String>| {
        let url = format!("{}{path}", service.url);
        let bearer = format!("Bearer {}", token(name));
        let mut response = match body {
            Some(body) => service.agent.post(url).header("Authorization", bearer).send(body).unwrap(),
            None => service.agent.get(url).header("Authorization", bearer).call().unwrap(),
        };
        let answer = serde_json::from_slice(&response.body_mut().read_to_vec().unwrap());
        (response.status().as_u16(), answer.unwrap_or(Value::Null))
    };
    let [hers, _] = ["ada", "bo"].map(|name| ask(name, "/v1/jobs", Some(small_job().to_string())).1);
    let her_receipt = format!("/v1/receipts/{}", hers["id"].as_str().unwrap());

    for (name, listed, [receipt, by_caller, envelopes, rotation]) in [
        ("ada", &["ada"][..], [200, 200, 403, 403]),
        ("bo", &["bo"], [404, 403, 403, 403]),
        ("audrey", &["bo", "ada"], [200, 200, 200, 403]),
        ("olga", &[], [404, 403, 403, 200]),
    ] {
        let page = ask(name, "/v1/receipts", None).1;
        let callers: Vec<_> =
            page["receipts"].as_array().unwrap().iter().map(|summary| summary["caller"].clone()).collect();
        assert_eq!(callers, listed);
        let statuses =
            [&her_receipt, "/v1/receipts?caller=ada", "/log/envelopes/0"].map(|path| ask(name, path, None).0);
        assert_eq!(statuses, [receipt, by_caller, envelopes], "{name}");
        assert_eq!(ask(name, "/v1/keys/rotate", Some(String::new())).0, rotation, "{name}");
    }
    assert_eq!(ask("bo", "/v1/receipts?kind=all", None).1["receipts"].as_array().unwrap().len(), 1);
    let of_machine = ask("olga", "/v1/receipts?kind=all", None).1["receipts"].take();
    let of_machine = of_machine.as_array().unwrap();
    assert!(!of_machine.is_empty() && of_machine.iter().all(|summary| summary["kind"] != "receipt"), "{of_machine:?}");
    let anonymous = ["/v1/keys", "/log/checkpoint", "/log/tile/entries/000.p/1", "/log/envelopes/0", "/v1/receipts"];
    assert_eq!(anonymous.map(|path| service.get(path).0), [200, 200, 200, 401, 401]);

    machine.expect(0, "keys rotate");
    machine.expect(0, "keys export trust");
    let audit = format!("audit {} --trust trust", service.url);
    assert!(machine.expect(1, &audit).1.contains("--token"));
    machine.expect(0, &format!("{audit} --token {}", token("audrey")));
}

#[test]
fn two_services_on_one_folder_write_one_history_even_without_the_lock() {
    let machine = machine();
    let first = machine.serve("");
    fs::remove_file(machine.path("data/lock")).unwrap();
    fs::remove_file(machine.path("serve.log")).unwrap();
    let second = machine.serve("");
    assert_eq!(second.post("/v1/keys/rotate", b"").0, 200);
    let answers = thread::scope(|scope| {
        let client = |service| scope.spawn(move || [(); 5].map(|()| Service::job(service, &small_job())));
        [&first, &second, &first, &second].map(client).map(|client| client.join().unwrap()).concat()
    });
    assert_nothing_is_lost(&machine, &answers, &[checkpoint(&first), checkpoint(&second)]);
}

/// `JOULEMUX_TEST_KILL_ROUNDS=100` gives the long version.
#[test]
fn sigkill_under_load_loses_no_answered_job_and_breaks_no_checkpoint() {
    let rounds = env::var("JOULEMUX_TEST_KILL_ROUNDS").map_or(4, |rounds| rounds.parse().unwrap());
    let machine = machine();
    let answers = Mutex::new(Vec::new());
    let checkpoints = Mutex::new(Vec::new());
    for round in 0..rounds {
        let service = machine.serve("");
        let url = service.url.clone();
        let agent = service.agent.clone();
        let body = |sent: Result<ureq::http::Response<ureq::Body>, _>| {
            let mut response = sent.ok()?;
            let body = response.body_mut().read_to_string().ok()?;
            assert_eq!(response.status(), 200, "{body}");
            Some(body)
        };
        let enough = answers.lock().unwrap().len() + 1 + round * 17 % 40;
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    while let Some(answer) = body(agent.post(format!("{url}/v1/jobs")).send(small_job().to_string())) {
                        answers.lock().unwrap().push(serde_json::from_str(&answer).unwrap());
                    }
                });
            }
            scope.spawn(|| {
                let mut rotations = if round % 2 == 1 { 3 } else { 0 };
                while let Some(note) = body(agent.get(format!("{url}/log/checkpoint")).call()) {
                    checkpoints.lock().unwrap().push(note);
                    // Only near the end, so that the kill may land inside one.
                    if rotations > 0 && answers.lock().unwrap().len() >= enough {
                        rotations -= 1;
                        body(agent.post(format!("{url}/v1/keys/rotate")).send_empty());
                    }
                }
            });
            // Dropping it sends SIGKILL, which also ends the clients if the wait fails.
            let _service = service;
            wait_until("answers", || answers.lock().unwrap().len() >= enough);
        });
    }
    assert_nothing_is_lost(&machine, &answers.into_inner().unwrap(), &checkpoints.into_inner().unwrap());
}

/// Runs jobs before `fill` takes all room away, while there is none, and after `free` gives it back.
fn assert_survives_a_full_disk(machine: &Machine, fill: impl Fn(&Service), free: impl Fn(&Service)) {
    let service = machine.serve("");
    let mut answers = Vec::new();
    let mut attempt = || {
        let (status, answer) = service.post("/v1/jobs", small_job().to_string().as_bytes());
        assert!(status == 200 || (status == 503 && answer["code"] == "unavailable"), "{status}: {answer}");
        if status == 200 {
            answers.push(answer);
        }
        status
    };
    assert_eq!(attempt(), 200);
    let mut checkpoints = Vec::new();
    for _ in 0..2 {
        fill(&service);
        wait_until("a refusal", || attempt() == 503);
        assert_eq!([(); 3].map(|()| attempt()), [503; 3]);
        assert_eq!(service.post("/v1/keys/rotate", b"").0, 503);
        checkpoints.push(checkpoint(&service));
        assert_eq!(service.get("/readyz").0, 503);
        free(&service);
        // A load balancer sends no job until then.
        wait_until("readiness", || service.get("/readyz").0 == 200);
        assert_eq!([(); 3].map(|()| attempt()), [200; 3]);
    }
    assert_nothing_is_lost(machine, &answers, &checkpoints);
}

#[test]
fn a_full_disk_refuses_jobs_and_recovers() {
    let machine = machine();
    let Some(_disk) = Mounted::tmpfs(&machine.path("data"), "8m") else { return };
    let filler = machine.path("data/filler");
    assert_survives_a_full_disk(
        &machine,
        |_| assert!(fs::write(&filler, vec![0; 8 << 20]).is_err()),
        |_| fs::remove_file(&filler).unwrap(),
    );
}

/// As with a quota, the disk looks empty and writes fail.
#[cfg(target_os = "linux")]
#[test]
fn a_limit_on_file_size_refuses_jobs_and_recovers() {
    // SAFETY: ignoring a signal runs no code of ours. The service inherits it.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let machine = machine();
    assert_survives_a_full_disk(
        &machine,
        |service| limit_file_size(service, Some(fs::metadata(machine.path("data/log.db-wal")).unwrap().len())),
        |service| limit_file_size(service, None),
    );
}

#[cfg(target_os = "linux")]
fn limit_file_size(service: &Service, max_bytes: Option<u64>) {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};

    let limit = Rlimit { current: max_bytes, maximum: None };
    prlimit(Some(Pid::from_child(&service.child)), Resource::Fsize, limit).unwrap();
}
