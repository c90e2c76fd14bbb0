//! Fuzzes what a NIC writes for the driver and the library: command replies, SRAM, completions, interrupt blocks and
//! events. Corruption may cause errors or incorrect data. Invariants: every call returns, and the NIC works after a
//! reset.

use std::time::Duration;

use lanai_driver::myri10g::Card;
use lanai_driver::{Config, Nic, Result};
use lanai_firmware::Simulation;
use lanai_firmware::cluster::Cluster;

use super::corrupting_device::{Mutation, start_simulation};
use super::frames::small_nic_config;
use super::input::Input;
use super::workload::Workload;
use crate::frames::{assert_frame_arrives, make_frame};

pub(super) fn run(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let choice = input.next_below(8);
    let mutation = if choice.is_multiple_of(4) { Mutation::CommandReplies } else { Mutation::WriteBacks };
    let (simulation, schedule) = start_simulation(&Cluster::new(Workload::NODE_COUNT), mutation);
    let start_mutations = |input| schedule.lock().unwrap().start(input);
    if choice >= 3 {
        let workload = Workload::new(&mut input);
        start_mutations(input);
        _ = workload.open_adapters(&simulation).and_then(|adapters| workload.run(&adapters));
        return;
    }
    let config =
        Config { mtu: input.choose(&[1500, 9000]), extension: input.next_bool(), ..small_nic_config() };
    let queues = input.choose(&[1, 2]);
    start_mutations(input);
    let mut nics = Vec::new();
    _ = run_ethernet_workload(&simulation, &config, queues, &mut nics);
    start_mutations(Input::default());
    if let [first, second] = &mut nics[..] {
        [&mut *first, &mut *second].into_iter().for_each(|queues| drop(Nic::recover_queues(queues).unwrap()));
        assert_frame_arrives(&mut first[0], &mut second[0], 1000);
    }
}

fn run_ethernet_workload(
    simulation: &Simulation,
    config: &Config,
    queues: usize,
    nics: &mut Vec<Vec<Nic>>,
) -> Result<()> {
    Card::open(&simulation.device(2)?)?.test_dma()?;
    for (nic, queues) in [(0, queues), (1, 1)] {
        nics.push(Nic::open_queues(simulation.device(nic)?, config, queues)?);
    }
    for (round, len) in [60, config.max_frame_len(), 200, 1000].into_iter().cycle().take(12).enumerate() {
        let (from, to) = (round % 3 % 2, 1 - round % 3 % 2);
        let frame = make_frame(nics[to][0].mac(), nics[from][0].mac(), len, 0);
        nics[from][0].send_frame(&frame)?;
        if let Some(packet) = nics[to][0].receive_frame(Duration::from_micros(300))? {
            assert!(packet.len() <= packet.capacity());
            packet.checksum();
        }
        nics[from][0].flush(Duration::from_millis(1))?;
        nics[to][0].stats().and(nics[to][0].link_up())?;
    }
    Ok(())
}
