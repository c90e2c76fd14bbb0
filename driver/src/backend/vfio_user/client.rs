//! The [`Device`] operations as vfio-user commands.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::{Arc, Mutex};

use lanai_hal::channel::{Channel, connect};
use lanai_hal::{
    BarLayout, ClaimState, Device, Interrupt, IovaAllocator, MappedRegion, PAGE_SIZE, Runtime, lock_mutex,
};
use lanai_protocol::BusAddr;
use lanai_protocol::pci::{Access, InterruptKind, Region};
use lanai_protocol::vfio_user::{Capabilities, Command};

use super::connection::{Connection, REQUEST_TIMEOUT};
use super::interrupts::{disable_interrupts, enable_interrupts};
use super::session::Session;
use crate::backend::check_unmap_range;
use crate::{Error, Result, ValidationError};

/// One connection to a vfio-user server, which represents one PCI function. Dropping it releases the function.
pub struct Client {
    session: Arc<Session>,
    connection: Connection<Arc<Session>>,
    runtime: Runtime,
    claim_state: ClaimState,
    iova_allocator: Mutex<IovaAllocator>,
    /// The kind of interrupt that is enabled, and the number of vectors.
    enabled_vectors: Mutex<Option<(InterruptKind, usize)>>,
}

impl Client {
    /// Connects to the socket at `path`. `name` identifies the device in error messages.
    ///
    /// # Errors
    /// [`Error::System`] if no server listens at `path`, [`Error::Refused`] if the server rejects the connection, or
    /// [`Error::Unsupported`] if it has another protocol version or its device is not a PCI function.
    pub fn connect(path: &Path, name: impl Into<String>) -> Result<Client> {
        let socket = connect(path, REQUEST_TIMEOUT)?;
        let session = Session::start(name.into(), Channel::new(socket, REQUEST_TIMEOUT))?;
        let (connection, _) =
            Connection::negotiate(session.clone(), Capabilities::LOCAL).inspect_err(|_| session.close())?;
        Ok(Client {
            session,
            connection,
            runtime: Runtime::system(),
            claim_state: ClaimState::default(),
            iova_allocator: Mutex::default(),
            enabled_vectors: Mutex::default(),
        })
    }

    fn remove_mapping(&self, address: BusAddr, len: usize) {
        self.session.remove_mapping(address);
        lock_mutex(&self.iova_allocator).free(address, len);
    }
}

// SAFETY: each allocation is a new memfd, and mapped memory is accessed only by the server's DMA.
#[allow(unsafe_code)]
unsafe impl Device for Client {
    fn name(&self) -> &str {
        self.session.name()
    }

    fn claim_state(&self) -> &ClaimState {
        &self.claim_state
    }

    fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    fn read(&self, region: Region, offset: usize, data: &mut [u8]) -> Result<()> {
        self.connection.read(region, offset, data)
    }

    fn write(&self, region: Region, offset: usize, data: &[u8]) -> Result<()> {
        self.connection.write(region, offset, data)
    }

    fn write_posted(&self, region: Region, offset: usize, data: &[u8]) -> Result<()> {
        self.connection
            .write_in_chunks(region, offset, data, |parts| self.session.post(Command::RegionWrite, parts))
    }

    fn map_bar(&self, index: u8) -> Result<BarLayout> {
        let region = self.connection.query_region(index.into())?;
        let mut layout = BarLayout { size: region.size as usize, mapped: Vec::new() };
        let Some((file, file_offset)) = &region.file else { return Ok(layout) };
        for area in region.areas {
            let len = (area.end - area.start) as usize;
            let memory = MappedRegion::map_file(file, file_offset + area.start, len, Access::READ_WRITE)?;
            layout.mapped.push((area.start as usize, memory));
        }
        Ok(layout)
    }

    fn allocate(&self, len: usize) -> Result<MappedRegion> {
        MappedRegion::new_shared("lanai-dma", len)
    }

    /// Maps `memory`. If it has no file, each DMA access to it is a message on the socket.
    fn map_dma(&self, memory: &MappedRegion, access: Access) -> Result<BusAddr> {
        let address = lock_mutex(&self.iova_allocator).allocate(memory.len(), PAGE_SIZE)?;
        self.session.add_mapping(address, memory.without_file(), access);
        match self.connection.map_dma(address, memory.len() as u64, access, memory.file()) {
            Ok(()) => Ok(address),
            // The server may still create the mapping, so its addresses stay allocated.
            Err(error @ Error::Timeout { .. }) => Err(error),
            Err(error) => {
                self.remove_mapping(address, memory.len());
                Err(error)
            }
        }
    }

    fn unmap_dma(&self, address: BusAddr, len: usize) -> Result<()> {
        self.session.check_open()?;
        check_unmap_range(address, len, self.session.mapping_len(address))?;
        self.connection.unmap_dma(address, len as u64)?;
        self.remove_mapping(address, len);
        Ok(())
    }

    fn vector_count(&self, kind: InterruptKind) -> Result<usize> {
        self.connection.query_vector_count(kind)
    }

    fn set_interrupts(&self, kind: InterruptKind, count: usize) -> Result<Vec<Interrupt>> {
        ValidationError::check_range("the interrupt vector count", count, 0..=self.vector_count(kind)?)
            .map_err(Error::Unsupported)?;
        let mut current = lock_mutex(&self.enabled_vectors);
        if let Some((old_kind, old_count)) = current.take() {
            disable_interrupts(&self.connection, old_kind, old_count)?;
        }
        let interrupts = (0..count).map(|_| Interrupt::new(&self.runtime)).collect::<Result<Vec<_>>>()?;
        self.session.set_interrupts(interrupts.clone());
        *current = (count > 0).then_some((kind, count));
        let eventfds: Vec<BorrowedFd> = interrupts.iter().filter_map(Interrupt::eventfd).collect();
        self.connection.assign_eventfds(kind, 0, &eventfds)?;
        if count > 0 {
            enable_interrupts(&self.connection, kind, count)?;
        }
        Ok(interrupts)
    }

    fn reset(&self) -> Result<()> {
        self.connection.reset()
    }

    fn check_present(&self) -> Result<()> {
        self.session.check_open()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.session.close();
    }
}
