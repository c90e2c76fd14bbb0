//! The rules that only the Intel models have. Each constant describes what violates its rule.

use crate::violation::Rule;

/// An enabled queue with an invalid ring length, buffer size or descriptor type.
pub const BAD_QUEUE_SETUP: Rule = Rule::new("bad-queue-setup");
/// A send request with an offload whose context slot no context descriptor has loaded.
pub const MISSING_CONTEXT: Rule = Rule::new("missing-context");
/// Strict mode: a send request whose PAYLEN contradicts the lengths of its buffers.
pub const BAD_PAYLOAD_LENGTH: Rule = Rule::new("bad-payload-length");
/// Strict mode: a checksum field that does not hold the initial value to which the NIC adds its sum.
pub const BAD_CHECKSUM_SEED: Rule = Rule::new("bad-checksum-seed");
/// Strict mode: a register write that does not consist of whole, aligned 32-bit words.
pub const BAD_ACCESS_WIDTH: Rule = Rule::new("bad-access-width");
