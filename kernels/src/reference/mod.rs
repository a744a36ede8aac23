//! The definition of every result: scalar code, written to be read.

mod attention;
mod decoder;
mod gemm;
pub mod softmax;
mod stages;

pub use attention::{PackedHead, attend};
pub use decoder::Decoder;
pub use gemm::{F32_CHUNK, gemm_f32, gemm_i8};
pub use softmax::softmax;
