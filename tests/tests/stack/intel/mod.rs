//! Tests of the 82599 and 82576 models through their registers and rings. Every test runs on both.

mod model;
mod wrong_drivers;

use etherparse::PacketBuilder;
use lanai_driver::MacAddr;
use lanai_harness::{Backend, Model, Setup, Testbed};
use lanai_protocol::intel::descriptor::{Descriptor, tx};
use lanai_test_support::raw_intel_driver::RawIntelDriver;

/// The length of the Ethernet, IPv4 and TCP headers of [`make_tcp_frame`].
const HEADER_LEN: usize = 54;

/// Runs `test` with a raw driver on nic0, for each of the two models and each of `backends`.
fn on_both_chips(backends: &[Backend], test: impl Fn(&Testbed, &RawIntelDriver)) {
    for model in [Model::Ixgbe, Model::Igb] {
        for backend in backends {
            let testbed = Setup::new(2).model(model).start(*backend);
            test(&testbed, &RawIntelDriver::start(&testbed.device(0), 0));
        }
    }
}

/// Returns an IPv4 TCP frame with correct checksums and `payload_len` bytes of payload.
fn make_tcp_frame(to: MacAddr, payload_len: usize) -> Vec<u8> {
    let ip = PacketBuilder::ethernet2([2; 6], to.0).ipv4([66, 9, 149, 187], [161, 142, 100, 80], 9);
    let mut frame = Vec::new();
    ip.tcp(2794, 1766, 1, 512).write(&mut frame, &vec![7; payload_len]).unwrap();
    frame
}

/// Returns a context descriptor for the headers of [`make_tcp_frame`].
fn make_tcp_context(mss: u32) -> Descriptor {
    Descriptor::new(
        14 << tx::MAC_LEN_SHIFT | 20,
        tx::ADVANCED | tx::TYPE_CONTEXT | tx::CONTEXT_IPV4 | tx::CONTEXT_TCP,
        mss << tx::MSS_SHIFT | 20 << tx::TCP_HEADER_LEN_SHIFT,
    )
}

/// Returns `descriptor` with the bits `command` and `options` inverted.
fn toggle_bits(descriptor: Descriptor, command: u32, options: u32) -> Descriptor {
    Descriptor::new(
        descriptor.address.get(),
        descriptor.first.get() ^ command,
        descriptor.second.get() ^ options,
    )
}
