//! Weights that change on disk, before a load and after it.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use joulemux_kernels::reference;
use sha2::{Digest, Sha256};

use crate::checkpoint::{Checkpoint, TOKENS, logits};

fn converted_file(checkpoint: &Checkpoint) -> PathBuf {
    fs::read_dir(checkpoint.folders().converted).unwrap().next().unwrap().unwrap().path()
}

/// Keeps the file's size and time.
fn overwrite(path: &Path, at: u64, bytes: &[u8]) {
    let file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(bytes, at).unwrap();
    file.set_modified(modified).unwrap();
}

#[test]
fn weights_replaced_under_the_same_size_and_time_are_the_ones_used_and_signed() {
    let mut other = Checkpoint::new();
    other.tensors.get_mut("model.layers.0.mlp.down_proj.weight").unwrap().1.reverse();
    let bytes = fs::read(other.write().join("model.safetensors")).unwrap();
    let checkpoint = Checkpoint::new();
    let folder = checkpoint.write();
    let before = logits(&checkpoint.load_from(&folder).unwrap(), &TOKENS);

    overwrite(&folder.join("model.safetensors"), 0, &bytes);
    let model = checkpoint.load_from(&folder).unwrap();
    assert_eq!(model.digests().weights, hex::encode(Sha256::digest(bytes)));
    assert_eq!(logits(&model, &TOKENS), logits(&other.load().unwrap(), &TOKENS));
    assert_ne!(logits(&model, &TOKENS), before);
}

#[test]
fn a_converted_file_that_is_damaged_after_the_load_is_converted_again() {
    let checkpoint = Checkpoint::new();
    let model = checkpoint.load().unwrap();
    let path = converted_file(&checkpoint);
    let expected = logits(&model, &TOKENS);
    let whole = fs::read(&path).unwrap();
    overwrite(&path, 512, &[0; 4096]);
    assert_eq!(logits(&model, &TOKENS), expected);
    assert!(fs::read(&path).unwrap() == whole, "the file is repaired");

    let rows = || model.plan().linears().iter().map(|linear| linear.read_rows(3..37).unwrap()).collect::<Vec<_>>();
    let expected_rows = rows();
    overwrite(&path, 0, &vec![1; whole.len()]);
    assert!(rows() == expected_rows, "rows that start and end inside a block");
    File::create(&path).unwrap();
    fs::remove_file(&path).unwrap();
    assert_eq!(logits(&model, &TOKENS), expected);
}

#[test]
fn damage_that_cannot_be_repaired_is_an_error() {
    let checkpoint = Checkpoint::new();
    let folder = checkpoint.write();
    let model = checkpoint.load_from(&folder).unwrap();
    let weights = folder.join("model.safetensors");
    overwrite(&weights, 0, &vec![0; fs::metadata(&weights).unwrap().len() as usize]);
    overwrite(&converted_file(&checkpoint), 0, &[0; 4096]);
    let error = reference::Decoder::new(model.plan().clone()).err().unwrap().to_string();
    assert!(error.contains("is damaged, and the model's own files have changed too"), "{error}");
}

#[test]
fn a_download_that_is_damaged_later_is_refused() {
    let checkpoint = Checkpoint::new();
    let folder = checkpoint.write();
    let weights = folder.join("model.safetensors");
    let blobs = checkpoint.scratch.path().join("blobs");
    let blob = blobs.join(hex::encode(Sha256::digest(fs::read(&weights).unwrap())));
    fs::create_dir(blobs).unwrap();
    fs::rename(&weights, &blob).unwrap();
    symlink(&blob, &weights).unwrap();
    checkpoint.load_from(&folder).unwrap();
    overwrite(&blob, 100_000, &[0; 512]);
    let error = checkpoint.load_from(&folder).err().unwrap().to_string();
    assert!(error.contains("damaged since it was downloaded") && error.contains("blobs"), "{error}");
}

#[test]
fn a_git_lfs_pointer_is_named() {
    for name in ["model.safetensors", "tokenizer.json"] {
        let checkpoint = Checkpoint::new();
        let folder = checkpoint.write();
        fs::write(folder.join(name), "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n").unwrap();
        let error = checkpoint.load_from(&folder).err().unwrap().to_string();
        assert!(error.contains(&format!("{name}: it is a Git LFS pointer")), "{error}");
    }
}
