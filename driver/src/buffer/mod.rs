//! Packets, and the pools of DMA buffers that hold them.

pub(crate) mod burst;
mod dma_buffer;
pub(crate) mod fifo;
pub(crate) mod packet;
pub(crate) mod pool;
mod size_class;
