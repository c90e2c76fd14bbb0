//! The sizes of packet buffers, and their layout in memory.

use lanai_hal::PAGE_SIZE;

/// The bytes before the start of a new buffer.
pub(super) const HEADROOM: usize = 128;

/// The buffer sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SizeClass {
    Small,
    Standard,
    Jumbo,
    /// For packets with segmentation offload.
    Tso,
}

impl SizeClass {
    pub(crate) const ALL: [SizeClass; 4] =
        [SizeClass::Small, SizeClass::Standard, SizeClass::Jumbo, SizeClass::Tso];

    /// Returns the size of a new buffer, without its headroom.
    #[inline]
    pub(crate) const fn capacity(self) -> usize {
        const CAPACITIES: &[usize] = &[128, 1536, 3 * PAGE_SIZE - HEADROOM, 17 * PAGE_SIZE - HEADROOM];
        CAPACITIES[self as usize]
    }

    pub(super) const fn stride(self) -> usize {
        if matches!(self, SizeClass::Standard) { 2048 } else { HEADROOM + self.capacity() }
    }

    /// Returns the offset of the first buffer. Large buffers start on a page, with their headroom before it.
    const fn first_offset(self) -> usize {
        if self.is_shuffled() { HEADROOM } else { PAGE_SIZE }
    }

    const fn is_shuffled(self) -> bool {
        matches!(self, SizeClass::Small | SizeClass::Standard)
    }

    /// Returns the offset of each buffer in a group, in allocation order. A buffer crosses a 2 KiB boundary only if it
    /// starts on a page.
    const fn buffer_offsets(self) -> [u32; GROUP_SIZE] {
        let (mut offsets, mut index) = ([0; GROUP_SIZE], 0);
        while index < GROUP_SIZE {
            // Triangular numbers give a permutation without a constant stride. In address order, the hardware
            // prefetcher loads buffers that the other core is still writing, which halves the frame rate.
            let position = if self.is_shuffled() { index * (index + 1) / 2 * 37 % GROUP_SIZE } else { index };
            // Standard buffers are shorter than their stride, which allows them to start in different cache sets.
            let cache_color =
                if matches!(self, SizeClass::Standard) { position / 2 % 7 * CACHE_LINE_SIZE } else { 0 };
            offsets[index] = (self.first_offset() + position * self.stride() + cache_color) as u32;
            index += 1;
        }
        offsets
    }

    /// Returns the number of bytes that `count` buffers occupy. A NIC that is told a buffer size in whole KiB finds that
    /// much memory mapped.
    pub(super) const fn memory_len(self, count: usize) -> usize {
        PAGE_SIZE
            + self.stride() * if self.is_shuffled() { count.next_multiple_of(GROUP_SIZE) } else { count }
    }
}

pub(super) const CACHE_LINE_SIZE: usize = 64;
/// The number of buffers that are permuted together.
pub(super) const GROUP_SIZE: usize = 256;
pub(super) static BUFFER_OFFSETS: [[u32; GROUP_SIZE]; 4] = [
    SizeClass::Small.buffer_offsets(),
    SizeClass::Standard.buffer_offsets(),
    SizeClass::Jumbo.buffer_offsets(),
    SizeClass::Tso.buffer_offsets(),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_of_group_do_not_overlap_or_exceed_its_memory() {
        for size_class in SizeClass::ALL {
            let mut offsets = size_class.buffer_offsets().map(|offset| offset as usize);
            offsets.sort_unstable();
            assert!(
                offsets.windows(2).all(|pair| pair[0] + size_class.capacity() + HEADROOM <= pair[1]),
                "{size_class:?}"
            );
            assert!(offsets[GROUP_SIZE - 1] + size_class.capacity() <= size_class.memory_len(GROUP_SIZE));
        }
    }
}
