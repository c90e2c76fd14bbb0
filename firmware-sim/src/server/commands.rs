//! The execution of vfio-user commands.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use lanai_hal::channel::Message;
use lanai_hal::register_mailbox::RegisterMailbox;
use lanai_hal::{BarLayout, MappedRegion, PAGE_SIZE};
use lanai_protocol::BusAddr;
use lanai_protocol::pci::{Access, CONFIG_SIZE, InterruptKind, Region};
use lanai_protocol::vfio_user::{
    Capabilities, Command, DeviceInfo, DmaMap, DmaUnmap, IrqInfo, IrqSet, MAX_TRANSFER_LEN,
    PCI_IRQ_TYPE_COUNT, PCI_REGION_COUNT, RegionAccess, RegionInfo, RegionIoFds, Version, parse,
    region_from_index,
};
use rustix::io::Errno;
use zerocopy::{Immutable, IntoBytes};

use super::command_error::CommandError;
use super::connection_state::TransferQueue;
use super::dma_messages::DmaMessages;
use super::files::MappedFiles;
use super::function_proxy::FunctionProxy;
use super::irq::{IrqEventfd, IrqVectors};
use crate::device::dma::address_space::DmaBacking;
use crate::device::{InterruptTrigger, ResetCause};

/// The payload of a reply, and the memory whose file descriptor is attached to it.
#[derive(Default)]
pub(super) struct Reply {
    pub(super) payload: Vec<u8>,
    pub(super) memory: Option<MappedRegion>,
}

impl Reply {
    fn from_payload(payload: &(impl IntoBytes + Immutable + ?Sized)) -> Reply {
        Reply { payload: payload.as_bytes().to_vec(), memory: None }
    }
}

type CommandResult = Result<Reply, CommandError>;

/// The resources that one client's commands have set up.
pub(super) struct CommandHandler {
    function: FunctionProxy,
    files: MappedFiles,
    vectors: IrqVectors,
    /// `None` until the client has sent VERSION.
    client_capabilities: Option<Capabilities>,
    dma_messages: Option<DmaMessages>,
}

impl CommandHandler {
    pub(super) fn new(function: FunctionProxy, connection_id: u64) -> CommandHandler {
        let (files, vectors) = (MappedFiles::new(connection_id), IrqVectors::default());
        CommandHandler { function, files, vectors, client_capabilities: None, dma_messages: None }
    }

    pub(super) fn function(&mut self) -> &mut FunctionProxy {
        &mut self.function
    }

    /// Returns the DMA messages, which exist once the client has mapped memory without a file descriptor.
    pub(super) fn dma_messages(&mut self) -> Option<&mut DmaMessages> {
        self.dma_messages.as_mut()
    }

    pub(super) fn execute(&mut self, message: Message) -> CommandResult {
        let Message { header, payload, fds, has_lost_fds } = message;
        if header.is_reply() {
            return Err(CommandError::Malformed("the reply matches no outstanding request".into()));
        }
        if has_lost_fds {
            let reason = "its file descriptors were lost: this process has too many open files (`ulimit -n`)";
            return Err(CommandError::Rejected(Errno::MFILE, reason.into()));
        }
        match (Command::from_repr(header.command), self.client_capabilities) {
            (Some(Command::Version), None) => self.negotiate_version(Version::parse(&payload)?),
            (Some(Command::Version), _) | (_, None) => {
                Err(CommandError::Malformed("VERSION must come first, and only once".into()))
            }
            (Some(Command::DmaMap), _) => self.map_dma(parse(&payload)?.0, fds),
            (Some(Command::DmaUnmap), _) => self.unmap_dma(parse(&payload)?.0),
            (Some(Command::DeviceGetInfo), _) => {
                parse::<DeviceInfo>(&payload)?;
                let flags = DeviceInfo::PCI | DeviceInfo::RESET;
                let (regions, irq_types) = (PCI_REGION_COUNT, PCI_IRQ_TYPE_COUNT);
                Ok(Reply::from_payload(&DeviceInfo { argsz: DeviceInfo::SIZE, flags, regions, irq_types }))
            }
            (Some(Command::DeviceGetRegionInfo), _) => self.query_region_info(parse(&payload)?.0),
            (Some(Command::DeviceGetRegionIoFds), _) => {
                let index = parse::<RegionIoFds>(&payload)?.0.index;
                Ok(Reply::from_payload(&RegionIoFds {
                    argsz: RegionIoFds::SIZE,
                    index,
                    ..RegionIoFds::default()
                }))
            }
            (Some(Command::DeviceGetIrqInfo), _) => self.query_irq_info(parse::<IrqInfo>(&payload)?.0.index),
            (Some(Command::DeviceSetIrqs), _) => {
                let (request, selection) = parse(&payload)?;
                self.set_irqs(request, selection, fds)
            }
            (Some(Command::RegionRead), _) => self.read_region(parse(&payload)?.0),
            (Some(Command::RegionWrite), _) => {
                let (access, data) = parse(&payload)?;
                self.write_region(access, data.to_vec(), header.expects_reply())
            }
            (Some(Command::DeviceReset), _) => {
                self.function.access(|function, now| function.reset(now, ResetCause::Host))?;
                Ok(Reply::default())
            }
            (Some(Command::DmaRead | Command::DmaWrite) | None, _) => {
                Err(CommandError::Rejected(Errno::OPNOTSUPP, "the command is not supported".into()))
            }
        }
    }

    fn negotiate_version(&mut self, client_version: Version) -> CommandResult {
        if client_version.major != 0 {
            let reason = format!("the major version is {}; expected 0", client_version.major);
            return Err(CommandError::Rejected(Errno::OPNOTSUPP, reason));
        }
        self.client_capabilities = Some(client_version.capabilities);
        let server_version = Version {
            major: 0,
            minor: client_version.minor.min(1),
            capabilities: client_version.capabilities.to_reply(),
        };
        let mailbox = server_version.capabilities.has_register_mailbox().then(|| self.create_mailbox());
        Ok(Reply { payload: server_version.emit(), memory: mailbox.transpose()? })
    }

    fn create_mailbox(&mut self) -> Result<MappedRegion, CommandError> {
        let memory = MappedRegion::new_shared("lanai-mailbox", RegisterMailbox::SIZE)
            .map_err(|error| CommandError::Rejected(Errno::NOMEM, error.to_string()))?;
        self.function.add_mailbox(memory.without_file());
        Ok(memory)
    }

    fn map_dma(&mut self, request: DmaMap, files: Vec<OwnedFd>) -> CommandResult {
        let DmaMap { address, size, offset, .. } = request;
        let access = Access::from_bits_truncate(request.flags);
        if size == 0 || !(address | size | offset).is_multiple_of(PAGE_SIZE as u64) {
            return Err(CommandError::invalid(format!("{size} bytes at {address:#x} are not whole pages")));
        }
        let backing = match &files[..] {
            [] => DmaBacking::Remote(self.open_transfer_queue()?),
            [file] => DmaBacking::Mapped(self.files.map_range(file, offset, size, access)?),
            _ => return Err(CommandError::Malformed("the message has more than one file descriptor".into())),
        };
        self.function
            .access(move |function, _| function.map_dma(BusAddr(address), size, access, backing))??;
        Ok(Reply::default())
    }

    fn open_transfer_queue(&mut self) -> Result<Arc<TransferQueue>, CommandError> {
        let dma = match &mut self.dma_messages {
            Some(dma) => dma,
            None => {
                let queue =
                    TransferQueue::new(self.client_capabilities.unwrap_or_default()).map_err(|errno| {
                        CommandError::Rejected(errno, format!("cannot create an eventfd: {errno}"))
                    })?;
                self.dma_messages.insert(DmaMessages::new(queue))
            }
        };
        Ok(dma.queue().clone())
    }

    /// Unmaps any range. The specification requires an exact match, but QEMU relies on VFIO, which does not.
    fn unmap_dma(&mut self, request: DmaUnmap) -> CommandResult {
        let (address, size) = match request.flags {
            0 => (request.address, request.size),
            DmaUnmap::ALL => (0, u64::MAX),
            flags => {
                let reason = format!("flags {flags:#x} are unknown");
                return Err(CommandError::Rejected(Errno::OPNOTSUPP, reason));
            }
        };
        self.function.access(move |function, _| function.unmap_dma(BusAddr(address), size))?;
        self.files.release_unused();
        Ok(Reply::from_payload(&request))
    }

    fn query_region_info(&mut self, request: RegionInfo) -> CommandResult {
        let index = request.index;
        let BarLayout { size, mapped } = match region_from_index(index) {
            Some(Region::Bar(bar)) => {
                self.function.call(move |firmware, _, id| firmware.bar_layout(id, bar))?
            }
            Some(Region::Config) => BarLayout { size: CONFIG_SIZE, mapped: Vec::new() },
            None if index < PCI_REGION_COUNT => BarLayout::default(),
            None => return Err(no_region_error(index)),
        };
        let flags = if size == 0 { 0 } else { RegionInfo::READ | RegionInfo::WRITE };
        // A region has one file, which must have the layout of the BAR. Ranges in other memory are trapped.
        let find_file_origin = |(start, memory): &(usize, MappedRegion)| {
            let (file, offset) = memory.file()?;
            Some((file.as_raw_fd(), offset.checked_sub(*start as u64)?))
        };
        let origin = mapped.iter().find_map(find_file_origin);
        let mappable_ranges =
            || mapped.iter().filter(|range| origin.is_some() && find_file_origin(range) == origin);
        let areas: Vec<_> =
            mappable_ranges().map(|(start, memory)| *start as u64..(start + memory.len()) as u64).collect();
        let memory = mappable_ranges().next().map(|(_, memory)| memory.clone());
        let offset = origin.map_or(0, |(_, offset)| offset);
        let info = RegionInfo { flags, index, size: size as u64, offset, ..RegionInfo::default() };
        let payload = info.emit(&areas, request.argsz);
        // A client that queries only the size provides no space for a file descriptor.
        let is_complete = payload.len() > size_of::<RegionInfo>();
        Ok(Reply { payload, memory: memory.filter(|_| is_complete) })
    }

    fn query_vector_count(&mut self, index: u32) -> Result<usize, CommandError> {
        match InterruptKind::from_repr(index) {
            Some(kind) => Ok(self.function.call(move |firmware, _, id| firmware.vector_count(id, kind))?),
            None if index < PCI_IRQ_TYPE_COUNT => Ok(0),
            None => Err(CommandError::invalid(format!("there is no interrupt type {index}"))),
        }
    }

    fn query_irq_info(&mut self, index: u32) -> CommandResult {
        let count = self.query_vector_count(index)? as u32;
        let maskable =
            if InterruptKind::from_repr(index) == Some(InterruptKind::Intx) { IrqInfo::MASKABLE } else { 0 };
        Ok(Reply::from_payload(&IrqInfo {
            argsz: IrqInfo::SIZE,
            flags: IrqInfo::EVENTFD | maskable,
            index,
            count,
        }))
    }

    fn set_irqs(&mut self, request: IrqSet, selection: &[u8], files: Vec<OwnedFd>) -> CommandResult {
        let available = self.query_vector_count(request.index)?;
        let range = request.start as usize..request.start as usize + request.count as usize;
        if range.end > available {
            return Err(CommandError::invalid(format!("vectors {range:?} exceed the count of {available}")));
        }
        let Some(kind) = InterruptKind::from_repr(request.index) else { return Ok(Reply::default()) };
        let is_current = self.vectors.kind == Some(kind);
        let data = request.flags & (IrqSet::DATA_NONE | IrqSet::DATA_BOOL | IrqSet::DATA_EVENTFD);
        match (data, request.flags & !data) {
            (IrqSet::DATA_NONE, IrqSet::ACTION_TRIGGER) if range.is_empty() => {
                if is_current {
                    self.install_eventfds(kind, Vec::new())?;
                }
            }
            (IrqSet::DATA_EVENTFD, IrqSet::ACTION_TRIGGER) if [0, range.len()].contains(&files.len()) => {
                let mut new_eventfds =
                    files.into_iter().map(IrqEventfd::new).collect::<Result<Vec<_>, _>>()?.into_iter();
                if is_current || new_eventfds.len() > 0 {
                    let mut eventfds = if is_current { self.vectors.eventfds.clone() } else { Vec::new() };
                    eventfds.resize(eventfds.len().max(range.end), None);
                    eventfds[range].fill_with(|| new_eventfds.next());
                    self.install_eventfds(kind, eventfds)?;
                }
            }
            (
                IrqSet::DATA_NONE | IrqSet::DATA_BOOL,
                action @ (IrqSet::ACTION_TRIGGER | IrqSet::ACTION_MASK | IrqSet::ACTION_UNMASK),
            ) if is_current && (data == IrqSet::DATA_NONE || selection.len() >= range.len()) => {
                let selected = range
                    .enumerate()
                    .filter(|(index, _)| data == IrqSet::DATA_NONE || selection[*index] != 0);
                let eventfds: Vec<_> =
                    selected.filter_map(|(_, vector)| self.vectors.eventfds.get(vector)?.clone()).collect();
                eventfds.into_iter().try_for_each(|eventfd| self.apply_irq_action(eventfd, kind, action))?;
            }
            _ => {
                let reason =
                    format!("flags {:#x} are invalid for this interrupt type and state", request.flags);
                return Err(CommandError::invalid(reason));
            }
        }
        Ok(Reply::default())
    }

    /// Replaces the eventfds of the interrupt type `kind`. An empty list disables that type.
    fn install_eventfds(
        &mut self,
        kind: InterruptKind,
        eventfds: Vec<Option<Arc<IrqEventfd>>>,
    ) -> Result<(), CommandError> {
        let create_trigger =
            |eventfd: Arc<IrqEventfd>| Box::new(move || eventfd.signal()) as InterruptTrigger;
        let triggers: Vec<_> = eventfds.iter().map(|eventfd| eventfd.clone().map(create_trigger)).collect();
        self.vectors = IrqVectors { kind: (!eventfds.is_empty()).then_some(kind), eventfds };
        if triggers.is_empty() {
            self.function.access(|function, _| function.context.disconnect_interrupts())?;
        } else {
            self.function
                .call(move |firmware, now, id| firmware.connect_interrupts(now, id, kind, triggers))??;
        }
        Ok(())
    }

    fn apply_irq_action(
        &mut self,
        eventfd: Arc<IrqEventfd>,
        kind: InterruptKind,
        action: u32,
    ) -> Result<(), CommandError> {
        match action {
            IrqSet::ACTION_TRIGGER => eventfd.signal(),
            _ if kind != InterruptKind::Intx => {
                return Err(CommandError::invalid("only INTx can be masked"));
            }
            IrqSet::ACTION_MASK => eventfd.set_masked(true),
            _ => self.function.access(move |function, _| {
                eventfd.set_masked(false);
                function.context.resignal_intx();
            })?,
        }
        Ok(())
    }

    fn read_region(&mut self, access: RegionAccess) -> CommandResult {
        let (region, offset) = decode_access(access)?;
        let mut payload = access.as_bytes().to_vec();
        payload.resize(payload.len() + access.count as usize, 0);
        let payload = self.function.access(move |function, now| {
            function.read(now, region, offset, &mut payload[size_of::<RegionAccess>()..]).map(|()| payload)
        })??;
        Ok(Reply { payload, memory: None })
    }

    fn write_region(&mut self, access: RegionAccess, data: Vec<u8>, expects_reply: bool) -> CommandResult {
        let (region, offset) = decode_access(access)?;
        if data.len() != access.count as usize {
            let reason = format!("count is {}, but the data has {} bytes", access.count, data.len());
            return Err(CommandError::Malformed(reason));
        }
        if expects_reply {
            self.function.call(move |firmware, now, id| firmware.write(now, id, region, offset, &data))??;
        } else {
            self.function.post(move |firmware, now, id| {
                if let Err(error) = firmware.write(now, id, region, offset, &data) {
                    log::warn!("{id}: rejected {}: {error}", Command::RegionWrite);
                }
            })?;
        }
        Ok(Reply::from_payload(&access))
    }
}

fn decode_access(access: RegionAccess) -> Result<(Region, usize), CommandError> {
    let RegionAccess { offset, region: index, count } = access;
    if count as usize > MAX_TRANSFER_LEN {
        let reason = format!("count {count} exceeds the negotiated limit of {MAX_TRANSFER_LEN} bytes");
        return Err(CommandError::Malformed(reason));
    }
    let region = region_from_index(index).ok_or_else(|| no_region_error(index))?;
    Ok((region, offset as usize))
}

fn no_region_error(index: u32) -> CommandError {
    CommandError::invalid(format!("there is no region {index}"))
}
