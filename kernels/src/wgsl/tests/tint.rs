//! Chromium's compiler rejects some WGSL that naga accepts.

use std::io::{ErrorKind, Write};
use std::process::{self, Command};
use std::{env, fs, io};

use super::every_shader;

/// The diagnostics, if tint has any.
fn complaints(source: &str) -> io::Result<Option<String>> {
    let path = env::temp_dir().join(format!("joulemux-tint-{}.wgsl", process::id()));
    fs::write(&path, source)?;
    let output = Command::new("tint").args(["--format", "wgsl"]).arg(&path).output();
    fs::remove_file(&path)?;
    let output = output?;
    Ok((!output.status.success() || !output.stderr.is_empty()).then(|| String::from_utf8_lossy(&output.stderr).into()))
}

#[test]
fn tint_accepts_every_shader() {
    let divergent_barrier = "@compute @workgroup_size(2)
        fn main(@builtin(local_invocation_index) lane: u32) { if lane == 0u { workgroupBarrier(); } }";
    match complaints(divergent_barrier) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let required = env::var("JOULEMUX_TEST_REQUIRE").unwrap_or_default();
            assert!(!required.split(',').any(|name| name == "tint"), "tint is required, but is not on PATH");
            let _ = writeln!(io::stderr(), "skipped: tint_accepts_every_shader: tint is not on PATH");
            return;
        }
        verdict => assert!(verdict.unwrap().is_some_and(|text| text.contains("uniform control flow"))),
    }
    for (set, shader) in every_shader() {
        if let Some(text) = complaints(&shader.source(set)).unwrap() {
            panic!("{shader:?} of {set:?}: {text}");
        }
    }
}
