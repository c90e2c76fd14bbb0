//! Processor-specific code: barriers, prefetch hints and copy routines.

pub(crate) mod barrier;
pub(crate) mod copy;
pub(crate) mod cycles;
pub(crate) mod prefetch;
pub(crate) mod simd;
