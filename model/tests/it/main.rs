//! Loading, converting and sampling, on small checkpoints made here and on SmolLM2.

mod checkpoint;
mod conversion;
mod float_model;
mod hub;
mod smollm2;
mod text;
