//! The arithmetic of joulemux, defined to the bit, and its kernels for each fabric.
