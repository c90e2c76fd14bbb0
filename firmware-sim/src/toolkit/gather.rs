//! Assembly of a frame from several send buffers, and its transmission with offloads.

use lanai_protocol::BusAddr;
use lanai_protocol::ethernet::{HEADER_LEN, MIN_FRAME};

use super::offload::{OffloadError, Offloads, insert_checksum, insert_ipv4_checksum};
use super::segmentation::for_each_segment;
use crate::device::{DeviceContext, DmaError, TxPort};
use crate::frame::{Frame, VLAN_ETHER_TYPE};
use crate::stats::Counter;

/// The frames that one send request produced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SentCount {
    /// The number of frames.
    pub frame_count: usize,
    /// The sum of their lengths, without the FCS.
    pub byte_count: usize,
}

/// The staging buffer of one send request.
///
/// A frame in one buffer and without offloads needs none: pass [`Dma::span`](crate::device::Dma::span) to
/// [`Frame::new`], and send it with the rest of its burst.
#[derive(Default)]
pub struct Gatherer {
    bytes: Vec<u8>,
    segment: Vec<u8>,
}

impl Gatherer {
    /// Starts a new request.
    pub fn clear(&mut self) {
        self.bytes.clear();
    }

    /// Appends the `len` bytes at `address`. The caller limits the total length.
    ///
    /// Call this in a [`ReadTransaction`](crate::device::ReadTransaction). Append the remaining buffers even after an
    /// error, so that reads of remote memory overlap.
    ///
    /// # Errors
    ///
    /// Fails if [`Dma::read`](crate::device::Dma::read) does.
    pub fn append(&mut self, context: &DeviceContext, address: BusAddr, len: usize) -> Result<(), DmaError> {
        let start = self.bytes.len();
        self.bytes.resize(start + len, 0);
        context.dma().read(address, &mut self.bytes[start..])
    }

    /// Returns the bytes appended so far.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns the bytes appended so far, for processing that [`Offloads`] cannot describe.
    pub fn bytes_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    /// Removes up to `len` leading bytes, such as a header that is not part of the frame.
    pub fn remove_prefix(&mut self, len: usize) {
        self.bytes.drain(..len.min(self.bytes.len()));
    }

    /// Applies `offloads` to the appended bytes, and sends the resulting frames.
    ///
    /// # Errors
    ///
    /// Fails without sending if `offloads` contradicts the frame.
    pub fn send(
        &mut self,
        context: &DeviceContext,
        tx: &mut dyn TxPort,
        offloads: &Offloads,
    ) -> Result<SentCount, OffloadError> {
        let mut sent = SentCount::default();
        let mut send_frame = |bytes: &mut Vec<u8>| {
            if offloads.pads || offloads.segmentation.is_some() {
                bytes.resize(bytes.len().max(MIN_FRAME), 0);
            }
            // The tag follows the padding, so that the frame is no runt after a receiver has stripped it.
            if let Some(tag) = offloads.vlan_tag.filter(|_| bytes.len() >= HEADER_LEN) {
                bytes.splice(12..12, [VLAN_ETHER_TYPE, tag].into_iter().flat_map(u16::to_be_bytes));
            }
            sent.frame_count += 1;
            sent.byte_count += bytes.len();
            if let Some(frame) = Frame::new(&mut bytes[..]) {
                tx.send(&[frame]);
            } else {
                context.stats().add(Counter::SentFrames, 1);
                context.stats().add(Counter::Runt, 1);
            }
        };
        if let Some(segmentation) = offloads.segmentation {
            let Offloads { header_offsets, repeats_cwr, .. } = *offloads;
            for_each_segment(
                &self.bytes,
                segmentation,
                header_offsets,
                repeats_cwr,
                &mut self.segment,
                send_frame,
            )?;
        } else {
            offloads.ipv4_header.map_or(Ok(()), |offset| insert_ipv4_checksum(&mut self.bytes, offset))?;
            offloads.checksum.map_or(Ok(()), |request| {
                insert_checksum(&mut self.bytes, request, offloads.keeps_zero_checksum)
            })?;
            send_frame(&mut self.bytes);
        }
        Ok(sent)
    }
}
