//! The device under test and its peer.

use std::sync::Arc;
use std::time::Duration;

use lanai_driver::{Config, DeviceName, Nic};
use lanai_hal::Device;

use super::result::{StageError, StageResult};

/// Timeout for link-up, which allows for autonegotiation on a copper link.
const LINK_TIMEOUT: Duration = Duration::from_secs(10);

/// The devices under test. No driver is attached to them before or after a stage.
pub(crate) struct Fixture {
    pub(super) device: Arc<dyn Device>,
    peer: Option<Arc<dyn Device>>,
    pub(super) config: Config,
}

impl Fixture {
    pub(crate) fn open(
        device: &DeviceName,
        peer: Option<&DeviceName>,
        config: Config,
    ) -> StageResult<Fixture> {
        Ok(Fixture { device: device.open()?, peer: peer.map(DeviceName::open).transpose()?, config })
    }

    /// Returns the names of the device and its peer.
    pub(super) fn describe(&self) -> String {
        match &self.peer {
            Some(peer) => format!("{}, peer {}", self.device.name(), peer.name()),
            None => self.device.name().into(),
        }
    }

    pub(super) fn peer(&self) -> StageResult<&Arc<dyn Device>> {
        self.peer.as_ref().ok_or_else(|| StageError::Skipped("requires --peer".into()))
    }

    pub(super) fn open_nic(&self) -> StageResult<Nic> {
        Ok(Nic::open(self.device.clone(), &self.config)?)
    }

    /// Opens the device and its peer, and waits for both links. Both are opened first, because a directly connected
    /// NIC has no link until its peer is up.
    pub(super) fn open_nic_pair(&self) -> StageResult<[Nic; 2]> {
        let peer = Nic::open(self.peer()?.clone(), &self.config)?;
        let mut pair = [self.open_nic()?, peer];
        pair.iter_mut().try_for_each(wait_for_link)?;
        Ok(pair)
    }

    /// Opens the device and waits for its link. Also returns the peer, if any, which must stay open to keep the link
    /// up.
    pub(super) fn open_nic_and_optional_peer(&self) -> StageResult<(Nic, Option<Nic>)> {
        if self.peer.is_some() {
            return self.open_nic_pair().map(|[nic, peer]| (nic, Some(peer)));
        }
        let mut nic = self.open_nic()?;
        wait_for_link(&mut nic).map(|()| (nic, None))
    }
}

pub(super) fn wait_for_link(nic: &mut Nic) -> StageResult<()> {
    let (runtime, name) = (nic.runtime().clone(), nic.device().name().to_owned());
    match runtime.poll_for("the link", LINK_TIMEOUT, || Ok(nic.link_up()?.then_some(()))) {
        Err(lanai_driver::Error::Timeout { timeout, .. }) => Err(StageError::Failed(format!(
            "{name} has no link after {timeout:?}; check the cable and the link partner"
        ))),
        result => Ok(result?),
    }
}
