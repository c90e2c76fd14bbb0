//! The special registers, through which the firmware controls the engines and ports.

/// The address of the first special register. They are 8 bytes apart, and end with the address space.
pub(crate) const BASE_ADDRESS: u32 = 0xffff_fe00;
pub(crate) const REGISTER_COUNT: usize = 64;

/// A special register that the emulator implements. Every other one only stores what is written to it.
///
/// Each is a big-endian word, of which a narrower access selects some bytes. The discriminant is bits 8:3 of the
/// address. Any write to a *count* subtracts one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[repr(u8)]
pub enum SpecialRegister {
    /// High half: the write position in the Ethernet buffer. Low half: the count of waiting frames.
    EthernetWaiting = 0,
    /// The number of frames that were lost to a full buffer. A read clears it.
    EthernetDrops = 1,
    /// The offset of the oldest record in the Ethernet buffer that the firmware still needs.
    EthernetLimit = 2,
    /// The count of frames in the second Ethernet ring, which is always 0.
    SecondRingWaiting = 3,
    /// Takes a pointer and then a length, for each segment of a frame.
    EthernetSend = 6,
    /// The count of sent frames.
    EthernetSent = 7,
    /// High half: the write position in the PCIe receive ring. Low half: the count of waiting records.
    PcieWaiting = 8,
    /// The offset up to which the chip may fill the PCIe receive ring.
    PcieLimit = 10,
    /// Takes a pointer and then a length, for each segment of a packet and for each read tag.
    PcieSend = 11,
    /// High half: the count of sent packets.
    PcieSent = 12,
    /// Takes the source, the length and the destination of a copy.
    Copy = 13,
    /// The state of the CRC engine.
    Crc = 17,
    /// Feeds the CRC engine with the written byte.
    CrcByte = 18,
    /// Feeds the CRC engine with the written half word.
    CrcHalf = 19,
    /// Feeds the CRC engine with the written word.
    CrcWord = 20,
    /// A write of the state word selects an event. The high half then reads as 4 times its number.
    Dispatch = 21,
    /// The status bits that must be 1 for the next event that is defined.
    EventStatusSet = 22,
    /// The status bits that must be 0.
    EventStatusClear = 23,
    /// The state bits that must be 1.
    EventStateSet = 24,
    /// The state bits that must be 0.
    EventStateClear = 25,
    /// Defines the event in bits 5:0 by the four masks. Bit 6 inverts it.
    EventStore = 26,
    /// The JTAG master.
    Jtag = 27,
    /// The credit limit for posted requests.
    PostedCredit = 28,
    /// The credit limit for non-posted requests.
    NonPostedCredit = 31,
    /// The credit limit for completions.
    CompletionCredit = 34,
    /// The PCIe error bits, which are always 0.
    PcieErrors = 46,
    /// Takes the link-layer setting that bits 31:28 select.
    PcieSetting = 50,
    /// The sequence number of the last acknowledged TLP.
    PcieAcknowledged = 51,
    /// High half: a read removes the oldest checksum of a sent TLP from its queue.
    PcieChecksum = 52,
    /// A countdown in clock ticks. The vendor's firmware uses it for housekeeping.
    Timer0 = 53,
    /// A countdown. The vendor's firmware uses it for the acknowledgement timeout.
    Timer1 = 54,
    /// A countdown. The vendor's firmware uses it for interrupt coalescing.
    Timer2 = 55,
    /// A countdown whose expiry stops the processor.
    Watchdog = 56,
    /// Counts processor cycles.
    CycleCounter = 57,
    /// Counts ticks of 0.5 µs.
    Clock = 58,
    /// High byte: bit 0 enables the Ethernet port, and bits 1 and 2 the PCIe link and physical layers.
    PortEnables = 61,
    /// The cause of the last reboot.
    RebootStatus = 62,
    /// The [`Status`] bits.
    Status = 63,
}

impl SpecialRegister {
    /// Returns the register's address.
    pub const fn address(self) -> u32 {
        BASE_ADDRESS + 8 * self as u32
    }
}

bitflags::bitflags! {
    /// The bits of [`SpecialRegister::Status`] that the emulator can set.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Status: u32 {
        /// The Ethernet link is or was down. Writing this bit clears it if the link is up and the port is enabled.
        const LINK_WAS_DOWN = 1 << 0;
        /// The count of sent frames is not 0.
        const FRAME_SENT = 1 << 1;
        /// The count of waiting frames is not 0.
        const FRAME_WAITING = 0b11 << 2;
        /// The count of sent PCIe packets is not 0.
        const PACKET_SENT = 1 << 8;
        /// The count of waiting PCIe records is not 0.
        const RECORD_WAITING = 1 << 9;
        /// There is credit for all three kinds of TLP, which is always the case.
        const CREDIT = 0b111 << 11;
        /// One bit for each timer, which is set from its expiry until the next write.
        const TIMERS = 0b1111 << 20;
    }
}
