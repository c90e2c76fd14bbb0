//! Storing received frames in the driver's buffers. Both methods also compute the sum of the Ethernet payload.

use lanai_hal::{ChecksumCopier, ChecksumCopyJob, Span, with_checksum_copier};
use lanai_protocol::BusAddr;
use lanai_protocol::checksum::Sum;
use lanai_protocol::ethernet::HEADER_LEN;

use crate::device::{DeviceContext, DmaError};
use crate::frame::Frame;

/// Prefetching does not speed up frames of at most this length, which is two cache lines.
pub const MAX_SHORT_FRAME_LEN: usize = 128;

/// Copies each of `frames` to the start of the target with the same index, until either list ends. Calls `on_copied`
/// with that index, the frame and the sum of its payload.
///
/// # Panics
///
/// Panics if a target is shorter than its frame.
#[inline]
pub fn copy_frames(
    frames: &[Frame<'_>],
    targets: &[Span<'_>],
    on_copied: impl FnMut(usize, &Frame<'_>, Sum),
) {
    with_checksum_copier(CopyBurst { frames, targets, on_copied });
}

struct CopyBurst<'a, F> {
    frames: &'a [Frame<'a>],
    targets: &'a [Span<'a>],
    on_copied: F,
}

impl<F: FnMut(usize, &Frame<'_>, Sum)> ChecksumCopyJob for CopyBurst<'_, F> {
    type Output = ();

    #[inline(always)]
    fn run(mut self, copier: impl ChecksumCopier) {
        for (index, (frame, target)) in self.frames.iter().zip(self.targets).enumerate() {
            target.write(0, frame.header());
            let (payload, target) = (frame.payload(), target.slice_from(HEADER_LEN));
            let sum = if frame.size() > MAX_SHORT_FRAME_LEN
                && let (Some(next_frame), Some(next_target)) =
                    (self.frames.get(index + 1), self.targets.get(index + 1))
            {
                copier.copy(target, payload, Some((*next_target, next_frame.payload())))
            } else {
                copier.copy(target, payload, None)
            };
            (self.on_copied)(index, frame, sum);
        }
    }
}

/// The staging buffer of a frame that is stored in several buffers, or in remote memory.
#[derive(Default)]
pub struct Scatterer {
    bytes: Vec<u8>,
    written_len: usize,
}

impl Scatterer {
    /// Stages `frame` after a prefix of `prefix_len` zeros. Returns the prefix, for the device's own header, and the
    /// sum of the frame's payload.
    pub fn load(&mut self, prefix_len: usize, frame: &Frame<'_>) -> (&mut [u8], Sum) {
        self.written_len = 0;
        self.bytes.resize(prefix_len + frame.size(), 0);
        let (prefix, target) = self.bytes.split_at_mut(prefix_len);
        prefix.fill(0);
        (prefix, frame.copy_to(Span::from(target)))
    }

    /// Returns the number of staged bytes that have not been written.
    pub fn remaining_len(&self) -> usize {
        self.bytes.len() - self.written_len
    }

    /// Writes the next bytes to the buffer of `capacity` bytes at `address`, and returns their number.
    ///
    /// # Errors
    ///
    /// Fails if [`Dma::write`](crate::device::Dma::write) does.
    pub fn write_next(
        &mut self,
        context: &DeviceContext,
        address: BusAddr,
        capacity: usize,
    ) -> Result<usize, DmaError> {
        let len = capacity.min(self.remaining_len());
        context.dma().write(address, &self.bytes[self.written_len..][..len])?;
        self.written_len += len;
        Ok(len)
    }
}
