//! What an auditor does with a job's receipt.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Machine, decode, gemm, need_program, statement, with};

#[test]
fn a_response_verifies_offline_and_no_edit_of_it_does() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--model synthetic:tiny");
    let product = service.job(&with(&gemm("float32", 2, 3, 2), json!({"nonce": "order 17"})));
    let generation = service.job(&decode(6));
    machine.expect(0, "keys export trust");
    drop(service);
    fs::remove_dir_all(machine.path("data")).unwrap();

    let verify = |code, response: &Value| {
        fs::write(machine.path("job.json"), response.to_string()).unwrap();
        machine.expect(code, "verify job.json --trust trust")
    };
    let (report, _) = verify(0, &product);
    assert!(
        ["matches the receipt", "order 17", "estimated", "It does not show"].iter().all(|part| report.contains(part)),
        "{report}"
    );
    assert!(verify(0, &generation).0.contains("matches the receipt"));
    assert!(verify(0, &product["receipt"]).0.contains("not checked"));

    for (response, pointer, value) in [
        (&product, "/output/data/0", json!(1)),
        (&product, "/output/shape", json!([4, 1])),
        (&product, "/energy/above_idle_uj", json!(0)),
        (&product, "/energy/method", json!("measured")),
        (&product, "/fabric", json!("cuda:0")),
        (&product, "/receipt", generation["receipt"].clone()),
        (&generation, "/output/text", json!("something else")),
        (&generation, "/output/tokens/0", json!(999)),
        (&generation, "/transcript", json!("{}")),
        (&generation, "/transcript", Value::Null),
        (&generation, "/steps/0/count", json!(1)),
    ] {
        let mut edited = response.clone();
        *edited.pointer_mut(pointer).unwrap() = value;
        assert!(verify(1, &edited).1.contains("check failed"), "{pointer}");
    }

    for forged in [json!({"nonce": "forged"}), json!({"op": "softmax"}), json!({"output": {"text": "forged"}})] {
        assert!(verify(1, &with(&product, forged)).1.contains("check failed"));
    }
    let repeated = product.to_string().replacen('{', r#"{"energy": {"above_idle_uj": 1},"#, 1);
    fs::write(machine.path("job.json"), repeated).unwrap();
    assert!(machine.expect(1, "verify job.json --trust trust").1.contains("response check failed"));
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut unread = machine.command("verify job.json --trust trust --json");
    assert_eq!(unread.stdout(writer).output().unwrap().status.code(), Some(1), "a closed pipe hides no failure");

    machine.expect(0, "fabrics");
    machine.expect(0, "keys export stranger");
    fs::write(machine.path("job.json"), product.to_string()).unwrap();
    assert!(machine.expect(1, "verify job.json --trust stranger").1.contains("key check failed"));
}

#[test]
fn a_receipt_holds_nothing_that_confirms_a_guessed_prompt() {
    let machine = Machine::without_drivers();
    let response = machine.json("run decode --model synthetic:tiny swordfish --max-tokens 5 --seed 123456789");
    let statement = statement(&response["receipt"]);
    let digest = response["output"]["digest"].as_str().unwrap().trim_start_matches("sha256:");
    for secret in ["swordfish", "115,119,111", "123456789", digest, response["salt"].as_str().unwrap()] {
        assert!(response["transcript"].as_str().unwrap().contains(secret) || secret == "swordfish");
        assert!(!statement.contains(secret), "{secret}");
    }
}

#[test]
fn cosign_accepts_a_receipt_with_its_output_and_rejects_an_edit_of_either() {
    if !need_program("cosign", "cosign", "version") {
        return;
    }
    let machine = Machine::without_drivers();
    machine.write_matrix("a.npy", &[1, 2, 3, 4]);
    let cosign_accepts = || {
        let arguments = "verify-blob-attestation --key trust/receipt.pem --trusted-root trust/trusted_root.json \
                         --bundle receipt.json --type urn:joulemux:receipt:v1 output";
        Command::new("cosign")
            .current_dir(machine.path(""))
            .args(arguments.split(' '))
            .output()
            .unwrap()
            .status
            .success()
    };
    for job in ["gemm a.npy a.npy", "decode --model synthetic:tiny hi --max-tokens 3"] {
        machine.expect(0, &format!("run {job} -o output --receipt receipt.json"));
        machine.expect(0, "keys export trust");
        assert!(cosign_accepts());
        machine.expect(0, "verify receipt.json --trust trust --output output");

        for (file, marker) in [("output", ""), ("receipt.json", "\"payload\":\""), ("receipt.json", "\"sig\":\"")] {
            let sound = fs::read(machine.path(file)).unwrap();
            let at = String::from_utf8_lossy(&sound).find(marker).unwrap() + 40;
            let mut edited = sound.clone();
            edited[at] = if edited[at] == b'A' { b'B' } else { b'A' };
            fs::write(machine.path(file), edited).unwrap();
            assert!(!cosign_accepts(), "{file} {marker}");
            machine.expect(1, "verify receipt.json --trust trust --output output");
            fs::write(machine.path(file), sound).unwrap();
        }
    }
}
