//! A command's input files and its result.

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result};
use serde::Serialize;

/// Prints a line of the result.
pub(super) fn print(result: impl fmt::Display) -> Result<()> {
    printed(writeln!(io::stdout(), "{result}"))
}

/// Prints the result as one line of JSON, with its keys sorted.
pub(super) fn print_json(result: &impl Serialize) -> Result<()> {
    print(serde_json::to_value(result)?)
}

/// A reader that has seen enough, such as `head`, is not a fault, and must not end the command before its verdict.
pub(super) fn printed(outcome: io::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot print the result"),
        _ => Ok(()),
    }
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Reads text as any editor may have saved it. The caller names the file in an error.
pub(super) fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path)?;
    let text = joulemux_util::text::decode(&bytes).context("it is not text; save it as UTF-8")?;
    Ok(text.into_owned())
}

pub(super) fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))
}
