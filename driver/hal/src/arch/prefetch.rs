//! Cache prefetch hints.

#![allow(unsafe_code)]

/// Prefetches the cache line at `line`, for reading or for writing.
#[inline]
pub fn prefetch(line: *const u8, for_write: bool) {
    // SAFETY: a prefetch is a hint that changes no state and cannot fault.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        match for_write {
            true => {
                std::arch::asm!("prefetchw [{}]", in(reg) line.addr(), options(nostack, nomem, preserves_flags))
            }
            false => std::arch::x86_64::_mm_prefetch(line.cast(), std::arch::x86_64::_MM_HINT_T0),
        }
        #[cfg(target_arch = "aarch64")]
        match for_write {
            true => std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly)),
            false => std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly)),
        }
    }
}
