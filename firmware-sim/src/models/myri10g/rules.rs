//! The rules that only the Myri-10G has. Each constant describes what violates its rule.

use crate::violation::Rule;

/// A send descriptor with length 0.
pub const EMPTY_PIECE: Rule = Rule::new("empty-piece");
/// A send descriptor whose buffer crosses a multiple of the send boundary.
pub const CROSSED_BOUNDARY: Rule = Rule::new("crossed-boundary");
/// A send request whose descriptor count is 0, too large or inconsistent.
pub const BAD_PIECE_COUNT: Rule = Rule::new("bad-piece-count");
/// The Up command before the rings, buffer sizes, MTU and MAC address were set.
pub const UP_BEFORE_SETUP: Rule = Rule::new("up-before-setup");
/// A firmware handoff to data that is not a firmware image.
pub const BAD_FIRMWARE: Rule = Rule::new("bad-firmware");
/// A transport work-ring entry that is malformed or refers to an object that is not open.
pub const BAD_WORK_ENTRY: Rule = Rule::new("bad-work-entry");
/// Strict mode: a receive buffer that crosses a 4 KiB boundary and is not 4 KiB-aligned.
pub const BUFFER_CROSSES_PAGE: Rule = Rule::new("buffer-crosses-page");
/// Strict mode: overwriting a mailbox request before all of its 64 bytes were written.
pub const PARTIAL_MAILBOX: Rule = Rule::new("partial-mailbox");
/// Strict mode: a command whose reply status already reads as success, so that completion is undetectable.
pub const STALE_REPLY: Rule = Rule::new("stale-reply");
/// Strict mode: enabling slices without first querying the slice limit.
pub const SLICES_UNPREPARED: Rule = Rule::new("slices-unprepared");
/// Strict mode: writing a value other than big-endian 3 to a claim word, which returns a token to the firmware.
pub const BAD_TOKEN: Rule = Rule::new("bad-token");
/// Strict mode: keeping a token after handling its interrupt, so that the next interrupt cannot be raised.
pub const TOKEN_NOT_RETURNED: Rule = Rule::new("token-not-returned");
