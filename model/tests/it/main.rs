//! Loading, converting and sampling, on small checkpoints made here and on SmolLM2.

mod catalog;
mod chat;
mod checkpoint;
mod conversion;
mod damage;
mod families;
mod float_model;
mod gguf;
mod hub;
mod mock_hub;
mod side_files;
mod smollm2;
mod text;
mod transformers;
