//! Accounting for the engine's send buffer, which holds unacknowledged operations and their inline payloads.
//!
//! An engine whose send buffer is exhausted processes no work request of any kind, and a flow under backpressure holds
//! its operations indefinitely. The library therefore keeps its own [`SendBufferBudget`], and follows the limits that
//! it returns. Those limits guarantee that the engine's budget is never exhausted, even if every flow is blocked.

use crate::limits::{MAX_FLOWS, MAX_INLINE};

/// Size of the engine's send buffer.
pub const SEND_BUFFER_BYTES: usize = 64 << 20;
/// Cost of one operation, in addition to its inline payload.
const OPERATION_BYTES: usize = 64;
/// The budget is congested when at least this many bytes are in use.
const CONGESTION_THRESHOLD_BYTES: usize = SEND_BUFFER_BYTES / 2;
/// Maximum number of unacknowledged operations on a flow while the budget is not congested.
const MAX_OPERATIONS_PER_FLOW: usize = 1024;
/// Maximum inline payload of an operation while the budget is congested.
const MAX_CONGESTED_INLINE_LEN: usize = 32;

// The worst case: one maximal operation crosses the threshold, and then every flow posts one more operation.
const _: () = assert!(
    CONGESTION_THRESHOLD_BYTES
        + (OPERATION_BYTES + MAX_INLINE)
        + MAX_FLOWS * (OPERATION_BYTES + MAX_CONGESTED_INLINE_LEN)
        < SEND_BUFFER_BYTES
);

/// The number of bytes that unacknowledged operations occupy in the engine's send buffer.
#[derive(Debug, Default)]
pub struct SendBufferBudget {
    used_bytes: usize,
}

impl SendBufferBudget {
    /// Accounts for `operation_count` operations with a total of `payload_len` bytes of copied payload.
    #[inline]
    pub fn charge(&mut self, operation_count: usize, payload_len: usize) {
        self.used_bytes += operation_count * OPERATION_BYTES + payload_len;
    }

    /// Reverses a [`charge`](Self::charge) with the same arguments.
    #[inline]
    pub fn release(&mut self, operation_count: usize, payload_len: usize) {
        self.used_bytes -= operation_count * OPERATION_BYTES + payload_len;
    }

    /// Returns whether half of the send buffer is in use, which reduces the operation and inline length limits.
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.used_bytes >= CONGESTION_THRESHOLD_BYTES
    }

    /// Returns the maximum number of unacknowledged operations that the library may have on one flow.
    #[inline]
    pub fn max_operations_per_flow(&self) -> usize {
        if self.is_congested() { 1 } else { MAX_OPERATIONS_PER_FLOW }
    }

    /// Returns the maximum inline payload that the library may post in one operation.
    #[inline]
    pub fn max_inline_len(&self) -> usize {
        if self.is_congested() { MAX_CONGESTED_INLINE_LEN } else { MAX_INLINE }
    }

    #[inline]
    pub(crate) fn is_exhausted(&self) -> bool {
        self.used_bytes >= SEND_BUFFER_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budget_is_not_exhausted_when_all_flows_post_up_to_limits() {
        let mut budget = SendBufferBudget::default();
        for _ in 0..MAX_FLOWS {
            let mut operation_count = 0;
            while operation_count < budget.max_operations_per_flow() {
                budget.charge(1, budget.max_inline_len());
                operation_count += 1;
            }
        }
        assert!(budget.is_congested() && !budget.is_exhausted());
    }
}
