//! Moves bytes between the host and the device.
//!
//! Small transfers pass through pinned memory, where a copy is queued without a wait, and the
//! smallest are read or written there by the kernels themselves. No result is returned until the
//! stream has ended without an error, so a lost device yields no output.

use std::cell::Cell;
use std::ptr;
use std::rc::Rc;

use cudarc::driver::sys::CU_MEMHOSTALLOC_DEVICEMAP;
use joulemux_kernels::cuda::Address;

use super::context::Context;
use super::driver::call;
use crate::FabricError;

/// Up to this size, a kernel reaches across the bus sooner than a copy would start.
pub(super) const MAX_MAPPED_BYTES: usize = 64 << 10;
const PINNED_BYTES: usize = 4 << 20;
const ALIGNMENT_BYTES: usize = 256;

pub(super) struct Transfers {
    context: Rc<Context>,
    upload_buffer: PinnedBuffer,
    /// Queued work may still read this much of the upload buffer.
    staged_bytes: Cell<usize>,
    download_buffer: PinnedBuffer,
}

impl Transfers {
    pub(super) fn new(context: &Rc<Context>) -> Result<Self, FabricError> {
        let upload_buffer = PinnedBuffer::new(context)?;
        let download_buffer = PinnedBuffer::new(context)?;
        Ok(Self { context: Rc::clone(context), upload_buffer, staged_bytes: Cell::new(0), download_buffer })
    }

    /// Waits for all queued work.
    pub(super) fn finish(&self) -> Result<(), FabricError> {
        self.context.wait()?;
        self.staged_bytes.set(0);
        Ok(())
    }

    /// Queues a copy to the device.
    pub(super) fn upload(&self, to: Address, bytes: &[u8]) -> Result<(), FabricError> {
        let stream = self.context.enter()?;
        if bytes.len() > PINNED_BYTES {
            // SAFETY: the wait ends the copy while `bytes` is still borrowed.
            unsafe { call!(cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), stream)) }?;
            return self.finish();
        }
        let start = self.stage(bytes)?;
        // SAFETY: that part of the upload buffer is left alone until the stream has ended.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, self.upload_buffer.host.add(start).cast(), bytes.len(), stream)) }
    }

    /// Where kernels can read `bytes`, if they are queued before the next transfer.
    pub(super) fn map_input(&self, bytes: &[u8]) -> Result<Address, FabricError> {
        Ok(self.upload_buffer.device + self.stage(bytes)? as u64)
    }

    /// Where kernels can write a result for [`Self::read_mapped_output`].
    pub(super) fn mapped_output(&self) -> Address {
        self.download_buffer.device
    }

    /// Waits for all queued work, and gives what it wrote at [`Self::mapped_output`].
    pub(super) fn read_mapped_output(&self, bytes: &mut [u8]) -> Result<(), FabricError> {
        assert!(bytes.len() <= PINNED_BYTES);
        self.finish()?;
        // SAFETY: the download buffer is that long, and the device is idle.
        unsafe { ptr::copy_nonoverlapping(self.download_buffer.host, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// Waits for all queued work, and gives what it left on the device.
    pub(super) fn download(&self, from: Address, bytes: &mut [u8]) -> Result<(), FabricError> {
        let stream = self.context.enter()?;
        if bytes.len() <= PINNED_BYTES {
            // SAFETY: the download buffer is that long, and is read only after a wait.
            unsafe { call!(cuMemcpyDtoHAsync_v2(self.download_buffer.host.cast(), from, bytes.len(), stream)) }?;
            return self.read_mapped_output(bytes);
        }
        // A copy to pageable memory may spin until the kernels end, so sleep through those first.
        self.finish()?;
        // SAFETY: the wait ends the copy while `bytes` is still borrowed.
        unsafe { call!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), stream)) }?;
        self.finish()
    }

    /// Puts `bytes` in the upload buffer, and returns their offset.
    fn stage(&self, bytes: &[u8]) -> Result<usize, FabricError> {
        assert!(bytes.len() <= PINNED_BYTES);
        if self.staged_bytes.get() + bytes.len() > PINNED_BYTES {
            self.finish()?;
        }
        let start = self.staged_bytes.get();
        // SAFETY: the range is inside the upload buffer, and no queued work reads it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.upload_buffer.host.add(start), bytes.len()) };
        self.staged_bytes.set((start + bytes.len()).next_multiple_of(ALIGNMENT_BYTES));
        Ok(start)
    }
}

/// [`PINNED_BYTES`] of host memory that the device can address.
struct PinnedBuffer {
    context: Rc<Context>,
    host: *mut u8,
    device: Address,
}

impl PinnedBuffer {
    fn new(context: &Rc<Context>) -> Result<Self, FabricError> {
        context.enter()?;
        let mut host = ptr::null_mut();
        // SAFETY: the context is current, and `host` is valid for writing.
        unsafe { call!(cuMemHostAlloc(&mut host, PINNED_BYTES, CU_MEMHOSTALLOC_DEVICEMAP)) }?;
        let mut pinned = Self { context: Rc::clone(context), host: host.cast(), device: 0 };
        // SAFETY: `host` was allocated as mapped, and the address is valid for writing.
        unsafe { call!(cuMemHostGetDevicePointer_v2(&mut pinned.device, host, 0)) }?;
        Ok(pinned)
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and nothing borrows it.
        self.context.free_when_idle(|| unsafe { call!(cuMemFreeHost(self.host.cast())) });
    }
}
