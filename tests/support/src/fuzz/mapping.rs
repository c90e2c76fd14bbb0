//! Fuzzes mapping packets: arbitrary probes to the NICs, and forged replies to a conforming mapper. Invariant:
//! afterwards the mapper discovers the actual topology, and its routes deliver frames.

use std::time::Duration;

use lanai_driver::Nic;
use lanai_fabric::mapper::{CLAIM_COMMAND, MapperMessage, MapperPacket};
use lanai_firmware::cluster::Cluster;
use lanai_harness::mapper;

use super::corrupting_device::{Mutation, start_simulation};
use super::frames::small_nic_config;
use super::input::Input;
use crate::frames::assert_frame_arrives;

fn choose_route(input: &mut Input) -> Vec<i8> {
    (0..input.next_len(12)).map(|_| input.next_below(9) as i8 - 4).collect()
}

fn make_probe_frame(input: &mut Input, fuzzed_nic: &Nic) -> Vec<u8> {
    let body = match input.next_below(6) {
        0 => MapperMessage::SwitchReply {
            switch: input.next_number() as u16,
            port: input.next_byte(),
            port_count: input.next_byte(),
        },
        1 => MapperMessage::RoutesAck,
        2 | 3 => MapperMessage::Scout,
        _ => MapperMessage::SetRoutes(
            (0..4).map(|to| (to, input.next_bool().then(|| choose_route(input)))).collect(),
        ),
    };
    let frame = MapperPacket { request_id: 0, origin: 0, route: choose_route(input), message: body }
        .to_frame(fuzzed_nic.mac());
    let frame = input.maybe_mutate_message(frame);
    if let Some((mapper, packet)) = MapperPacket::from_frame(&frame) {
        assert_eq!(MapperPacket::from_frame(&packet.to_frame(mapper)), Some((mapper, packet)));
    }
    frame
}

pub(super) fn run(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let topology = input.choose(&["mesh:2x2", "chain:2x2", "crossbar:4"]);
    let cluster: Cluster = format!("network.topology = '{topology}'").parse().unwrap();
    let (simulation, schedule) = start_simulation(&cluster, Mutation::ForgedFrames);
    let open = |nic| Nic::open(simulation.device(nic).unwrap(), &small_nic_config()).unwrap();
    let (mut fuzzed_nic, mut peer) = (open(1), open(3));
    fuzzed_nic.extension_command(CLAIM_COMMAND, [0; 3]).unwrap();
    for _ in 0..input.next_below(8) {
        let frame = match input.next_bool() {
            true => make_probe_frame(&mut input, &fuzzed_nic),
            false => crate::frames::make_frame(peer.mac(), fuzzed_nic.mac(), 1000, 0),
        };
        _ = fuzzed_nic.send_frame(&frame);
    }
    let mut mapper = mapper::open(simulation.device(0).unwrap()).unwrap();
    if !input.is_empty() {
        schedule.lock().unwrap().start(input);
        _ = mapper.refresh();
        schedule.lock().unwrap().start(Input::default());
    }
    simulation.runtime().sleep(Duration::from_secs(1));
    let map = mapper.explore().unwrap();
    assert_eq!(map.wiring.cables().len(), cluster.build_network().unwrap().wiring().cables().len());
    mapper.install_routes(&map).unwrap();
    while peer.receive_frame(Duration::ZERO).unwrap().is_some() {}
    assert_frame_arrives(&mut fuzzed_nic, &mut peer, 100);
}
