//! What only the `webgpu` fabric must do.
