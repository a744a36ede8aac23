//! Language models for joulemux: loading, conversion, text and sampling.
