//! The conversion of `VIP_DESCRIPTOR`s to the userlib's descriptors, and of completions to status words.

use std::sync::atomic::{AtomicU32, Ordering};

use lanai_userlib::vi::{Completion, Data, Operation};
use lanai_userlib::{Cause, Descriptor, Fault, MAX_SEGMENTS, MemoryHandle, RemoteAddr, Segment};

use crate::abi::{self, ControlSegment, ReturnCode};
use crate::call::{Result, reject_parameter};

// The bits of `Control`.
const OP_MASK: u16 = 0x3;
const OP_SEND: u16 = 0;
const OP_WRITE: u16 = 1;
const OP_READ: u16 = 2;
const IMMEDIATE: u16 = 0x4;
const FENCE: u16 = 0x8;
const RESERVED: u16 = 0xfff0;

// The bits of `Status`.
const DONE: u32 = 0x1;
const FORMAT_ERROR: u32 = 0x2;
const PROTECTION_ERROR: u32 = 0x4;
const LENGTH_ERROR: u32 = 0x8;
const FLUSHED: u32 = 0x20;
const TRANSPORT_ERROR: u32 = 0x40;
const RDMA_PROTECTION_ERROR: u32 = 0x80;
const REMOTE_DESCRIPTOR_ERROR: u32 = 0x100;
const KIND_SHIFT: u32 = 16;
const HAS_IMMEDIATE: u32 = 0x8_0000;

/// A `VIP_DESCRIPTOR *`.
pub(crate) type DescriptorPtr = *mut ControlSegment;

/// A descriptor that is entirely within registered memory.
pub(crate) struct PostedDescriptor<'a> {
    control: &'a ControlSegment,
    segments: &'a [abi::Segment],
    context: u64,
}

impl PostedDescriptor<'_> {
    /// Validates the descriptor's alignment and size, and clears its status.
    ///
    /// # Safety
    /// `region_len` bytes from `pointer` are writable, and the application does not access the descriptor until it
    /// completes.
    #[inline(always)]
    pub(crate) unsafe fn new(pointer: DescriptorPtr, region_len: usize) -> Result<Self> {
        let invalid_location = || reject_parameter("the descriptor is misaligned or extends past its region");
        let segment_space =
            region_len.checked_sub(size_of::<ControlSegment>()).filter(|_| pointer.is_aligned());
        let max_segment_count = segment_space.ok_or_else(invalid_location)? / size_of::<abi::Segment>();
        // SAFETY: the control segment is aligned and within `region_len`.
        let control = unsafe { &mut *pointer };
        let count = usize::from(control.segment_count);
        if count > max_segment_count {
            return Err(invalid_location());
        }
        control.status = 0;
        // SAFETY: the segments are aligned and within `region_len`.
        let segments = unsafe { std::slice::from_raw_parts(pointer.add(1).cast(), count) };
        Ok(PostedDescriptor { control, segments, context: pointer.expose_provenance() as u64 })
    }

    #[inline(always)]
    fn decode_operation(&self) -> Option<(Operation, &[abi::Segment])> {
        if self.control.control & RESERVED != 0 || self.control.reserved != 0 {
            return None;
        }
        let remote = |segment: &abi::Segment| RemoteAddr {
            address: segment.address,
            handle: MemoryHandle(segment.handle),
        };
        match (self.control.control & OP_MASK, self.segments) {
            (OP_SEND, local) => Some((Operation::Send, local)),
            (OP_WRITE, [target, local @ ..]) => Some((Operation::Write(remote(target)), local)),
            (OP_READ, [source, local @ ..]) => Some((Operation::Read(remote(source)), local)),
            _ => None,
        }
    }

    #[inline(always)]
    pub(crate) fn as_send(&self) -> Descriptor {
        let (operation, data) = match self.decode_operation() {
            Some((operation, local)) => (operation, convert_segments(local)),
            None => (Operation::Send, build_malformed_data()),
        };
        let has_flag = |flag| self.control.control & flag != 0;
        let immediate = has_flag(IMMEDIATE).then_some(self.control.immediate);
        Descriptor { operation, data, immediate, fence: has_flag(FENCE), context: self.context }
    }

    #[inline(always)]
    pub(crate) fn as_receive(&self) -> (Data, u64) {
        match self.decode_operation() {
            Some((Operation::Send, local)) => (convert_segments(local), self.context),
            _ => (build_malformed_data(), self.context),
        }
    }
}

#[inline(always)]
fn convert_segments(segments: &[abi::Segment]) -> Data {
    let convert = |segment: &abi::Segment| Segment {
        address: segment.address,
        handle: MemoryHandle(segment.handle),
        len: segment.length,
    };
    match segments {
        [] => Data::None,
        [segment] => Data::Segment(convert(segment)),
        _ => Data::Segments(segments.iter().map(convert).collect()),
    }
}

/// Returns data with too many segments, so that the descriptor completes with a format error. The userlib's types
/// cannot express the other format errors on both queues.
#[cold]
fn build_malformed_data() -> Data {
    Data::Segments(vec![Segment { address: 0, handle: MemoryHandle(0), len: 0 }; MAX_SEGMENTS + 1])
}

/// Writes `completion` to its descriptor. Returns the descriptor, and whether it completed without an error.
#[inline(always)]
pub(crate) fn complete_descriptor(completion: &Completion) -> (DescriptorPtr, Result) {
    let pointer: DescriptorPtr = std::ptr::with_exposed_provenance_mut(completion.context as usize);
    // SAFETY: every context is a descriptor that `PostedDescriptor::new` accepted, and each completes once.
    let control = unsafe { &mut *pointer };
    let mut status = DONE | (completion.kind as u32) << KIND_SHIFT;
    if let Some(immediate) = completion.immediate {
        control.immediate = immediate;
        status |= HAS_IMMEDIATE;
    }
    if let Err(fault) = completion.result {
        status |= select_error_bit(fault, completion.is_flushed);
    }
    control.length = completion.len;
    // SAFETY: the field is valid and aligned. It is written last, because another thread may poll it while a
    // notifier thread completes the descriptor.
    unsafe { AtomicU32::from_ptr(&raw mut control.status) }.store(status, Ordering::Release);
    (pointer, completion.result.map_err(|_| ReturnCode::DescriptorError))
}

#[cold]
fn select_error_bit(fault: Fault, is_flushed: bool) -> u32 {
    log::info!("a descriptor failed: {fault}");
    match fault.cause {
        _ if is_flushed => FLUSHED,
        Cause::Format => FORMAT_ERROR,
        Cause::Protection => PROTECTION_ERROR,
        Cause::Length => LENGTH_ERROR,
        Cause::Disconnected | Cause::Cancelled => FLUSHED,
        Cause::RemoteProtection => RDMA_PROTECTION_ERROR,
        Cause::NoReceive | Cause::RemoteLength => REMOTE_DESCRIPTOR_ERROR,
        _ => TRANSPORT_ERROR,
    }
}
