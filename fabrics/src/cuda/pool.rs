//! Device memory. The driver's allocator is slow and stalls the device, so freed buffers are kept.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use joulemux_kernels::cuda::Address;

use super::context::Context;
use super::driver::call;
use crate::FabricError;

const MAX_IDLE_BYTES: usize = 256 << 20;
const MAX_IDLE_BLOCKS: usize = 256;
const MIN_BLOCK_BYTES: usize = 512;

#[derive(Clone, Copy)]
struct Allocation {
    address: Address,
    size_bytes: usize,
}

pub(super) struct Pool {
    context: Rc<Context>,
    /// The oldest is first.
    idle: RefCell<VecDeque<Allocation>>,
    held_bytes: Cell<u64>,
}

impl Pool {
    pub(super) fn new(context: &Rc<Context>) -> Self {
        Self { context: Rc::clone(context), idle: RefCell::default(), held_bytes: Cell::new(0) }
    }

    /// In use and idle together.
    pub(super) fn held_bytes(&self) -> u64 {
        self.held_bytes.get()
    }

    /// A buffer of any content, which comes back to the pool.
    pub(super) fn take(self: &Rc<Self>, size_bytes: usize) -> Result<Buffer, FabricError> {
        // Eight sizes for each power of two let similar jobs share blocks, and waste at most an eighth.
        let class_bytes = size_bytes.next_multiple_of((size_bytes.next_power_of_two() / 16).max(MIN_BLOCK_BYTES));
        if class_bytes > MAX_IDLE_BYTES {
            return self.take_exact(size_bytes);
        }
        let found = self.idle.borrow().iter().rposition(|block| block.size_bytes == class_bytes);
        let reused = found.and_then(|index| self.idle.borrow_mut().remove(index));
        let block = match reused {
            Some(block) => block,
            None => self.allocate(class_bytes)?,
        };
        Ok(Buffer { pool: Rc::clone(self), block, pooled: true })
    }

    /// A buffer of any content, which goes back to the driver.
    pub(super) fn take_exact(self: &Rc<Self>, size_bytes: usize) -> Result<Buffer, FabricError> {
        Ok(Buffer { pool: Rc::clone(self), block: self.allocate(size_bytes)?, pooled: false })
    }

    fn allocate(&self, size_bytes: usize) -> Result<Allocation, FabricError> {
        self.context.enter()?;
        let mut address = 0;
        // SAFETY: the context is current, and `address` is valid for writing.
        match unsafe { call!(cuMemAlloc_v2(&mut address, size_bytes)) } {
            Ok(()) => {
                self.held_bytes.set(self.held_bytes() + size_bytes as u64);
                Ok(Allocation { address, size_bytes })
            }
            Err(FabricError::OutOfMemory(_)) if !self.idle.borrow().is_empty() => {
                self.free_idle();
                self.allocate(size_bytes)
            }
            Err(FabricError::OutOfMemory(_)) => Err(FabricError::OutOfMemory(format!(
                "cannot allocate {size_bytes} bytes beside the {} in use",
                self.held_bytes()
            ))),
            Err(error) => Err(error),
        }
    }

    fn keep(&self, block: Allocation) {
        let mut idle = self.idle.borrow_mut();
        idle.push_back(block);
        while idle.len() > MAX_IDLE_BLOCKS || idle.iter().map(|block| block.size_bytes).sum::<usize>() > MAX_IDLE_BYTES
        {
            self.free(idle.pop_front().expect("an empty pool is within its bounds"));
        }
    }

    fn free_idle(&self) {
        for block in self.idle.take() {
            self.free(block);
        }
    }

    fn free(&self, block: Allocation) {
        // SAFETY: the block came from `allocate`, and neither a buffer nor the idle list has it now.
        self.context.free_when_idle(|| unsafe { call!(cuMemFree_v2(block.address)) });
        self.held_bytes.set(self.held_bytes() - block.size_bytes as u64);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.free_idle();
    }
}

/// Device memory that returns when dropped, so no error path can leak it.
pub(super) struct Buffer {
    pool: Rc<Pool>,
    block: Allocation,
    pooled: bool,
}

impl Buffer {
    pub(super) fn address(&self) -> Address {
        self.block.address
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.pooled { self.pool.keep(self.block) } else { self.pool.free(self.block) }
    }
}
