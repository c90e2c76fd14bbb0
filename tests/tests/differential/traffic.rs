//! Random sequences of sends, receives, filter changes, link changes and token returns.

use fastrand::Rng;
use lanai_driver::seam::InterruptKind;
use lanai_harness::Fault;
use lanai_protocol::MacAddr;
use lanai_protocol::myri10g::Command;

use crate::host::{FrameBytes, MAX_SLICES, OWN_MAC, Operation, Settings};
use crate::requests::{PEER_MAC, SendRequest, build_frame};
use crate::{HostPair, IMAGES};

const SESSION_COUNT: usize = 4;
const OPERATIONS_PER_SESSION: usize = 100;

fn choose<T: Copy>(random: &mut Rng, values: &[T]) -> T {
    values[random.usize(..values.len())]
}

fn generate_settings(random: &mut Rng, supports_slices: bool) -> Settings {
    let slice_count = if supports_slices { choose(random, &[1, 2, MAX_SLICES, MAX_SLICES]) } else { 1 };
    let kinds = [InterruptKind::MsiX, InterruptKind::Msi, InterruptKind::Intx];
    Settings {
        slice_count,
        interrupt_kind: if slice_count > 1 { InterruptKind::MsiX } else { choose(random, &kinds) },
        max_frame_len: choose(random, &[1518, 2046, 4000, 9018]),
        max_small_len: choose(random, &[0, 126, 1518]),
        has_flow_control: random.bool(),
        hash_type: random.u32(1..=5),
    }
}

fn generate_group(random: &mut Rng) -> MacAddr {
    MacAddr([1, 0, 0x5e, 0, 0, random.u8(..3)])
}

fn generate_received_frame(random: &mut Rng, settings: &Settings) -> FrameBytes {
    let (max_len, max_small_len) = (settings.max_frame_len as usize, settings.max_small_len as usize);
    let len = match random.u8(..8) {
        0 => choose(random, &[60, max_small_len.max(60), max_len, 4094, 8190]) + random.usize(..3) - 1,
        1 => random.usize(14..max_len + 100),
        2..5 => random.usize(60..=max_len),
        _ => random.usize(60..200),
    };
    let destination = match random.u8(..12) {
        0 => MacAddr::BROADCAST,
        1 => MacAddr([2, 0, 0, 0, 0, 9]),
        2 | 3 => generate_group(random),
        _ => OWN_MAC,
    };
    build_frame(random, [PEER_MAC, destination], len)
}

fn generate_filter_command(random: &mut Rng) -> Operation {
    let commands = [
        Command::PROMISCUOUS_ON,
        Command::PROMISCUOUS_OFF,
        Command::ALL_MULTICAST_ON,
        Command::ALL_MULTICAST_OFF,
        Command::JOIN_GROUP,
        Command::JOIN_GROUP,
        Command::LEAVE_GROUP,
        Command::LEAVE_ALL_GROUPS,
    ];
    let command = choose(random, &commands);
    Operation::Command(command, command.mac_arguments(generate_group(random)))
}

fn generate_send(random: &mut Rng, settings: &Settings, request_count: usize) -> Operation {
    let slice = random.usize(..settings.slice_count);
    let requests = (0..request_count).map(|_| SendRequest::generate(random, settings.max_frame_len as usize));
    Operation::Send { slice, requests: requests.collect() }
}

/// Runs random sessions from Reset to Down on each image, with the operations that `generate` returns.
fn compare_sessions(handles_interrupts: bool, generate: fn(&mut Rng, &Settings) -> Operation) {
    for image_name in IMAGES {
        let mut pair = HostPair::start(image_name);
        let mut random = Rng::with_seed(pair.model.testbed().seed() + image_name.len() as u64);
        let (mut sent_count, mut received_count) = (0, 0);
        for _ in 0..SESSION_COUNT {
            // The timing of interrupts from several slices is compared only through their results.
            let settings = generate_settings(&mut random, pair.supports_slices() && handles_interrupts);
            eprintln!("{image_name}: {settings:?}");
            pair.apply(&Operation::Configure(settings), true);
            pair.apply(&Operation::Command(Command::UP, [0; 3]), true);
            for _ in 0..OPERATIONS_PER_SESSION {
                let observation = pair.apply(&generate(&mut random, &settings), handles_interrupts);
                sent_count += observation.sent_frames.len();
                received_count +=
                    observation.slices.iter().map(|slice| slice.completions.len()).sum::<usize>();
            }
            pair.apply(&Operation::Inject(Fault::LinkUp), true);
            // The rss images delay Down while completions wait for the receive token, which the model does not.
            if pair.supports_slices() && !handles_interrupts {
                pair.apply(&Operation::ReturnReceiveToken { slice: 0 }, true);
            }
            pair.apply(&Operation::Command(Command::DOWN, [0; 3]), false);
            pair.apply(&Operation::Acknowledge { slice: 0 }, false);
        }
        assert!(sent_count > 0 && received_count > 0, "sent {sent_count} frames, received {received_count}");
    }
}

#[test]
#[ignore = "needs Myricom's firmware; run tests/run z8e"]
fn bursts_have_equal_results() {
    compare_sessions(true, |random, settings| {
        let (slice, count) = (random.usize(..settings.slice_count), random.usize(1..=4));
        match random.u8(..60) {
            0 => Operation::Inject(Fault::LinkDown),
            1..6 => Operation::Inject(Fault::LinkUp),
            6..11 => generate_filter_command(random),
            11..24 => generate_send(random, settings, count),
            24..40 => {
                Operation::Receive((0..count).map(|_| generate_received_frame(random, settings)).collect())
            }
            40..50 => Operation::Post { slice, is_big: true, count: 4 * count, page_offset: 0 },
            _ => Operation::Post {
                slice,
                is_big: false,
                count: 4 * count,
                page_offset: 2 * random.usize(..1000),
            },
        }
    });
}

#[test]
#[ignore = "needs Myricom's firmware; run tests/run z8e"]
fn interrupts_are_equal_while_the_host_holds_tokens() {
    compare_sessions(false, |random, settings| {
        let (slice, len) = (random.usize(..settings.slice_count), random.usize(60..=1518));
        match random.u8(..12) {
            0..3 => Operation::Acknowledge { slice },
            3 => Operation::ReturnReceiveToken { slice },
            4 | 5 => generate_send(random, settings, 1),
            _ => Operation::RefillAndReceive(build_frame(random, [PEER_MAC, OWN_MAC], len)),
        }
    });
}
