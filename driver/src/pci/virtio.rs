//! Locates a virtio device's structures through its vendor capabilities (virtio 1.2, 4.1.4).

use lanai_protocol::virtio::pci::{Capability as VirtioCapability, Structure};
use zerocopy::transmute;

use super::config::{BarKind, Capability, ConfigSpace};

/// The offset of a [`VirtioCapability`] in its vendor capability.
const BODY_OFFSET: usize = 3;

/// Returns the capability in `config` of the first usable instance of `structure`. A device may also offer instances
/// in an I/O BAR or under a reserved BAR number, which are skipped (4.1.4.1).
pub fn find_virtio_capability(config: &ConfigSpace, structure: Structure) -> Option<VirtioCapability> {
    let is_memory_bar = |index: u8| {
        config.bars().iter().any(|bar| bar.index == usize::from(index) && bar.kind != BarKind::Io)
    };
    let read_body = |capability: Capability| -> VirtioCapability {
        let start = capability.offset + BODY_OFFSET;
        let bytes: [u8; size_of::<VirtioCapability>()] =
            std::array::from_fn(|index| config.u8(start + index));
        transmute!(bytes)
    };
    let is_vendor =
        |capability: &Capability| !capability.is_extended() && capability.id == Capability::VENDOR;
    let mut bodies = config.capabilities().into_iter().filter(is_vendor).map(read_body);
    bodies.find(|body| body.structure == structure as u8 && is_memory_bar(body.bar))
}
