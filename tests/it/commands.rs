//! The command line: exit codes, settings, and sharing a data folder.

use std::fs;

use serde_json::Value;

use crate::support::Machine;

#[test]
fn run_goes_through_the_service_that_holds_the_folder() {
    let machine = Machine::without_drivers();
    machine.write_matrix("a.npy", &[1, 2, 3, 4]);
    machine.write_matrix("b.npy", &[5, 6, 7, 8]);
    let (report, _) = machine.expect(0, "run gemm a.npy b.npy -o alone.npy");
    assert!(report.contains("sha256:f155d0b7") && report.contains("cpu (cheapest, by energy)"), "{report}");

    let service = machine.serve("");
    let response = machine.json("run gemm a.npy b.npy -o served.npy");
    assert_eq!(service.get_json(&format!("/v1/receipts/{}", response["id"].as_str().unwrap())), response["receipt"]);
    assert_eq!(fs::read(machine.path("served.npy")).unwrap(), fs::read(machine.path("alone.npy")).unwrap());
    assert_eq!(machine.json("fabrics")["fabrics"], service.get_json("/v1/fabrics")["fabrics"]);
    assert!(machine.expect(1, "run softmax a.npy").1.contains("unsupported_dtype"));
    assert!(machine.expect(1, "serve --listen 127.0.0.1:0").1.contains("holds the data folder"));

    // A killed service leaves its address behind.
    drop(service);
    machine.expect(0, "run gemm a.npy b.npy");
}

#[test]
fn commands_on_one_folder_run_one_at_a_time() {
    let machine = Machine::without_drivers();
    machine.write_matrix("a.npy", &[1, 2, 3, 4]);
    let run = || machine.json("run gemm a.npy a.npy");
    let responses = std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(run)).map(|thread| thread.join().unwrap()));

    let service = machine.serve("");
    let log_index =
        |bundle: &Value| bundle["verificationMaterial"]["tlogEntries"][0]["logIndex"].as_str().unwrap().to_owned();
    for response in responses {
        let logged = service.get_json(&format!("/v1/receipts/{}", response["id"].as_str().unwrap()));
        assert_eq!(log_index(&logged), log_index(&response["receipt"]), "all three are in one log");
    }
}

#[test]
fn a_failure_exits_with_1_and_wrong_usage_with_2() {
    let machine = Machine::without_drivers();
    machine.write_matrix("a.npy", &[1, 2, 3, 4, 5, 6]);
    fs::write(machine.path("typo.toml"), "treads = 1").unwrap();
    fs::write(machine.path("limit.toml"), "[limits]\nmax_body = 1").unwrap();
    fs::write(machine.path("zero.toml"), "[limits]\nmax_requests = 0").unwrap();
    for (code, arguments, cause) in [
        (1, "keys export trust", "no keys"),
        (1, "run gemm a.npy a.npy -o c.npy", "shape_mismatch"),
        (1, "run gemm a.npy missing.npy", "cannot read missing.npy"),
        (1, "run softmax typo.toml", "typo.toml: not a .npy file"),
        (1, "run softmax a.npy -o nowhere/y.npy", "there is no folder nowhere"),
        (1, "run decode --model synthetic:huge hi", "synthetic:tiny"),
        (1, "run decode --model synthetic:tiny hi --fabric webgpu", "fabric_unavailable"),
        (1, "serve --listen 127.0.0.1:0 --model synthetic:huge", "cannot load the model"),
        (1, "serve --listen 127.0.0.1:0 --fabric cuda", "no fabric but the reference"),
        (1, "run softmax a.npy -o same --receipt same", "the same file"),
        (1, "calibrate --fabric cuda", "no admitted fabric"),
        (1, "bench gemm 0 1 1", "zero dimension"),
        (1, "conform --fabric cuda", "cuda did not pass"),
        (2, "run gemm a.npy", "required"),
        (2, "fabrics --fabric tpu", "`tpu` is no fabric"),
        (2, "fabrics --isa mmx", "no instruction set `mmx`"),
        (2, "fabrics --config typo.toml", "unknown field `treads`"),
        (2, "serve --listen 0.0.0.0:0", "not a loopback address"),
        (2, "serve --listen 7878", "an address and a port"),
        (2, "serve --tokens missing", "cannot read missing"),
        (2, "serve --tokens typo.toml", "typo.toml: line 1: a token has 16 or more"),
        (2, "serve --tls-cert typo.toml", "both --tls-cert and --tls-key"),
        (2, "serve --tls-cert typo.toml --tls-key typo.toml", "no PEM certificate"),
        (2, "serve --max-connections 0", "0 is not in 1.."),
        (2, "serve --config limit.toml", "no limit `max_body`"),
        (2, "serve --config zero.toml", "`max_requests` is 0"),
        (2, "fabrics --cross-check-rate 5", "from 0 to 1"),
    ] {
        let (_, error) = machine.expect(code, arguments);
        assert!(error.contains(cause), "{arguments}: {error}");
    }
    assert!(!machine.path("c.npy").exists());
    assert!(machine.expect(0, "conform").0.contains("cuda       skipped"));
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_config_file() {
    let machine = Machine::without_drivers();
    fs::write(machine.path("settings.toml"), "\u{feff}threads = 3\r\nisa = \"portable\"\r\nfabric = \"cpu\"\r\n")
        .unwrap();
    let device = |machine: &Machine, flags: &str| {
        machine.json(&format!("conform --config settings.toml{flags}"))["fabrics"][0]["device"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    assert!(device(&machine, "").ends_with("(portable, 3 threads)"));
    let machine = machine.with("JOULEMUX_THREADS", "2");
    assert!(device(&machine, "").ends_with("(portable, 2 threads)"));
    assert!(device(&machine, " --threads 1").ends_with("(portable, 1 thread)"));
}

#[test]
fn a_config_file_may_be_utf_16_and_its_paths_start_at_its_folder() {
    let machine = Machine::without_drivers();
    fs::create_dir(machine.path("etc")).unwrap();
    let text = "\u{feff}tokens = 'callers'\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    fs::write(machine.path("etc/settings.toml"), text.collect::<Vec<_>>()).unwrap();
    assert!(machine.expect(2, "serve --config etc/settings.toml").1.contains("cannot read etc/callers"));
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    let machine = Machine::without_drivers();
    for shell in ["bash", "zsh", "fish"] {
        let (script, _) = machine.expect(0, &format!("completions {shell}"));
        assert!(["softmax", "tls-cert", "max-connections"].iter().all(|word| script.contains(word)), "{shell}");
    }
}
