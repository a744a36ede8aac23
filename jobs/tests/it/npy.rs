use std::fs;

use joulemux_protocol::{ErrorCode, JobError, TensorJson};
use joulemux_testing::proptest_config;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::harness::{Harness, files_in};
use crate::requests::{npy, parsed, with};

fn npy_to_operand(file: &[u8]) -> Result<Value, JobError> {
    Ok(json!(TensorJson::from_npy(file)?))
}

fn output_to_npy(text: &str) -> Result<Vec<u8>, JobError> {
    let json: TensorJson = serde_json::from_str(text).map_err(|error| JobError::invalid(error.to_string()))?;
    Ok(joulemux_protocol::npy::write(json.to_output()?.tensor().unwrap()))
}

fn upload(harness: &Harness, file: &[u8]) -> Value {
    with(json!(harness.service.upload_tensor("", file).unwrap()), json!({"expires_at": null}))
}

#[test]
fn a_ref_is_the_digest_of_what_numpy_saves() {
    let harness = Harness::new();
    let stored =
        upload(&harness, &npy(1, "'<i4'", "False", "(2, 2)", &[19, 22, 43, 50].map(i32::to_le_bytes).concat()));
    assert_eq!(stored["ref"], "sha256:f155d0b726dcce07b4b2e03c0848789884110b67cfef125f9ca4e2e8d5ef3508");
    assert_eq!(harness.service.tensor("", stored["ref"].as_str().unwrap()).unwrap().as_ref().len(), 144);
}

#[test]
fn every_ordinary_file_is_stored_as_its_clean_twin() {
    let harness = Harness::new();
    let row_major: [u8; 12] = std::array::from_fn(|i| i as u8);
    let column_major: [u8; 12] = [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11];
    let file = |version, descr, order, data: Vec<u8>| upload(&harness, &npy(version, descr, order, "(2, 3, 2)", &data));
    let integers = file(1, "'|i1'", "False", row_major.into());
    assert_eq!(file(2, "'|u1'", "True", column_major.into()), integers);
    assert_eq!(file(3, "'>i8'", "True", column_major.map(|v| i64::from(v).to_be_bytes()).concat()), integers);
    assert_eq!(file(1, "'<i2'", "False", row_major.map(|v| i16::from(v).to_le_bytes()).concat()), integers);

    assert_eq!(
        upload(&harness, &npy(1, "'|i1'", "False", "(2L, 3L, 2L)", &row_major)),
        integers,
        "as Python 2 wrote it"
    );

    let floats = file(1, "'<f4'", "False", row_major.map(|v| f32::from(v).to_le_bytes()).concat());
    assert_eq!(file(1, "'>f4'", "True", column_major.map(|v| f32::from(v).to_be_bytes()).concat()), floats);
    assert_eq!(file(1, "'<f2'", "False", row_major.map(|v| half::f16::from(v).to_le_bytes()).concat()), floats);
    let rounded = file(1, "'<f8'", "False", row_major.map(|v| f64::from(v).to_le_bytes()).concat());
    assert_eq!(rounded["ref"], floats["ref"]);
    assert_eq!(rounded["warnings"], json!(["float64 was rounded to float32"]));
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    let harness = Harness::new();
    let plain = |descr, shape, data: &[u8]| npy(1, descr, "False", shape, data);
    for (file, code, cause) in [
        (b"1,2\n3,4\n".to_vec(), ErrorCode::Malformed, "does not start with"),
        (b"PK\x03\x04".to_vec(), ErrorCode::Malformed, ".npz"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), ErrorCode::Malformed, "cut short"),
        (plain("'|O'", "(1,)", &[0x80; 8]), ErrorCode::UnsupportedDtype, "pickle"),
        (plain("'<c8'", "(1,)", &[0; 8]), ErrorCode::UnsupportedDtype, "complex"),
        (plain("[('x', '<i4')]", "(1,)", &[0; 4]), ErrorCode::UnsupportedDtype, "record"),
        (plain("'<f4'", "(0, 3)", &[]), ErrorCode::ShapeMismatch, "zero dimension"),
        (plain("'<f4'", "(2,)", &[0; 9]), ErrorCode::ShapeMismatch, "needs 8 bytes, but 9"),
        (plain("'<f4'", "(4294967296, 4294967296)", &[]), ErrorCode::TooLarge, "--max-tensor-mib"),
        (plain("'<f4'", "(100000, 100000)", &[0; 4]), ErrorCode::TooLarge, "at least 40000000000 bytes"),
        (plain("'<f4'", &format!("({}1,)", "-".repeat(9001)), &[]), ErrorCode::Malformed, "not a .npy file"),
        (plain("'<f4'", "(1LL,)", &[0; 4]), ErrorCode::Malformed, "header"),
        (plain("'<f4'", "(-1,)", &[]), ErrorCode::Malformed, "shape"),
        (plain("'<f4'", &"(".repeat(5000), &[]), ErrorCode::Malformed, "header"),
        (plain("'<i8'", "(1,)", &(1i64 << 40).to_le_bytes()), ErrorCode::UnsupportedDtype, "[0] is 1099511627776"),
    ] {
        let error = harness.service.upload_tensor("", &file).unwrap_err();
        assert!(error.code == code && error.detail.contains(cause), "{error:?}");
    }
    assert_eq!(fs::read_dir(harness.folder.path().join("tensors")).unwrap().count(), 0);
}

#[test]
fn a_damaged_stored_tensor_is_never_used_and_an_upload_mends_it() {
    // Otherwise the job would use the upload's copy in memory.
    let harness = Harness::with_limits(|limits| limits.tensor_cache_bytes = 0);
    let file = npy(1, "'<f4'", "False", "(1,)", &[0; 4]);
    let job = json!({"op": "softmax", "x": {"ref": upload(&harness, &file)["ref"]}});
    fs::write(&files_in(&harness.folder.path().join("tensors"))[0], npy(1, "'<f4'", "False", "(2,)", &[0; 8])).unwrap();
    assert!(harness.run("", &job, None).unwrap_err().detail.contains("damaged"));
    upload(&harness, &file);
    assert_eq!(parsed(harness.run("", &job, None))["output"]["data"], json!([1.0]));
}

proptest! {
    #![proptest_config(proptest_config(500))]

    #[test]
    fn an_edited_file_is_read_whole_or_refused(edits in prop::collection::vec((0..80usize, any::<u8>()), 1..4)) {
        let mut file = npy(1, "'<i2'", "True", "(2, 3)", &[1; 12]);
        for (at, byte) in edits {
            file[at] = byte;
        }
        match npy_to_operand(&file) {
            Ok(operand) => prop_assert_eq!(operand["base64"].as_str().unwrap().len(), 16),
            Err(error) => prop_assert!(matches!(
                error.code,
                ErrorCode::Malformed | ErrorCode::UnsupportedDtype | ErrorCode::ShapeMismatch | ErrorCode::TooLarge
            )),
        }
    }

    #[test]
    fn a_file_in_any_layout_has_the_values_that_were_saved(
        shape in prop::collection::vec(1..4usize, 0..5),
        code in prop::sample::select(&["i1", "i2", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"][..]),
        (version, is_fortran, is_big_endian) in (1..=3u8, any::<bool>(), any::<bool>()),
    ) {
        // Each value is its own row-major offset.
        let count: usize = shape.iter().product();
        let mut saved: Vec<u8> = (0..count as u8).collect();
        if is_fortran {
            let index_from_the_last_axis = |&offset: &u8| -> Vec<usize> {
                let strides = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>());
                strides.zip(&shape).map(|(stride, size)| usize::from(offset) / stride % size).rev().collect()
            };
            saved.sort_by_key(index_from_the_last_axis);
        }
        let encode = |value: u8| {
            let mut bytes: Vec<u8> = match code {
                "f2" => half::f16::from(value).to_le_bytes().into(),
                "f4" => f32::from(value).to_le_bytes().into(),
                "f8" => f64::from(value).to_le_bytes().into(),
                _ => u64::from(value).to_le_bytes()[..code[1..].parse().unwrap()].into(),
            };
            if is_big_endian {
                bytes.reverse();
            }
            bytes
        };
        let descr = format!("'{}{code}'", if is_big_endian { '>' } else { '<' });
        let tuple = format!("({})", shape.iter().map(|size| format!("{size},")).collect::<String>());
        let data: Vec<u8> = saved.into_iter().flat_map(encode).collect();
        let file = npy(version, &descr, if is_fortran { "True" } else { "False" }, &tuple, &data);

        let dtype = if code.starts_with('f') { "float32" } else { "int8" };
        let twin = json!({"dtype": dtype, "shape": shape, "data": Vec::from_iter(0..count)});
        let canonical = |tensor: Value| output_to_npy(&tensor.to_string()).unwrap();
        prop_assert_eq!(canonical(npy_to_operand(&file).unwrap()), canonical(twin));
    }

    #[test]
    fn nested_json_keeps_every_bit_and_one_value_more_or_less_is_refused(
        shape in prop::collection::vec(1..4usize, 1..4),
        values in prop::collection::vec(prop::num::f32::NORMAL | prop::num::f32::SUBNORMAL | prop::num::f32::ZERO, 28),
    ) {
        let read = |data: Value| output_to_npy(&json!({"dtype": "float32", "shape": shape, "data": data}).to_string());
        let nested = |values: &[f32]| {
            let numbers: Vec<Value> = values.iter().map(|&value| json!(f64::from(value))).collect();
            json!(shape[1..].iter().rev().fold(numbers, |level, &size| level.chunks(size).map(Value::from).collect()))
        };
        let count: usize = shape.iter().product();
        prop_assert_eq!(&read(nested(&values[..count])).unwrap()[128..], bytemuck::cast_slice::<_, u8>(&values[..count]));
        for wrong in [&values[..count - 1], &values[..count + 1]] {
            prop_assert_eq!(read(nested(wrong)).unwrap_err().code, ErrorCode::ShapeMismatch);
            prop_assert_eq!(read(json!(wrong)).unwrap_err().code, ErrorCode::ShapeMismatch);
        }
    }

    #[test]
    fn an_edited_json_tensor_is_read_whole_or_refused(
        edits in prop::collection::vec((0..62usize, prop::sample::select(&b"[]{},:\"-.e0199 "[..])), 1..4),
    ) {
        let mut text = br#"{"dtype":"int32","shape":[2,3],"data":[[10,20,30],[40,50,60]]}"#.to_vec();
        for (at, byte) in edits {
            text[at] = byte;
        }
        match output_to_npy(std::str::from_utf8(&text).unwrap()) {
            Ok(file) => {
                let sent: Value = serde_json::from_slice(&text).unwrap();
                let sent = sent["data"].as_array().unwrap().iter().flat_map(|row| row.as_array().unwrap());
                let sent: Vec<u8> = sent.flat_map(|value| (value.as_f64().unwrap() as i32).to_le_bytes()).collect();
                prop_assert_eq!(&file[128..], sent);
            }
            Err(error) => prop_assert_ne!(error.code, ErrorCode::Internal),
        }
    }
}
