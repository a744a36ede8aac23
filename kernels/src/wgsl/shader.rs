//! The shaders, each joined from a few files.
//!
//! A kernel is a function `run(item, lane)`. The lanes of a team share one item, and combine their
//! results through `team_sum` and `team_max`. The same text serves a team of one invocation and a
//! team of one workgroup; only the file with the entry point differs.

use serde::Serialize;

use super::Semantics;

/// The invocations in a workgroup whose teams are single invocations.
const SPAN: usize = 64;

/// A way of spreading the kernels over a device. Both give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum KernelSet {
    /// No barrier and no workgroup memory, which are slow on a software adapter.
    Invocation,
    /// Workgroup tiles and reductions, for a real GPU.
    Workgroup,
}

impl KernelSet {
    /// Every set.
    pub const ALL: [Self; 2] = [Self::Invocation, Self::Workgroup];

    /// What settings call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Invocation => "invocation",
            Self::Workgroup => "workgroup",
        }
    }
}

/// One pipeline. Its entry point is `main`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each is described at the top of its last file")]
pub enum Shader {
    Semantics,
    GemmI8Vector,
    GemmI8Tile,
    GemmF32,
    SoftmaxMax,
    SoftmaxExp,
    SoftmaxSum,
    SoftmaxScale,
    Embed,
    Select,
    Norm,
    Quantize,
    AddNorm,
    LinearVector,
    LinearTile,
    LinearGrouped,
    Rope,
    AttendScore,
    AttendWeigh,
    AttendMix,
}

macro_rules! files {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("shaders/", $name, ".wgsl")), "\n"),+)
    };
}

impl Shader {
    /// Every shader of a set.
    pub const ALL: [Self; 20] = [
        Self::Semantics,
        Self::GemmI8Vector,
        Self::GemmI8Tile,
        Self::GemmF32,
        Self::SoftmaxMax,
        Self::SoftmaxExp,
        Self::SoftmaxSum,
        Self::SoftmaxScale,
        Self::Embed,
        Self::Select,
        Self::Norm,
        Self::Quantize,
        Self::AddNorm,
        Self::LinearVector,
        Self::LinearTile,
        Self::LinearGrouped,
        Self::Rope,
        Self::AttendScore,
        Self::AttendWeigh,
        Self::AttendMix,
    ];

    /// The whole WGSL module.
    pub fn source(self, set: KernelSet) -> String {
        let entry = match self.team_side(set) {
            Some(side) => format!("const SIDE = {side}u;\n{}", files!("spread_workgroup")),
            None => format!("const SPAN = {SPAN}u;\n{}", files!("spread_invocation")),
        };
        let tile = match set {
            KernelSet::Invocation => files!("product_tile", "product_register_tile"),
            KernelSet::Workgroup => files!("product_tile", "product_workgroup_tile"),
        };
        let body: &[&str] = match self {
            Self::Semantics => &[&Semantics::committed().evaluate_source(), files!("semantics")],
            Self::GemmI8Vector => &[files!("product", "product_vector", "gemm_i8")],
            Self::GemmI8Tile => &[files!("product"), tile, files!("gemm_i8")],
            Self::GemmF32 => &[files!("fma", "gemm_f32")],
            Self::SoftmaxMax => &[files!("softmax", "softmax_max")],
            Self::SoftmaxExp => &[files!("fma", "softmax", "softmax_exp")],
            Self::SoftmaxSum => &[files!("fma", "softmax", "softmax_sum")],
            Self::SoftmaxScale => &[files!("fma", "softmax", "softmax_scale")],
            Self::Embed => &[files!("weights", "embed")],
            Self::Select => &[files!("select")],
            Self::Norm => &[files!("row", "activation", "unit", "norm")],
            Self::Quantize => &[files!("row", "activation", "quantize")],
            Self::AddNorm => &[files!("row", "unit", "add_norm")],
            Self::LinearVector => &[files!("tables", "product", "product_vector", "linear", "linear_i8")],
            Self::LinearTile => &[files!("tables", "product"), tile, files!("linear", "linear_i8")],
            Self::LinearGrouped => &[files!("tables", "product", "weights", "linear", "linear_grouped")],
            Self::Rope => &[files!("tables", "heads", "unit", "head_stage", "rope")],
            Self::AttendScore => &[files!("heads", "attend", "attend_score")],
            Self::AttendWeigh => &[files!("tables", "attend", "attend_weigh")],
            Self::AttendMix => &[files!("heads", "attend", "attend_mix")],
        };
        format!("requires packed_4x8_integer_dot_product;\n\n{entry}{}{}", files!("fixed"), body.concat())
    }

    /// The workgroups that cover a grid of items.
    pub(super) fn workgroups(self, set: KernelSet, [across, down]: [usize; 2]) -> usize {
        down * if self.team_side(set).is_some() { across } else { across.div_ceil(SPAN) }
    }

    /// The square root of a team's lanes, if the team is a workgroup.
    fn team_side(self, set: KernelSet) -> Option<usize> {
        let side = match self {
            Self::GemmI8Tile | Self::LinearTile | Self::Norm | Self::Quantize | Self::AddNorm => Some(16),
            Self::GemmI8Vector | Self::LinearVector | Self::SoftmaxMax | Self::SoftmaxSum => Some(8),
            Self::LinearGrouped | Self::Rope | Self::AttendWeigh | Self::AttendMix => Some(8),
            // These have nothing to reduce.
            Self::Semantics | Self::GemmF32 | Self::SoftmaxExp | Self::SoftmaxScale => None,
            Self::Embed | Self::Select | Self::AttendScore => None,
        };
        match set {
            KernelSet::Workgroup => side,
            KernelSet::Invocation => None,
        }
    }
}
