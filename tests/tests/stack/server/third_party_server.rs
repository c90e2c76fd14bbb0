//! Tests of lanai's vfio-user client with the `vfio_user` crate's server. The mock device behaves like one that QEMU
//! serves: no BAR can be mapped, and setting eventfds does not by itself enable interrupts.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;

use lanai_driver::seam::{Bar, Device, DmaMemory, InterruptKind, PciId, Region};
use lanai_driver::vfio_user::Client;
use lanai_firmware::ConfigSpace;
use lanai_protocol::vfio_user::{IrqInfo, RegionInfo};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, Server, ServerBackend, ServerRegion};

use super::CONFIG_REGION;

const MSI_OFFSET: usize = 0x40;
const MSIX_OFFSET: usize = 0x60;
const VECTOR_COUNT: usize = 4;
/// Offset in BAR0, after the MSI-X table. Writing a vector number to this register raises that vector.
const DOORBELL_OFFSET: usize = 0x100;
const BAR_SIZE: usize = 4096;

struct StrictDevice {
    config: Vec<u8>,
    bar: Vec<u8>,
    eventfds: Vec<File>,
    /// Whether the server rejects writes to the MSI-X table and treats every vector as unmasked.
    rejects_table_writes: bool,
}

impl StrictDevice {
    fn new(rejects_table_writes: bool) -> StrictDevice {
        let config = ConfigSpace::ethernet(PciId { vendor: 0x1234, device: 2 })
            .with_bar(0, BAR_SIZE, false)
            .with_capability(MSI_OFFSET as u8, 0x05)
            .with_register(MSI_OFFSET + 2, &[0x84, 0x01], &[]) // 4 vectors, 64-bit, maskable
            .with_register(MSI_OFFSET + 0x10, &[0x0f], &[])
            .with_capability(MSIX_OFFSET as u8, 0x11)
            .with_register(MSIX_OFFSET + 2, &[VECTOR_COUNT as u8 - 1, 0x40], &[]); // function mask set
        let mut bar = vec![0; BAR_SIZE];
        (0..VECTOR_COUNT).for_each(|vector| bar[16 * vector + 12] = u8::from(!rejects_table_writes));
        StrictDevice {
            config: config.bytes()[..256].to_vec(),
            bar,
            eventfds: Vec::new(),
            rejects_table_writes,
        }
    }

    fn can_send(&self, vector: usize) -> bool {
        let msi_control = self.config[MSI_OFFSET + 2];
        let by_msi = msi_control & 1 != 0
            && vector < 1 << (msi_control >> 4 & 7)
            && self.config[MSI_OFFSET + 0x10] >> vector & 1 == 0;
        let by_msix = self.config[MSIX_OFFSET + 3] & 0xc0 == 0x80 && self.bar[16 * vector + 12] == 0;
        by_msi != by_msix
    }

    fn region_mut(&mut self, region: u32, offset: u64, len: usize) -> io::Result<&mut [u8]> {
        let bytes = if region == CONFIG_REGION { &mut self.config } else { &mut self.bar };
        bytes.get_mut(offset as usize..offset as usize + len).ok_or(io::ErrorKind::InvalidInput.into())
    }
}

impl ServerBackend for StrictDevice {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        self.region_mut(region, offset, data.len()).map(|bytes| data.copy_from_slice(bytes))
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        match (region, offset as usize) {
            (0, _) if self.config[4] & 2 == 0 => Ok(()),
            (0, DOORBELL_OFFSET) if self.can_send(data[0].into()) => {
                self.eventfds[usize::from(data[0])].write_all(&1u64.to_ne_bytes())
            }
            (0, ..DOORBELL_OFFSET) if self.rejects_table_writes => Err(io::ErrorKind::Unsupported.into()),
            _ => self.region_mut(region, offset, data.len()).map(|bytes| bytes.copy_from_slice(data)),
        }
    }

    fn dma_map(&mut self, _: DmaMapFlags, _: u64, _: u64, _: u64, file: Option<File>) -> io::Result<()> {
        file.ok_or(io::ErrorKind::Unsupported)?.write_all(b"DMA")
    }

    fn dma_unmap(&mut self, _: DmaUnmapFlags, _: u64, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn set_irqs(
        &mut self,
        _index: u32,
        _flags: u32,
        start: u32,
        _count: u32,
        files: Vec<File>,
    ) -> io::Result<()> {
        self.eventfds.truncate(start as usize);
        self.eventfds.extend(files);
        Ok(())
    }
}

fn connect_to(mut backend: StrictDevice) -> Arc<dyn Device> {
    let describe_region = |index| {
        let mut region =
            ServerRegion { region_info: Default::default(), sparse_areas: Vec::new(), mmap_fd: None };
        let info = &mut region.region_info;
        (info.argsz, info.index, info.flags) =
            (RegionInfo::SIZE, index, RegionInfo::READ | RegionInfo::WRITE);
        info.size = match index {
            0 => BAR_SIZE as u64,
            CONFIG_REGION => 256,
            _ => 0,
        };
        region
    };
    let describe_irq =
        |index| vfio_user::IrqInfo { index, flags: IrqInfo::EVENTFD, count: VECTOR_COUNT as u32 };
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("third-party.sock");
    let server =
        Server::new(&path, true, (0..3).map(describe_irq).collect(), (0..9).map(describe_region).collect());
    std::thread::spawn(move || server.unwrap().run(&mut backend).unwrap());
    Arc::new(Client::connect(&path, "third-party").unwrap())
}

/// Enables `vector_count` vectors of `kind`, posts a doorbell for each, and checks that each arrives.
fn check_vectors_arrive(device: &Arc<dyn Device>, kind: InterruptKind, vector_count: usize) {
    let interrupts = device.set_interrupts(kind, vector_count).unwrap();
    device.set_bus_master(true).unwrap();
    for (vector, interrupt) in interrupts.iter().enumerate() {
        device.write_posted(Region::Bar(0), DOORBELL_OFFSET, &[vector as u8]).unwrap();
        // The read flushes the posted write.
        device.read_id().unwrap();
        assert!(interrupt.take_pending(), "{kind:?} vector {vector}");
    }
}

#[test]
fn client_enables_and_unmasks_vectors_of_third_party_server() {
    let device = connect_to(StrictDevice::new(false));
    for (kind, vector_count) in [(InterruptKind::MsiX, 3), (InterruptKind::Msi, 3), (InterruptKind::MsiX, 1)]
    {
        check_vectors_arrive(&device, kind, vector_count);
    }
    let bar = Bar::map(&device, 0).unwrap();
    assert_eq!([0, 1, 2, 3].map(|vector| bar.read::<u8>(16 * vector + 12).unwrap()), [0, 1, 1, 1]);
}

#[test]
fn client_receives_interrupts_when_server_rejects_table_writes() {
    check_vectors_arrive(&connect_to(StrictDevice::new(true)), InterruptKind::MsiX, 2);
}

#[test]
fn client_maps_memory_and_resets_third_party_server() {
    let device = connect_to(StrictDevice::new(false));
    let memory = DmaMemory::new(&device, 4096).unwrap();
    assert_eq!(memory.span().at(0, 3).to_vec(), b"DMA");
    memory.revoke_access().unwrap();
    device.reset().unwrap();
}
