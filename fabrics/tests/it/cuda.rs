//! What only the `cuda` fabric must do.
