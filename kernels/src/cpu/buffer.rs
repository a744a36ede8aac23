//! Memory for packed weights. Huge pages spare a product that streams them most of its TLB misses.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::MmapMut;

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A zeroed slice. A large one is its own mapping, which also goes back to the system when dropped.
pub(super) enum Buffer<T> {
    Heap(Vec<T>),
    Mapped { map: MmapMut, bytes: std::ops::Range<usize> },
}

impl<T: Pod> Buffer<T> {
    pub(super) fn zeroed(len: usize) -> Self {
        let size_bytes = len * size_of::<T>();
        // The spare page lets the slice start on a page's boundary. What is never touched costs nothing.
        if size_bytes >= HUGE_PAGE_BYTES
            && let Ok(map) = MmapMut::map_anon(size_bytes + HUGE_PAGE_BYTES)
        {
            let start = map.as_ptr().align_offset(HUGE_PAGE_BYTES);
            // It is only advice, which a kernel without huge pages declines. A last part would take a whole one.
            #[cfg(target_os = "linux")]
            let _ = map.advise_range(memmap2::Advice::HugePage, start, size_bytes - size_bytes % HUGE_PAGE_BYTES);
            return Self::Mapped { map, bytes: start..start + size_bytes };
        }
        Self::Heap(vec![T::zeroed(); len])
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Heap(values) => values,
            Self::Mapped { map, bytes } => bytemuck::cast_slice(&map[bytes.clone()]),
        }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Heap(values) => values,
            Self::Mapped { map, bytes } => bytemuck::cast_slice_mut(&mut map[bytes.clone()]),
        }
    }
}
