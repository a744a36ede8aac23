use std::fs;

use joulemux_engine::npy_to_operand;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::Rig;

fn npy(version: u8, descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran_order}, 'shape': {shape}, }}\n");
    let length = (header.len() as u32).to_le_bytes();
    [b"\x93NUMPY", &[version, 0][..], &length[..if version == 1 { 2 } else { 4 }], header.as_bytes(), data].concat()
}

fn upload(rig: &Rig, file: &[u8]) -> Value {
    json!(rig.engine.upload_tensor("", file).unwrap())
}

#[test]
fn a_ref_is_the_digest_of_what_numpy_saves() {
    let rig = Rig::new();
    let stored = upload(&rig, &npy(1, "'<i4'", "False", "(2, 2)", &[19, 22, 43, 50].map(i32::to_le_bytes).concat()));
    assert_eq!(stored["ref"], "sha256:f155d0b726dcce07b4b2e03c0848789884110b67cfef125f9ca4e2e8d5ef3508");
    assert_eq!(rig.engine.tensor("", stored["ref"].as_str().unwrap()).unwrap().as_ref().len(), 144);
}

#[test]
fn every_ordinary_file_is_stored_as_its_clean_twin() {
    let rig = Rig::new();
    let (row_major, column_major): ([u8; 12], [u8; 12]) =
        (std::array::from_fn(|i| i as u8), [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11]);
    let file = |version, descr, order, data: Vec<u8>| upload(&rig, &npy(version, descr, order, "(2, 3, 2)", &data));
    let integers = file(1, "'|i1'", "False", row_major.into());
    assert_eq!(file(2, "'|u1'", "True", column_major.into()), integers);
    assert_eq!(file(3, "'>i8'", "True", column_major.map(|v| i64::from(v).to_be_bytes()).concat()), integers);
    assert_eq!(file(1, "'<i2'", "False", row_major.map(|v| i16::from(v).to_le_bytes()).concat()), integers);

    let floats = file(1, "'<f4'", "False", row_major.map(|v| f32::from(v).to_le_bytes()).concat());
    assert_eq!(file(1, "'>f4'", "True", column_major.map(|v| f32::from(v).to_be_bytes()).concat()), floats);
    assert_eq!(file(1, "'<f2'", "False", row_major.map(|v| half::f16::from(v).to_le_bytes()).concat()), floats);
    let rounded = file(1, "'<f8'", "False", row_major.map(|v| f64::from(v).to_le_bytes()).concat());
    assert_eq!((&rounded["ref"], &rounded["warnings"]), (&floats["ref"], &json!(["float64 was rounded to float32"])));
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    let rig = Rig::new();
    let plain = |descr, shape, data: &[u8]| npy(1, descr, "False", shape, data);
    for (file, code, cause) in [
        (b"1,2\n3,4\n".to_vec(), "malformed", "does not start with"),
        (b"PK\x03\x04".to_vec(), "malformed", ".npz"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "malformed", "cut short"),
        (plain("'|O'", "(1,)", &[0x80; 8]), "unsupported_dtype", "pickle"),
        (plain("'<c8'", "(1,)", &[0; 8]), "unsupported_dtype", "complex"),
        (plain("[('x', '<i4')]", "(1,)", &[0; 4]), "unsupported_dtype", "record"),
        (plain("'<f4'", "(0, 3)", &[]), "shape_mismatch", "zero dimension"),
        (plain("'<f4'", "(2,)", &[0; 9]), "shape_mismatch", "needs 8 bytes, but 9"),
        (plain("'<f4'", "(4294967296, 4294967296)", &[]), "shape_mismatch", "more values than"),
        (plain("'<f4'", "(-1,)", &[]), "malformed", "shape"),
        (plain("'<f4'", &"(".repeat(5000), &[]), "malformed", "header"),
        (plain("'<i8'", "(1,)", &(1i64 << 40).to_le_bytes()), "unsupported_dtype", "[0] is 1099511627776"),
    ] {
        let error = rig.engine.upload_tensor("", &file).unwrap_err();
        assert!(error.code == code && error.detail.contains(cause), "{error:?}");
    }
    assert_eq!(fs::read_dir(rig.folder.path().join("tensors")).unwrap().count(), 0);
}

#[test]
fn a_damaged_stored_tensor_is_never_used_and_an_upload_mends_it() {
    let (rig, file) = (Rig::new(), npy(1, "'<f4'", "False", "(1,)", &[0; 4]));
    let job = json!({"op": "softmax", "x": {"ref": upload(&rig, &file)["ref"]}});
    let path = fs::read_dir(rig.folder.path().join("tensors")).unwrap().next().unwrap().unwrap().path();
    fs::write(path, npy(1, "'<f4'", "False", "(2,)", &[0; 8])).unwrap();
    assert!(rig.run(job.clone()).unwrap_err().detail.contains("damaged"));
    upload(&rig, &file);
    assert_eq!(rig.run(job).unwrap()["output"]["data"], json!([1.0]));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_edited_file_is_read_whole_or_refused(edits in prop::collection::vec((0..80usize, any::<u8>()), 1..4)) {
        let mut file = npy(1, "'<i2'", "True", "(2, 3)", &[1; 12]);
        edits.into_iter().for_each(|(at, byte)| file[at] = byte);
        match npy_to_operand(&file) {
            Ok(operand) => prop_assert_eq!(operand["base64"].as_str().unwrap().len(), 16),
            Err(error) => prop_assert!(["malformed", "unsupported_dtype", "shape_mismatch"].contains(&error.code)),
        }
    }
}
