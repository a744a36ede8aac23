//! A GGUF file from end to end: on every fabric, in a receipt, and in a replay.

#[path = "../../model/tests/it/gguf/file.rs"]
#[expect(dead_code, reason = "the model crate's tests use the rest")]
mod file;

use std::fs;

use joulemux_testing::need;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use self::file::GgufFile;
use crate::support::{Machine, statement, with};

#[test]
fn a_gguf_file_gives_one_answer_on_every_fabric_and_its_receipt_replays() {
    let machine = Machine::new().with("JOULEMUX_CACHE", "cache");
    let mut file = GgufFile::seeded();
    fs::create_dir(machine.path("private")).unwrap();
    fs::write(machine.path("private/toy.gguf"), file.bytes()).unwrap();
    let service = machine.serve("--model private/toy.gguf");
    let messages = json!([{"role": "user", "content": "ab"}]);
    let job = json!({"op": "decode", "model": "private/toy.gguf", "messages": messages, "max_tokens": 3, "seed": 1});
    let response = service.job(&with(&job, json!({"fabric": "reference"})));
    for kind in ["cpu", "cuda", "webgpu"] {
        if need(kind, service.fabric(kind)["status"] == "admitted") {
            assert_eq!(service.job(&with(&job, json!({"fabric": kind})))["output"], response["output"], "{kind}");
        }
    }
    let statement: Value = serde_json::from_str(&statement(&response["receipt"])).unwrap();
    let signed = &statement["predicate"]["model"];
    assert_eq!([&signed["name"], &signed["weight_format"]], ["toy.gguf", "Q4_K+Q6_K"]);
    assert_eq!(signed["sha256"]["weights"], hex::encode(Sha256::digest(file.bytes())));

    machine.expect(0, "keys export trust");
    fs::write(machine.path("job.json"), response.to_string()).unwrap();
    fs::write(machine.path("copy"), file.bytes()).unwrap();
    machine.expect(0, "replay job.json --model copy --trust trust");
    file.tensor("blk.0.ffn_up.weight").bytes[100] ^= 1;
    fs::write(machine.path("other.gguf"), file.bytes()).unwrap();
    let (stdout, stderr) = machine.expect(1, "replay job.json --model other.gguf --trust trust");
    assert!((stdout + &stderr).contains("the weights of other.gguf"));
}
