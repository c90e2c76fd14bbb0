//! Packets, and their encoding as Ethernet frames.

use lanai_protocol::MacAddr;
use zerocopy::{FromBytes, IntoBytes};

use super::header::{Header, VersionAndClass, WIRE_VERSION};
use crate::memory::{Payload, SharedSlice};

/// The transport's EtherType: IEEE 802 Local Experimental EtherType 1.
pub const ETHERTYPE: u16 = 0x88b5;
const ETHERTYPE_OFFSET: usize = 12;
const HEADER_OFFSET: usize = 14;
const PAYLOAD_OFFSET: usize = HEADER_OFFSET + size_of::<Header>();
const CRC_LEN: usize = 4;
/// Length of a frame with no payload: the Ethernet header, the transport header and a CRC-32.
pub const FRAME_OVERHEAD: usize = PAYLOAD_OFFSET + CRC_LEN;

/// The reason why a frame is not a valid packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    /// The frame has another version of the wire format, so its other fields cannot be interpreted.
    #[error("the frame has wire format version {version}, but version {WIRE_VERSION} is required")]
    VersionMismatch {
        /// The version in the frame.
        version: u8,
    },
    /// The frame ends before its CRC.
    #[error("the frame has {len} bytes, but at least {expected_len} are required")]
    Truncated {
        /// Length of the frame.
        len: usize,
        /// Length of the headers, the payload and the CRC.
        expected_len: usize,
    },
    /// The CRC does not match the frame.
    #[error("the frame has CRC {actual:#010x}, but its contents have {expected:#010x}")]
    CrcMismatch {
        /// The CRC in the frame.
        actual: u32,
        /// The CRC computed from the frame's contents.
        expected: u32,
    },
}

/// A header and a reference to its payload.
#[derive(Clone, Copy)]
pub struct Packet<'a, S> {
    /// MAC address of the sending function.
    pub source_mac: MacAddr,
    /// MAC address of the receiving function, or of a multicast group.
    pub destination_mac: MacAddr,
    /// The transport header.
    pub header: Header,
    /// The payload, which may still be in the sender's buffer.
    pub payload: Payload<'a, S>,
}

impl<'a, S: SharedSlice> Packet<'a, S> {
    /// Returns the length of the encoded frame.
    #[inline]
    pub fn frame_len(&self) -> usize {
        FRAME_OVERHEAD + self.payload.size()
    }

    /// Encodes the packet into `frame`.
    ///
    /// # Panics
    ///
    /// May panic if the length of `frame` differs from [`frame_len`](Self::frame_len).
    pub fn emit(&self, frame: &mut [u8]) {
        let (contents, crc) = frame.split_at_mut(frame.len() - CRC_LEN);
        contents[..ETHERTYPE_OFFSET].copy_from_slice([self.destination_mac, self.source_mac].as_bytes());
        contents[ETHERTYPE_OFFSET..HEADER_OFFSET].copy_from_slice(&ETHERTYPE.to_be_bytes());
        contents[HEADER_OFFSET..PAYLOAD_OFFSET].copy_from_slice(self.header.as_bytes());
        self.payload.copy_out(&mut contents[PAYLOAD_OFFSET..]);
        crc.copy_from_slice(&crc32fast::hash(contents).to_le_bytes());
    }

    /// Decodes a frame that has the transport's EtherType. Padding after the CRC is ignored.
    ///
    /// # Errors
    ///
    /// Returns a [`FrameError`] that identifies the failed check.
    pub fn parse(frame: &'a [u8]) -> Result<Packet<'a, S>, FrameError> {
        let truncated = |expected_len| FrameError::Truncated { len: frame.len(), expected_len };
        let version = VersionAndClass(*frame.get(HEADER_OFFSET).ok_or(truncated(FRAME_OVERHEAD))?).version();
        if version != WIRE_VERSION {
            return Err(FrameError::VersionMismatch { version });
        }
        let ([destination_mac, source_mac], _) =
            <[MacAddr; 2]>::read_from_prefix(frame).map_err(|_| truncated(FRAME_OVERHEAD))?;
        let header = read_header(frame).ok_or(truncated(FRAME_OVERHEAD))?;
        let frame_len = FRAME_OVERHEAD.saturating_add(header.payload_len.get() as usize);
        let (contents, crc) = frame
            .get(..frame_len)
            .and_then(<[u8]>::split_last_chunk::<CRC_LEN>)
            .ok_or(truncated(frame_len))?;
        let (actual, expected) = (u32::from_le_bytes(*crc), crc32fast::hash(contents));
        if actual != expected {
            return Err(FrameError::CrcMismatch { actual, expected });
        }
        Ok(Packet {
            source_mac,
            destination_mac,
            header,
            payload: Payload::Bytes(&contents[PAYLOAD_OFFSET..]),
        })
    }
}

#[inline]
fn read_header(frame: &[u8]) -> Option<Header> {
    Header::read_from_bytes(frame.get(HEADER_OFFSET..PAYLOAD_OFFSET)?).ok()
}

/// Returns whether `frame` has the transport's EtherType.
#[inline]
pub fn is_transport_frame(frame: &[u8]) -> bool {
    frame.get(ETHERTYPE_OFFSET..HEADER_OFFSET) == Some(&ETHERTYPE.to_be_bytes())
}

/// Returns the transport header of `frame` without checking the CRC, or `None` if the frame has another EtherType or
/// version, or is too short.
#[inline]
pub fn peek_header(frame: &[u8]) -> Option<Header> {
    read_header(frame)
        .filter(|header| is_transport_frame(frame) && header.version_and_class.version() == WIRE_VERSION)
}

#[cfg(test)]
mod tests {
    use lanai_protocol::Class;

    use super::*;
    use crate::ids::MemoryKey;
    use crate::test_memory::TestSlice;
    use crate::wire::operation::OperationHeader;

    /// The example in `docs/wire-format.md`.
    const EXAMPLE_FRAME: &str = "0060dd000010 0060dd000000 88b5 15 04 07 02 03000000 0010000001000000 00100000 03000000 \
        02000000 40420f00 01000000 02000000 07000400 02000000 0020000000000000 09000000 78563412 6869 88b32a75";

    fn decode_example_frame() -> Vec<u8> {
        let digits = EXAMPLE_FRAME.replace(' ', "");
        (0..digits.len())
            .step_by(2)
            .map(|index| u8::from_str_radix(&digits[index..][..2], 16).unwrap())
            .collect()
    }

    fn parse_error(frame: &[u8]) -> Option<FrameError> {
        Packet::<TestSlice<'_>>::parse(frame).err()
    }

    #[test]
    fn emit_produces_documented_example_frame() {
        let header = Header {
            version_and_class: Class::Video.into(),
            retransmit_epoch: 2,
            flow: 3.into(),
            session: 0x1_0000_1000.into(),
            sequence: 0x1000.into(),
            sequence_len: 3.into(),
            payload_len: 2.into(),
            timestamp_us: 1_000_000.into(),
            source: 1.into(),
            target: 2.into(),
            incarnation: 0x1234_5678.into(),
            ..Header::default()
        };
        let packet = Packet::<TestSlice<'_>> {
            source_mac: MacAddr::emulated(0, 0),
            destination_mac: MacAddr::emulated(1, 0),
            header: header.with_operation(OperationHeader::write(MemoryKey(0x4_0007), 0x2000, 2, Some(9))),
            payload: Payload::Bytes(b"hi"),
        };
        let mut frame = vec![0; packet.frame_len()];
        packet.emit(&mut frame);
        assert_eq!(frame, decode_example_frame());
    }

    #[test]
    fn parse_ignores_padding_and_rejects_truncation_and_corruption() {
        let mut frame = decode_example_frame();
        assert_eq!(parse_error(&[&frame[..], &[0; 10]].concat()), None);
        for len in 0..frame.len() {
            assert!(matches!(parse_error(&frame[..len]), Some(FrameError::Truncated { .. })), "length {len}");
        }
        frame[PAYLOAD_OFFSET] ^= 1;
        assert!(matches!(parse_error(&frame), Some(FrameError::CrcMismatch { .. })));
    }
}
