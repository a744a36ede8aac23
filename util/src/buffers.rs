//! Large buffers that cost few page faults. Faulting in the result of a softmax takes ten times as long as computing it.

use std::sync::Mutex;

use bytemuck::Pod;
use bytemuck::allocation::{try_cast_vec, zeroed_vec};

/// The allocator reuses smaller blocks itself.
const MIN_BYTES: usize = 2 << 20;
const MAX_SPARE_BYTES: usize = 64 << 20;

/// The oldest is first.
static SPARE: Mutex<Vec<Vec<u32>>> = Mutex::new(Vec::new());

/// `len` values that may be left over from another use, so every one must be written before it is read.
pub fn take<T: Pod>(len: usize) -> Vec<T> {
    take_leaving(len, 0)
}

/// As [`take`], for an operand. It may stay in a cache, so it leaves the last such buffer to its job's result.
pub fn take_for_operand<T: Pod>(len: usize) -> Vec<T> {
    take_leaving(len, 1)
}

fn take_leaving<T: Pod>(len: usize, left: usize) -> Vec<T> {
    if size_of::<T>() == size_of::<u32>() && len * size_of::<T>() >= MIN_BYTES {
        let mut spare = SPARE.lock().unwrap();
        let fits = |index: &usize| (len..len + len / 8).contains(&spare[*index].capacity());
        if let Some(index) = (0..spare.len()).rev().filter(fits).nth(left)
            && let Ok(mut buffer) = try_cast_vec(spare.remove(index))
        {
            buffer.resize(len, T::zeroed());
            return buffer;
        }
    }
    let mut buffer = zeroed_vec(len);
    ask_for_huge_pages(bytemuck::cast_slice_mut(&mut buffer));
    buffer
}

/// Keeps a large buffer of 32-bit values for the next [`take`], within a budget.
pub fn give_back<T: Pod>(buffer: Vec<T>) {
    let Ok(buffer) = try_cast_vec::<T, u32>(buffer) else { return };
    if !(MIN_BYTES..=MAX_SPARE_BYTES).contains(&size_of_val(&buffer[..])) {
        return;
    }
    let mut spare = SPARE.lock().unwrap();
    spare.push(buffer);
    while spare.iter().map(Vec::capacity).sum::<usize>() * size_of::<u32>() > MAX_SPARE_BYTES {
        spare.remove(0);
    }
}

/// Frees the buffers that are kept.
pub fn release() {
    SPARE.lock().unwrap().clear();
}

fn ask_for_huge_pages(bytes: &mut [u8]) {
    let skipped = bytes.as_ptr().align_offset(MIN_BYTES).min(bytes.len());
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    let pages = bytes[skipped..].as_chunks_mut::<MIN_BYTES>().0.as_flattened_mut();
    #[cfg(target_os = "linux")]
    if !pages.is_empty() {
        // SAFETY: the range is whole pages of our own allocation, and this advice changes no content.
        // A kernel without huge pages declines it.
        let _ =
            unsafe { rustix::mm::madvise(pages.as_mut_ptr().cast(), pages.len(), rustix::mm::Advice::LinuxHugepage) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_reused_at_about_its_size_and_within_the_budget() {
        let len = MIN_BYTES;
        give_back(vec![1.0f32; len]);
        assert_eq!(take::<i32>(len / 2), vec![0; len / 2]);
        assert_eq!(take::<i8>(len), vec![0; len]);
        assert_eq!(take_for_operand::<u32>(len), vec![0; len]);
        assert_eq!(take::<u32>(len - 5), vec![1.0f32.to_bits(); len - 5]);

        for _ in 0..20 {
            give_back(vec![0u32; len]);
        }
        assert_eq!(SPARE.lock().unwrap().len() * len * size_of::<u32>(), MAX_SPARE_BYTES);
        release();
        assert!(SPARE.lock().unwrap().is_empty());
    }
}
