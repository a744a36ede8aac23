//! The definition of every result: scalar code, written to be read.

mod attention;
mod cache;
mod decoder;
mod gemm;
pub mod softmax;
mod stages;
mod v1;

pub use attention::{PackedHead, attend};
pub use decoder::Decoder;
pub use gemm::{F32_CHUNK, gemm_f32, gemm_i8};
pub use softmax::softmax;
