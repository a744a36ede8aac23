//! Chromium's compiler rejects some WGSL that naga accepts.

use std::io::ErrorKind;
use std::process::{self, Command};
use std::{env, fs, io};

use super::every_shader;

/// The diagnostics, if tint has any.
fn diagnostics(source: &str) -> io::Result<Option<String>> {
    let path = env::temp_dir().join(format!("joulemux-tint-{}.wgsl", process::id()));
    fs::write(&path, source)?;
    let output = Command::new("tint").args(["--format", "wgsl"]).arg(&path).output();
    fs::remove_file(&path)?;
    let output = output?;
    if output.status.success() && output.stderr.is_empty() {
        return Ok(None);
    }
    Ok(Some(String::from_utf8_lossy(&output.stderr).into()))
}

#[test]
fn tint_accepts_every_shader() {
    let divergent_barrier = "@compute @workgroup_size(2)
        fn main(@builtin(local_invocation_index) lane: u32) { if lane == 0u { workgroupBarrier(); } }";
    match diagnostics(divergent_barrier) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            joulemux_testing::skip("tint", "tint is not on PATH");
            return;
        }
        result => assert!(result.unwrap().is_some_and(|text| text.contains("uniform control flow"))),
    }
    for (set, shader) in every_shader() {
        if let Some(text) = diagnostics(&shader.source(set)).unwrap() {
            panic!("{shader:?} of {set:?}: {text}");
        }
    }
}
