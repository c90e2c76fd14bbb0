//! Checks that remote access to memory stops when its owner revokes it, and when the NIC fails.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lanai_driver::BusAddr;
use lanai_driver::seam::{BarLayout, Interrupt, InterruptKind, MappedRegion, Region as PciRegion, Runtime};
use lanai_harness::FirmwareProcess;
use lanai_protocol::pci::Access;
use lanai_userlib::{Descriptor, MemoryAttributes, Priority, Queue, Region};

use super::*;

const LEN: usize = 8 << 20;
const SENTINEL: u8 = 9;

/// Calls `start`, which begins a large RDMA read and revokes access. Then writes `SENTINEL` to the last byte of the
/// region, and asserts that the read fails without returning that byte.
fn assert_read_is_aborted(
    remote: &Adapter,
    is_mapped: bool,
    start: impl FnOnce(&mut Region) -> Box<dyn FnOnce() -> (bool, Buffer)>,
) {
    let mut region =
        remote.register(make_buffer(remote, is_mapped, &vec![1; LEN]), MemoryAttributes::SHARED).unwrap();
    let wait_for_read = start(&mut region);
    region.write(LEN - 1, &[SENTINEL]).unwrap();
    let (has_succeeded, read) = wait_for_read();
    assert_eq!((has_succeeded, read[0], read[LEN - 1]), (false, 1, 0));
}

fn wait_until_read_in_progress(reader: &Adapter) {
    let initial_bytes = reader.query_counters().unwrap().received_bytes;
    wait_until(reader, || reader.query_counters().unwrap().received_bytes > initial_bytes + 200_000);
}

#[test]
fn rdma_read_fails_when_access_is_revoked() {
    let revocations: [fn(&mut Region, &Vi); 5] = [
        |region, _| region.set_attributes(MemoryAttributes::default()).unwrap(),
        |region, vi| {
            let tag = vi.adapter().allocate_protection_tag();
            region.set_attributes(MemoryAttributes { tag, ..MemoryAttributes::SHARED }).unwrap();
        },
        |_, vi| vi.set_attributes(ViAttributes { rdma_read: false, ..vi.attributes() }).unwrap(),
        |_, vi| {
            vi.set_attributes(ViAttributes { tag: vi.adapter().allocate_protection_tag(), ..vi.attributes() })
                .unwrap()
        },
        |_, vi| vi.disconnect(),
    ];
    for (transport, is_mapped) in
        [(Transport::Offload, true), (Transport::Offload, false), (Transport::Software, false)]
    {
        run_simulation(
            &"clock = 'virtual'".parse().unwrap(),
            [Transport::Offload, transport],
            |local, remote| {
                for revoke_access in revocations {
                    assert_read_is_aborted(&remote, is_mapped, |region| {
                        let (reader, owner) = connect_vis(&local, &remote, ViAttributes::default());
                        reader
                            .post_send(Descriptor::read(local.buffer(LEN).unwrap(), region.remote()))
                            .unwrap();
                        wait_until_read_in_progress(&local);
                        revoke_access(region, &owner);
                        Box::new(move || {
                            let completion = reader.wait(Queue::Send, TIMEOUT).unwrap();
                            drop(owner);
                            (completion.result.is_ok(), completion.data.into_buffer().unwrap())
                        })
                    });
                }
                assert_read_is_aborted(&remote, is_mapped, |region| {
                    let (reader, owner) = (local.port(1).unwrap(), remote.port(1).unwrap());
                    reader
                        .get(owner.address(), Priority::Low, local.buffer(LEN).unwrap(), region.remote(), 0)
                        .unwrap();
                    wait_until_read_in_progress(&local);
                    drop(owner);
                    Box::new(move || {
                        reader
                            .wait(TIMEOUT)
                            .map(|completion| (completion.result.is_ok(), completion.buffer))
                            .unwrap()
                    })
                });
            },
        );
    }
}

/// A device that can be made to fail every driver access while it continues to perform DMA.
struct UnresponsiveDevice {
    device: Arc<dyn Device>,
    is_unresponsive: AtomicBool,
    /// Whether `unmap_dma` still succeeds in that state, as it does with an IOMMU.
    has_iommu: bool,
}

// SAFETY: `allocate` and `map_dma` are forwarded unchanged.
#[allow(unsafe_code)]
unsafe impl Device for UnresponsiveDevice {
    fn claim_state(&self) -> &lanai_driver::seam::ClaimState {
        self.device.claim_state()
    }
    fn check_present(&self) -> lanai_driver::Result<()> {
        if self.is_unresponsive.load(Relaxed) { Err(self.device.gone_error()) } else { Ok(()) }
    }
    fn write(&self, region: PciRegion, offset: usize, data: &[u8]) -> lanai_driver::Result<()> {
        self.check_present().and_then(|()| self.device.write(region, offset, data))
    }
    fn read(&self, region: PciRegion, offset: usize, data: &mut [u8]) -> lanai_driver::Result<()> {
        self.check_present().and_then(|()| self.device.read(region, offset, data))
    }
    fn reset(&self) -> lanai_driver::Result<()> {
        self.check_present().and_then(|()| self.device.reset())
    }
    fn unmap_dma(&self, address: BusAddr, len: usize) -> lanai_driver::Result<()> {
        if self.has_iommu { Ok(()) } else { self.check_present() }
            .and_then(|()| self.device.unmap_dma(address, len))
    }
    fn name(&self) -> &str {
        self.device.name()
    }
    fn runtime(&self) -> &Runtime {
        self.device.runtime()
    }
    fn map_bar(&self, index: u8) -> lanai_driver::Result<BarLayout> {
        self.device.map_bar(index)
    }
    fn allocate(&self, len: usize) -> lanai_driver::Result<MappedRegion> {
        self.device.allocate(len)
    }
    fn map_dma(&self, memory: &MappedRegion, access: Access) -> lanai_driver::Result<BusAddr> {
        self.device.map_dma(memory, access)
    }
    fn vector_count(&self, kind: InterruptKind) -> lanai_driver::Result<usize> {
        self.device.vector_count(kind)
    }
    fn set_interrupts(&self, kind: InterruptKind, count: usize) -> lanai_driver::Result<Vec<Interrupt>> {
        self.device.set_interrupts(kind, count)
    }
}

fn assert_no_dma_after_device_loss(device: Arc<dyn Device>, has_iommu: bool, peer: &Adapter) {
    let unresponsive_device =
        Arc::new(UnresponsiveDevice { device, is_unresponsive: AtomicBool::new(false), has_iommu });
    let owner = Adapter::new(unresponsive_device.clone()).unwrap();
    let (sender, receiver) = connect_vis(peer, &owner, ViAttributes::default());
    let region = owner.register(make_buffer(&owner, true, &[5; 4000]), MemoryAttributes::SHARED).unwrap();
    let remote_address = region.remote();
    receiver.post_receive(make_buffer(&owner, true, &[6; 4000]), 0).unwrap();
    owner.query_counters().unwrap();
    unresponsive_device.is_unresponsive.store(true, Relaxed);
    let completion = receiver.wait(Queue::Receive, TIMEOUT).unwrap();
    assert_eq!(completion.result.unwrap_err().cause, Cause::DeviceLost);
    let (received, registered) = (completion.data.into_buffer().unwrap(), region.deregister());

    sender.post_send(Descriptor::write(make_buffer(peer, true, &[1; 4000]), remote_address)).unwrap();
    sender.send_copy(&[1; 4000], None, 0).unwrap();
    (0..2).for_each(|_| _ = sender.wait(Queue::Send, TIMEOUT).unwrap());
    assert!(*registered == [5; 4000] && *received == [6; 4000]);
}

#[test]
fn unresponsive_device_is_unmapped_before_buffers_are_returned() {
    let simulation = Simulation::new(&Cluster::new(2)).unwrap();
    assert_no_dma_after_device_loss(
        simulation.device(0).unwrap(),
        true,
        &open_adapter(&simulation, 1, Transport::Offload),
    );
}

#[test]
fn unresponsive_firmware_process_cannot_write_returned_buffers() {
    let firmware = FirmwareProcess::start(2).unwrap();
    assert_no_dma_after_device_loss(
        firmware.open_device(0).unwrap(),
        false,
        &Adapter::new(firmware.open_device(1).unwrap()).unwrap(),
    );
}
