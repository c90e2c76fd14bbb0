//! Tag matching with no I/O: FIFO queues from which a query takes the oldest entry that it matches.
//!
//! A match at or near the head costs a comparison and a `pop_front`. Entries move into hash indexes only when a query
//! has to search further. The amortized cost of an entry is then proportional to the number of distinct wildcard masks
//! in use, and does not depend on the queue's length.

mod hash_index;
pub(super) mod queries;
pub(super) mod queue;
mod step_counter;
#[cfg(test)]
mod tests;
