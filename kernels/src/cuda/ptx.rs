//! The committed PTX, and the kernels in it.

/// The PTX comes from NVRTC 12.4, so it needs this CUDA version of the driver.
pub const MIN_DRIVER_VERSION: i32 = 12_040;
/// `dp4a` first came with compute capability 6.1.
pub const MIN_COMPUTE_CAPABILITY: (i32, i32) = (6, 1);
const TENSOR_CORE_CAPABILITY: (i32, i32) = (8, 0);

/// A kernel, by its name in the PTX.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Function(pub(super) &'static str);

impl Function {
    pub(super) const PACK_ROWS: Self = Self("pack_rows");
    pub(super) const GEMV_I8_2_ROWS: Self = Self("gemv_i8_2_rows");
    pub(super) const GEMV_I8_8_ROWS: Self = Self("gemv_i8_8_rows");
    pub(super) const GEMM_I8_SMALL_TILE: Self = Self("gemm_i8_small_tile");
    pub(super) const GEMM_I8_LARGE_TILE: Self = Self("gemm_i8_large_tile");
    pub(super) const LINEAR_I8_SMALL_TILE: Self = Self("linear_i8_small_tile");
    pub(super) const LINEAR_I8_LARGE_TILE: Self = Self("linear_i8_large_tile");
    pub(super) const GROUPED_GEMV_1_ROW: Self = Self("grouped_gemv_1_row");
    pub(super) const GROUPED_GEMV_4_ROWS: Self = Self("grouped_gemv_4_rows");
    pub(super) const GROUPED_TILE: Self = Self("grouped_tile");
    pub(super) const GEMM_F32_TILE: Self = Self("gemm_f32_tile");
    pub(super) const GEMM_F32_CHUNKS: Self = Self("gemm_f32_chunks");
    pub(super) const GEMM_F32_ADD_CHUNKS: Self = Self("gemm_f32_add_chunks");
    pub(super) const SOFTMAX_SHORT: Self = Self("softmax_short");
    pub(super) const SOFTMAX_LONG: [Self; 3] =
        [Self("softmax_long_max"), Self("softmax_long_sum"), Self("softmax_long_scale")];
    pub(super) const EMBED: Self = Self("embed");
    pub(super) const RMS_NORM: Self = Self("rms_norm");
    pub(super) const EMBED_GROUPED: Self = Self("embed_grouped");
    pub(super) const QUANTIZE: Self = Self("quantize");
    pub(super) const ADD_NORM: Self = Self("add_norm");
    pub(super) const SELECT_ROWS: Self = Self("select_rows");
    pub(super) const ROPE: Self = Self("rope");
    pub(super) const ATTEND: Self = Self("attend");
    pub(super) const ATTEND_SPLIT_TOPS: Self = Self("attend_split_tops");
    pub(super) const ATTEND_SPLIT_SUMS: Self = Self("attend_split_sums");
    pub(super) const ATTEND_SPLIT_MEAN: Self = Self("attend_split_mean");

    /// The name to ask the driver for.
    pub fn name(self) -> &'static str {
        self.0
    }
}

/// The PTX of one source file.
#[derive(Clone, Copy, Debug)]
pub struct Module(&'static str);

impl Module {
    /// The text to load.
    pub fn ptx(self) -> &'static str {
        self.0
    }

    /// The kernels that it defines.
    pub fn functions(self) -> impl Iterator<Item = Function> {
        self.0.lines().filter_map(|line| line.strip_prefix(".visible .entry ")?.strip_suffix('(')).map(Function)
    }
}

/// What a device of this compute capability loads. Every device gets kernels of the same names.
pub fn modules(compute_capability: (i32, i32)) -> [Module; 8] {
    let (tiles, grouped) = if compute_capability >= TENSOR_CORE_CAPABILITY {
        (include_str!("ptx/gemm_i8.sm_80.ptx"), include_str!("ptx/grouped.sm_80.ptx"))
    } else {
        (include_str!("ptx/gemm_i8.sm_61.ptx"), include_str!("ptx/grouped.sm_61.ptx"))
    };
    [
        include_str!("ptx/pack.sm_61.ptx"),
        include_str!("ptx/gemv_i8.sm_61.ptx"),
        tiles,
        grouped,
        include_str!("ptx/gemm_f32.sm_61.ptx"),
        include_str!("ptx/softmax.sm_61.ptx"),
        include_str!("ptx/stages.sm_61.ptx"),
        include_str!("ptx/attention.sm_61.ptx"),
    ]
    .map(Module)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::fs;

    use sha2::{Digest, Sha256};

    use super::*;
    use crate::conformance::{self, DecodeStep, Input};
    use crate::cuda::{Launch, ModelLayout, RowBuffers, RowMap, StepShape};
    use crate::{GemmShape, TensorPlan, TensorWork};

    fn every_module() -> impl Iterator<Item = Module> {
        [MIN_COMPUTE_CAPABILITY, TENSOR_CORE_CAPABILITY].into_iter().flat_map(modules)
    }

    fn tensor_launches(plan: &TensorPlan<'_>) -> Vec<Launch> {
        let (map, rows) = match plan.work() {
            TensorWork::GemmI8 { shape: GemmShape { m, k, n, .. }, .. } => (RowMap::GemmI8 { k, n }, m),
            TensorWork::GemmF32 { shape: GemmShape { m, k, n, .. }, .. } => (RowMap::GemmF32 { k, n }, m),
            TensorWork::Softmax { x, cols } => (RowMap::Softmax { cols }, x.len() / cols),
        };
        map.launches(rows, RowBuffers::default())
    }

    /// The launches of the cases whose bytes admission compares.
    fn corpus_launches() -> Vec<Launch> {
        let launches = |input| match input {
            Input::Gemm(a, b) => tensor_launches(&TensorPlan::gemm(a.build().unwrap(), b.build().unwrap()).unwrap()),
            Input::Softmax(x) => tensor_launches(&TensorPlan::softmax(x.build().unwrap()).unwrap()),
            Input::Decode(case) => {
                let plan = case.plan().unwrap();
                let step = |step: &DecodeStep| match step {
                    DecodeStep::Run(runs) => {
                        StepShape::of(plan.shape(), &case.rows(runs)).launches(&plan, &ModelLayout::new(&plan, 0))
                    }
                    DecodeStep::Copy(..) => Vec::new(),
                };
                case.steps.iter().flat_map(step).collect()
            }
        };
        let cases = conformance::cases().into_iter().filter(|case| case.refusal.is_none());
        cases.flat_map(|case| launches(case.input)).collect()
    }

    #[test]
    fn the_ptx_was_built_from_the_current_source() {
        let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/cuda/source")).unwrap();
        let mut files: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
        files.sort();
        let digests: Vec<u8> = files.iter().flat_map(|file| Sha256::digest(fs::read(file).unwrap())).collect();
        let expected = format!("// Source SHA-256: {}", hex::encode(Sha256::digest(digests)));
        for module in every_module() {
            assert_eq!(module.ptx().lines().nth(1), Some(&*expected), "the PTX is stale; run tools/build_ptx.py");
            assert!(module.ptx().contains("\n.version 8.4\n"), "MIN_DRIVER_VERSION stands for PTX 8.4");
        }
    }

    #[test]
    fn the_corpus_reaches_every_kernel() {
        let reached: HashSet<_> = corpus_launches().iter().map(|launch| launch.function).collect();
        for capability in [MIN_COMPUTE_CAPABILITY, TENSOR_CORE_CAPABILITY] {
            assert_eq!(reached, modules(capability).into_iter().flat_map(Module::functions).collect());
        }
    }

    #[test]
    fn arguments_have_the_size_that_kernels_declare() {
        let sizes: HashSet<_> =
            corpus_launches().iter().map(|launch| (launch.function, size_of_val(&launch.argument[..]))).collect();
        for (Function(name), size_bytes) in sizes {
            let declaration = format!(".entry {name}(\n\t.param .align 8 .b8 {name}_param_0[{size_bytes}]\n)");
            assert!(every_module().any(|module| module.ptx().contains(&declaration)), "no {declaration}");
        }
    }

    /// The simulator computes these as the reference does, but a GPU would not.
    #[test]
    fn no_float_instruction_is_approximate_flushed_or_open_to_fusing() {
        let lines = every_module().flat_map(|module| module.ptx().lines());
        let opcodes: HashSet<_> = lines.flat_map(str::split_whitespace).collect();
        assert!(opcodes.contains("fma.rn.f32"));
        for opcode in opcodes {
            let unrounded = ["add.f32", "sub.f32", "mul.f32", "mad.f32", "div.full.f32"].contains(&opcode);
            assert!(!unrounded && !opcode.contains(".ftz") && !opcode.contains(".approx"), "{opcode}");
        }
    }

    #[test]
    fn tensor_cores_are_used_from_compute_capability_8() {
        let has = |capability, opcode| modules(capability).iter().any(|module| module.ptx().contains(opcode));
        for opcode in ["mma.sync", "ldmatrix", "cp.async"] {
            assert!(!has((7, 5), opcode) && has((8, 0), opcode) && has((12, 0), opcode), "{opcode}");
        }
    }
}
