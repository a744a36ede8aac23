//! Digests this crate's source and its compiler, so that a verdict never outlives the code it judged.

use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use sha2::{Digest, Sha256};

fn main() -> io::Result<()> {
    let compiler = Command::new(env::var_os("RUSTC").expect("cargo names the compiler")).arg("-V").output()?;
    let mut digest = Sha256::new_with_prefix(compiler.stdout);
    for part in ["src/cpu", "src/decode", "src/reference", "src/wgsl", "src/fixed.rs", "src/tables.rs"] {
        println!("cargo::rerun-if-changed={part}");
        add(Path::new(part), &mut digest)?;
    }
    println!("cargo::rustc-env=JOULEMUX_SOURCE_DIGEST={}", hex::encode(digest.finalize()));
    Ok(())
}

fn add(path: &Path, digest: &mut Sha256) -> io::Result<()> {
    if path.is_file() {
        digest.update(Sha256::digest(fs::read(path)?));
        return Ok(());
    }
    let mut entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    for entry in &entries {
        add(entry, digest)?;
    }
    Ok(())
}
