//! The interface of a virtio-net device on PCI. Section numbers are those of version 1.2 of the specification.

pub mod control;
pub mod header;
pub mod pci;
pub mod ring;

bitflags::bitflags! {
    /// The feature bits that lanai's driver or device model uses, with the specification's names (5.1.3 and 6).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Features: u64 {
        /// The device inserts checksums.
        const CSUM = 1;
        /// The device reports the checksum status of received frames.
        const GUEST_CSUM = 1 << 1;
        /// A command enables and disables the receive offloads.
        const CTRL_GUEST_OFFLOADS = 1 << 2;
        /// The configuration has a maximum MTU.
        const MTU = 1 << 3;
        /// The configuration has a MAC address.
        const MAC = 1 << 5;
        /// The device segments TCP over IPv4.
        const HOST_TSO4 = 1 << 11;
        /// The device segments TCP over IPv6.
        const HOST_TSO6 = 1 << 12;
        /// The device segments TCP packets that have the CWR flag.
        const HOST_ECN = 1 << 13;
        /// A received frame can occupy several buffers.
        const MRG_RXBUF = 1 << 15;
        /// The configuration has the link status.
        const STATUS = 1 << 16;
        /// The device has a control queue.
        const CTRL_VQ = 1 << 17;
        /// Commands set the address filter.
        const CTRL_RX = 1 << 18;
        /// Commands set the VLAN filter.
        const CTRL_VLAN = 1 << 19;
        /// The device has several queue pairs, and steers received frames by itself.
        const MQ = 1 << 22;
        /// A command sets the MAC address.
        const CTRL_MAC_ADDR = 1 << 23;
        /// A descriptor can refer to a table of descriptors.
        const INDIRECT_DESC = 1 << 28;
        /// Event indices suppress notifications in both directions.
        const EVENT_IDX = 1 << 29;
        /// The interface is version 1.0 or later.
        const VERSION_1 = 1 << 32;
        /// The device's DMA goes through the IOMMU.
        const ACCESS_PLATFORM = 1 << 33;
        /// The queues are packed rings rather than split rings.
        const RING_PACKED = 1 << 34;
        /// The device uses buffers in the order in which they became available.
        const IN_ORDER = 1 << 35;
        /// The driver uses the memory barriers for hardware devices.
        const ORDER_PLATFORM = 1 << 36;
        /// The driver can reset one queue.
        const RING_RESET = 1 << 40;
        /// Commands read the device's counters.
        const DEVICE_STATS = 1 << 50;
        /// Commands set the interrupt coalescing of one queue.
        const VQ_NOTF_COAL = 1 << 52;
        /// Commands set the interrupt coalescing of all queues of one direction.
        const NOTF_COAL = 1 << 53;
        /// The device segments UDP.
        const HOST_USO = 1 << 56;
        /// The header of a received frame has its hash.
        const HASH_REPORT = 1 << 57;
        /// The device has several queue pairs, and receive-side scaling.
        const RSS = 1 << 60;
        /// The configuration has the link's speed and duplex mode.
        const SPEED_DUPLEX = 1 << 63;
    }

    /// The device status (2.1).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct DeviceStatus: u8 {
        /// The driver has found the device.
        const ACKNOWLEDGE = 1;
        /// The driver supports the device.
        const DRIVER = 2;
        /// The driver has finished the initialization.
        const DRIVER_OK = 4;
        /// The feature negotiation is complete.
        const FEATURES_OK = 8;
        /// The device has failed.
        const NEEDS_RESET = 64;
        /// The driver has abandoned the device.
        const FAILED = 128;
    }
}

impl Features {
    /// Returns the index of the control queue, on a device whose configuration states `max_pair_count` (5.1.2).
    pub fn control_queue_index(self, max_pair_count: usize) -> usize {
        2 * if self.intersects(Features::MQ | Features::RSS) { max_pair_count } else { 1 }
    }
}
