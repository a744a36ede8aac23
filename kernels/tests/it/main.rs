//! The definition itself, against independent answers.

mod attention;
mod checks;
mod cpu_attention;
mod float_step;
