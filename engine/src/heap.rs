//! Gives free memory back to the system.

/// Conversion, shader compilers and calibration leave tens of megabytes free inside the heap.
pub(crate) fn trim() {
    // SAFETY: `malloc_trim` takes no pointer, and may be called at any time.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0)
    };
}
