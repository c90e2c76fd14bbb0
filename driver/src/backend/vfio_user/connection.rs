//! The commands of a vfio-user client, independent of the way in which it waits for replies.

use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use lanai_hal::channel::Message;
use lanai_protocol::BusAddr;
use lanai_protocol::pci::{Access, InterruptKind, Region};
use lanai_protocol::vfio_user::{
    Capabilities, Command, DeviceInfo, DmaMap, DmaUnmap, IrqInfo, IrqSet, RegionAccess, RegionInfo, Version,
    parse,
};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, Result};

/// The timeout for the reply to one request.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The length of a region description with 255 sparse mmap areas.
const MAX_REGION_INFO_LEN: u32 = 4096 + RegionInfo::SIZE;

/// Carries requests to a vfio-user server.
pub trait Transport {
    /// Sends `command` with the concatenation of `parts` and with `fds`, and returns the reply, even an error reply.
    ///
    /// # Errors
    /// If the connection is closed, or no reply arrives within [`REQUEST_TIMEOUT`].
    fn exchange(&self, command: Command, parts: [&[u8]; 2], fds: &[BorrowedFd]) -> Result<Message>;
}

/// A server limit that an error reply identifies.
#[derive(Debug, thiserror::Error)]
enum ServerLimit {
    #[error("every function is in use")]
    Functions,
    #[error("the function's memory exceeds the server's file size limit (`ulimit -f`)")]
    FileSize,
    #[error("the server process has too many open files (`ulimit -n`)")]
    OpenFiles,
}

/// Converts the server's `errno` for `command` to an [`Error::Refused`].
fn convert_error_reply(command: Command, errno: i32) -> Error {
    let is_handshake = command == Command::Version;
    let operation = if is_handshake { "a connection" } else { command.into() };
    match errno {
        libc::EBUSY if is_handshake => Error::refused(operation, ServerLimit::Functions),
        libc::EFBIG if is_handshake => Error::refused(operation, ServerLimit::FileSize),
        libc::EMFILE => Error::refused(operation, ServerLimit::OpenFiles),
        _ => Error::refused(operation, io::Error::from_raw_os_error(errno)),
    }
}

/// A server's description of one region.
#[derive(Debug)]
pub struct RegionLayout {
    /// The length in bytes.
    pub size: u64,
    /// The file that backs `areas`, and the offset of the region in it.
    pub file: Option<(OwnedFd, u64)>,
    /// The ranges of the region that can be mapped. None is empty, and the file covers them all.
    pub areas: Vec<Range<u64>>,
}

/// A negotiated connection to a PCI function, with one method for each command.
///
/// Each method fails with its [`Transport`]'s error, with [`Error::Refused`] for an error reply, or with
/// [`Error::DeviceProtocol`] for an invalid reply.
pub struct Connection<T> {
    transport: T,
    server_capabilities: Capabilities,
    can_reset: bool,
}

#[expect(clippy::missing_errors_doc, reason = "the type's documentation lists the errors")]
impl<T: Transport> Connection<T> {
    /// Proposes `capabilities` to the server. Also returns the file of the register mailbox, if both sides support it.
    pub fn negotiate(transport: T, capabilities: Capabilities) -> Result<(Connection<T>, Option<OwnedFd>)> {
        let mut connection =
            Connection { transport, server_capabilities: Capabilities::default(), can_reset: false };
        let local_version = Version { major: 0, minor: 0, capabilities };
        let mut reply = connection.call(Command::Version, [&local_version.emit(), &[]], &[])?;
        let server_version = Version::parse(&reply.payload)?;
        if server_version.major != 0 {
            return Err(Error::unsupported("the vfio-user major version", server_version.major, 0));
        }
        connection.server_capabilities = server_version.capabilities;
        let request = DeviceInfo { argsz: DeviceInfo::SIZE, ..DeviceInfo::default() };
        let flags = connection.send_request(Command::DeviceGetInfo, request)?.flags;
        if flags & DeviceInfo::PCI == 0 {
            return Err(Error::missing_feature("the PCI flag of the vfio-user device"));
        }
        connection.can_reset = flags & DeviceInfo::RESET != 0;
        Ok((connection, reply.fds.pop().filter(|_| server_version.capabilities.has_register_mailbox())))
    }

    /// Returns the transport.
    #[inline]
    pub fn transport(&self) -> &T {
        &self.transport
    }

    /// Returns whether the server supports [`Connection::reset`].
    pub fn can_reset(&self) -> bool {
        self.can_reset
    }

    fn call(&self, command: Command, parts: [&[u8]; 2], fds: &[BorrowedFd]) -> Result<Message> {
        let reply = self.transport.exchange(command, parts, fds)?;
        match reply.header.error() {
            None if reply.has_lost_fds => Err(Error::system(format!(
                "receive a file descriptor in the reply to {command}"
            ))(Errno::MFILE)),
            None => Ok(reply),
            Some(errno) => Err(convert_error_reply(command, errno)),
        }
    }

    /// Sends a `command` whose reply has the same layout as its `request`, and returns the reply.
    fn send_request<R: FromBytes + IntoBytes + Immutable>(&self, command: Command, request: R) -> Result<R> {
        Ok(parse(&self.call(command, [request.as_bytes(), &[]], &[])?.payload)?.0)
    }

    /// Reads `data` from `offset` in `region`.
    pub fn read(&self, region: Region, offset: usize, data: &mut [u8]) -> Result<()> {
        let chunk_len = self.server_capabilities.bytes_per_transfer();
        for (index, chunk) in data.chunks_mut(chunk_len).enumerate() {
            let request = RegionAccess::new(region, offset.saturating_add(index * chunk_len), chunk.len());
            let reply = self.call(Command::RegionRead, [request.as_bytes(), &[]], &[])?;
            let (_, bytes) = parse::<RegionAccess>(&reply.payload)?;
            if bytes.len() != chunk.len() {
                return Err(Error::device_protocol(
                    "the length of a REGION_READ reply",
                    bytes.len(),
                    chunk.len(),
                ));
            }
            chunk.copy_from_slice(bytes);
        }
        Ok(())
    }

    /// Writes `data` to `offset` in `region`, and waits until the device has processed it.
    pub fn write(&self, region: Region, offset: usize, data: &[u8]) -> Result<()> {
        self.write_in_chunks(region, offset, data, |parts| {
            self.call(Command::RegionWrite, parts, &[]).map(drop)
        })
    }

    /// Splits a write into messages within the server's transfer limit, and passes each to `send`.
    pub(super) fn write_in_chunks(
        &self,
        region: Region,
        offset: usize,
        data: &[u8],
        send: impl Fn([&[u8]; 2]) -> Result<()>,
    ) -> Result<()> {
        let chunk_len = self.server_capabilities.bytes_per_transfer();
        data.chunks(chunk_len).enumerate().try_for_each(|(index, chunk)| {
            let request = RegionAccess::new(region, offset.saturating_add(index * chunk_len), chunk.len());
            send([request.as_bytes(), chunk])
        })
    }

    /// Queries the region with the VFIO region index `index`.
    pub fn query_region(&self, index: u32) -> Result<RegionLayout> {
        let request = RegionInfo { argsz: MAX_REGION_INFO_LEN, index, ..RegionInfo::default() };
        let reply = self.call(Command::DeviceGetRegionInfo, [request.as_bytes(), &[]], &[])?;
        let (info, mut areas) = RegionInfo::parse(&reply.payload)?;
        let Some(file) = reply.fds.into_iter().next() else {
            return Ok(RegionLayout { size: info.size, file: None, areas: Vec::new() });
        };
        let file_size =
            rustix::fs::fstat(&file).map_err(Error::system("query the size of a BAR's file"))?.st_size;
        areas.retain(|area| !area.is_empty());
        if areas.iter().any(|area| info.offset.saturating_add(area.end) > file_size as u64) {
            return Err(Error::device_protocol(
                "the size of a BAR's file",
                file_size,
                format_args!("a size that covers the mapped areas of BAR{index}"),
            ));
        }
        Ok(RegionLayout { size: info.size, file: Some((file, info.offset)), areas })
    }

    /// Maps `len` bytes at `address`. `file` is the file that holds the memory, and the offset in it.
    pub fn map_dma(
        &self,
        address: BusAddr,
        len: u64,
        access: Access,
        file: Option<(BorrowedFd, u64)>,
    ) -> Result<()> {
        let (file, offset) = file.unzip();
        let request = DmaMap {
            argsz: DmaMap::SIZE,
            flags: access.bits(),
            offset: offset.unwrap_or(0),
            address: address.0,
            size: len,
        };
        self.call(Command::DmaMap, [request.as_bytes(), &[]], file.as_slice()).map(drop)
    }

    /// Removes the mapping of `len` bytes at `address`.
    pub fn unmap_dma(&self, address: BusAddr, len: u64) -> Result<()> {
        let request = DmaUnmap { argsz: DmaUnmap::SIZE, flags: 0, address: address.0, size: len };
        self.send_request(Command::DmaUnmap, request).map(drop)
    }

    /// Queries the number of vectors of `kind`.
    pub fn query_vector_count(&self, kind: InterruptKind) -> Result<usize> {
        let request = IrqInfo { argsz: IrqInfo::SIZE, index: kind as u32, ..IrqInfo::default() };
        Ok(self.send_request(Command::DeviceGetIrqInfo, request)?.count as usize)
    }

    /// Applies the [`IrqSet`] `flags` to `vectors` of `kind`. `eventfds` is empty, or has one entry for each vector.
    pub fn set_irqs(
        &self,
        kind: InterruptKind,
        flags: u32,
        vectors: Range<usize>,
        eventfds: &[BorrowedFd],
    ) -> Result<()> {
        let (start, count) = (vectors.start as u32, vectors.len() as u32);
        let request = IrqSet { argsz: IrqSet::SIZE, flags, index: kind as u32, start, count };
        self.call(Command::DeviceSetIrqs, [request.as_bytes(), &[]], eventfds).map(drop)
    }

    /// Assigns `eventfds` to the vectors of `kind` from `start`.
    pub fn assign_eventfds(&self, kind: InterruptKind, start: usize, eventfds: &[BorrowedFd]) -> Result<()> {
        let chunk_len = self.server_capabilities.fds_per_message().max(1);
        eventfds.chunks(chunk_len).zip((start..).step_by(chunk_len)).try_for_each(|(chunk, start)| {
            self.set_irqs(
                kind,
                IrqSet::DATA_EVENTFD | IrqSet::ACTION_TRIGGER,
                start..start + chunk.len(),
                chunk,
            )
        })
    }

    /// Resets the function.
    pub fn reset(&self) -> Result<()> {
        self.call(Command::DeviceReset, [&[], &[]], &[]).map(drop)
    }
}
