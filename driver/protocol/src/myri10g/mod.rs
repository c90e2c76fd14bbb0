//! The interface of Myri-10G Ethernet firmware 1.4, which `docs/myri10g.md` describes. All values are big-endian.
//!
//! A *slice* is one set of send, receive and completion rings. A *token* is the NIC's permission to interrupt: an
//! interrupt consumes it, and the host returns it by writing to a *claim word* in SRAM.

mod command;
mod descriptor;
pub mod doorbell;
pub mod extension;
#[cfg(test)]
mod handoffs;
mod image;
mod send_request;

pub use command::{Command, CommandRequest, Status};
pub use descriptor::{Completion, InterruptBlock, ReceiveEntry, SendDescriptor, SendFlags};
pub use image::{BootRequest, EepromStrings, FirmwareHeader, ImageError};
pub use send_request::{OddHeaderSplit, build_descriptors, build_single_descriptor, tso_payload_flags};

// `handoffs` compiles `doorbell` a second time, with loom's types under this name.
use std::sync;

use crate::pci::PciId;

/// The PCI id of the LANai Z8E.
pub const ID: PciId = PciId { vendor: 0x14c1, device: 0x0008 };
/// The PCI ids of all NICs with this interface.
pub const IDS: [PciId; 2] = [ID, PciId { device: 0x0009, ..ID }];

/// The longest frame that the firmware accepts, in bytes.
pub const MAX_FRAME_LEN: usize = 9400;
/// The most descriptors in a send request, with or without TSO. This is FreeBSD's limit; Linux uses fewer.
pub const MAX_SEND_DESCRIPTORS: usize = 128;
/// A send buffer that crosses no bus address that is a multiple of this value is valid with every firmware image.
pub const SAFE_SEND_BOUNDARY: usize = 2048;
/// The bytes that the NIC skips at the start of a receive buffer, so that the IP header is aligned.
pub const RECEIVE_PAD: usize = 2;
/// The value that the host writes to a claim word to return its interrupt token or receive token.
pub const TOKEN: u32 = 3;

/// Offsets in BAR0.
pub mod bar0 {
    /// The size of the BAR in bytes.
    pub const SIZE: usize = 16 << 20;
    /// The size of the SRAM, which is at the start of the BAR.
    pub const SRAM_SIZE: usize = 2 << 20;
    /// The word that holds the offset of the running firmware's header.
    pub const HEADER_POINTER: usize = 0x3c;
    /// The area to which a firmware image is copied before the handoff.
    pub const STAGING: usize = 0x10_0000;
    /// The EEPROM strings.
    pub const STRINGS: usize = 0x1d_fe00;
    /// The length of the EEPROM strings in bytes.
    pub const STRINGS_LEN: usize = 256;
    /// Slice 0's doorbell that starts the polling of its send queue.
    pub const SEND_GO: usize = 0x38_0000;
    /// Slice 0's doorbell that stops the polling of its send queue.
    pub const SEND_STOP: usize = 0x3c_0000;
    /// The distance between the doorbells of consecutive slices.
    pub const DOORBELL_STRIDE: usize = 64;
    /// The command mailbox.
    pub const COMMAND: usize = 0xf8_0000;
    /// The boot mailbox for a handoff, which starts the firmware image in the staging area.
    pub const HANDOFF: usize = 0xfc_0000;
    /// The boot mailbox for keep-alive reads: dummy DMA reads that work around chipsets that lose PCIe messages.
    pub const KEEP_ALIVE: usize = 0xfc_01c0;
    /// The length of each mailbox in bytes.
    pub const MAILBOX_LEN: usize = 64;
}
