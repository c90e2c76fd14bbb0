//! Memory that a device or another process can change at any time, and the heap.

pub(crate) mod checksum_copy;
pub(crate) mod fork;
pub(crate) mod heap;
pub(crate) mod iova_allocator;
pub(crate) mod mapped_region;
pub(crate) mod ring;
pub(crate) mod span;
pub(crate) mod store_observer;
