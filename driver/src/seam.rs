//! The part of the hardware abstraction layer, [`lanai_hal`], that a custom driver needs.
//!
//! A driver that accesses its NIC, the clock and threads only through these types runs unchanged on a real NIC, against
//! a firmware process, and in virtual time. `docs/myri10g.md` has an example.

pub use lanai_hal::{
    Access, Atomic, Bar, BarLayout, Barrier, ClaimState, Device, DmaMemory, DriverClaim, Interrupt,
    InterruptKind, JoinHandle, Lock, LockGuard, MappedRegion, PAGE_SIZE, PciId, Region, Ring, RingView,
    Runtime, Signal, Span, WaitKey,
};
