//! A GEMM as jobs. The right operand stays on the device in panels, and slabs of rows pass by them.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, cast_slice};

use super::job::{split, whole_units};
use super::product::{Product, VECTOR_BYTES, row_work};
use super::{Buffer, Launch, Read, Shader, ShaderJob, Target};
use crate::Matrix;
use crate::decode::WeightFormat;
use crate::reference::F32_CHUNK;

/// What an emulated multiply-add costs, in int8 ones.
const FMA_WORK: u64 = 512;
/// Bounds how long one invocation of the f32 kernel runs.
const MAX_F32_PANEL_DEPTH: usize = 64 * F32_CHUNK;

/// An element type of a GEMM's operands: `i8` or `f32`.
pub trait GemmElement: Pod + layout::ElementLayout {}
impl GemmElement for i8 {}
impl GemmElement for f32 {}

mod layout {
    use super::{Launch, Matrix, Range, Target};

    /// The rows and columns of the right operand that one buffer holds.
    #[derive(Clone)]
    pub struct Panel {
        pub(super) buffer: super::Buffer,
        pub(super) depth: Range<usize>,
        pub(super) cols: Range<usize>,
    }

    /// What differs between the element types.
    pub trait ElementLayout: Sized {
        /// A row of the left operand is padded with zeros to a multiple of this many values.
        const DEPTH_UNIT: usize;
        fn panel_depth(target: &Target, depth: usize) -> usize;
        fn pack(b: Matrix<'_, Self>, panel: &Panel) -> Vec<u8>;
        /// The work of one row in the shortest launch that there can be.
        fn min_row_work(quads: usize, depth: usize) -> u64;
        fn launches(target: &Target, panel: &Panel, rows: usize) -> Vec<Launch>;
    }
}
use layout::{ElementLayout, Panel};

impl Panel {
    /// Columns are padded with zeros to whole fours.
    fn quads(&self) -> usize {
        self.cols.len().div_ceil(4)
    }

    fn buffers(&self) -> [Buffer; 3] {
        [Buffer::Input, self.buffer, Buffer::Output]
    }
}

/// The layout of one right operand on the device.
#[derive(Clone, Copy, Debug)]
pub struct Gemm<T> {
    target: Target,
    depth: usize,
    cols: usize,
    panel_depth: usize,
    panel_cols: usize,
    operand: PhantomData<T>,
}

impl<T: GemmElement> Gemm<T> {
    /// For a right operand of `depth` rows and `cols` columns.
    pub fn new(target: Target, depth: usize, cols: usize) -> Self {
        let panel_depth = T::panel_depth(&target, depth);
        let panel_cols = whole_units((target.part_bytes / Self::row_bytes(panel_depth)).min(target.slab_bytes / 4), 4);
        Self { target, depth, cols, panel_depth, panel_cols: panel_cols.min(cols), operand: PhantomData }
    }

    /// Makes `b` resident. A panel is packed only when its job is asked for.
    pub fn upload_jobs(self, b: Matrix<'_, T>) -> impl Iterator<Item = ShaderJob<'static>> {
        assert_eq!((b.rows(), b.cols()), (self.depth, self.cols));
        self.panels().map(move |panel| {
            let mut job = ShaderJob::default();
            job.fill_resident(panel.buffer, T::pack(b, &panel));
            job
        })
    }

    /// Multiplies whole rows by the resident operand. Together the reads fill the result.
    pub fn jobs(self, a: &[T]) -> impl Iterator<Item = ShaderJob<'_>> {
        let quads = self.panel_cols.div_ceil(4);
        let by_size = self.target.slab_bytes / Self::row_bytes(self.panel_depth).max(quads * VECTOR_BYTES);
        let by_work = self.target.submission_work / T::min_row_work(quads, self.panel_depth);
        let slabs = split(0..a.len() / self.depth, by_work.min(by_size as u64) as usize);
        slabs.flat_map(move |rows| self.panels().map(move |panel| self.job(a, rows.clone(), &panel)))
    }

    fn job<'a>(&self, a: &'a [T], rows: Range<usize>, panel: &Panel) -> ShaderJob<'a> {
        let mut job = ShaderJob { launches: T::launches(&self.target, panel, rows.len()), ..ShaderJob::default() };
        job.fill_scratch(Buffer::Input, self.slab(&a[rows.start * self.depth..rows.end * self.depth], &panel.depth));
        let stride = panel.quads() * VECTOR_BYTES;
        // Where K is split, the running totals wait on the device for the next panel.
        let lifetime = if self.panel_depth < self.depth { &mut job.resident } else { &mut job.scratch };
        lifetime.push((Buffer::Output, rows.len() * stride));
        if panel.depth.end == self.depth {
            job.reads.push(Read {
                buffer: Buffer::Output,
                offset: 0,
                rows: rows.len(),
                stride,
                row_bytes: 4 * panel.cols.len(),
                out_offset: 4 * (rows.start * self.cols + panel.cols.start),
                out_stride: 4 * self.cols,
            });
        }
        job
    }

    fn slab<'a>(&self, rows: &'a [T], depth: &Range<usize>) -> Cow<'a, [u8]> {
        let row_bytes = Self::row_bytes(depth.len());
        if depth.len() == self.depth && self.depth.is_multiple_of(T::DEPTH_UNIT) {
            return Cow::Borrowed(cast_slice(rows));
        }
        let mut slab = vec![0; rows.len() / self.depth * row_bytes];
        for (padded, row) in slab.chunks_exact_mut(row_bytes).zip(rows.chunks_exact(self.depth)) {
            let bytes = cast_slice(&row[depth.clone()]);
            padded[..bytes.len()].copy_from_slice(bytes);
        }
        Cow::Owned(slab)
    }

    /// K varies fastest, so the panels that add to the same totals are adjacent.
    fn panels(self) -> impl Iterator<Item = Panel> {
        split(0..self.cols, self.panel_cols).enumerate().flat_map(move |(across, cols)| {
            let depths = split(0..self.depth, self.panel_depth).enumerate();
            depths.map(move |(down, depth)| Panel { buffer: Buffer::Panel { across, down }, depth, cols: cols.clone() })
        })
    }

    fn row_bytes(depth: usize) -> usize {
        depth.next_multiple_of(T::DEPTH_UNIT) * size_of::<T>()
    }
}

impl ElementLayout for i8 {
    const DEPTH_UNIT: usize = VECTOR_BYTES;

    fn panel_depth(_: &Target, depth: usize) -> usize {
        depth
    }

    /// Transposes, a cache line of columns at a time.
    fn pack(b: Matrix<'_, Self>, panel: &Panel) -> Vec<u8> {
        let depth_bytes = b.rows().next_multiple_of(VECTOR_BYTES);
        let mut packed = vec![0; 4 * panel.quads() * depth_bytes];
        for (block, cols) in packed.chunks_mut(64 * depth_bytes).zip(split(panel.cols.clone(), 64)) {
            for (k, row) in b.values().chunks_exact(b.cols()).enumerate() {
                for (col, &value) in row[cols.clone()].iter().enumerate() {
                    block[col * depth_bytes + k] = value.cast_unsigned();
                }
            }
        }
        packed
    }

    fn min_row_work(quads: usize, depth: usize) -> u64 {
        row_work(quads, depth.next_multiple_of(VECTOR_BYTES))
    }

    fn launches(target: &Target, panel: &Panel, rows: usize) -> Vec<Launch> {
        let product = Product {
            rows,
            quads: panel.quads(),
            depth_bytes: panel.depth.len().next_multiple_of(VECTOR_BYTES),
            out_stride_bytes: panel.quads() * VECTOR_BYTES,
            out_offset_bytes: 0,
            epilogue: 0,
            format: WeightFormat::Int8,
        };
        vec![product.launch(target, [Shader::GemmI8Vector, Shader::GemmI8Tile], &panel.buffers())]
    }
}

impl ElementLayout for f32 {
    const DEPTH_UNIT: usize = 1;

    fn panel_depth(target: &Target, depth: usize) -> usize {
        whole_units(target.part_bytes / VECTOR_BYTES, F32_CHUNK).min(MAX_F32_PANEL_DEPTH).min(depth)
    }

    fn pack(b: Matrix<'_, Self>, panel: &Panel) -> Vec<u8> {
        let row_bytes = panel.quads() * VECTOR_BYTES;
        let mut packed = vec![0; panel.depth.len() * row_bytes];
        for (padded, k) in packed.chunks_exact_mut(row_bytes).zip(panel.depth.clone()) {
            let bytes = cast_slice(&b.values()[k * b.cols()..][panel.cols.clone()]);
            padded[..bytes.len()].copy_from_slice(bytes);
        }
        packed
    }

    fn min_row_work(quads: usize, depth: usize) -> u64 {
        FMA_WORK * row_work(quads, depth.min(F32_CHUNK))
    }

    /// A long product is split along K, which keeps every launch as wide as the slab.
    fn launches(target: &Target, panel: &Panel, rows: usize) -> Vec<Launch> {
        let work_per_k = rows as u64 * Self::min_row_work(panel.quads(), 1);
        let span = (target.submission_work / work_per_k).min(MAX_F32_PANEL_DEPTH as u64) as usize;
        let launch = |k: Range<usize>| {
            let args = [panel.depth.len(), k.start, k.end, usize::from(panel.depth.start + k.start > 0)];
            target.launch(Shader::GemmF32, [panel.quads(), rows], &args, &panel.buffers(), k.len() as u64 * work_per_k)
        };
        split(0..panel.depth.len(), whole_units(span, F32_CHUNK)).map(launch).collect()
    }
}
