//! The rules that only virtio-net has. Each constant describes what violates its rule.

use crate::violation::Rule;

/// A queue size that is 0, above the device's maximum, or not a power of two for a split ring.
pub const BAD_QUEUE_SIZE: Rule = Rule::new("bad-queue-size");
/// A descriptor chain that has more descriptors than its table.
pub const CHAIN_LOOP: Rule = Rule::new("chain-loop");
/// An indirect table that is empty, longer than 1,024 descriptors or not a whole number of them.
pub const BAD_INDIRECT_TABLE: Rule = Rule::new("bad-indirect-table");
/// A buffer that has no space for its header, or a command that has none for its acknowledgement.
pub const BUFFER_TOO_SHORT: Rule = Rule::new("buffer-too-short");
/// Strict mode: setting status bits out of order, clearing one, or setup in the wrong step of the initialization.
pub const BAD_STATUS_SEQUENCE: Rule = Rule::new("bad-status-sequence");
/// Strict mode: accepting a feature that the device does not offer.
pub const FEATURE_NOT_OFFERED: Rule = Rule::new("feature-not-offered");
/// Strict mode: not accepting `VERSION_1`, or a feature that an accepted one requires.
pub const MISSING_FEATURE: Rule = Rule::new("missing-feature");
/// Strict mode: using an offload, a command, an indirect table or a queue reset without its feature.
pub const FEATURE_NOT_NEGOTIATED: Rule = Rule::new("feature-not-negotiated");
/// Strict mode: an access to the common configuration that does not have its field's width.
pub const BAD_ACCESS_WIDTH: Rule = Rule::new("bad-access-width");
/// Strict mode: a write to a read-only register.
pub const READ_ONLY_REGISTER: Rule = Rule::new("read-only-register");
/// Strict mode: assigning a vector that is outside the MSI-X table.
pub const BAD_VECTOR: Rule = Rule::new("bad-vector");
/// Strict mode: starting a queue whose used ring or packed descriptors are not zeroed.
pub const RING_NOT_ZEROED: Rule = Rule::new("ring-not-zeroed");
/// Strict mode: a packed descriptor that is published with the wrap counter of another pass.
pub const BAD_WRAP_COUNTER: Rule = Rule::new("bad-wrap-counter");
/// Strict mode: notifying a queue before setting `DRIVER_OK`.
pub const KICK_BEFORE_DRIVER_OK: Rule = Rule::new("kick-before-driver-ok");
/// Strict mode: publishing a frame or a command without the notification that the device has requested.
pub const MISSING_KICK: Rule = Rule::new("missing-kick");
/// Strict mode: a notification whose value is not its queue's index.
pub const BAD_KICK: Rule = Rule::new("bad-kick");
/// Strict mode: sending on a queue pair that no command has enabled.
pub const INACTIVE_QUEUE: Rule = Rule::new("inactive-queue");
/// Strict mode: a control command that is unknown, truncated or has a parameter out of range.
pub const BAD_COMMAND: Rule = Rule::new("bad-command");
