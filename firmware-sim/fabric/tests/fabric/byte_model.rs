//! Compares the simulator with a reference model that moves every byte on every tick. They must agree exactly.

use std::collections::VecDeque;

use lanai_fabric::{CableEnd, Network, NetworkSimulator, Packet, Turn};

use crate::{build_network, collect_deliveries, from_nanos};

/// The duration of one byte at 2 Gb/s.
const TICK_NANOS: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Byte {
    Route(Turn),
    Data,
    /// The last byte, which in this model carries the packet's index.
    Crc(usize),
}

struct Submission {
    tick: u64,
    node: usize,
    route: Vec<Turn>,
    size_bytes: u32,
}

/// One direction of a cable, with the slack buffer at its end.
#[derive(Default)]
struct Channel {
    wire: VecDeque<(u64, Byte)>,
    slack_buffer: VecDeque<Byte>,
    has_sent_stop: bool,
    symbols: VecDeque<(u64, bool)>,
    is_stopped: bool,
    /// Whether the packet at the front of the slack buffer has requested its output.
    is_routed: bool,
    /// The channels whose first packets have requested this one.
    waiting_inputs: VecDeque<usize>,
    current_input: Option<usize>,
    /// For a NIC's channel, the bytes to send. `None` is an inter-packet gap.
    nic_queue: VecDeque<Option<Byte>>,
}

/// Returns the tick at which the tail of each packet arrives, and the number of STOP symbols.
fn simulate_bytes(network: &Network, submissions: &[Submission]) -> (Vec<u64>, u64) {
    let (wiring, params) = (network.wiring(), network.switch_params());
    let hops: Vec<_> = wiring.links().map(|link| wiring.hop(link)).collect();
    let cable_delay_ticks = network.default_link_params().delay.as_nanos() as u64 / TICK_NANOS;
    let get_latency_ticks = |to: CableEnd| {
        cable_delay_ticks + to.switch().map_or(0, |_| params.delay.as_nanos() as u64 / TICK_NANOS)
    };
    let mut channels: Vec<Channel> = hops.iter().map(|_| Channel::default()).collect();
    let (mut arrival_ticks, mut arrived_count, mut stop_count) = (vec![0; submissions.len()], 0, 0);
    let mut submissions = submissions.iter().enumerate().peekable();
    for tick in 0.. {
        assert!(tick < 1_000_000, "the byte model makes no progress");
        while let Some((index, submission)) = submissions.next_if(|(_, submission)| submission.tick == tick) {
            let nic_queue =
                &mut channels[wiring.link_from(CableEnd::Node(submission.node)).unwrap().index()].nic_queue;
            let route = submission.route.iter().map(|&turn| Byte::Route(turn));
            let bytes = route.chain((0..submission.size_bytes).map(|_| Byte::Data)).chain([Byte::Crc(index)]);
            nic_queue.extend([None].into_iter().chain(bytes.map(Some)));
        }
        for (channel, hop) in channels.iter_mut().zip(&hops) {
            let round_trip = get_latency_ticks(hop.to) + cable_delay_ticks;
            let increase = round_trip.saturating_sub(params.go_watermark_bytes);
            let (level, stop, go) = (
                channel.slack_buffer.len() as u64,
                params.stop_watermark_bytes + increase,
                params.go_watermark_bytes + increase,
            );
            assert!(level <= stop + round_trip, "a slack buffer overflowed");
            if (!channel.has_sent_stop && level >= stop) || (channel.has_sent_stop && level <= go) {
                channel.has_sent_stop ^= true;
                stop_count += u64::from(channel.has_sent_stop);
                channel.symbols.push_back((tick + cable_delay_ticks, channel.has_sent_stop));
            }
            if let Some((_, stop)) = channel.symbols.pop_front_if(|symbol| symbol.0 == tick) {
                channel.is_stopped = stop;
            }
            channel.slack_buffer.extend(channel.wire.pop_front_if(|byte| byte.0 == tick).map(|byte| byte.1));
        }
        for (input, hop) in hops.iter().enumerate() {
            match (hop.to, channels[input].slack_buffer.front()) {
                (CableEnd::Node(_), _) => {
                    if let Some(Byte::Crc(index)) = channels[input].slack_buffer.pop_front() {
                        (arrival_ticks[index], arrived_count) = (tick + 1, arrived_count + 1);
                    }
                }
                (CableEnd::SwitchPort(switch, port), Some(&Byte::Route(turn)))
                    if !channels[input].is_routed =>
                {
                    channels[input].is_routed = true;
                    channels[wiring.apply_turn(switch, port, turn).unwrap().index()]
                        .waiting_inputs
                        .push_back(input);
                }
                _ => {}
            }
        }
        for (output, hop) in hops.iter().enumerate() {
            let byte = match channels[output].current_input {
                _ if channels[output].is_stopped => None,
                _ if hop.from.switch().is_none() => channels[output].nic_queue.pop_front().flatten(),
                Some(input) => {
                    let byte = channels[input]
                        .slack_buffer
                        .pop_front()
                        .expect("a slack buffer underflowed during a packet");
                    if matches!(byte, Byte::Crc(_)) {
                        (channels[input].is_routed, channels[output].current_input) = (false, None);
                    }
                    Some(byte)
                }
                None => {
                    // The route byte is removed while the gap is sent.
                    channels[output].current_input = channels[output].waiting_inputs.pop_front();
                    if let Some(input) = channels[output].current_input {
                        channels[input].slack_buffer.pop_front();
                    }
                    None
                }
            };
            channels[output].wire.extend(byte.map(|byte| (tick + get_latency_ticks(hop.to), byte)));
        }
        if arrived_count == arrival_ticks.len() {
            break;
        }
    }
    (arrival_ticks, stop_count)
}

#[test]
fn arrival_times_and_stop_counts_match_byte_model() {
    let mut total_stop_count = 0;
    for seed in 0..120 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let topology = ["crossbar:5", "chain:4x2", "mesh:3x3", "torus:5", "clos:8/4"][seed as usize % 5];
        let (cable_nanos, switch_nanos, go_bytes) = (4 * rng.u64(1..20), 4 * rng.u64(0..40), rng.u64(0..60));
        let network = build_network(&format!(
            "topology = '{topology}'\ndelay = '{cable_nanos} ns'\nswitch-delay = '{switch_nanos} ns'\n\
             go-mark = {go_bytes}\nstop-mark = {}",
            go_bytes + rng.u64(1..30)
        ));
        let (max_size_bytes, max_interval_ticks) = ([8, 60, 600][seed as usize % 3], rng.u64(1..30));
        let mut tick = 0;
        let create_submission = |_| {
            tick += rng.u64(..=max_interval_ticks);
            let (node, to) = (rng.usize(..network.node_count()), rng.usize(..network.node_count()));
            Submission {
                tick,
                node,
                route: network.routes().find_route(node, to).unwrap(),
                size_bytes: rng.u32(..=max_size_bytes),
            }
        };
        let submissions: Vec<Submission> = (0..150).map(create_submission).collect();

        let mut simulator = NetworkSimulator::new(network.clone(), 0);
        for (index, submission) in submissions.iter().enumerate() {
            simulator.send(
                from_nanos(submission.tick * TICK_NANOS),
                submission.node,
                &submission.route,
                Packet::new(submission.size_bytes, index),
            );
        }
        let mut arrival_ticks = vec![0; submissions.len()];
        for delivery in collect_deliveries(&mut simulator) {
            arrival_ticks[delivery.payload] = delivery.time.as_nanos() / TICK_NANOS;
        }
        let stop_count: u64 =
            network.wiring().links().map(|link| simulator.link_stats(link).stop_count).sum();
        assert_eq!((arrival_ticks, stop_count), simulate_bytes(&network, &submissions), "seed {seed}");
        total_stop_count += stop_count;
    }
    assert!(
        total_stop_count > 5000,
        "only {total_stop_count} STOP symbols: the cases have too little contention"
    );
}
