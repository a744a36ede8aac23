//! Loading, converting and sampling, on small checkpoints made here and on SmolLM2.

mod checkpoint;
mod conversion;
mod families;
mod float_model;
mod hub;
mod mock_hub;
mod smollm2;
mod text;
