//! A fabric that computes nothing, and writes down what a WebGPU device would be asked to do.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytemuck::cast_slice;
use joulemux_fabrics::{Decoder, Fabric, FabricError, FabricInfo, FabricUsage, Kernel, Silicon};
use joulemux_kernels::Matrix;
use joulemux_kernels::decode::{KvRows, Plan, Row, Slot};
use joulemux_kernels::wgsl::{
    self, Buffer, Cache, CachePiece, Gemm, GemmElement, Launch, Read, ShaderJob, Target, Write,
};
use serde::Serialize;
use utoipa::ToSchema;

/// Steps that share their resident buffers, and together fill an output.
#[derive(Debug, Default, Serialize, ToSchema)]
pub(super) struct Recording {
    /// Each has a `step` of `run`, `hold` or `restore`.
    #[schema(value_type = Vec<Object>)]
    steps: Vec<RecordedStep>,
    /// The size of the output.
    pub(super) output_bytes: usize,
}

#[derive(Debug, Serialize)]
#[serde(tag = "step", rename_all = "snake_case")]
enum RecordedStep {
    /// The job's reads land in the output, counted from `offset`.
    Run { job: RecordedJob, offset: usize },
    /// The jobs' reads are held by the host, one after another. Each of `copies` is an offset in
    /// them, an offset in the output, and a length.
    Hold { jobs: Vec<(RecordedJob, usize)>, copies: Vec<[usize; 3]> },
    /// Each job's one write takes its bytes from what the same job of the last `Hold` read.
    Restore { jobs: Vec<RecordedJob> },
}

/// A [`ShaderJob`], with its launches in submissions.
#[derive(Debug, Serialize)]
struct RecordedJob {
    resident: Vec<(Buffer, usize)>,
    scratch: Vec<(Buffer, usize)>,
    writes: Vec<RecordedWrite>,
    submissions: Vec<Vec<Launch>>,
    reads: Vec<Read>,
}

#[derive(Debug, Serialize)]
struct RecordedWrite {
    buffer: Buffer,
    offset: usize,
    base64: String,
}

impl RecordedWrite {
    fn of(write: &Write<'_>) -> Self {
        Self { buffer: write.buffer, offset: write.offset, base64: BASE64_STANDARD.encode(&write.bytes) }
    }
}

#[derive(Clone)]
pub(super) struct Recorder {
    target: Target,
    info: FabricInfo,
    recording: Rc<RefCell<Recording>>,
}

impl Recorder {
    pub(super) fn new(target: Target) -> Self {
        let info = FabricInfo {
            device: String::new(),
            driver: String::new(),
            kernel_digest: String::new(),
            silicon: Silicon::Host,
        };
        Self { target, info, recording: Rc::default() }
    }

    pub(super) fn finish(self) -> Recording {
        self.recording.take()
    }

    /// Adds jobs whose reads fill the next `output_bytes` of the output.
    pub(super) fn record<'a>(&self, jobs: impl IntoIterator<Item = ShaderJob<'a>>, output_bytes: usize) {
        let mut recording = self.recording.borrow_mut();
        let offset = recording.output_bytes;
        recording.steps.extend(jobs.into_iter().map(|job| RecordedStep::Run { job: self.describe(&job), offset }));
        recording.output_bytes += output_bytes;
    }

    fn describe(&self, job: &ShaderJob<'_>) -> RecordedJob {
        RecordedJob {
            resident: job.resident.clone(),
            scratch: job.scratch.clone(),
            writes: job.writes.iter().map(RecordedWrite::of).collect(),
            submissions: job.submissions(&self.target).into_iter().map(Vec::from).collect(),
            reads: job.reads.clone(),
        }
    }

    fn gemm<T: GemmElement, Output>(&self, b: Matrix<'_, T>) -> Box<dyn Kernel<T, Output>> {
        let gemm = Gemm::new(self.target, b.rows(), b.cols());
        let recorder = self.clone();
        self.record(gemm.upload_jobs(b), 0);
        Box::new(RecordingKernel(move |rows: &[T], output_bytes| recorder.record(gemm.jobs(rows), output_bytes)))
    }
}

impl Fabric for Recorder {
    fn info(&self) -> &FabricInfo {
        &self.info
    }

    fn usage(&self) -> FabricUsage {
        FabricUsage::default()
    }

    fn gemm_i8(&self, b: Matrix<'_, i8>) -> Result<Box<dyn Kernel<i8, i32>>, FabricError> {
        Ok(self.gemm(b))
    }

    fn gemm_f32(&self, b: Matrix<'_, f32>) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        Ok(self.gemm(b))
    }

    fn softmax(&self, cols: usize) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        let recorder = self.clone();
        Ok(Box::new(RecordingKernel(move |rows: &[f32], output_bytes| {
            recorder.record(wgsl::softmax_jobs(recorder.target, rows, cols), output_bytes);
        })))
    }

    fn decoder(&self, plan: &Arc<Plan>) -> Result<Box<dyn Decoder>, FabricError> {
        self.record(wgsl::upload_jobs(self.target, plan).collect::<Result<Vec<_>, _>>()?, 0);
        let cache = Cache::new(self.target, plan);
        Ok(Box::new(RecordingDecoder { recorder: self.clone(), plan: Arc::clone(plan), cache }))
    }
}

/// A kernel that hands its rows and the size of its output to a function.
struct RecordingKernel<F>(F);

impl<Input, Output, F: Fn(&[Input], usize)> Kernel<Input, Output> for RecordingKernel<F> {
    fn run(&mut self, rows: &[Input], out: &mut [Output]) -> Result<(), FabricError> {
        self.0(rows, size_of_val(out));
        Ok(())
    }
}

struct RecordingDecoder {
    recorder: Recorder,
    plan: Arc<Plan>,
    cache: Cache,
}

impl RecordingDecoder {
    /// For each byte that a copied cache adds to the output, its offset in the pieces as they were read.
    /// Only [`Cache::unpack`] knows that, so it is given offsets to unpack, one byte of them at a time.
    fn sources(&self, pieces: &[CachePiece], positions: &Range<u32>) -> Vec<usize> {
        let mut sources = Vec::new();
        for shift in (0..u32::BITS).step_by(8) {
            let mut rows = KvRows::zeroed(self.plan.shape(), positions.clone());
            let mut offsets = 0u32..;
            for piece in pieces {
                let digits = offsets.by_ref().take(self.cache.size_bytes(piece)).map(|offset| (offset >> shift) as u8);
                self.cache.unpack(piece, &digits.collect::<Vec<_>>(), &mut rows);
            }
            let KvRows { keys, values, key_exponents, value_exponents, .. } = &rows;
            let digits = [cast_slice(keys), cast_slice(values), &key_exponents[..], value_exponents].concat();
            sources.resize(digits.len(), 0);
            for (source, digit) in sources.iter_mut().zip(digits) {
                *source |= usize::from(digit) << shift;
            }
        }
        sources
    }
}

impl Decoder for RecordingDecoder {
    fn step(&mut self, rows: &[Row], out: &mut [i32]) -> Result<(), FabricError> {
        self.recorder.record([wgsl::step_job(self.recorder.target, &self.plan, rows)], size_of_val(out));
        Ok(())
    }

    fn read_kv(&mut self, slot: Slot, positions: Range<u32>) -> Result<KvRows, FabricError> {
        let pieces: Vec<_> = self.cache.pieces(slot, positions.clone()).collect();
        let job = |piece| (self.recorder.describe(&self.cache.read_job(piece)), self.cache.size_bytes(piece));
        let mut recording = self.recorder.recording.borrow_mut();
        let mut copies = Vec::new();
        for run in self.sources(&pieces, &positions).chunk_by(|source, next| source + 1 == *next) {
            copies.push([run[0], recording.output_bytes, run.len()]);
            recording.output_bytes += run.len();
        }
        recording.steps.push(RecordedStep::Hold { jobs: pieces.iter().map(job).collect(), copies });
        Ok(KvRows::zeroed(self.plan.shape(), positions))
    }

    /// A case only ever writes the rows that it has just read, so both have the same pieces.
    fn write_kv(&mut self, slot: Slot, rows: &KvRows) -> Result<(), FabricError> {
        let job = |piece| {
            let mut job = self.cache.write_job(&piece, rows);
            for write in &mut job.writes {
                write.bytes = Default::default();
            }
            self.recorder.describe(&job)
        };
        let jobs = self.cache.pieces(slot, rows.positions.clone()).map(job).collect();
        self.recorder.recording.borrow_mut().steps.push(RecordedStep::Restore { jobs });
        Ok(())
    }

    fn release(&mut self, _: Slot) {}
}
