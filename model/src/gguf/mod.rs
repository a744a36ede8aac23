//! Opens a GGUF file, or all the parts of a split one, and reads what their headers say.

mod header;
mod metadata;
mod names;

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};

pub(crate) use self::header::Header;
pub(crate) use self::metadata::Metadata;
pub(crate) use self::names::{PartName, is_model_file};
use crate::Error;

/// One file, which is as long as its header says.
pub(crate) struct Part {
    pub(crate) path: PathBuf,
    pub(crate) file: File,
    pub(crate) file_bytes: u64,
    pub(crate) header: Header,
}

/// The file at `path`, and then the other parts if it is split. Only the first describes the model.
pub(crate) fn open(path: &Path) -> Result<Vec<Part>, Error> {
    let first = Part::open(path)?;
    let (number, count) = first.place()?;
    if count == 1 {
        return Ok(vec![first]);
    }
    let name = path.file_name().and_then(|name| name.to_str()).and_then(PartName::parse);
    let Some(name) = name.filter(|name| (name.number, name.count) == (number, count)) else {
        let ending = PartName { stem: "", number, count };
        let detail = format!("it is part {number} of {count}, so its name must end in {ending} to lead to the others");
        return Err(Error::malformed(path, detail));
    };
    if number > 1 {
        let first_name = PartName { number: 1, ..name };
        return Err(Error::malformed(path, format!("it is part {number} of {count}; name the first, {first_name}")));
    }
    let expected_tensors = first.header.metadata.count("split.tensors.count")?;
    let mut parts = vec![first];
    for number in 2..=count {
        parts.push(Part::open_later(path, PartName { number, ..name })?);
    }
    let tensors: usize = parts.iter().map(|part| part.header.tensors.len()).sum();
    if let Some(expected) = expected_tensors.filter(|&expected| expected != tensors) {
        return Err(Error::malformed(path, format!("its {count} parts hold {tensors} tensors, not {expected}")));
    }
    Ok(parts)
}

/// The names of the files in a folder that could be given as a model, in order.
pub(crate) fn models_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.retain(|name| is_model_file(name));
    names.sort();
    names
}

impl Part {
    fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).map_err(Error::file(path))?;
        let file_bytes = file.metadata().map_err(Error::file(path))?.len();
        let header = Header::read(path, BufReader::new(&file))?;
        let needed_bytes = header.tensors.values().map(|tensor| tensor.span.end).max().unwrap_or(0);
        if needed_bytes > file_bytes {
            let detail =
                format!("not a whole GGUF file: it has {file_bytes} bytes, but its tensors need {needed_bytes}");
            return Err(Error::malformed(path, detail));
        }
        Ok(Self { path: path.into(), file, file_bytes, header })
    }

    fn open_later(first_path: &Path, name: PartName<'_>) -> Result<Self, Error> {
        let PartName { number, count, .. } = name;
        let path = first_path.with_file_name(name.to_string());
        if !path.is_file() {
            return Err(Error::malformed(first_path, format!("its part {number} of {count}, {name}, is missing")));
        }
        let part = Self::open(&path)?;
        let (own_number, own_count) = part.place()?;
        if (own_number, own_count) != (number, count) {
            let detail = format!("it is part {own_number} of {own_count}, not {number} of {count}");
            return Err(Error::malformed(&path, detail));
        }
        Ok(part)
    }

    /// Its number, from 1, and how many parts there are.
    fn place(&self) -> Result<(usize, usize), Error> {
        let index = self.header.metadata.count("split.no")?.unwrap_or(0);
        // A file that was merged again has a count of 0.
        let count = self.header.metadata.count("split.count")?.unwrap_or(1).max(1);
        Ok((index.saturating_add(1), count))
    }
}
