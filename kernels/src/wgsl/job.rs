//! What a driver is asked to do, as plain data.

use std::borrow::Cow;
use std::ops::Range;

use serde::Serialize;

use super::{KernelSet, Shader};

const MAX_WORKGROUPS_PER_DIMENSION: usize = 65_535;
/// Bounds the command buffer of a submission of very small launches.
const MAX_LAUNCHES_PER_SUBMISSION: u64 = 8192;

/// The kernels to use and the sizes at which work is split. None of them changes a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The kernels.
    pub set: KernelSet,
    /// A weight or a layer's cache is kept in parts of this size. A part passes through host memory
    /// whole, so it is well under the 128 MiB of one binding.
    pub part_bytes: usize,
    /// Inputs, results and attention scores pass through the device in slabs of this size.
    pub slab_bytes: usize,
    /// The most [`Launch::work`] in one submission, because a GPU's watchdog ends a long one.
    pub submission_work: u64,
}

impl Target {
    /// Sizes that suit any device. A submission is 0.2 s at 170 G multiply-adds a second.
    pub fn new(set: KernelSet) -> Self {
        Self { set, part_bytes: 32 << 20, slab_bytes: 16 << 20, submission_work: 1 << 35 }
    }

    /// A launch over a grid of items. The shader's `Args` are the grid's size and then `args`.
    pub(super) fn launch(
        &self,
        shader: Shader,
        items: [usize; 2],
        args: &[usize],
        buffers: &[Buffer],
        work: u64,
    ) -> Launch {
        let workgroups = shader.workgroups(self.set, items);
        let down = workgroups.div_ceil(MAX_WORKGROUPS_PER_DIMENSION);
        Launch {
            shader,
            workgroups: [workgroups.div_ceil(down) as u32, down as u32],
            // A negative argument arrives sign-extended, and keeps its low word.
            args: items.iter().chain(args).map(|&arg| arg as u32).collect(),
            buffers: buffers.to_vec(),
            work: work.max(self.submission_work / MAX_LAUNCHES_PER_SUBMISSION),
        }
    }
}

/// Names a storage buffer. The names belong to one GEMM, softmax or model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "the shaders that bind a buffer describe it")]
pub enum Buffer {
    Input,
    Output,
    PerRow,
    Panel { across: usize, down: usize },
    Tables,
    Weights { linear: usize, part: usize },
    Scales { linear: usize, part: usize },
    Gains { norm: usize },
    HeadStage { layer: usize },
    Cache { slot: u64, layer: usize, segment: usize },
    Tokens,
    KeptRows,
    Residual,
    Selected,
    Staged,
    Activation,
    Factors,
    Flags,
    Qkv,
    Queries,
    Terms,
    Divisors,
    Wide,
    Logits { part: usize },
}

/// Work for a device, to be done in the order of these fields. Sizes and offsets are in bytes.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ShaderJob<'a> {
    /// Buffers that outlive the job, and their least sizes. One that must grow keeps its contents.
    pub resident: Vec<(Buffer, usize)>,
    /// Buffers for this job alone, and their least sizes. They start with any contents.
    pub scratch: Vec<(Buffer, usize)>,
    /// Uploads.
    pub writes: Vec<Write<'a>>,
    /// Dispatches, each of which sees the results of those before it.
    pub launches: Vec<Launch>,
    /// Downloads.
    pub reads: Vec<Read>,
}

impl<'a> ShaderJob<'a> {
    /// The launches, in as few runs as keep each within [`Target::submission_work`].
    pub fn submissions(&self, target: &Target) -> Vec<&[Launch]> {
        let mut submissions = Vec::new();
        let mut first = 0;
        let mut work = 0;
        for (index, launch) in self.launches.iter().enumerate() {
            if index > first && work + launch.work > target.submission_work {
                submissions.push(&self.launches[first..index]);
                first = index;
                work = 0;
            }
            work += launch.work;
        }
        submissions.push(&self.launches[first..]);
        submissions
    }

    pub(super) fn need_scratch(&mut self, buffer: Buffer, size_bytes: usize) {
        match self.scratch.iter_mut().find(|(name, _)| *name == buffer) {
            Some((_, size)) => *size = size_bytes.max(*size),
            None => self.scratch.push((buffer, size_bytes)),
        }
    }

    pub(super) fn fill_scratch(&mut self, buffer: Buffer, bytes: impl Into<Cow<'a, [u8]>>) {
        let bytes = bytes.into();
        self.need_scratch(buffer, bytes.len());
        self.writes.push(Write { buffer, offset: 0, bytes });
    }

    pub(super) fn fill_resident(&mut self, buffer: Buffer, bytes: impl Into<Cow<'a, [u8]>>) {
        let bytes = bytes.into();
        self.resident.push((buffer, bytes.len()));
        self.writes.push(Write { buffer, offset: 0, bytes });
    }
}

/// An upload.
#[derive(Clone, Debug, Serialize)]
pub struct Write<'a> {
    /// Where to.
    pub buffer: Buffer,
    /// A multiple of four.
    pub offset: usize,
    /// A multiple of four of them.
    pub bytes: Cow<'a, [u8]>,
}

/// One dispatch. Everything is in bind group 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Launch {
    /// The pipeline.
    pub shader: Shader,
    /// In x and y.
    pub workgroups: [u32; 2],
    /// The uniform buffer at binding 0.
    pub args: Vec<u32>,
    /// The storage buffers from binding 1 on, each bound whole.
    pub buffers: Vec<Buffer>,
    /// A rough cost, in int8 multiply-adds.
    pub work: u64,
}

/// A download of rows, and where they belong in the caller's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Read {
    /// Where from.
    pub buffer: Buffer,
    /// Of the first row.
    pub offset: usize,
    /// How many.
    pub rows: usize,
    /// From one row to the next. A multiple of four.
    pub stride: usize,
    /// The part of a row that is wanted.
    pub row_bytes: usize,
    /// Of the first row in the output.
    pub out_offset: usize,
    /// From one row to the next in the output.
    pub out_stride: usize,
}

impl Read {
    /// The start of a buffer as one row.
    pub(super) fn whole(buffer: Buffer, size_bytes: usize) -> Self {
        Self { buffer, offset: 0, rows: 1, stride: size_bytes, row_bytes: size_bytes, out_offset: 0, out_stride: 0 }
    }

    /// How much to download.
    pub fn size_bytes(&self) -> usize {
        self.rows * self.stride
    }

    /// Puts what was downloaded in its place.
    pub fn scatter(&self, downloaded: &[u8], out: &mut [u8]) {
        for (index, row) in downloaded.chunks_exact(self.stride).enumerate() {
            out[self.out_offset + index * self.out_stride..][..self.row_bytes].copy_from_slice(&row[..self.row_bytes]);
        }
    }
}

/// Consecutive ranges of `size`, or of 1 if that is 0. The last may be shorter.
pub(super) fn split(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = range.end;
    let size = size.max(1);
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// The largest multiple of `unit` up to `size`, but at least `unit`.
pub(super) fn whole_units(size: usize, unit: usize) -> usize {
    (size / unit).max(1) * unit
}
