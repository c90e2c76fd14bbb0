//! The stages that do not require a peer.

use std::time::Duration;

use lanai_driver::ethernet::MIN_FRAME;
use lanai_driver::myri10g::Card;
use lanai_driver::pci::ConfigSpace;
use lanai_driver::{Error, MacAddr, Model, Nic};
use lanai_hal::Region;
use lanai_protocol::pci::{BUS_MASTER, COMMAND};

use super::fixture::Fixture;
use super::frames::{FRAME_TIMEOUT, build_test_frame};
use super::result::{StageError, StageResult, ensure};

/// Checks that lanai has a driver for the device, and reports its PCI Express link and latched errors.
pub(crate) fn check_identity(fixture: &Fixture) -> StageResult {
    let id = fixture.device.read_id()?;
    let model = Model::from_id(id).ok_or(Error::UnknownCard(id))?;
    let config = ConfigSpace::read(&*fixture.device)?;
    let link = config.link().map(|link| format!(", PCI Express {link}")).unwrap_or_default();
    let errors = config.errors().join(", ");
    let errors = if errors.is_empty() { errors } else { format!("; latched errors: {errors}") };
    Ok(format!("{model} ({id}){link}{errors}"))
}

/// Checks that the MAC address survives a function reset, and that closing the NIC disables bus mastering.
pub(crate) fn check_reset(fixture: &Fixture) -> StageResult {
    let start_and_stop = || -> StageResult<(String, MacAddr)> {
        let nic = fixture.open_nic()?;
        let identity = (nic.model()?, nic.mac());
        nic.close()?;
        let mut command = [0; 2];
        fixture.device.read(Region::Config, COMMAND, &mut command)?;
        ensure(u16::from_le_bytes(command) & BUS_MASTER == 0, || {
            "bus mastering is still enabled after closing the NIC".into()
        })?;
        Ok(identity)
    };
    let (model, mac) = start_and_stop()?;
    ensure(!mac.is_multicast() && mac != MacAddr::default(), || {
        format!("the MAC address {mac} is zero or multicast")
    })?;
    let note = match fixture.device.reset() {
        Err(Error::Unsupported(_)) => "; no function reset available, so only the driver's reset was tested",
        result => result.map(|()| "")?,
    };
    let (_, mac_after_reset) = start_and_stop()?;
    ensure(mac_after_reset == mac, || {
        format!("the reset changed the MAC address from {mac} to {mac_after_reset}")
    })?;
    Ok(format!("{model}, MAC {mac}{note}"))
}

/// Checks DMA in both directions, with the firmware's DMA test on a Myri-10G and with one transmission on other
/// NICs.
pub(crate) fn check_dma(fixture: &Fixture) -> StageResult {
    if Model::from_id(fixture.device.read_id()?) == Some(Model::Myri10G) {
        let rates = Card::open(&fixture.device)?.test_dma()?;
        return Ok(format!("read {:.0} MB/s, write {:.0} MB/s, timed by the NIC", rates.read, rates.write));
    }
    let (mut nic, _peer) = fixture.open_nic_and_optional_peer()?;
    send_to_own_address(&mut nic)?;
    nic.flush(FRAME_TIMEOUT)?;
    Ok("the NIC read a descriptor and wrote its completion".into())
}

pub(crate) fn check_link(fixture: &Fixture) -> StageResult {
    Ok(if fixture.open_nic_and_optional_peer()?.1.is_some() { "up at both ends" } else { "up" }.into())
}

/// Checks that an armed NIC interrupts on a transmit completion and, if there is a peer, on a received frame.
pub(crate) fn check_interrupts(fixture: &Fixture) -> StageResult {
    const ROUND_COUNT: usize = 4;
    let (mut nic, mut peer) = fixture.open_nic_and_optional_peer()?;
    for _ in 0..ROUND_COUNT {
        arm_until_idle(&mut nic)?;
        send_to_own_address(&mut nic)?;
        expect_interrupt(&nic, "a transmit completion")?;
        nic.flush(FRAME_TIMEOUT)?;
        if let Some(peer) = &mut peer {
            arm_until_idle(&mut nic)?;
            peer.send_frame(&build_test_frame(nic.mac(), peer.mac(), MIN_FRAME))?;
            expect_interrupt(&nic, "a received frame")?;
        }
    }
    Ok(format!(
        "{ROUND_COUNT} for transmit completions, {} for received frames",
        if peer.is_some() { ROUND_COUNT } else { 0 }
    ))
}

/// Sends a frame to the NIC's own address, which a switch forwards to no other station.
fn send_to_own_address(nic: &mut Nic) -> StageResult<()> {
    Ok(nic.send_frame(&build_test_frame(nic.mac(), nic.mac(), MIN_FRAME))?)
}

/// Rearms the interrupt until none occurs for `IDLE_PERIOD`, so that the next interrupt has a known cause.
fn arm_until_idle(nic: &mut Nic) -> StageResult<()> {
    const MAX_ATTEMPTS: usize = 200;
    const IDLE_PERIOD: Duration = Duration::from_millis(10);
    let mut frames = Vec::new();
    for _ in 0..MAX_ATTEMPTS {
        frames.clear();
        nic.receive(&mut frames, 64)?;
        if nic.arm()? && !nic.interrupt().wait(nic.runtime().now() + IDLE_PERIOD) {
            return Ok(());
        }
    }
    Err(StageError::Failed("the NIC interrupts continuously; check for other traffic on the link".into()))
}

fn expect_interrupt(nic: &Nic, cause: &str) -> StageResult<()> {
    let was_raised = nic.interrupt().wait(nic.runtime().now() + FRAME_TIMEOUT);
    ensure(was_raised, || format!("no interrupt for {cause} within {FRAME_TIMEOUT:?}"))
}
