//! The file of converted weights.
//!
//! It holds each matrix's int8 rows and then its scales, the SHA-256 of the checkpoint, and a
//! BLAKE3 checksum of all that. It appears whole or not at all, and is checked whenever it is opened.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use joulemux_kernels::decode::{Linear, Scale, WeightSource};

use crate::Error;
use crate::draft::{Draft, folder_of};

pub(crate) struct Converted {
    pub(crate) linears: Vec<Linear>,
    pub(crate) source_sha256: [u8; 32],
}

/// Opens a file of matrices with these `(outputs, inputs)`.
pub(crate) fn read(path: &Path, sizes: &[(usize, usize)]) -> io::Result<Converted> {
    let file = Arc::new(File::open(path)?);
    let mut start = 0;
    let mut linears = Vec::new();
    for &(outputs, inputs) in sizes {
        let mut scales = vec![Scale { multiplier: 0, shift: 0 }; outputs];
        let scales_start = start + (outputs * inputs) as u64;
        file.read_exact_at(bytemuck::cast_slice_mut(&mut scales), scales_start)?;
        linears.push(Linear { inputs, scales, source: Arc::new(FileValues { file: Arc::clone(&file), start }) });
        start = scales_start + (outputs * size_of::<Scale>()) as u64;
    }
    let mut trailer = [[0; 32]; 2];
    file.read_exact_at(trailer.as_flattened_mut(), start)?;
    let [source_sha256, checksum] = trailer;
    if blake3::Hasher::new().update_reader((&*file).take(start + 32))?.finalize() != checksum {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the checksum does not match"));
    }
    Ok(Converted { linears, source_sha256 })
}

/// Reading, not mapping, keeps the file out of the memory of a process that packs its own copy.
struct FileValues {
    file: Arc<File>,
    start: u64,
}

impl WeightSource for FileValues {
    fn read(&self, offset: usize, values: &mut [i8]) -> io::Result<()> {
        self.file.read_exact_at(bytemuck::cast_slice_mut(values), self.start + offset as u64)
    }
}

pub(crate) struct Writer {
    path: PathBuf,
    file: BufWriter<Draft>,
    checksum: blake3::Hasher,
}

impl Writer {
    pub(crate) fn create(path: &Path) -> Result<Self, Error> {
        let file = Draft::of(path).map_err(|error| {
            let fix = format!("{error}; set JOULEMUX_CACHE to a folder that can hold converted models");
            Error::file(folder_of(path))(io::Error::new(error.kind(), fix))
        })?;
        Ok(Self { path: path.into(), file: BufWriter::with_capacity(1 << 20, file), checksum: blake3::Hasher::new() })
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.checksum.update(bytes);
        self.file.write_all(bytes).map_err(Error::file(&self.path))
    }

    pub(crate) fn finish(mut self, source_sha256: [u8; 32]) -> Result<(), Error> {
        self.write(&source_sha256)?;
        self.write(self.checksum.finalize().as_bytes())?;
        let publish = || self.file.into_inner().map_err(io::IntoInnerError::into_error)?.publish();
        publish().map_err(Error::file(&self.path))
    }
}
