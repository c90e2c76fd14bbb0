//! The receive ring's loops for four descriptors at a time, with AVX2. They depend on the layouts of [`Packet`] and
//! [`NewBuffer`].

#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::MaybeUninit;
use std::sync::atomic::{Ordering, fence};

use lanai_protocol::intel::descriptor::{DONE, rx};
use zerocopy::{Immutable, IntoBytes};

use super::queue::Slot;
use crate::buffer::fifo::Fifo;
use crate::buffer::packet::Packet;
use crate::buffer::pool::{DmaRange, FreeRun, NewBuffer, SizeClass};

/// The number of descriptors that one iteration handles.
pub(super) const GROUP_LEN: usize = 4;

/// The constants of one receive ring. A value proves that the processor has AVX2.
pub(super) struct VectorLoops {
    /// For each 16-bit lane of a write-back, the largest value in a good frame.
    maxima: [u16; 8],
    capacity: u32,
}

impl VectorLoops {
    pub(super) fn new(size_class: SizeClass, max_frame_len: usize) -> Option<VectorLoops> {
        // On both chips, the three highest bits of the status are the errors.
        let (any, max_len) = (u16::MAX, max_frame_len.min(size_class.capacity()) as u16);
        let maxima = [any, any, any, any, any, any >> 3, max_len, any];
        is_x86_feature_detected!("avx2")
            .then_some(VectorLoops { maxima, capacity: size_class.capacity() as u32 })
    }

    /// Allocates the buffers of `run`, writes them to `slots` and appends them to `posted`, in whole groups.
    #[inline]
    pub(super) fn post_buffers(
        &self,
        run: FreeRun<'_>,
        dma_range: DmaRange,
        slots: &[Slot],
        posted: &mut Fifo<NewBuffer>,
    ) {
        // SAFETY: the processor has AVX2, and `post_groups` returns the number of targets that it has initialized.
        unsafe { posted.fill_run(|targets| post_groups(run, dma_range, slots, targets)) }
    }

    /// Moves buffers from `posted` to `packets` while their `slots` have complete frames without errors, and returns
    /// their number. It leaves a last partial group of `slots`. The buffers must be of this ring's size class.
    #[inline]
    pub(super) fn receive_frames(
        &self,
        slots: &[Slot],
        posted: &mut Fifo<NewBuffer>,
        packets: &mut Vec<Packet>,
    ) -> usize {
        // SAFETY: the processor has AVX2, and `receive_groups` returns the number of buffers that it has moved.
        unsafe {
            posted.move_run(slots.len(), packets, |buffers, targets| {
                self.receive_groups(slots, buffers, targets)
            })
        }
    }

    #[target_feature(enable = "avx2")]
    fn receive_groups(
        &self,
        slots: &[Slot],
        buffers: &[NewBuffer],
        targets: &mut [MaybeUninit<Packet>],
    ) -> usize {
        const ZERO: u8 = 0x80;
        /// Moves the length, the status, the RSS type and the hash to their offsets in the second half of a packet.
        const SHUFFLE: [u8; 16] = [ZERO, ZERO, ZERO, ZERO, 12, 13, ZERO, ZERO, 8, 0, ZERO, ZERO, 4, 5, 6, 7];
        let shuffle = _mm256_broadcastsi128_si256(load_vector(&SHUFFLE));
        let maxima = _mm256_broadcastsi128_si256(load_vector(&self.maxima));
        let complete = _mm256_broadcastsi128_si256(load_vector(&[0, 0, DONE | rx::END_OF_PACKET, 0]));
        let capacity = _mm256_broadcastsi128_si256(load_vector(&[self.capacity, 0, 0, 0]));
        let find_faults =
            |pair| _mm256_or_si256(_mm256_subs_epu16(pair, maxima), _mm256_andnot_si256(pair, complete));

        let mut count = 0;
        let groups = slots.as_chunks::<GROUP_LEN>().0.iter().zip(buffers.as_chunks::<GROUP_LEN>().0);
        for ((slots, buffers), targets) in groups.zip(targets.as_chunks_mut::<GROUP_LEN>().0) {
            let mut convert_pair = |index| {
                // SAFETY: each access is to two elements of a group. The result of a pair is used only if its
                // descriptors, each of which is read at once, have no fault. The length then fits the capacity.
                unsafe {
                    let pair = slots.as_ptr().add(index).cast::<UnalignedPair>().read_volatile().0;
                    let first_halves = _mm256_loadu_si256(buffers.as_ptr().add(index).cast());
                    let second_halves = _mm256_or_si256(_mm256_shuffle_epi8(pair, shuffle), capacity);
                    let target = targets.as_mut_ptr().add(index).cast::<__m256i>();
                    _mm256_storeu_si256(
                        target,
                        _mm256_permute2x128_si256::<0x20>(first_halves, second_halves),
                    );
                    _mm256_storeu_si256(
                        target.add(1),
                        _mm256_permute2x128_si256::<0x31>(first_halves, second_halves),
                    );
                    find_faults(pair)
                }
            };
            let faults = [convert_pair(0), convert_pair(2)];
            let all_faults = _mm256_or_si256(faults[0], faults[1]);
            if _mm256_testz_si256(all_faults, all_faults) == 0 {
                let find_good_bytes =
                    |faults| _mm256_movemask_epi8(_mm256_cmpeq_epi8(faults, _mm256_setzero_si256())) as u32;
                let good_bytes =
                    u64::from(find_good_bytes(faults[0])) | u64::from(find_good_bytes(faults[1])) << 32;
                count += good_bytes.trailing_ones() as usize / size_of::<Slot>();
                break;
            }
            count += GROUP_LEN;
        }
        fence(Ordering::Acquire);
        count
    }
}

#[inline(always)]
fn load_vector<T: IntoBytes + Immutable>(value: &T) -> __m128i {
    const { assert!(size_of::<T>() == size_of::<__m128i>()) };
    // SAFETY: `value` is 16 initialized bytes.
    unsafe { _mm_loadu_si128(std::ptr::from_ref(value).cast()) }
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct UnalignedPair(__m256i);

#[target_feature(enable = "avx2")]
fn post_groups(
    run: FreeRun<'_>,
    dma_range: DmaRange,
    slots: &[Slot],
    targets: &mut [MaybeUninit<NewBuffer>],
) -> usize {
    // The lanes hold buffers 0, 2, 1 and 3 of a group, so that unpacking them gives the ring's order.
    let mut leases =
        _mm256_add_epi64(_mm256_set1_epi64x(run.first_lease() as i64), _mm256_setr_epi64x(0, 2, 1, 3));
    let (base, zero) = (_mm256_set1_epi64x(run.base_address() as i64), _mm256_setzero_si256());
    let bus_offset = _mm256_set1_epi64x(dma_range.bus_offset() as i64);
    let (slots, targets) = (slots.as_chunks::<GROUP_LEN>().0, targets.as_chunks_mut::<GROUP_LEN>().0);
    let mut count = 0;
    for ((slots, targets), offsets) in slots.iter().zip(targets).zip(run.claim_groups::<GROUP_LEN>()) {
        let offsets = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_cvtepu32_epi64(load_vector(offsets)));
        let starts = _mm256_add_epi64(base, offsets);
        let addresses = _mm256_add_epi64(starts, bus_offset);
        // SAFETY: each group is 64 bytes. The slots are atomics that the NIC does not access until they are published.
        unsafe {
            let (slots, targets) =
                (slots.as_ptr().cast_mut().cast::<__m256i>(), targets.as_mut_ptr().cast::<__m256i>());
            _mm256_storeu_si256(slots, _mm256_unpacklo_epi64(addresses, zero));
            _mm256_storeu_si256(slots.add(1), _mm256_unpackhi_epi64(addresses, zero));
            _mm256_storeu_si256(targets, _mm256_unpacklo_epi64(starts, leases));
            _mm256_storeu_si256(targets.add(1), _mm256_unpackhi_epi64(starts, leases));
        }
        leases = _mm256_add_epi64(leases, _mm256_set1_epi64x(GROUP_LEN as i64));
        count += GROUP_LEN;
    }
    count
}
