//! Receive-side scaling: the hash that selects a slice for each frame.

use lanai_hal::Span;
use lanai_protocol::ethernet::MAX_HEADER_LEN;

use super::settings::Settings;
use super::sram;
use crate::frame::Frame;
use crate::toolkit::{HashTypes, HeaderBuffer, Headers, Toeplitz};

/// The Toeplitz key until the driver sets one. The value is arbitrary.
pub(super) const DEFAULT_KEY: [u8; sram::RSS_KEY_LEN] =
    *b"\x9e\x37\x79\xb9\x7f\x4a\x7c\x15\xf3\x9c\xc0\x60\x5c\xed\xc8\x34";

// Hash types. Types 1 to 3 are Toeplitz hashes of the addresses, and with this flag also of TCP ports.
const HASH_TCP_PORTS: u32 = 2;
const HASH_SOURCE_PORT: u32 = 4;
const HASH_BOTH_PORTS: u32 = 5;

/// Returns the indirection table's entry for `frame`. The result is 0 unless the frame is IPv4 with at most one VLAN
/// tag: Myricom's firmware does not hash IPv6.
pub(super) fn look_up_slice(
    memory: Span<'_>,
    settings: &Settings,
    toeplitz: &Toeplitz,
    frame: &Frame<'_>,
) -> usize {
    let mut buffer = HeaderBuffer::default();
    let is_hashed = |headers: &Headers<'_>| !headers.ip().is_v6 && headers.ip().start <= MAX_HEADER_LEN;
    let Some(headers) = Headers::parse(frame, &mut buffer).filter(is_hashed) else { return 0 };
    let hash = compute_hash(settings.rss_hash_type, &headers, toeplitz).unwrap_or(0);
    memory.read::<u8>(sram::RSS_TABLE + (hash as usize & settings.rss_table_mask)).into()
}

fn compute_hash(hash_type: u32, headers: &Headers<'_>, toeplitz: &Toeplitz) -> Option<u32> {
    match hash_type {
        HASH_SOURCE_PORT => headers.ports().map(|ports| ports[1].into()),
        HASH_BOTH_PORTS => headers.ports().map(|ports| u32::from(ports[1]) + u32::from(ports[3])),
        _ => {
            let mut types = HashTypes::IPV4;
            types.set(HashTypes::TCP_IPV4, hash_type & HASH_TCP_PORTS != 0);
            toeplitz.hash(headers, types).map(|(hash, _)| hash)
        }
    }
}
