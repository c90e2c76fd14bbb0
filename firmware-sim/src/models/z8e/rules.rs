//! The rules that the firmware of a LANai can violate. Each constant describes what violates its rule.

use crate::violation::Rule;

/// Executing a word that encodes no instruction.
pub const ILLEGAL_INSTRUCTION: Rule = Rule::new("illegal-instruction");
/// A load, a store or a transfer outside the chip's memories and registers.
pub const WILD_ACCESS: Rule = Rule::new("wild-access");
/// Giving a port a malformed TLP, or more than it can hold.
pub const BAD_PACKET: Rule = Rule::new("bad-packet");
/// Letting the watchdog timer expire.
pub const WATCHDOG_EXPIRY: Rule = Rule::new("watchdog-expiry");
/// Halting with an error code in the program counter, as the vendor's firmware does when one of its checks fails.
pub const FATAL_ERROR: Rule = Rule::new("fatal-error");
