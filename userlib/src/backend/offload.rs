//! The offload backend: the engine runs in the firmware of a NIC that has the lanai extension.

use std::sync::Arc;

use lanai_driver::myri10g::{Card, Extension};
use lanai_driver::{Error, Result, Time};
use lanai_hal::{Device, DmaMemory, InterruptKind};
use lanai_protocol::myri10g::extension::Features;
use lanai_protocol::myri10g::{Command, IDS, Status};
use lanai_transport::{ATTACH_COMMAND, ring};

use super::traits::{Backend, StartedBackend};

struct OffloadBackend {
    /// Declared first, so that the NIC stops before its rings are unmapped.
    card: Card,
    extension: Extension,
    _rings: DmaMemory,
}

/// Starts the engine in the firmware of `device`. Returns `None` if the firmware cannot run one.
pub(crate) fn start_backend(device: &Arc<dyn Device>) -> Result<Option<StartedBackend>> {
    if !IDS.contains(&device.read_id()?) {
        return Ok(None);
    }
    let card = Card::open(device)?;
    card.reset()?;
    let Some(extension) = card.enable_extension(Features::empty())? else { return Ok(None) };
    let interrupt = device.set_interrupts(InterruptKind::MsiX, 1)?.pop();
    let interrupt = interrupt.ok_or_else(|| Error::device_protocol("the MSI-X vector count", 0, 1))?;
    let ring_memory = DmaMemory::new(device, ring::SHARED_BYTES)?;
    let attach = Command(ATTACH_COMMAND);
    match card.try_command(attach, [ring_memory.address().low(), ring_memory.address().high(), 0])? {
        Ok(_) => {}
        // The firmware cannot map the rings, as in a guest whose memory is not shared.
        Err(Status::OUT_OF_RANGE) => return Ok(None),
        Err(status) => return Err(Error::refused(format!("command {attach}"), status.to_string())),
    }
    let (mac, rings) = (card.mac(), ring_memory.mapped_region().clone());
    let backend = Box::new(OffloadBackend { card, extension, _rings: ring_memory });
    Ok(Some(StartedBackend { backend, device: device.clone(), mac, rings, interrupt, is_offloaded: true }))
}

impl Backend for OffloadBackend {
    fn ring_doorbell(&mut self) -> Result<()> {
        self.extension.wake_firmware()
    }

    fn poll(&mut self) -> Result<bool> {
        self.card.device().check_present()?;
        self.extension.check_failure()?;
        Ok(false)
    }

    fn prepare_to_sleep(&mut self) -> Result<Time> {
        Ok(Time::NEVER)
    }

    fn stop(&mut self) -> Result<()> {
        self.card.stop()
    }
}
