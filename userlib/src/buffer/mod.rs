//! Message buffers, and the allocator that provides them in DMA memory.

pub(crate) mod allocator;
mod arena;
pub(crate) mod extent;
pub(crate) mod owned;
