//! A borrowed Ethernet frame, and its cost in the timing model.

use lanai_hal::Span;
use lanai_protocol::Class;
use lanai_protocol::checksum::Sum;
use lanai_protocol::ethernet::{HEADER_LEN, Header};
use lanai_transport::{Endpoint, peek_header};
use zerocopy::big_endian::U16;

/// The maximum number of frames in one burst.
pub const MAX_BURST: usize = 64;
/// The EtherType of an 802.1Q tag.
pub(crate) const VLAN_ETHER_TYPE: u16 = 0x8100;

/// An Ethernet frame whose payload is still in the sender's memory.
///
/// The header is a copy, so the sender cannot change the addresses after they have been checked.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    header: Header,
    payload: Span<'a>,
}

impl<'a> Frame<'a> {
    /// Returns the frame in `bytes`, or `None` if `bytes` is shorter than an Ethernet header.
    #[inline]
    pub fn new(bytes: impl Into<Span<'a>>) -> Option<Frame<'a>> {
        let bytes = bytes.into();
        Some(Frame { header: bytes.get(0, HEADER_LEN)?.read(0), payload: bytes.slice_from(HEADER_LEN) })
    }

    /// Returns the Ethernet header.
    #[inline]
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Returns the destination and source addresses packed into two integers, for fast comparison.
    #[inline]
    pub(crate) fn address_key(&self) -> (u64, u32) {
        let ([a, b, c, d, e, f], [g, h, i, j, k, l]) = (self.header.destination.0, self.header.source.0);
        (u64::from_ne_bytes([a, b, c, d, e, f, g, h]), u32::from_ne_bytes([i, j, k, l]))
    }

    /// Returns the bytes after the Ethernet header.
    #[inline]
    pub fn payload(&self) -> Span<'a> {
        self.payload
    }

    /// Returns the tag control information of the frame's outer 802.1Q tag, if it has one.
    #[inline]
    pub fn vlan_tag(&self) -> Option<u16> {
        (self.header.ether_type == VLAN_ETHER_TYPE && self.payload.len() >= 4)
            .then(|| self.payload.read::<U16>(0).get())
    }

    /// Returns the frame without its outer 802.1Q tag, if it has one. This copies no payload.
    #[inline]
    pub fn without_vlan_tag(&self) -> Frame<'a> {
        if self.vlan_tag().is_none() {
            return *self;
        }
        let header = Header { ether_type: self.payload.read(2), ..self.header };
        Frame { header, payload: self.payload.slice_from(4) }
    }

    /// Returns the frame length in bytes, excluding the FCS.
    #[inline]
    pub fn size(&self) -> usize {
        HEADER_LEN + self.payload.len()
    }

    /// Copies the frame to the start of `target`, and returns the Internet checksum of the payload.
    ///
    /// # Panics
    ///
    /// Panics if `target` is shorter than the frame.
    #[inline]
    pub fn copy_to(&self, target: Span<'_>) -> Sum {
        target.write(0, &self.header);
        target.slice_from(HEADER_LEN).copy_with_checksum(self.payload)
    }

    /// Copies up to `buffer.len()` bytes of the frame to `buffer`, and returns the copied bytes.
    ///
    /// # Panics
    ///
    /// Panics if `buffer` is shorter than an Ethernet header.
    pub fn copy_prefix<'b>(&self, buffer: &'b mut [u8]) -> &'b [u8] {
        let len = self.size().min(buffer.len());
        let prefix = Frame { payload: self.payload.at(0, len - HEADER_LEN), ..*self };
        prefix.copy_to(Span::from(&mut *buffer));
        &buffer[..len]
    }

    /// Returns a copy of the frame.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.size()];
        self.copy_prefix(&mut bytes);
        bytes
    }
}

/// The resources that a frame uses in the sending and receiving NICs. Only the timed clocks use this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameCost {
    /// The traffic class, which selects the virtual channel.
    pub class: Class,
    /// The processing at each end.
    pub processing: Processing,
    /// The direction of a frame between a host and the firmware of its own NIC; `None` for any other frame.
    pub local_direction: Option<LocalDirection>,
}

impl FrameCost {
    /// Returns the cost of the Ethernet frame `bytes`, all of which crosses the host bus at each end. A packet
    /// of the software transport costs the same as an offloaded one.
    pub fn from_ethernet_frame(bytes: &[u8]) -> FrameCost {
        if let Some(header) = peek_header(bytes) {
            return FrameCost::from_packet(&header, bytes.len(), bytes[..6] == bytes[6..12]);
        }
        FrameCost {
            class: Class::from_frame(bytes),
            processing: Processing::HostData { dma_bytes: bytes.len() as u32 },
            local_direction: None,
        }
    }

    /// Returns the cost of a transport packet with `header`. `is_local` is true if its two MAC addresses are equal.
    pub(crate) fn from_packet(
        header: &lanai_transport::Header,
        frame_len: usize,
        is_local: bool,
    ) -> FrameCost {
        let is_from_firmware = header.source_endpoint() == Endpoint::OFFLOAD;
        let local_direction = is_local.then_some(if is_from_firmware {
            LocalDirection::ToHost
        } else {
            LocalDirection::ToFirmware
        });
        let processing = if header.opcode().is_some_and(|opcode| !opcode.is_data()) {
            Processing::Control
        } else if header.target_endpoint() == Endpoint::OFFLOAD
            && local_direction != Some(LocalDirection::ToFirmware)
        {
            Processing::FirmwareData
        } else {
            Processing::HostData { dma_bytes: header.payload_len.get().min(frame_len as u32) }
        };
        FrameCost { class: header.class(), processing, local_direction }
    }
}

/// The kind of processing that a NIC performs on a frame. The cycle counts are keys of the `[card]` table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processing {
    /// Data from or to host memory: `send-cycles` and `retire-cycles` or `receive-cycles`, and a bus transfer.
    HostData {
        /// Number of bytes that cross the host bus.
        dma_bytes: u32,
    },
    /// Data that the firmware produces or consumes: `send-cycles` or `receive-cycles`, and no bus transfer.
    FirmwareData,
    /// An acknowledgement or other control packet: `control-cycles`, and no bus transfer.
    Control,
}

/// The direction of a frame that does not leave its NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LocalDirection {
    /// From the host to the firmware, through the send engine only.
    ToFirmware,
    /// From the firmware to the host, through the receive engine only.
    ToHost,
}
