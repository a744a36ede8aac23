//! A device's context and its one stream.

use std::ptr;

use cudarc::driver::sys::{CUcontext, CUctx_flags, CUdevice, CUstream, CUstream_flags};

use super::driver::call;
use crate::FabricError;

/// Whatever is made in the context holds an `Rc` of this, so the context is released last.
pub(super) struct Context {
    device: CUdevice,
    context: CUcontext,
    stream: CUstream,
}

impl Context {
    pub(super) fn open(device: CUdevice) -> Result<Self, FabricError> {
        let mut context = ptr::null_mut();
        // SAFETY: `device` came from the driver, and `context` is valid for writing.
        unsafe {
            // The driver's default is to spin while it waits, which costs a core's power.
            call!(cuDevicePrimaryCtxSetFlags_v2(device, CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC as u32))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let mut opened = Self { device, context, stream: ptr::null_mut() };
        opened.enter()?;
        // SAFETY: the context is current, and the stream's handle is valid for writing.
        unsafe { call!(cuStreamCreate(&mut opened.stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(opened)
    }

    /// Makes the context current, since one thread may drive several devices, and gives its stream.
    pub(super) fn enter(&self) -> Result<CUstream, FabricError> {
        // SAFETY: `self` retains the context.
        unsafe { call!(cuCtxSetCurrent(self.context)) }?;
        Ok(self.stream)
    }

    /// Sleeps until all queued work has ended. It succeeds only if all of that work did.
    pub(super) fn wait(&self) -> Result<(), FabricError> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { call!(cuStreamSynchronize(self.enter()?)) }
    }

    /// Runs `free` once no queued work can still use what it frees. Errors are dropped: they come
    /// from a lost device, which the next call reports.
    pub(super) fn free_when_idle(&self, free: impl FnOnce() -> Result<(), FabricError>) {
        let _ = self.wait();
        let _ = free();
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.stream.is_null() {
            // SAFETY: the stream is ours, and nothing is left that could use it.
            self.free_when_idle(|| unsafe { call!(cuStreamDestroy_v2(self.stream)) });
        }
        // SAFETY: this matches the retain in `open`.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}
