//! Gives free memory back to the system.

/// Conversion, shader compilers and calibration leave tens of megabytes free inside the heap.
///
/// `malloc_trim` cannot reach the end of another thread's heap. glibc gives that back when it passes a threshold,
/// which it raises up to 64 MiB for each heap as large blocks are freed, unless the threshold has been set.
pub(crate) fn trim() {
    joulemux_util::buffers::release();
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        /// A smaller block, such as the logits of a batch, is reused without faulting its pages in again.
        const OWN_MAPPING_BYTES: libc::c_int = 2 << 20;
        // SAFETY: these calls take no pointer, and glibc locks its heaps for them.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, OWN_MAPPING_BYTES);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * OWN_MAPPING_BYTES);
            libc::malloc_trim(0);
        }
    }
}
