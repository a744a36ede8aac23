//! Packed, blocked kernels for the host's cores.
//!
//! Each kernel is written once over a vector of 16 lanes and compiled for every [`Isa`]. Work is
//! spread over the threads of the current rayon pool, in ways that cannot change a bit.

mod attention;
mod blocks;
mod buffer;
mod byte_dot;
mod bytes;
mod decoder;
mod epilogue;
mod gemm_f32;
mod gemm_i8;
mod grouped;
mod kv_cache;
mod linear;
mod pair_dot;
#[cfg(target_arch = "x86_64")]
mod quad_dot;
mod simd;
mod softmax;
mod stages;
#[cfg(target_arch = "x86_64")]
mod stages_avx2;

pub use decoder::Decoder;
pub use gemm_f32::PackedF32;
pub use gemm_i8::PackedI8;
pub use simd::Isa;
pub use softmax::softmax;
