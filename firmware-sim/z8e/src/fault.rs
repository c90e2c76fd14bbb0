//! The errors that stop the processor.

/// The reason why the processor stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FaultCause {
    /// This word encodes no instruction.
    #[error("illegal instruction {0:#010x}")]
    IllegalInstruction(u32),
    /// A load from this address, which is neither in SRAM nor a special register.
    #[error("load from the unmapped address {0:#010x}")]
    WildLoad(u32),
    /// A store to this address, which is neither in SRAM nor a special register.
    #[error("store to the unmapped address {0:#010x}")]
    WildStore(u32),
    /// The copy engine or a port was given a range outside its memories.
    #[error("transfer of {len} bytes at {address:#010x}, which is outside the chip's memories")]
    WildTransfer {
        /// The start of the range.
        address: u32,
        /// The length of the range in bytes.
        len: u32,
    },
    /// The PCIe port was given a packet that is no valid TLP, and that has this first header word.
    #[error("malformed TLP with the header {0:#010x}")]
    MalformedTlp(u32),
    /// A port was given more bytes, frames or read requests than it can hold.
    #[error("overflow of a port's send queue")]
    PortOverflow,
    /// Timer 3 expired.
    #[error("watchdog expiry")]
    Watchdog,
    /// The firmware halted with this error code in bits 28:23 of the program counter.
    #[error("fatal firmware error {0}")]
    Fatal(u8),
}

/// A stop of the processor, which lasts until the chip is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause} at pc {pc:#010x}")]
pub struct Fault {
    /// The reason.
    pub cause: FaultCause,
    /// The address of the instruction that failed, or that was next. Fetch ignores bits 31:21.
    pub pc: u32,
}
