//! A frame in DMA memory.

use std::fmt;
use std::ops::{Deref, DerefMut};

use lanai_protocol::checksum::Sum;
use lanai_protocol::ethernet::{HEADER_LEN, IpHeaders, Offload, TransportHeader};
use lanai_protocol::intel::descriptor::rx;

use super::pool::{Buffer, Lease};
use crate::{Error, Result, ValidationError};

/// The NIC's verification result for a received frame's TCP or UDP checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    /// The checksum is correct.
    Good,
    /// The checksum is incorrect.
    Bad,
    /// The NIC did not verify the checksum, or the frame has none.
    Unknown,
}

/// The offload request of a packet to send, or the checksum result of a received one.
#[derive(Clone, Copy, Debug)]
pub(crate) enum PacketMetadata {
    TxOffload(Offload),
    /// The sum of the bytes after the Ethernet header.
    RxSum(Sum),
    /// `hash` is the RSS hash if `has_hash`.
    RxHashed {
        checksum: Checksum,
        has_hash: bool,
        hash: u32,
    },
}

/// [`PacketMetadata`] as integers, which vector instructions can build and test.
///
/// | `kind` | `bytes` | `word` |
/// |---|---|---|
/// | `HASHED` | The low status byte and the RSS type of an Intel write-back, and 1 for a bad checksum | The hash |
/// | `SUM` | | The sum |
/// | `CHECKSUM` | `start` and `field_offset` | |
/// | `SEGMENT` | `start`, `payload_offset` and `is_v6` | `mss` |
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct PackedMetadata {
    bytes: [u8; 3],
    kind: u8,
    word: u32,
}

impl PackedMetadata {
    const HASHED: u8 = 0;
    const SUM: u8 = 1;
    const CHECKSUM: u8 = 2;
    const SEGMENT: u8 = 3;
    const CHECKSUM_GOOD: u8 = (rx::CHECKSUM_CHECKED | rx::UDP_CHECKSUM_CHECKED) as u8;

    #[inline(always)]
    fn pack(metadata: PacketMetadata) -> PackedMetadata {
        let (kind, bytes, word) = match metadata {
            PacketMetadata::TxOffload(Offload::None) => (Self::HASHED, [0; 3], 0),
            PacketMetadata::TxOffload(Offload::Checksum { start, field_offset }) => {
                (Self::CHECKSUM, [start, field_offset, 0], 0)
            }
            PacketMetadata::TxOffload(Offload::Segment { start, payload_offset, is_v6, mss }) => {
                (Self::SEGMENT, [start, payload_offset, is_v6.into()], mss.into())
            }
            PacketMetadata::RxSum(sum) => (Self::SUM, [0; 3], sum.0.into()),
            PacketMetadata::RxHashed { checksum, has_hash, hash } => {
                let status = u8::from(checksum == Checksum::Good) * Self::CHECKSUM_GOOD;
                (Self::HASHED, [status, has_hash.into(), (checksum == Checksum::Bad).into()], hash)
            }
        };
        PackedMetadata { bytes, kind, word }
    }

    #[inline(always)]
    fn unpack(self) -> PacketMetadata {
        match (self.kind, self.bytes) {
            (Self::SUM, _) => PacketMetadata::RxSum(Sum(self.word as u16)),
            (Self::CHECKSUM, [start, field_offset, _]) => {
                PacketMetadata::TxOffload(Offload::Checksum { start, field_offset })
            }
            (Self::SEGMENT, [start, payload_offset, version]) => {
                PacketMetadata::TxOffload(Offload::Segment {
                    start,
                    payload_offset,
                    is_v6: version != 0,
                    mss: self.word as u16,
                })
            }
            (_, [status, rss_type, error]) => {
                let checksum = match (error, status & Self::CHECKSUM_GOOD) {
                    (0, 0) => Checksum::Unknown,
                    (0, _) => Checksum::Good,
                    _ => Checksum::Bad,
                };
                PacketMetadata::RxHashed {
                    checksum,
                    has_hash: u32::from(rss_type) & rx::RSS_TYPE_MASK != 0,
                    hash: self.word,
                }
            }
        }
    }
}

/// A frame in a DMA buffer, without its FCS. It dereferences to a byte slice. Dropping it, on any thread, frees the
/// buffer.
#[repr(C)]
pub struct Packet {
    buffer: Buffer,
    metadata: PackedMetadata,
}

#[cfg(target_arch = "x86_64")]
impl Packet {
    /// The largest value of the first 32 bits of the metadata, in a packet without an offload.
    pub(crate) const MAX_METADATA_WITHOUT_OFFLOAD: u32 = {
        assert!(size_of::<Packet>() == 32);
        ((PackedMetadata::CHECKSUM as u32) << 24) - 1
    };
}

impl Packet {
    /// Creates a packet of `len` bytes, which must be at most the capacity of `buffer`.
    #[inline]
    pub(crate) fn new(mut buffer: Buffer, len: usize, metadata: PacketMetadata) -> Packet {
        buffer.set_len(len);
        Packet { buffer, metadata: PackedMetadata::pack(metadata) }
    }

    #[inline]
    pub(crate) fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Returns the `LEN` bytes before the frame, at most 32, for a header that the NIC reads together with it.
    #[inline]
    pub(crate) fn driver_header<const LEN: usize>(&mut self) -> &mut [u8; LEN] {
        self.buffer.driver_header()
    }

    /// Returns the lease that keeps the buffer allocated while the NIC reads it.
    #[inline]
    pub(crate) fn into_lease(self) -> Lease {
        self.buffer.into_lease()
    }

    /// Returns the length of the longest frame that fits the buffer, which includes the [headroom](Packet::headroom).
    #[inline]
    pub fn capacity(&self) -> usize {
        self.headroom() + self.buffer.capacity()
    }

    /// Returns the number of bytes that [`Packet::prepend`] can add. It is at least 96 in a new or received packet.
    #[inline]
    pub fn headroom(&self) -> usize {
        self.buffer.headroom()
    }

    /// Adds `len` zero bytes to the front of the frame without moving it, and returns them.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `len` exceeds the [headroom](Packet::headroom), or an offload has been requested.
    #[inline]
    pub fn prepend(&mut self, len: usize) -> Result<&mut [u8]> {
        self.prepare_front_change("the length to prepend", len, self.headroom())?;
        self.buffer.extend_front(len);
        self[..len].fill(0);
        Ok(&mut self[..len])
    }

    /// Removes `len` bytes from the front of the frame, and adds them to the [headroom](Packet::headroom).
    ///
    /// # Errors
    /// [`Error::Invalid`] if `len` exceeds the frame's length, or an offload has been requested.
    #[inline]
    pub fn trim_front(&mut self, len: usize) -> Result<()> {
        self.prepare_front_change("the length to trim", len, self.len())?;
        self.buffer.trim_front(len);
        Ok(())
    }

    /// Checks that the parameter `name`, `len`, is at most `max_len`, and that no metadata depends on frame offsets.
    #[inline]
    fn prepare_front_change(&mut self, name: &'static str, len: usize, max_len: usize) -> Result<()> {
        match self.metadata.unpack() {
            _ if len > max_len => return Err(Error::out_of_range(name, len, 0..=max_len)),
            PacketMetadata::TxOffload(offload) => {
                let expected = "none; request the offload after prepend and trim_front";
                return Err(Error::invalid_argument(
                    "the packet's offload",
                    format_args!("{offload:?}"),
                    expected,
                ));
            }
            PacketMetadata::RxSum(_) => {
                let metadata =
                    PacketMetadata::RxHashed { checksum: self.checksum(), has_hash: false, hash: 0 };
                self.metadata = PackedMetadata::pack(metadata);
            }
            _ => {}
        }
        Ok(())
    }

    /// Moves the frame `distance` bytes into the headroom, which must be at least that large.
    pub(crate) fn move_into_headroom(&mut self, distance: usize) {
        let len = self.len();
        self.buffer.extend_front(distance);
        self.copy_within(distance.., 0);
        self.buffer.set_len(len);
    }

    /// Truncates the frame to `len` bytes, or extends it with zeros. If the space after the frame is too small, the
    /// frame moves into the headroom.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `len` exceeds the [capacity](Packet::capacity).
    pub fn resize(&mut self, len: usize) -> Result<()> {
        let (old_len, capacity) = (self.len(), self.capacity());
        if len > capacity {
            return Err(Error::out_of_range("the packet length", len, 0..=capacity));
        }
        if len > self.buffer.capacity() {
            self.move_into_headroom(len - self.buffer.capacity());
        }
        self.buffer.set_len(len);
        self[old_len.min(len)..].fill(0);
        Ok(())
    }

    /// Returns the offload that the NIC will apply when it sends this frame.
    #[inline]
    pub fn offload(&self) -> Offload {
        if let PacketMetadata::TxOffload(offload) = self.metadata.unpack() { offload } else { Offload::None }
    }

    /// Returns whether the frame is sent unchanged.
    #[inline]
    pub(crate) fn has_no_offload(&self) -> bool {
        self.metadata.kind < PackedMetadata::CHECKSUM
    }

    pub(crate) fn set_offload(&mut self, offload: Offload) {
        self.metadata = PackedMetadata::pack(PacketMetadata::TxOffload(offload));
    }

    /// Requests that the NIC insert the TCP or UDP checksum. The headers must be complete.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the frame has no TCP or UDP header, has IPv6 extension headers, or has its
    /// checksum field beyond offset 127.
    pub fn offload_checksum(&mut self) -> Result<()> {
        let (headers, transport) = self.locate_offload_headers()?;
        self.seed_checksum(&headers, &transport)?;
        self.set_offload(Offload::Checksum {
            start: transport.start as u8,
            field_offset: transport.checksum_offset() as u8,
        });
        Ok(())
    }

    /// Requests that the NIC split this TCP packet into segments of `mss` payload bytes, and compute their checksums.
    /// The NIC must have been opened with [`Config::segmentation`](crate::Config::segmentation).
    ///
    /// # Errors
    /// [`Error::Invalid`] if the packet is UDP or `mss` is 0, and those of [`Packet::offload_checksum`].
    pub fn offload_segmentation(&mut self, mss: u16) -> Result<()> {
        let (headers, transport) = self.locate_offload_headers()?;
        if !transport.is_tcp {
            return Err(Error::invalid_argument("the protocol of a packet to segment", "UDP", "TCP"));
        }
        if mss == 0 {
            return Err(Error::out_of_range("the MSS", 0, 1..=u16::MAX.into()));
        }
        if transport.payload_offset == transport.end {
            return self.offload_checksum();
        }
        self.seed_checksum(&headers, &transport)?;
        self.set_offload(Offload::Segment {
            start: transport.start as u8,
            payload_offset: transport.payload_offset as u8,
            is_v6: headers.is_v6,
            mss,
        });
        Ok(())
    }

    /// Performs an [`Offload::Checksum`] in software.
    pub(crate) fn complete_checksum(&mut self, start: usize, field_offset: usize) -> Result<()> {
        if start > field_offset || field_offset + 2 > self.len() {
            return Err(Error::device_protocol(
                "the checksum offset",
                field_offset,
                format_args!("a field between byte {start} and the frame length {}", self.len()),
            ));
        }
        let checksum = Sum::of(&self[start..]).to_checksum_field();
        self[field_offset..][..2].copy_from_slice(&checksum.to_be_bytes());
        Ok(())
    }

    /// Locates the headers, and checks that the NIC can insert the checksum.
    fn locate_offload_headers(&self) -> Result<(IpHeaders, TransportHeader)> {
        /// The largest checksum offset that a Myri-10G supports.
        const MAX_CHECKSUM_OFFSET: usize = 127;
        self.locate_headers()
            .filter(|(_, transport)| transport.checksum_offset() <= MAX_CHECKSUM_OFFSET)
            .ok_or_else(|| {
                Error::Invalid(ValidationError::Missing {
                    name: "a TCP or UDP header with its checksum field in the first 128 bytes of the frame",
                })
            })
    }

    /// Removes any Ethernet padding, and stores the sum of the pseudo-header in the checksum field.
    fn seed_checksum(&mut self, headers: &IpHeaders, transport: &TransportHeader) -> Result<()> {
        let seed = headers.pseudo_header_sum(self, transport.is_tcp, transport.end - transport.start);
        self[transport.checksum_offset()..][..2].copy_from_slice(&seed.0.to_be_bytes());
        self.resize(transport.end)
    }

    /// Locates the IP and TCP or UDP headers. Returns `None` for IPv6 with extension headers, which can change the
    /// pseudo-header.
    fn locate_headers(&self) -> Option<(IpHeaders, TransportHeader)> {
        let headers = IpHeaders::locate(self)?;
        let transport = headers.transport?;
        let has_extension_headers = headers.is_v6 && transport.start != headers.addresses.end;
        (!has_extension_headers).then_some((headers, transport))
    }

    /// Returns the Toeplitz hash, with the key [`RSS_KEY`](crate::RSS_KEY), that the NIC computed over a received
    /// frame's IP addresses and TCP or UDP ports. Returns `None` if the frame is not IP, the NIC reports no hash, or an
    /// offload has been requested since.
    #[inline]
    pub fn rss_hash(&self) -> Option<u32> {
        if let PacketMetadata::RxHashed { has_hash: true, hash, .. } = self.metadata.unpack() {
            Some(hash)
        } else {
            None
        }
    }

    /// Returns the checksum status of a received frame, from the NIC's result and without reading the payload.
    pub fn checksum(&self) -> Checksum {
        let total = match self.metadata.unpack() {
            PacketMetadata::TxOffload(_) => return Checksum::Unknown,
            PacketMetadata::RxHashed { checksum, .. } => {
                return checksum;
            }
            PacketMetadata::RxSum(total) => total,
        };
        let Some((headers, transport)) = self.locate_headers() else { return Checksum::Unknown };
        if !transport.is_tcp && self[transport.checksum_offset()..][..2] == [0, 0] {
            return Checksum::Unknown;
        }
        let excluded_sum = Sum::of(&self[HEADER_LEN..transport.start])
            + Sum::of(&self[transport.end..]).at_offset(transport.end);
        let pseudo_header_sum =
            headers.pseudo_header_sum(self, transport.is_tcp, transport.end - transport.start);
        if (total - excluded_sum + pseudo_header_sum).is_valid() { Checksum::Good } else { Checksum::Bad }
    }
}

impl Deref for Packet {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.buffer.bytes()
    }
}

impl DerefMut for Packet {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.buffer.bytes_mut()
    }
}

impl fmt::Debug for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Packet({} bytes, {:02x?})", self.len(), &self[..self.len().min(32)])
    }
}
