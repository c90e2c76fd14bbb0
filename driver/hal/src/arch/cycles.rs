//! The processor's cycle counter.

#![allow(unsafe_code)]

/// Returns the time-stamp counter on x86-64, or the virtual counter on aarch64. Both have a constant rate. The read does
/// not wait for earlier instructions.
#[inline]
pub fn read_cycle_counter() -> u64 {
    // SAFETY: both instructions only read a counter.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        return std::arch::x86_64::_rdtsc();
        #[cfg(target_arch = "aarch64")]
        {
            let count;
            std::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nostack, nomem, preserves_flags));
            count
        }
    }
}
