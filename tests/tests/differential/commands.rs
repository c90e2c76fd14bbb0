//! Every command number, with arguments at and around the limits, in each state of the interface.

use lanai_driver::seam::InterruptKind;
use lanai_protocol::myri10g::{Command, Status};
use lanai_test_support::frames::make_frame;

use crate::host::{FrameBytes, Host, OWN_MAC, Operation, Reply, Settings, UNWRITTEN_VALUE};
use crate::requests::PEER_MAC;
use crate::{HostPair, IMAGES};

const SETTINGS: Settings = Settings {
    slice_count: 1,
    interrupt_kind: InterruptKind::Msi,
    max_frame_len: 1518,
    max_small_len: 126,
    has_flow_control: false,
    hash_type: 5,
};
const VALUES: [u32; 18] =
    [0, 1, 2, 3, 4, 8, 16, 19, 128, 256, 1519, 1520, 4095, 4096, 8192, 9398, 9399, 1 << 31 | 64];
/// The commands whose value is an SRAM offset, a duration or the slice limit.
const IMPLEMENTATION_SPECIFIC_VALUES: [u32; 12] = [6, 7, 8, 9, 10, 17, 25, 32, 35, 39, 41, 56];
/// The commands that the model rejects as unknown: the shared interrupt, MDIO, I2C, the throttle and relaxed alignment.
const UNMODELLED_COMMANDS: [u32; 8] = [37, 38, 46, 47, 48, 49, 53, 64];

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Reset,
    Configured,
    Sliced,
}

fn enter_state(host: &mut Host, state: State) {
    match state {
        State::Reset => host.reset(),
        State::Configured => host.configure(SETTINGS),
        State::Sliced => {
            host.configure(Settings { slice_count: 4, interrupt_kind: InterruptKind::MsiX, ..SETTINGS })
        }
    }
}

/// Returns the arguments to try. They omit the values that only the model rejects.
fn list_arguments(host: &Host, command: Command) -> Vec<[u32; 3]> {
    let page = host.test_page();
    let with_page = |words: &[u32]| words.iter().map(|word| [page.low(), page.high(), *word]).collect();
    let with_values = |values: &[u32]| values.iter().map(|value| [*value, 0, 0]).collect();
    match command {
        Command::SET_COMPLETION_RING => with_page(&[0, 1, 3, 4, 100]),
        Command::SET_INTERRUPT_BLOCK | Command::SET_OLD_INTERRUPT_BLOCK => with_page(&[40, 64, 1 << 16 | 64]),
        Command::DMA_TEST | Command::ALIGNMENT_TEST => {
            with_page(&[0, 7, 2048, 2048 << 16, 2048 << 16 | 2048])
        }
        Command::ENABLE_SLICES => {
            VALUES[..8].iter().flat_map(|count| [[*count, 1, 0], [*count, 3, 0]]).collect()
        }
        Command::SET_RSS => (0..3).flat_map(|enable| (0..8).map(move |hash| [enable, hash, 0])).collect(),
        Command::SET_BUFFERS_PER_FRAME => with_values(&VALUES[..6]),
        Command::SET_COMPLETION_FORMAT => with_values(&[0, 2]),
        Command::SET_MAC => with_values(&[0x0200_0000]),
        _ => with_values(&VALUES),
    }
}

fn run_command(host: &Host, state: State, command: Command, arguments: [u32; 3]) -> Reply {
    if command == Command::ENABLE_SLICES && state != State::Sliced {
        host.run_command(Command::SET_COMPLETION_SIZE, [8192, 0, 0]);
        host.run_command(Command::SLICE_LIMIT, [0; 3]);
    }
    let reply = host.run_command(command, arguments);
    let has_specific_value = IMPLEMENTATION_SPECIFIC_VALUES.contains(&command.0)
        && (reply.value != UNWRITTEN_VALUE || reply.status != Status::OK);
    if has_specific_value { Reply { value: 0, ..reply } } else { reply }
}

#[test]
#[ignore = "needs Myricom's firmware; run tests/run z8e"]
fn commands_have_equal_replies() {
    for image_name in IMAGES {
        let mut pair = HostPair::start(image_name);
        let state_count = if pair.supports_slices() { 3 } else { 2 };
        let is_compared = |command: &Command| {
            ![Command::UP, Command::DOWN].contains(command) && !UNMODELLED_COMMANDS.contains(&command.0)
        };
        for command in (0..=66).map(Command).filter(is_compared) {
            for state in [State::Reset, State::Configured, State::Sliced].into_iter().take(state_count) {
                enter_state(&mut pair.model, state);
                enter_state(&mut pair.vendor, state);
                for arguments in list_arguments(&pair.model, command) {
                    let [model, vendor] =
                        [&pair.model, &pair.vendor].map(|host| run_command(host, state, command, arguments));
                    assert_eq!(model, vendor, "{image_name}, {state:?}: command {command} {arguments:x?}");
                }
            }
        }
    }
}

#[test]
#[ignore = "needs Myricom's firmware; run tests/run z8e"]
fn up_checks_and_latches_the_sizes_equally() {
    for image_name in IMAGES {
        let mut pair = HostPair::start(image_name);
        let create_command = |command, value| Operation::Command(command, [value, 0, 0]);
        for big_size in [2048, 4096, 6144, 8192, 10_240, 12_288] {
            pair.apply(&Operation::Configure(SETTINGS), true);
            pair.apply(&create_command(Command::SET_BIG_SIZE, big_size), true);
            pair.apply(&create_command(Command::SET_MTU, 9018), true);
            pair.apply(&create_command(Command::UP, 0), true);
        }
        let page = pair.model.test_page();
        for operation in [
            Operation::Configure(SETTINGS),
            create_command(Command::UP, 0),
            create_command(Command::SET_MTU, 500),
            Operation::Command(Command::DMA_TEST, [page.low(), page.high(), 2048]),
        ] {
            pair.apply(&operation, true);
        }
        let frame = FrameBytes(make_frame(OWN_MAC, PEER_MAC, 1000, 0));
        assert_eq!(pair.apply(&Operation::RefillAndReceive(frame), true).slices[0].completions.len(), 1);
    }
}
