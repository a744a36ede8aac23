//! The data folder as an operator meets it: stopping, backing up, other users and a small disk.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::{Value, json};

use crate::client::{ASYNC, ended, enqueue, send, submit};
use crate::support::{Machine, Mounted, Service, decode, gemm, wait_until, with};

fn small_job() -> Value {
    gemm("int8", 2, 2, 2)
}

fn id_of(job: &Value) -> &str {
    job["id"].as_str().unwrap()
}

/// Files and folders, at any depth.
fn paths_under(folder: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            paths.extend(paths_under(&path));
        }
        paths.push(path);
    }
    paths
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

/// What another user could open in this folder.
fn exposed(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| mode(path) & 0o077 != 0).collect()
}

fn upload(machine: &Machine, service: &Service, values: &[u8]) -> (u16, Value) {
    machine.write_matrix("upload.npy", values);
    service.post("/v1/tensors", &fs::read(machine.path("upload.npy")).unwrap())
}

#[track_caller]
fn assert_has_receipts(service: &Service, jobs: &[Value]) {
    for job in jobs {
        assert_eq!(service.get_json(&format!("/v1/receipts/{}", id_of(job))), job["receipt"]);
    }
}

#[test]
fn after_a_clean_stop_the_keys_and_the_log_file_hold_every_receipt() {
    let machine = Machine::without_drivers();
    let service = machine.serve("");
    let jobs = [(); 20].map(|()| submit(&service, &[], &small_job()).body);
    ended(&service, &enqueue(&service, &small_job()));
    service.stop();
    let assert_no_side_files = || {
        let mut paths = paths_under(&machine.path("data"));
        paths.retain(|path| path.to_str().unwrap().contains(".db-"));
        assert_eq!(paths, [] as [PathBuf; 0]);
    };
    assert_no_side_files();

    fs::create_dir(machine.path("copy")).unwrap();
    let mut copy = Command::new("cp");
    assert!(
        copy.args(["-a", "data/keys", "data/log.db", "copy"]).current_dir(machine.path("")).status().unwrap().success()
    );
    assert_has_receipts(&machine.serve("--data copy"), &jobs);

    machine.write_matrix("a.npy", &[1, 2, 3, 4]);
    machine.expect(0, "run gemm a.npy a.npy -o c.npy");
    assert_no_side_files();
}

#[test]
fn a_backup_under_load_starts_with_all_that_was_answered_and_finishes_all_that_was_accepted() {
    let machine = Machine::without_drivers();
    let model = "--model synthetic:tiny --max-running-jobs 1";
    let service = machine.serve(model);
    let weight = json!({"ref": upload(&machine, &service, &[1, 2, 3, 4]).1["ref"]});
    let product = with(&small_job(), json!({"b": weight, "output": "ref"}));
    let key = [("idempotency-key", "k")];
    let keyed = submit(&service, &key, &decode(2)).body;
    // The second of these waits for as long as the first runs.
    let endless = enqueue(&service, &with(&decode(2000), json!({"ignore_eos": true, "fabric": "reference"})));
    let waiting = enqueue(&service, &decode(2));

    let answered = Mutex::new(Vec::new());
    let is_done = AtomicBool::new(false);
    let before = thread::scope(|scope| {
        scope.spawn(|| {
            // The bound ends it if a backup fails.
            for round in (0..300).take_while(|_| !is_done.load(Ordering::SeqCst)) {
                enqueue(&service, &product);
                let job = service.job(&small_job());
                answered.lock().unwrap().push(job);
                if round % 3 == 0 {
                    assert_eq!(service.post("/v1/keys/rotate", b"").0, 200);
                }
            }
        });
        wait_until("answers", || answered.lock().unwrap().len() >= 3);
        let before = ["first", "second"].map(|name| {
            let jobs = answered.lock().unwrap().clone();
            assert!(machine.json(&format!("backup {name}"))["entries"].as_u64().unwrap() > jobs.len() as u64);
            (name, jobs)
        });
        is_done.store(true, Ordering::SeqCst);
        before
    });
    drop(service);

    for (name, jobs) in before {
        assert!(mode(&machine.path(name)) == 0o700 && exposed(&machine.path(name)).is_empty());
        let service = machine.serve(&format!("{model} --data {name}"));
        assert_has_receipts(&service, &jobs);
        assert_eq!(submit(&service, &key, &decode(2)).body, keyed);
        send(&service, &format!("DELETE {endless}"), &[], b"");
        assert_eq!(ended(&service, &waiting)["output"], keyed["output"]);
        let listed = service.get_json("/v1/jobs?limit=1000")["jobs"].take();
        for job in listed.as_array().unwrap().iter().filter(|job| job["op"] == "gemm") {
            let job = ended(&service, &format!("/v1/jobs/{}", id_of(job)));
            assert!(job["status"] == "succeeded" && job["receipt"].is_object(), "{job}");
        }
        machine.expect(0, &format!("keys export {name}-trust --data {name}"));
        machine.expect(0, &format!("audit {} --trust {name}-trust --state {name}-state", service.url));
    }
}

#[test]
fn a_backup_overwrites_nothing_and_a_failed_one_leaves_nothing() {
    let machine = Machine::without_drivers();
    assert!(machine.expect(1, "backup copies/a").1.contains("has no receipt log"));
    machine.expect(0, "fabrics");
    fs::create_dir_all(machine.path("copies/a")).unwrap();
    assert!(machine.expect(0, "backup copies/a").0.contains("private keys"));
    for taken in ["copies/a", "data"] {
        assert!(machine.expect(1, &format!("backup {taken}")).1.contains("not empty"));
    }
    fs::remove_file(machine.path("data/keys/log.key")).unwrap();
    assert!(machine.expect(1, "backup copies/b").1.contains(" data/keys/log.key"));
    assert_eq!(fs::read_dir(machine.path("copies")).unwrap().count(), 1);
}

#[test]
fn nothing_in_an_open_data_folder_is_open_to_other_users() {
    let machine = Machine::without_drivers();
    let open = Permissions::from_mode(0o755);
    let data = machine.path("data");
    fs::create_dir(&data).unwrap();
    fs::set_permissions(&data, open.clone()).unwrap();
    let service = machine.serve("");
    service.job(&small_job());
    assert_eq!(exposed(&data), [] as [PathBuf; 0]);

    // A crash leaves the side files too.
    drop(service);
    fs::write(data.join("notes.txt"), "not ours").unwrap();
    for entry in fs::read_dir(&data).unwrap() {
        fs::set_permissions(entry.unwrap().path(), open.clone()).unwrap();
    }
    let _service = machine.serve("");
    assert_eq!((exposed(&data), mode(&data)), (vec![data.join("notes.txt")], 0o755));
}

#[test]
fn one_caller_cannot_fill_the_disk_for_everyone() {
    let machine = Machine::without_drivers();
    let Some(_disk) = Mounted::tmpfs(&machine.path("data"), "64m") else { return };
    let service = machine.serve("--model synthetic:tiny");
    let fill = |store: &dyn Fn(u8) -> (u16, Value)| {
        let (_, problem) = (0..=u8::MAX).map(store).find(|(status, _)| *status >= 300).unwrap();
        assert!(problem["status"] == 503 && problem["detail"].as_str().unwrap().contains("too full"), "{problem}");
    };
    fill(&|value| upload(&machine, &service, &vec![value; 1 << 20]));
    let large_result = gemm("int8", 512, 1, 512);
    assert_eq!(ended(&service, &enqueue(&service, &large_result))["status"], "succeeded");
    assert_eq!(submit(&service, &[("idempotency-key", "k")], &small_job()).status, 200);

    fill(&|more| service.post("/v1/jobs", gemm("int8", 513 + usize::from(more), 1, 512).to_string().as_bytes()));
    fs::write(machine.path("data/filler"), vec![0; 2 << 20]).unwrap();
    assert_eq!(submit(&service, &[ASYNC], &small_job()).status, 503);
    assert!(service.job(&decode(2))["transcript"].is_string());
    service.job(&small_job());
    assert_eq!(service.get("/readyz").0, 200);
}

#[test]
fn an_address_that_a_crash_left_is_gone_before_any_command_can_trust_it() {
    let machine = Machine::new().without_vulkan();
    fs::create_dir(machine.path("data")).unwrap();
    let left = ["data/service.url", "data/service.token"].map(|name| machine.path(name));
    for path in &left {
        fs::write(path, "http://127.0.0.1:9").unwrap();
    }
    machine.expect(0, "fabrics --fabric cpu");
    assert_eq!(left.map(|path| path.exists()), [false; 2]);
}
