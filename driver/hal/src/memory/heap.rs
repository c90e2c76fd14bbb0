//! The release of heap memory to the kernel.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use rustix::mm::{Advice, madvise};

/// Returns the whole pages in `memory` to the kernel. glibc can keep a freed allocation resident indefinitely.
pub fn discard_pages<T>(memory: &mut [MaybeUninit<T>]) {
    let page_size = rustix::param::page_size();
    let start = memory.as_mut_ptr().cast::<u8>();
    let offset = start.addr().next_multiple_of(page_size) - start.addr();
    let len = size_of_val(memory).saturating_sub(offset) / page_size * page_size;
    if len > 0 {
        // SAFETY: the range is inside `memory`, which is borrowed exclusively and may hold any bytes. After a failure,
        // as for locked memory, the pages only stay resident.
        _ = unsafe { madvise(start.add(offset).cast(), len, Advice::LinuxDontNeed) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn discard_zeroes_only_whole_pages_inside_slice() {
        let page_size = rustix::param::page_size();
        let mut memory = vec![MaybeUninit::new(1u8); 5 * page_size];
        let page_start = memory.as_ptr().align_offset(page_size);
        discard_pages(&mut memory[page_start + 1..page_start + 4 * page_size - 1]);
        // SAFETY: each byte was initialized above, or is in a page that the kernel fills with zeros.
        let zero_offsets = (0..memory.len()).filter(|&offset| unsafe { memory[offset].assume_init() } == 0);
        assert!(zero_offsets.eq(page_start + page_size..page_start + 3 * page_size));
    }
}
