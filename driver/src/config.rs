//! The settings and the receive filter of a NIC.

use std::path::PathBuf;
use std::time::Duration;

use lanai_protocol::MacAddr;
use lanai_protocol::ethernet::MAX_HEADER_LEN;

use crate::buffer::pool::SizeClass;
use crate::{Error, Result, ValidationError};

/// The key of the Toeplitz hash for receive-side scaling (RSS). It is the one in Microsoft's specification.
pub const RSS_KEY: [u8; 40] = [
    0x6d, 0x5a, 0x56, 0xda, 0x25, 0x5b, 0x0e, 0xc2, 0x41, 0x67, 0x25, 0x3d, 0x43, 0xa3, 0x8f, 0xb0, 0xd0,
    0xca, 0x2b, 0xcb, 0xae, 0x7b, 0x30, 0xb4, 0x77, 0xcb, 0x2d, 0xa3, 0x80, 0x30, 0xf2, 0x0c, 0x6a, 0x42,
    0xb7, 0x3b, 0xbe, 0xac, 0x01, 0xfa,
];

/// Settings that are fixed while a NIC is open.
#[derive(Clone, Debug)]
pub struct Config {
    /// The longest payload of a frame, from 68 to 9000 bytes.
    pub mtu: usize,
    /// The number of buffers that are kept posted to each receive ring, from 8 to 4096. The NIC's ring size also limits
    /// it.
    pub receive_buffers: usize,
    /// The number of additional buffers of each size, for packets that are being sent or that the caller holds, from 8
    /// to 65,536.
    pub spare_buffers: usize,
    /// Whether to allocate 64 KiB buffers for [`Packet::offload_segmentation`](crate::Packet::offload_segmentation).
    pub segmentation: bool,
    /// The minimum time between interrupts. A Myri-10G without lanai's firmware extension reports frames with an
    /// interrupt, so this adds to its receive latency even for a program that polls.
    pub coalescing: Duration,
    /// The directory to search for a firmware image, with the subdirectories and compressed formats that Linux
    /// searches. With `None`, or without a usable image, the driver uses the firmware that is already running.
    pub firmware_folder: Option<PathBuf>,
    /// Whether to use lanai's firmware extension on a NIC that announces it.
    pub extension: bool,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            mtu: 1500,
            receive_buffers: 512,
            spare_buffers: 1024,
            segmentation: false,
            coalescing: Duration::from_micros(10),
            firmware_folder: Some(lanai_hal::image_file::DEFAULT_FIRMWARE_DIRECTORY.into()),
            extension: true,
        }
    }
}

impl Config {
    /// Returns the length of the longest frame, without its FCS.
    pub fn max_frame_len(&self) -> usize {
        self.mtu + MAX_HEADER_LEN
    }

    pub(crate) fn is_jumbo(&self) -> bool {
        self.mtu > 1500
    }

    /// Returns the size class whose buffers hold the longest frame.
    pub(crate) fn frame_size_class(&self) -> SizeClass {
        if self.is_jumbo() { SizeClass::Jumbo } else { SizeClass::Standard }
    }

    pub(crate) fn validate(&self, queue_count: usize) -> Result<()> {
        for (name, value, range) in [
            ("the MTU", self.mtu, 68..=9000),
            ("the number of receive buffers", self.receive_buffers, 8..=4096),
            ("the number of spare buffers", self.spare_buffers, 8..=65536),
            ("the number of queues", queue_count, 1..=32),
        ] {
            ValidationError::check_range(name, value, range).map_err(Error::Invalid)?;
        }
        Ok(())
    }

    /// Returns the number of buffers of `size_class` for each queue.
    pub(crate) fn buffer_count(&self, size_class: SizeClass) -> usize {
        match size_class {
            SizeClass::Small | SizeClass::Standard => self.receive_buffers + self.spare_buffers,
            SizeClass::Jumbo if self.is_jumbo() => self.receive_buffers + (self.spare_buffers / 4).max(8),
            SizeClass::Tso if self.segmentation => 16,
            SizeClass::Jumbo | SizeClass::Tso => 0,
        }
    }
}

/// The frames that a NIC accepts in addition to broadcasts and those for its own address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    /// Whether to accept all frames.
    pub promiscuous: bool,
    /// Whether to accept all multicast frames.
    pub all_multicast: bool,
    /// The multicast addresses to accept.
    pub groups: Vec<MacAddr>,
}
