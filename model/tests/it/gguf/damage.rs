//! Files that are cut, that lie, or that change on disk.

use std::fs;

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::file::{GgufFile, Tensor, Value};
use super::{Scratch, assert_refused, load};
use crate::checkpoint::{TOKENS, logits};

const HUGE: u64 = 1 << 60;

fn overwritten(at: usize, patch: &[u8]) -> Vec<u8> {
    let mut bytes = GgufFile::seeded().bytes();
    bytes[at..][..patch.len()].copy_from_slice(patch);
    bytes
}

#[test]
fn other_formats_versions_and_counts_that_lie_are_named() {
    let scratch = Scratch::new();
    for (at, patch, cause) in [
        (0, &b"version https://git-lfs.github.com/spec/v1"[..], "Git LFS pointer"),
        (0, b"<!DOCTYPE html>", "not a GGUF file"),
        (0, b"tjgg", "GGML's format"),
        (4, &[1], "version 1 of GGUF"),
        (4, &[4], "version 4 of GGUF"),
        (4, &[0, 0, 0, 3], "big-endian"),
        (8, &HUGE.to_le_bytes(), "claims 1152921504606846976 tensors"),
        (16, &HUGE.to_le_bytes(), "and 1152921504606846976 keys"),
        (24, &HUGE.to_le_bytes(), "not a sound GGUF file: it claims a name of"),
    ] {
        assert_refused(scratch.load_bytes(&overwritten(at, patch)), cause);
    }
    assert_refused(scratch.load_bytes(b""), "not a GGUF file");
    assert!(!scratch.path("converted").exists());
}

#[test]
fn version_2_is_read_as_version_3_is() {
    let model = Scratch::new().load_bytes(&overwritten(4, &[2])).unwrap();
    assert_eq!(logits(&model, &TOKENS), logits(&load(&GgufFile::seeded()).unwrap(), &TOKENS));
}

#[test]
fn values_that_lie_or_would_take_much_memory_are_refused() {
    let list = |type_id: u32, count: u64| [&type_id.to_le_bytes()[..], &count.to_le_bytes()].concat();
    for value in [
        Value::Raw(8, HUGE.to_le_bytes().into()),
        Value::Raw(8, (1u64 << 24).to_le_bytes().into()),
        Value::Raw(9, list(0, HUGE)),
        Value::Raw(9, list(8, u64::MAX)),
        Value::Raw(9, list(6, 1 << 20)),
        Value::Raw(9, list(9, 1).repeat(100_000)),
        Value::Raw(9, [list(9, 1), list(0, 0)].concat()),
        Value::Raw(9, [list(0, 4 << 20), vec![0; 4 << 20]].concat()),
        Value::Raw(99, Vec::new()),
    ] {
        assert_refused(load(&GgufFile::seeded().with("general.name", value)), "not a sound GGUF file");
    }
    for alignment in [0, 3, 1 << 31] {
        assert_refused(load(&GgufFile::seeded().with("general.alignment", Value::Count(alignment))), "not a sound");
    }
}

#[test]
fn a_key_that_is_given_twice_is_refused() {
    let mut bytes = GgufFile::seeded().with("llama.block_counT", Value::Count(1)).bytes();
    let at = bytes.windows(6).position(|window| window == b"_counT").unwrap();
    bytes[at + 5] = b't';
    assert_refused(Scratch::new().load_bytes(&bytes), "the key llama.block_count twice");
}

#[test]
fn tensors_that_lie_are_refused() {
    let refuse = |cause: &str, change: &dyn Fn(&mut Tensor)| {
        let mut file = GgufFile::seeded();
        change(file.tensor("blk.0.ffn_down.weight"));
        assert_refused(load(&file), cause);
    };
    refuse("overlap", &|tensor| tensor.offset = Some(32));
    refuse("not aligned", &|tensor| tensor.offset = Some((1 << 20) + 1));
    refuse("but its tensors need", &|tensor| tensor.offset = Some(HUGE));
    refuse("overflow", &|tensor| tensor.offset = Some(u64::MAX - 31));
    refuse("but its tensors need", &|tensor| tensor.dimensions = vec![1 << 29, 1 << 29]);
    refuse("overflow", &|tensor| tensor.dimensions = vec![1 << 29; 4]);
    refuse("dimension", &|tensor| tensor.dimensions = vec![256; 5]);
    refuse("128 is not divisible by 256", &|tensor| tensor.dimensions = vec![128, 512]);
    refuse("has shape [0, 256]", &|tensor| tensor.dimensions = vec![256, 0]);
    refuse("blk.0.ffn_up.weight is listed twice", &|tensor| tensor.name = "blk.0.ffn_up.weight".into());
    refuse("blk.0.ffn_down.weight is of type 999, and only", &|tensor| tensor.type_id = 999);
    refuse("blk.0.ffn_down.weight is Q4_0_4_4, and only", &|tensor| tensor.type_id = 31);
    refuse("blk.0.ffn_down.weight is Q3_K", &|tensor| tensor.type_id = 11);
    refuse("blk.0.ffn_down.weight holds a scale that is not finite", &|tensor| tensor.bytes[145] = 0x7C);
}

#[test]
fn damaged_converted_rows_are_converted_again_from_the_blocks() {
    let scratch = Scratch::new();
    let model = scratch.load_bytes(&GgufFile::seeded().bytes()).unwrap();
    let rows = || model.plan().linears().iter().map(|linear| linear.read_rows(3..37).unwrap()).collect::<Vec<_>>();
    let expected = (rows(), logits(&model, &TOKENS));
    let path = fs::read_dir(scratch.path("converted")).unwrap().next().unwrap().unwrap().path();
    fs::write(&path, vec![1; fs::read(&path).unwrap().len()]).unwrap();
    assert!((rows(), logits(&model, &TOKENS)) == expected);
    assert_eq!(logits(&scratch.load("model.gguf").unwrap(), &TOKENS), expected.1);
}

proptest! {
    #![proptest_config(joulemux_testing::proptest_config(256))]

    #[test]
    fn a_file_that_is_cut_anywhere_is_refused_before_any_conversion(place: Index, is_in_header: bool) {
        let scratch = Scratch::new();
        let file = GgufFile::seeded();
        let bytes = file.bytes();
        let header_bytes = file.header().len();
        let kept_bytes = 8 + place.index(if is_in_header { header_bytes } else { bytes.len() } - 8);
        let cause = if kept_bytes < header_bytes { "it ends inside its header" } else { "but its tensors need" };
        assert_refused(scratch.load_bytes(&bytes[..kept_bytes]), cause);
        prop_assert!(!scratch.path("converted").exists());
    }

    #[test]
    fn a_header_with_any_word_changed_is_refused_or_gives_a_model_of_the_same_size(
        place: Index,
        is_near_an_end: bool,
        word in prop_oneof![select(&[0, 1, 9, 64, 1 << 31, HUGE, u64::MAX]), any::<u64>()],
        word_bytes in select(&[1, 4, 8]),
    ) {
        // The tokens take up the middle of the header, and the settings and the tensors its ends.
        let header_bytes = GgufFile::seeded().header().len();
        let near_an_end = (header_bytes - 700 + place.index(1400)) % header_bytes;
        let at = if is_near_an_end { near_an_end } else { place.index(header_bytes) };
        let scratch = Scratch::new();
        match scratch.load_bytes(&overwritten(at, &word.to_le_bytes()[..word_bytes])) {
            Ok(model) => prop_assert_eq!(model.plan().shape().layer_weights(), 6 * 256 * 256),
            Err(error) => prop_assert!(error.len() < 1000 && !error.contains(char::is_control), "{}", error),
        }
    }
}

#[test]
fn ollamas_folders_are_refused_with_the_way_to_a_blob() {
    let scratch = Scratch::new();
    for folder in ["store/manifests", "store/blobs"] {
        fs::create_dir_all(scratch.path(folder)).unwrap();
    }
    for folder in ["store", "store/blobs"] {
        assert_refused(scratch.load(folder), "ollama show --modelfile");
    }
}

/// If this fails, every model is converted again, and one whose originals were deleted no longer loads.
#[test]
fn the_converted_file_keeps_its_name() {
    let scratch = Scratch::new();
    scratch.load_bytes(&GgufFile::seeded().bytes()).unwrap();
    let file = fs::read_dir(scratch.path("converted")).unwrap().next().unwrap().unwrap();
    assert_eq!(file.file_name(), "a5e9fc590222c1af8b643da08600972d9ad8c5f82a0e8a08e9bc116cd1ed3a05.bin");
}
