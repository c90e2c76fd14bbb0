//! Helpers that build, send and receive test frames.

use std::time::Duration;

use lanai_driver::{Config, MacAddr, Nic, Packet};
use lanai_harness::{Setup, Testbed};

/// Timeout of test waits. It is long enough for a loaded machine, and takes no wall-clock time in a simulation.
pub const TIMEOUT: Duration = Duration::from_secs(20);

/// Returns a frame of `len` bytes whose payload is determined by `seed`.
pub fn make_frame(to: MacAddr, from: MacAddr, len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = crate::random_bytes(len, seed);
    bytes[..14].copy_from_slice(&[&to.0[..], &from.0, &[0x88, 0xb6]].concat());
    bytes
}

/// Returns the next frame, and panics if none arrives within [`TIMEOUT`].
pub fn expect_frame(nic: &mut Nic) -> Packet {
    nic.receive_frame(TIMEOUT).unwrap().expect("no frame arrived before the timeout")
}

/// Sends a frame of `len` bytes from `from`, and asserts that it is the next frame received by `to`.
pub fn assert_frame_arrives(from: &mut Nic, to: &mut Nic, len: usize) {
    let sent = make_frame(to.mac(), from.mac(), len, len as u64);
    from.send_frame(&sent).unwrap();
    assert_eq!(*expect_frame(to), sent, "{len} bytes");
}

/// Runs `test` on both backends, with and without lanai's firmware extension.
pub fn with_and_without_extension(node_count: usize, config: Config, test: impl Fn(&Testbed, &Config)) {
    for extension in [true, false] {
        Setup::new(node_count)
            .on_each_backend(|testbed| test(testbed, &Config { extension, ..config.clone() }));
    }
}
