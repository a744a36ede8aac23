//! Tensors and JSON as users' tools write them, and jobs beyond the limits.

use std::fs;
use std::process::Command;

use joulemux_testing::need;
use serde_json::{Value, json};

use crate::support::{Machine, Service, gemm, tensor};

/// Saves a batch and a weight in each ordinary way, as `<way>-a.npy` and `<way>-b.npy`, and NumPy's own product.
const SAVE_VARIANTS: &str = r#"
import numpy as np
random = np.random.default_rng(7)
a, b = random.integers(-128, 128, (2, 3, 5)), random.integers(-128, 128, (5, 4))
np.save("int.npy", (a @ b).astype(np.int32))
np.save("float.npy", (a @ b).astype(np.float32))
ways = {"int": ["i1", "<i2", "<i4", ">i4", "<i8", ">i8"], "float": ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8"]}
for kind, dtypes in ways.items():
    for index, dtype in enumerate(dtypes * 2):
        for name, array in [("a", a), ("b", b)]:
            with open(f"{kind}{index}-{name}.npy", "wb") as file:
                saved = array.astype(dtype, order="CF"[index // 6])
                np.lib.format.write_array(file, saved, version=(1 + (index + index // 6) % 3, 0))
np.save("pickle.npy", np.array([[1, 2], [3]], dtype=object))
"#;

fn upload(service: &Service, machine: &Machine, name: &str) -> (u16, Value) {
    service.post("/v1/tensors", &fs::read(machine.path(name)).unwrap())
}

#[test]
fn whatever_numpy_saves_gives_numpys_own_product_over_http_and_in_run() {
    let machine = Machine::without_drivers();
    let python = |script| Command::new("python3").args(["-c", script]).current_dir(machine.path("")).output();
    if !need("numpy", python("import numpy").is_ok_and(|output| output.status.success())) {
        return;
    }
    assert!(python(SAVE_VARIANTS).unwrap().status.success());
    let expected = |kind: &str| fs::read(machine.path(&format!("{kind}.npy"))).unwrap();
    let assert_run_gives = |kind: &str, index: usize| {
        machine.expect(0, &format!("run gemm {kind}{index}-a.npy {kind}{index}-b.npy -o c.npy"));
        assert_eq!(fs::read(machine.path("c.npy")).unwrap(), expected(kind), "{kind}{index}");
    };
    assert_run_gives("float", 11);
    assert!(machine.expect(1, "run softmax pickle.npy").1.contains("pickle"));

    let service = machine.serve("");
    for (kind, index) in ["int", "float"].into_iter().flat_map(|kind| (0..12).map(move |index| (kind, index))) {
        let operand = |name| json!({"ref": upload(&service, &machine, &format!("{kind}{index}-{name}.npy")).1["ref"]});
        let response = service.job(&json!({"op": "gemm", "a": operand("a"), "b": operand("b"), "output": "ref"}));
        let (_, file) = service.get(&format!("/v1/tensors/{}", response["output"]["ref"].as_str().unwrap()));
        assert_eq!(file, expected(kind), "{kind}{index}");
        assert_run_gives(kind, index);
    }
    let (status, problem) = upload(&service, &machine, "pickle.npy");
    assert!(status == 422 && problem["detail"].as_str().unwrap().contains("pickle"), "{problem}");
}

#[test]
fn a_batch_gives_each_of_its_products() {
    let machine = Machine::without_drivers();
    let service = machine.serve("");
    let a = json!({"dtype": "int8", "shape": [2, 1, 2], "data": [[[1, 2]], [[3, 4]]]});
    for (shape, data, product) in
        [(json!([2, 1]), json!([5, 6]), [17, 39]), (json!([2, 2, 1]), json!([5, 6, 7, 8]), [17, 53])]
    {
        let response =
            service.job(&json!({"op": "gemm", "a": a, "b": {"dtype": "int8", "shape": shape, "data": data}}));
        assert_eq!((&response["output"]["shape"], &response["output"]["data"]), (&json!([2, 1, 1]), &json!(product)));
    }
}

#[test]
fn json_is_read_with_a_byte_order_mark_crlf_and_any_content_type_or_none() {
    let machine = Machine::without_drivers();
    let service = machine.serve("");
    let job = gemm("float32", 2, 3, 2);
    let clean = service.job(&job);
    let from_windows = format!("\u{feff}{job:#}\n").replace('\n', "\r\n");
    for content_type in [None, Some("application/x-www-form-urlencoded"), Some("text/plain; charset=utf-8")] {
        let mut request = service.agent.post(format!("{}/v1/jobs", service.url));
        if let Some(name) = content_type {
            request = request.content_type(name);
        }
        let body = request.send(from_windows.as_bytes()).unwrap().body_mut().read_to_vec().unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&body).unwrap()["output"], clean["output"], "{content_type:?}");
    }
}

#[test]
fn a_job_beyond_a_limit_is_refused_with_the_name_of_that_limit() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--max-multiply-adds 1000000 --max-stored-mib 1 --max-tensor-mib 2");
    machine.write_matrix("weight.npy", &[1; 2000]);
    let weight = json!({"ref": upload(&service, &machine, "weight.npy").1["ref"]});
    let times_weight = |rows| json!({"op": "gemm", "a": tensor("int8", rows, 2), "b": weight});
    let huge = json!({"dtype": "float32", "shape": [1u64 << 40, 1u64 << 40], "data": [1]});
    for (job, limit) in [
        (gemm("int8", 100_000, 1, 100_000), "--max-tensor-mib"),
        (json!({"op": "softmax", "x": huge}), "--max-tensor-mib"),
        (times_weight(501), "--max-multiply-adds"),
        (times_weight(500), "--max-stored-mib"),
    ] {
        let (status, problem) = service.post("/v1/jobs", job.to_string().as_bytes());
        assert!(status == 413 && problem["detail"].as_str().unwrap().contains(limit), "{problem}");
    }
    machine.write_matrix("large.npy", &vec![1; 3 << 20]);
    assert_eq!(upload(&service, &machine, "large.npy").0, 413);
    service.job(&times_weight(200));
    assert_eq!(service.get_json("/v1/tensors")["used_bytes"], 65_536 + 800_000);
}
