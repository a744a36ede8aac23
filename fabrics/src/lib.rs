//! The devices that run joulemux kernels.
