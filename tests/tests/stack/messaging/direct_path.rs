//! The cluster key `direct-path`, on which the other messaging tests rely to cover both paths.

use lanai_firmware::Counter;
use lanai_userlib::{Descriptor, Queue};

use super::*;

const MESSAGE_LEN: usize = 1 << 20;
/// Length of the largest jumbo frame.
const MAX_FRAME_LEN: usize = 9018;

/// Sends one message between two offloaded transports, and returns the number of packets that the sender's NIC sent.
fn count_sent_packets(cluster_file: &str) -> usize {
    let simulation = start_simulation(&cluster_file.parse().unwrap());
    let [local, remote] = [0, 1].map(|nic| open_adapter(&simulation, nic, Transport::Offload));
    let (sender, receiver) = connect_vis(&local, &remote, ViAttributes::default());
    let payload = random_bytes(MESSAGE_LEN, 1);
    receiver.post_receive(remote.buffer(MESSAGE_LEN).unwrap(), 0).unwrap();
    sender.post_send(Descriptor::send(make_buffer(&local, true, &payload))).unwrap();
    assert!(*receiver.wait(Queue::Receive, TIMEOUT).unwrap().into_buffer().unwrap() == payload);

    let functions = simulation.status().functions;
    let sending_function = functions.iter().find(|function| function.mac == local.mac()).unwrap();
    sending_function.count(Counter::SentFrames) as usize
}

#[test]
fn packets_exceed_frame_size_only_when_direct_path_is_enabled() {
    let min_frame_count = MESSAGE_LEN.div_ceil(MAX_FRAME_LEN);
    let direct_count = count_sent_packets("nodes = 2");
    assert!(direct_count < min_frame_count, "{direct_count} packets with the direct path");
    let framed_count = count_sent_packets("nodes = 2\ndirect-path = false");
    assert!(framed_count >= min_frame_count, "{framed_count} packets without the direct path");
}
