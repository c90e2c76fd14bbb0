//! The transport through which the network mapper uses a NIC.

use std::sync::Arc;
use std::time::Duration;

use lanai_hal::{Device, Error, Result};
use lanai_protocol::mapping::{CLAIM_COMMAND, MapperPacket, MapperTransport};

use crate::{Config, Nic};

/// A NIC function that sends and receives mapper packets.
pub struct MapperNic(Nic);

impl MapperNic {
    /// Brings `device` up and enables mapper packets on it.
    ///
    /// # Errors
    ///
    /// Fails if the bring-up fails, or with [`Error::Unsupported`] if the NIC lacks lanai's firmware extension.
    pub fn open(device: Arc<dyn Device>) -> Result<MapperNic> {
        let nic = Nic::open(device, &Config::default())?;
        nic.extension_command(CLAIM_COMMAND, [0; 3])?;
        Ok(MapperNic(nic))
    }
}

impl MapperTransport for MapperNic {
    type Error = Error;

    fn send(&mut self, packet: &MapperPacket) -> Result<()> {
        self.0.send_frame(&packet.to_frame(self.0.mac()))
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<MapperPacket>> {
        let deadline = self.0.runtime().now() + timeout;
        while let Some(frame) = self.0.receive_frame(deadline - self.0.runtime().now())? {
            if let Some((mapper_mac, response)) = MapperPacket::from_frame(&frame)
                && mapper_mac == self.0.mac()
            {
                return Ok(Some(response));
            }
        }
        Ok(None)
    }
}
