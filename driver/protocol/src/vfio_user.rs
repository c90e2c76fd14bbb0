//! The messages of vfio-user, the protocol that carries a PCI device over a Unix socket.
//!
//! Layouts and numbers follow the specification in QEMU's `docs/interop/vfio-user.rst`. Every field is
//! in the host's byte order.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::pci::Region;

/// The index of configuration space among a PCI device's regions. BAR n is region n.
const CONFIG_REGION: u32 = 7;
/// The number of regions: six BARs, the ROM, configuration space and VGA.
pub const PCI_REGION_COUNT: u32 = 9;
/// The number of interrupt types: INTx, MSI, MSI-X, error and request.
pub const PCI_IRQ_TYPE_COUNT: u32 = 5;
/// The most data bytes that lanai accepts in one read or write.
pub const MAX_TRANSFER_LEN: usize = 1 << 20;
/// The most file descriptors that lanai accepts with one message. QEMU rejects a server that announces more.
pub const MAX_FDS: usize = 16;
/// The most DMA mappings that one client may hold.
pub const MAX_DMA_MAPS: usize = 65_535;
const REGISTER_MAILBOX_VERSION: u64 = 1;

/// The command of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::IntoStaticStr, strum::Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u16)]
pub enum Command {
    /// Opens a session; see [`Version`].
    Version = 1,
    /// Maps client memory for DMA; see [`DmaMap`].
    DmaMap = 2,
    /// Removes a DMA mapping; see [`DmaUnmap`].
    DmaUnmap = 3,
    /// See [`DeviceInfo`].
    DeviceGetInfo = 4,
    /// See [`RegionInfo`].
    DeviceGetRegionInfo = 5,
    /// See [`RegionIoFds`].
    DeviceGetRegionIoFds = 6,
    /// See [`IrqInfo`].
    DeviceGetIrqInfo = 7,
    /// See [`IrqSet`].
    DeviceSetIrqs = 8,
    /// Reads a region through the socket; see [`RegionAccess`].
    RegionRead = 9,
    /// Writes a region through the socket; see [`RegionAccess`].
    RegionWrite = 10,
    /// The server reads memory that was mapped without a file descriptor; see [`DmaAccess`].
    DmaRead = 11,
    /// The server writes such memory; see [`DmaAccess`].
    DmaWrite = 12,
    /// A function-level reset.
    DeviceReset = 13,
}

/// The reason that a message cannot be parsed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MessageError {
    /// The size in the header is below the header's length or above the limit.
    #[error("invalid message size {0}; expected the 16-byte header and up to 1 MiB of data")]
    Length(u32),
    /// The header's type is neither command nor reply.
    #[error("message type {0} is neither a command nor a reply")]
    Type(u32),
    /// The payload is shorter than its layout.
    #[error("the payload has {actual_len} bytes; expected at least {expected_len}")]
    Short {
        /// The length of the payload.
        actual_len: usize,
        /// The length of the layout.
        expected_len: usize,
    },
    /// The version data is not the JSON that the specification describes.
    #[error("cannot parse the capabilities: {0}")]
    Capabilities(String),
    /// A region's capability list points backwards or outside the region.
    #[error("a region's capability list points backwards or describes an area outside the region")]
    RegionCapabilities,
}

/// Splits `payload` into a `T` and the remaining bytes.
///
/// # Errors
/// If `payload` is shorter than a `T`.
pub fn parse<T: FromBytes>(payload: &[u8]) -> Result<(T, &[u8]), MessageError> {
    T::read_from_prefix(payload)
        .map_err(|_| MessageError::Short { actual_len: payload.len(), expected_len: size_of::<T>() })
}

/// The first 16 bytes of every message.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// The message id, which the sender chooses and the reply repeats.
    pub id: u16,
    /// A [`Command`] number, which may be unknown.
    pub command: u16,
    /// The length of the message, this header included.
    pub size: u32,
    /// The message type in bits 0 to 3, the no-reply flag and the error flag.
    pub flags: u32,
    /// An errno, if the error flag is set.
    pub errno: u32,
}

impl Header {
    const TYPE_MASK: u32 = 0xf;
    const REPLY: u32 = 1;
    const NO_REPLY: u32 = 1 << 4;
    const ERROR: u32 = 1 << 5;
    /// The length of the largest transfer with its fixed part.
    const MAX_PAYLOAD_LEN: usize = MAX_TRANSFER_LEN + size_of::<RegionAccess>();

    /// Creates the header of a command. The sender sets its size.
    pub fn request(id: u16, command: Command) -> Header {
        Header { id, command: command as u16, ..Header::default() }
    }

    /// Sets the flag that suppresses the reply.
    pub fn with_no_reply(self) -> Header {
        Header { flags: self.flags | Header::NO_REPLY, ..self }
    }

    /// Returns the header of a successful reply to this command.
    pub fn reply(self) -> Header {
        Header { flags: Header::REPLY, errno: 0, ..self }
    }

    /// Returns the header of an error reply to this command, with `errno`.
    pub fn error_reply(self, errno: i32) -> Header {
        Header { flags: Header::REPLY | Header::ERROR, errno: errno.unsigned_abs(), ..self }
    }

    /// Returns whether the message is a reply.
    pub fn is_reply(self) -> bool {
        self.flags & Header::TYPE_MASK == Header::REPLY
    }

    /// Returns whether the sender of this command waits for a reply.
    pub fn expects_reply(self) -> bool {
        self.flags & Header::NO_REPLY == 0
    }

    /// Returns the errno of an error reply, which may be 0.
    pub fn error(self) -> Option<i32> {
        (self.flags & Header::ERROR != 0).then_some(self.errno.cast_signed())
    }

    /// Returns the length of the payload after a received header.
    ///
    /// # Errors
    /// If the header's type or size is invalid.
    pub fn payload_len(self) -> Result<usize, MessageError> {
        if self.flags & Header::TYPE_MASK > Header::REPLY {
            return Err(MessageError::Type(self.flags & Header::TYPE_MASK));
        }
        (self.size as usize)
            .checked_sub(size_of::<Header>())
            .filter(|&len| len <= Header::MAX_PAYLOAD_LEN)
            .ok_or(MessageError::Length(self.size))
    }
}

/// The payload of [`Command::Version`] and of its reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Version {
    /// The major version, which both sides must share. Only 0 exists.
    pub major: u16,
    /// The minor version. A reply's is at most the request's.
    pub minor: u16,
    /// The sender's limits.
    pub capabilities: Capabilities,
}

/// The limits that a client or server announces. Those that lanai does not use are ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities {
    /// The most file descriptors that the sender accepts with one message; 1 if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_msg_fds: Option<u64>,
    /// The most data bytes that the sender accepts in one read or write; 1 MiB if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_data_xfer_size: Option<u64>,
    /// The version of lanai's register mailbox. A reply that has it also has the mailbox's file descriptor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lanai_register_mailbox: Option<u64>,
}

impl Capabilities {
    /// The limits of lanai's client and server. The number of mappings and the page size have their default values.
    pub const LOCAL: Capabilities = Capabilities {
        max_msg_fds: Some(MAX_FDS as u64),
        max_data_xfer_size: Some(MAX_TRANSFER_LEN as u64),
        lanai_register_mailbox: None,
    };

    /// Adds the proposal of a register mailbox.
    pub fn with_register_mailbox(self) -> Capabilities {
        Capabilities { lanai_register_mailbox: Some(REGISTER_MAILBOX_VERSION), ..self }
    }

    /// Returns whether the sender supports this version of the register mailbox.
    pub fn has_register_mailbox(self) -> bool {
        self.lanai_register_mailbox == Some(REGISTER_MAILBOX_VERSION)
    }

    /// Returns lanai's limits for the reply to this request. A reply may list only the capabilities in the request.
    pub fn to_reply(self) -> Capabilities {
        Capabilities {
            max_msg_fds: self.max_msg_fds.and(Capabilities::LOCAL.max_msg_fds),
            max_data_xfer_size: self.max_data_xfer_size.and(Capabilities::LOCAL.max_data_xfer_size),
            lanai_register_mailbox: self.lanai_register_mailbox.filter(|_| self.has_register_mailbox()),
        }
    }

    /// Returns the number of file descriptors that may be sent to this peer with one message.
    pub fn fds_per_message(self) -> usize {
        self.max_msg_fds.unwrap_or(1).min(MAX_FDS as u64) as usize
    }

    /// Returns the number of data bytes that may be exchanged with this peer in one message.
    pub fn bytes_per_transfer(self) -> usize {
        self.max_data_xfer_size
            .map_or(MAX_TRANSFER_LEN, |size| size.clamp(1, MAX_TRANSFER_LEN as u64) as usize)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct VersionData {
    #[serde(default)]
    capabilities: Capabilities,
}

impl Version {
    /// Parses `payload`, whose JSON part is optional.
    ///
    /// # Errors
    /// If `payload` is too short, or its JSON is invalid.
    pub fn parse(payload: &[u8]) -> Result<Version, MessageError> {
        let ([major, minor], text) = parse::<[u16; 2]>(payload)?;
        let data = match text.strip_suffix(&[0]).unwrap_or(text) {
            [] => VersionData::default(),
            json => {
                serde_json::from_slice(json).map_err(|error| MessageError::Capabilities(error.to_string()))?
            }
        };
        Ok(Version { major, minor, capabilities: data.capabilities })
    }

    /// Returns the serialized payload.
    pub fn emit(&self) -> Vec<u8> {
        let json = serde_json::json!(VersionData { capabilities: self.capabilities }).to_string();
        [[self.major, self.minor].as_bytes(), json.as_bytes(), &[0]].concat()
    }
}

/// Declares payloads that are plain C structures.
macro_rules! define_payloads {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C)]
        pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

        impl $name {
            /// The size of this structure in bytes, for `argsz`.
            pub const SIZE: u32 = size_of::<$name>() as u32;
        }
    )*};
}

define_payloads! {
    /// A DMA mapping of client memory. The message has a file descriptor if the server can map the memory.
    DmaMap {
        /// The length of this structure.
        argsz: u32,
        /// The bits of [`Access`](crate::pci::Access).
        flags: u32,
        /// The offset of the memory in its file.
        offset: u64,
        /// The bus address.
        address: u64,
        /// The length in bytes.
        size: u64,
    }

    /// A range of bus addresses to unmap. The reply repeats it.
    DmaUnmap {
        /// The longest reply that the client accepts.
        argsz: u32,
        /// [`DmaUnmap::ALL`], or 0.
        flags: u32,
        /// The first bus address.
        address: u64,
        /// The length in bytes.
        size: u64,
    }

    /// The type of a device, and its numbers of regions and interrupt types.
    DeviceInfo {
        /// The length of the whole reply.
        argsz: u32,
        /// [`DeviceInfo::RESET`] and [`DeviceInfo::PCI`].
        flags: u32,
        /// The number of regions.
        regions: u32,
        /// The number of interrupt types.
        irq_types: u32,
    }

    /// The description of a region. The reply has a file descriptor if the region can be mapped.
    RegionInfo {
        /// In a request, the longest reply that the client accepts. In a reply, the length of the complete description.
        argsz: u32,
        /// [`RegionInfo::READ`] and the other flags.
        flags: u32,
        /// The region index.
        index: u32,
        /// The offset of the first capability from the start of this structure.
        cap_offset: u32,
        /// The region's length.
        size: u64,
        /// The offset of the region in its file.
        offset: u64,
    }

    /// The subregions whose accesses signal a file descriptor.
    RegionIoFds {
        /// The length of the whole reply.
        argsz: u32,
        /// Always zero.
        flags: u32,
        /// The region index.
        index: u32,
        /// The number of subregions that follow.
        count: u32,
    }

    /// The description of an interrupt type.
    IrqInfo {
        /// The length of the whole reply.
        argsz: u32,
        /// [`IrqInfo::EVENTFD`] and the other flags.
        flags: u32,
        /// The type index: 0 for INTx, 1 for MSI, 2 for MSI-X.
        index: u32,
        /// The number of vectors.
        count: u32,
    }

    /// A request to assign eventfds to vectors, or to mask, unmask or trigger them.
    IrqSet {
        /// The length of the request.
        argsz: u32,
        /// One `DATA` flag and one `ACTION` flag.
        flags: u32,
        /// The type index.
        index: u32,
        /// The first vector.
        start: u32,
        /// The number of vectors. With [`IrqSet::DATA_NONE`], 0 disables the type.
        count: u32,
    }

    /// An access to a region through the socket. The data follows in a write and in the reply to a read.
    RegionAccess {
        /// The offset in the region.
        offset: u64,
        /// The region index.
        region: u32,
        /// The length in bytes.
        count: u32,
    }

    /// DMA through the socket. The data follows in a write and in the reply to a read.
    DmaAccess {
        /// The bus address.
        address: u64,
        /// The length in bytes.
        count: u64,
    }
}

/// Returns the region with `index`, or `None` for the ROM, VGA and invalid indices.
pub fn region_from_index(index: u32) -> Option<Region> {
    match index {
        0..=5 => Some(Region::Bar(index as u8)),
        CONFIG_REGION => Some(Region::Config),
        _ => None,
    }
}

impl RegionAccess {
    /// Creates an access of `count` bytes, at most [`MAX_TRANSFER_LEN`], at `offset` in `region`.
    pub fn new(region: Region, offset: usize, count: usize) -> RegionAccess {
        let region = match region {
            Region::Bar(index @ 0..=5) => index.into(),
            Region::Bar(_) => PCI_REGION_COUNT,
            Region::Config => CONFIG_REGION,
        };
        RegionAccess { offset: offset as u64, region, count: count as u32 }
    }
}

impl DmaUnmap {
    /// Unmaps everything. The specification lacks this flag, but QEMU forwards it from the kernel's interface.
    pub const ALL: u32 = 1 << 1;
}

impl DeviceInfo {
    /// The device supports [`Command::DeviceReset`].
    pub const RESET: u32 = 1 << 0;
    /// The device is a PCI function.
    pub const PCI: u32 = 1 << 1;
}

impl IrqInfo {
    /// Vectors signal eventfds.
    pub const EVENTFD: u32 = 1 << 0;
    /// The client may mask and unmask.
    pub const MASKABLE: u32 = 1 << 1;
}

impl IrqSet {
    /// The action applies to every vector in the range.
    pub const DATA_NONE: u32 = 1 << 0;
    /// The data is one byte for each vector, which is nonzero if the action applies to it.
    pub const DATA_BOOL: u32 = 1 << 1;
    /// The message has one eventfd for each vector, or none to remove the assignments.
    pub const DATA_EVENTFD: u32 = 1 << 2;
    /// Masks the vectors.
    pub const ACTION_MASK: u32 = 1 << 3;
    /// Unmasks the vectors.
    pub const ACTION_UNMASK: u32 = 1 << 4;
    /// Triggers the vectors, or assigns their eventfds.
    pub const ACTION_TRIGGER: u32 = 1 << 5;
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct CapabilityHeader {
    id: u16,
    version: u16,
    next: u32,
}

const SPARSE_MMAP: u16 = 1;

impl RegionInfo {
    /// The region can be read.
    pub const READ: u32 = 1 << 0;
    /// The region can be written.
    pub const WRITE: u32 = 1 << 1;
    /// The region, or parts of it, can be mapped.
    pub const MMAP: u32 = 1 << 2;
    /// Capabilities follow.
    pub const CAPS: u32 = 1 << 3;

    /// Returns the reply for a region whose `areas` can be mapped. The list of areas is omitted if the reply would
    /// exceed `max_reply_len`.
    pub fn emit(mut self, areas: &[Range<u64>], max_reply_len: u32) -> Vec<u8> {
        self.argsz = RegionInfo::SIZE;
        if areas.is_empty() {
            return self.as_bytes().to_vec();
        }
        let mut list = CapabilityHeader { id: SPARSE_MMAP, version: 1, next: 0 }.as_bytes().to_vec();
        list.extend([areas.len() as u32, 0].as_bytes());
        for area in areas {
            list.extend([area.start, area.end - area.start].as_bytes());
        }
        self.flags |= RegionInfo::MMAP;
        self.argsz += list.len() as u32;
        if max_reply_len < self.argsz {
            return self.as_bytes().to_vec();
        }
        self.flags |= RegionInfo::CAPS;
        self.cap_offset = RegionInfo::SIZE;
        [self.as_bytes(), &list].concat()
    }

    /// Parses a complete reply, and returns it with the areas of the region that can be mapped.
    ///
    /// # Errors
    /// If `payload` is truncated, or its capability list is invalid.
    pub fn parse(payload: &[u8]) -> Result<(RegionInfo, Vec<Range<u64>>), MessageError> {
        let (info, _) = parse::<RegionInfo>(payload)?;
        if info.argsz as usize > payload.len() {
            return Err(MessageError::Short { actual_len: payload.len(), expected_len: info.argsz as usize });
        }
        if info.flags & RegionInfo::MMAP == 0 {
            return Ok((info, Vec::new()));
        }
        let mut offset = if info.flags & RegionInfo::CAPS == 0 { 0 } else { info.cap_offset };
        while offset != 0 {
            let (header, rest) =
                parse::<CapabilityHeader>(payload.get(offset as usize..).unwrap_or_default())?;
            if header.id == SPARSE_MMAP {
                return Ok((info, info.parse_sparse_areas(rest)?));
            }
            if (1..=offset).contains(&header.next) {
                return Err(MessageError::RegionCapabilities);
            }
            offset = header.next;
        }
        Ok((info, std::iter::once(0..info.size).collect()))
    }

    fn parse_sparse_areas(self, capability: &[u8]) -> Result<Vec<Range<u64>>, MessageError> {
        let ([count, _], mut rest) = parse::<[u32; 2]>(capability)?;
        (0..count)
            .map(|_| {
                let ([start, len], tail) = parse::<[u64; 2]>(rest)?;
                rest = tail;
                let end = start.checked_add(len).filter(|&end| end <= self.size);
                Ok(start..end.ok_or(MessageError::RegionCapabilities)?)
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_reply_lists_only_proposed_capabilities() {
        let request = Version::parse(b"\0\0\0\0{\"capabilities\":{\"max_msg_fds\":8,\"migration\":{}}}\0");
        let capabilities = request.unwrap().capabilities.to_reply();
        let reply = Version { capabilities, ..Version::default() }.emit();
        assert_eq!(reply, b"\0\0\0\0{\"capabilities\":{\"max_msg_fds\":16}}\0");
        assert_eq!(Version::parse(&[0; 4]), Ok(Version::default()));
    }

    #[test]
    fn region_info_omits_sparse_areas_when_reply_limit_is_too_small() {
        let areas = [0..0x1000, 0x3000..0x5000];
        let region = RegionInfo { size: 0x8000, ..RegionInfo::default() };
        let truncated = region.emit(&areas, RegionInfo::SIZE);
        assert_eq!(
            RegionInfo::parse(&truncated),
            Err(MessageError::Short { actual_len: 32, expected_len: 80 })
        );
        assert_eq!(RegionInfo::parse(&region.emit(&areas, 80)).unwrap().1, areas);
    }

    #[test]
    fn region_info_parse_fails_when_area_exceeds_region() {
        let reply = RegionInfo { size: 0x1000, ..RegionInfo::default() }.emit(&[0..0x1000, 0..0x2000], 80);
        assert_eq!(RegionInfo::parse(&reply), Err(MessageError::RegionCapabilities));
    }
}
