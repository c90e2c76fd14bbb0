//! A PCI function whose BARs are all unmapped, on a clock that jumps to each deadline.

use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use lanai_hal::{
    Access, BarLayout, ClaimState, Device, Executor, Interrupt, InterruptKind, IovaAllocator, MappedRegion,
    PAGE_SIZE, PciId, Region, Runtime, lock_mutex,
};
use lanai_protocol::pci::{self, CONFIG_SIZE};

use crate::{BusAddr, Config, Error, Nic, Result, Time};

const BAR_SIZE: usize = 128 << 10;

#[derive(Default)]
struct Clock(Mutex<Time>);

impl Executor for Clock {
    fn now(&self) -> Time {
        *lock_mutex(&self.0)
    }

    fn park_until(&self, deadline: Time) {
        *lock_mutex(&self.0) = deadline;
    }

    fn waker(&self) -> Waker {
        Waker::noop().clone()
    }

    fn spawn(&self, _: Box<dyn FnOnce() + Send>) -> Result<()> {
        Err(Error::missing_feature("thread support in the mock clock"))
    }

    fn empty_poll(&self) {}
}

/// A model of the registers in BAR0, each of which is accessed at its full width.
pub(super) trait RegisterModel: Send + 'static {
    fn read(&mut self, offset: usize) -> u64;
    fn write(&mut self, offset: usize, value: u64);
}

pub(super) struct MockState<M> {
    pub(super) model: M,
    pub(super) config: Vec<u8>,
    /// Until this time the function does not respond, and its command register reads as through kernel VFIO.
    pub(super) absent_until: Time,
    /// The BAR0 offset and value of each [`Device::write_posted`].
    pub(super) posted_writes: Vec<(usize, u64)>,
    iova_allocator: IovaAllocator,
}

pub(super) struct MockDevice<M> {
    runtime: Runtime,
    claim_state: ClaimState,
    state: Mutex<MockState<M>>,
}

fn decode_value(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

impl<M: RegisterModel> MockDevice<M> {
    /// Creates a function with `capabilities`, each an id and the bytes after its header, packed from offset 0x40.
    pub(super) fn new(id: PciId, capabilities: &[(u8, Vec<u8>)], model: M) -> Arc<MockDevice<M>> {
        let mut config = vec![0; CONFIG_SIZE];
        config[..4].copy_from_slice(&[id.vendor.to_le_bytes(), id.device.to_le_bytes()].concat());
        config[pci::STATUS] = 0x10;
        let (mut pointer, mut offset) = (pci::CAPABILITIES, 0x40);
        for (id, body) in capabilities {
            (config[pointer], config[offset]) = (offset as u8, *id);
            config[offset + 2..][..body.len()].copy_from_slice(body);
            (pointer, offset) = (offset + 1, offset + (2 + body.len()).next_multiple_of(4));
        }
        let (absent_until, iova_allocator) = (Time::ZERO, IovaAllocator::default());
        let state =
            Mutex::new(MockState { model, config, absent_until, posted_writes: Vec::new(), iova_allocator });
        Arc::new(MockDevice {
            runtime: Runtime::simulated(Arc::new(Clock::default())),
            claim_state: ClaimState::default(),
            state,
        })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, MockState<M>> {
        lock_mutex(&self.state)
    }

    pub(super) fn open_nic(self: &Arc<Self>, mtu: usize) -> Result<Nic> {
        Nic::open(self.clone(), &Config { mtu, receive_buffers: 8, spare_buffers: 8, ..Config::default() })
    }
}

// SAFETY: each allocation is a new mapping, and the mock performs no DMA.
#[allow(unsafe_code)]
unsafe impl<M: RegisterModel> Device for MockDevice<M> {
    fn name(&self) -> &str {
        "mock"
    }

    fn claim_state(&self) -> &ClaimState {
        &self.claim_state
    }

    fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    fn read(&self, region: Region, offset: usize, data: &mut [u8]) -> Result<()> {
        let mut state = self.state();
        match region {
            Region::Config if offset == pci::COMMAND && self.runtime.now() < state.absent_until => {
                data.copy_from_slice(&(!pci::INTX_DISABLE).to_le_bytes());
            }
            Region::Config => data.copy_from_slice(&state.config[offset..][..data.len()]),
            Region::Bar(0) => data.copy_from_slice(&state.model.read(offset).to_le_bytes()[..data.len()]),
            Region::Bar(index) => panic!("BAR{index} was read"),
        }
        Ok(())
    }

    fn write(&self, region: Region, offset: usize, data: &[u8]) -> Result<()> {
        match region {
            Region::Config => self.state().config[offset..][..data.len()].copy_from_slice(data),
            Region::Bar(0) => self.state().model.write(offset, decode_value(data)),
            Region::Bar(index) => panic!("BAR{index} was written"),
        }
        Ok(())
    }

    fn write_posted(&self, region: Region, offset: usize, data: &[u8]) -> Result<()> {
        self.state().posted_writes.push((offset, decode_value(data)));
        self.write(region, offset, data)
    }

    fn map_bar(&self, _: u8) -> Result<BarLayout> {
        Ok(BarLayout { size: BAR_SIZE, mapped: Vec::new() })
    }

    fn allocate(&self, len: usize) -> Result<MappedRegion> {
        MappedRegion::new_anonymous(len)
    }

    fn map_dma(&self, memory: &MappedRegion, _: Access) -> Result<BusAddr> {
        self.state().iova_allocator.allocate(memory.len(), PAGE_SIZE)
    }

    fn unmap_dma(&self, _: BusAddr, _: usize) -> Result<()> {
        Ok(())
    }

    fn vector_count(&self, _: InterruptKind) -> Result<usize> {
        Ok(1)
    }

    fn set_interrupts(&self, _: InterruptKind, count: usize) -> Result<Vec<Interrupt>> {
        (0..count).map(|_| Interrupt::new(&self.runtime)).collect()
    }

    fn reset(&self) -> Result<()> {
        Ok(())
    }
}
