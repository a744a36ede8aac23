//! Device buffers: counted, pooled within a bound, and returned when dropped.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use wgpu::BufferUsages;

use super::errors::ErrorState;
use crate::FabricError;

/// Room for the input, the output and the read-back of one slab.
pub(super) const MAX_IDLE_BYTES: u64 = 64 << 20;
const MAX_IDLE_BUFFERS: usize = 64;
const MIN_POOLED_BYTES: u64 = 4096;

/// What a buffer is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BufferPurpose {
    /// Weights and caches, which have their exact size and are never pooled.
    Resident,
    Scratch,
    ReadBack,
}

pub(super) struct BufferPool {
    device: wgpu::Device,
    errors: Arc<ErrorState>,
    capacity_bytes: u64,
    held_bytes: Cell<u64>,
    /// The longest idle comes first.
    idle: RefCell<VecDeque<wgpu::Buffer>>,
}

/// A buffer in use.
pub(super) struct DeviceBuffer {
    buffer: wgpu::Buffer,
    purpose: BufferPurpose,
    memory: Rc<BufferPool>,
}

impl BufferPool {
    pub(super) fn new(device: wgpu::Device, errors: Arc<ErrorState>, capacity_bytes: u64) -> Self {
        Self { device, errors, capacity_bytes, held_bytes: Cell::new(0), idle: RefCell::default() }
    }

    pub(super) fn held_bytes(&self) -> u64 {
        self.held_bytes.get()
    }

    pub(super) fn allocate(
        self: &Rc<Self>,
        purpose: BufferPurpose,
        size_bytes: usize,
    ) -> Result<DeviceBuffer, FabricError> {
        let size = if purpose == BufferPurpose::Resident { size_bytes as u64 } else { size_class(size_bytes as u64) };
        let usage = match purpose {
            BufferPurpose::Resident => BufferUsages::STORAGE | BufferUsages::COPY_SRC,
            BufferPurpose::Scratch => BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::UNIFORM,
            BufferPurpose::ReadBack => BufferUsages::MAP_READ,
        } | BufferUsages::COPY_DST;
        let buffer = match self.take_idle(size, usage) {
            Some(buffer) => buffer,
            None => match self.create(size, usage) {
                Err(FabricError::OutOfMemory(_)) => {
                    self.free_idle();
                    self.create(size, usage)?
                }
                created => created?,
            },
        };
        Ok(DeviceBuffer { buffer, purpose, memory: Rc::clone(self) })
    }

    /// Fails early if this much more is sure not to fit.
    pub(super) fn check_room(&self, size_bytes: u64) -> Result<(), FabricError> {
        if self.held_bytes().saturating_add(size_bytes) <= self.capacity_bytes {
            return Ok(());
        }
        Err(FabricError::OutOfMemory(format!(
            "{size_bytes} more bytes are needed, and {} of the {} that this adapter may use are taken",
            self.held_bytes(),
            self.capacity_bytes
        )))
    }

    pub(super) fn free_idle(&self) {
        for buffer in self.idle.take().iter() {
            self.forget(buffer);
        }
    }

    fn take_idle(&self, size: u64, usage: BufferUsages) -> Option<wgpu::Buffer> {
        let mut idle = self.idle.borrow_mut();
        let index = idle.iter().rposition(|buffer| (buffer.size(), buffer.usage()) == (size, usage))?;
        idle.remove(index)
    }

    fn create(&self, size: u64, usage: BufferUsages) -> Result<wgpu::Buffer, FabricError> {
        self.check_room(size)?;
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let buffer = self.device.create_buffer(&descriptor);
        self.errors.check()?;
        self.held_bytes.update(|held| held + size);
        Ok(buffer)
    }

    fn forget(&self, buffer: &wgpu::Buffer) {
        self.held_bytes.update(|held| held - buffer.size());
    }

    fn keep_idle(&self, buffer: wgpu::Buffer) {
        let mut idle = self.idle.borrow_mut();
        idle.push_back(buffer);
        while idle.len() > MAX_IDLE_BUFFERS || idle.iter().map(wgpu::Buffer::size).sum::<u64>() > MAX_IDLE_BYTES {
            self.forget(&idle.pop_front().expect("an empty pool is within its bounds"));
        }
    }
}

/// Four sizes to each doubling, so that similar jobs share buffers and little is wasted.
fn size_class(size_bytes: u64) -> u64 {
    let size = size_bytes.max(MIN_POOLED_BYTES);
    size.next_multiple_of(size.next_power_of_two() / 8)
}

impl Deref for DeviceBuffer {
    type Target = wgpu::Buffer;

    fn deref(&self) -> &wgpu::Buffer {
        &self.buffer
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        if self.purpose == BufferPurpose::Resident || self.buffer.size() > MAX_IDLE_BYTES {
            self.memory.forget(&self.buffer);
        } else {
            self.memory.keep_idle(self.buffer.clone());
        }
    }
}
