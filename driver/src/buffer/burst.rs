//! The check that a burst can go to the rings unchanged.

#![allow(unsafe_code)]

use lanai_protocol::ethernet::MIN_FRAME;

use super::packet::Packet;
use super::pool::DmaRange;

/// The conditions for a *plain* packet: it has no offload, needs no padding, fits the MTU and is mapped for the NIC.
pub(crate) struct PlainLimits {
    dma_range: DmaRange,
    max_frame_len: usize,
    /// For each 32-bit lane of a [`Packet`], the maximum and its distance from the minimum. `None` without AVX2, or if
    /// the addresses in `dma_range` differ in their high halves.
    #[cfg(target_arch = "x86_64")]
    lanes: Option<[[u32; 8]; 2]>,
}

impl PlainLimits {
    pub(crate) fn new(dma_range: DmaRange, max_frame_len: usize) -> PlainLimits {
        PlainLimits {
            dma_range,
            max_frame_len,
            #[cfg(target_arch = "x86_64")]
            lanes: avx2::build_lane_limits(dma_range, max_frame_len),
        }
    }

    #[inline]
    pub(crate) fn accepts(&self, packet: &Packet) -> bool {
        (MIN_FRAME..=self.max_frame_len).contains(&packet.len())
            && packet.has_no_offload()
            && self.dma_range.contains(packet.buffer())
    }

    /// Returns the total length of `packets`, at most 65,536 of them, if all are plain.
    #[inline]
    pub(crate) fn measure_burst(&self, packets: &[Packet]) -> Option<u64> {
        #[cfg(target_arch = "x86_64")]
        if let Some(lanes) = &self.lanes {
            // SAFETY: `lanes` exists only if the processor has AVX2.
            return unsafe { avx2::measure_burst(lanes, packets) };
        }
        packets.iter().map(|packet| self.accepts(packet).then_some(packet.len() as u64)).sum()
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::*;

    const LEN_LANE: usize = 5;

    pub(super) fn build_lane_limits(dma_range: DmaRange, max_frame_len: usize) -> Option<[[u32; 8]; 2]> {
        const ANY: u32 = u32::MAX;
        let (first, last) = dma_range.virtual_addresses().into_inner();
        let (high, max_len) = ((last >> 32) as u32, max_frame_len as u32);
        // The lanes are the start, the lease, the capacity, the length and the metadata.
        let minima = [first as u32, high, 0, 0, 0, MIN_FRAME as u32, 0, 0];
        let maxima = [last as u32, high, ANY, ANY, ANY, max_len, Packet::MAX_METADATA_WITHOUT_OFFLOAD, ANY];
        (is_x86_feature_detected!("avx2") && first >> 32 == last >> 32)
            .then(|| [maxima, std::array::from_fn(|lane| maxima[lane] - minima[lane])])
    }

    #[target_feature(enable = "avx2")]
    pub(super) fn measure_burst(lanes: &[[u32; 8]; 2], packets: &[Packet]) -> Option<u64> {
        // SAFETY: each array is 32 bytes.
        let (maxima, ranges) = unsafe {
            (_mm256_loadu_si256(lanes[0].as_ptr().cast()), _mm256_loadu_si256(lanes[1].as_ptr().cast()))
        };
        let (mut max_distances, mut distance_sums) = (ranges, _mm256_setzero_si256());
        for packet in packets {
            // SAFETY: a `Packet` is 32 bytes of integers.
            let distances =
                _mm256_sub_epi32(maxima, unsafe { _mm256_loadu_si256(std::ptr::from_ref(packet).cast()) });
            max_distances = _mm256_max_epu32(max_distances, distances);
            distance_sums = _mm256_add_epi32(distance_sums, distances);
        }
        let distance_sum = _mm256_extract_epi32::<{ LEN_LANE as i32 }>(distance_sums) as u32;
        (_mm256_movemask_epi8(_mm256_cmpeq_epi32(max_distances, ranges)) == -1)
            .then(|| packets.len() as u64 * u64::from(lanes[0][LEN_LANE]) - u64::from(distance_sum))
    }
}
