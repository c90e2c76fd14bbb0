//! The library's side of the engine's flows. A flow is an ordered, one-way stream of operations to one endpoint.
//!
//! Each flow has a window of operations in flight and a backlog of operations that wait for that window. Small records
//! are coalesced into batches. Memory that is not DMA-mapped is copied through bounce buffers, one chunk at a time, as
//! the window opens.

mod coalescer;
mod id_table;
pub(crate) mod operation;
mod poster;
pub(crate) mod route;
pub(crate) mod state;
pub(crate) mod table;
#[cfg(test)]
mod tests;
