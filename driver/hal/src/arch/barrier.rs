//! Memory barriers that order accesses as a device observes them.

#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};

/// The kind of barrier that a device needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    /// The device is emulated, and its BARs are cacheable shared memory.
    Memory,
    /// The device is on a PCI bus, and its BARs may be mapped write-combining.
    Bus,
}

impl Barrier {
    /// Orders earlier stores to DMA memory or a BAR before later ones, and flushes the write-combining buffers.
    #[inline]
    pub fn order_stores(self) {
        fence(Ordering::Release);
        if self == Barrier::Bus {
            // SAFETY: a fence changes no register and no memory.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                std::arch::asm!("sfence", options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                std::arch::asm!("dsb st", options(nostack, preserves_flags));
            }
        }
    }

    /// Orders later loads after the load of a completion flag, so that they see the data that the device wrote before
    /// the flag.
    #[inline]
    pub fn order_loads(self) {
        fence(Ordering::Acquire);
        // The fence above covers only the inner shareable domain, and a device is in the outer one.
        #[cfg(target_arch = "aarch64")]
        if self == Barrier::Bus {
            // SAFETY: a fence changes no register and no memory.
            unsafe { std::arch::asm!("dmb oshld", options(nostack, preserves_flags)) }
        }
    }
}
