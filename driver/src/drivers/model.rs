//! The supported NIC models, and the selection of a driver by PCI id.

use std::sync::Arc;

use lanai_hal::Device;
use lanai_protocol::intel::{i82576, i82599};
use lanai_protocol::pci::PciId;

use super::traits::StartedDevice;
use super::{intel, myri10g, virtio};
use crate::buffer::pool::Pool;
use crate::config::Config;
use crate::{Error, Result};

/// A NIC model that [`Nic`](crate::Nic) supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Model {
    /// Myricom's Myri-10G, real or emulated.
    #[strum(to_string = "Myri-10G")]
    Myri10G,
    /// Virtio-net, version 1.0 or later.
    #[strum(to_string = "virtio-net")]
    VirtioNet,
    /// Intel's 82576 with a copper PHY.
    #[strum(to_string = "Intel 82576")]
    Igb,
    /// Intel's 82599 with an SFP+ cage.
    #[strum(to_string = "Intel 82599")]
    Ixgbe,
}

impl Model {
    /// Returns the model with the PCI id `id`, if it is supported.
    pub fn from_id(id: PciId) -> Option<Model> {
        let models: [(Model, &[PciId]); 4] = [
            (Model::Myri10G, &lanai_protocol::myri10g::IDS),
            (Model::VirtioNet, &virtio::IDS),
            (Model::Igb, &i82576::IDS),
            (Model::Ixgbe, &i82599::IDS),
        ];
        models.into_iter().find(|(_, ids)| ids.contains(&id)).map(|(model, _)| model)
    }
}

/// Brings `device` up with the driver for its model, with one queue for each of `pools`. After an error, DMA has
/// stopped.
pub(crate) fn start_driver(
    device: &Arc<dyn Device>,
    config: &Config,
    pools: &mut [&mut Pool],
) -> Result<StartedDevice> {
    let id = device.read_id()?;
    match Model::from_id(id).ok_or(Error::UnknownCard(id))? {
        Model::Myri10G => myri10g::start(device, config, pools),
        Model::VirtioNet => virtio::start(device, config, pools),
        Model::Igb => intel::start(&intel::i82576::CHIP, device, config, pools),
        Model::Ixgbe => intel::start(&intel::i82599::CHIP, device, config, pools),
    }
}
