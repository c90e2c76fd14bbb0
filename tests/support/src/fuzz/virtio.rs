//! Fuzzes the registers, and the rings and commands, of a running virtio-net function. Invariants: read-only memory is
//! not modified, another NIC keeps working, and a reset restores the function.

use std::time::Duration;

use lanai_driver::ethernet::IpHeaders;
use lanai_driver::seam::{Access, DmaMemory, InterruptKind, MappedRegion, PAGE_SIZE, Region};
use lanai_driver::{MacAddr, Nic};
use lanai_firmware::cluster::{Clock, Cluster, Model};
use lanai_firmware::trace::StreamKind;
use lanai_firmware::{Fault, FunctionId, Simulation};
use lanai_protocol::virtio::control::Command;
use lanai_protocol::virtio::header::{GSO_NONE, GSO_TCPV4, GSO_TCPV6, GSO_UDP_L4, Header, NEEDS_CSUM};
use lanai_protocol::virtio::pci::common;
use lanai_protocol::virtio::ring::{INDIRECT, WRITE};
use lanai_protocol::virtio::{DeviceStatus, Features};

use super::frames::{inject_frame, make_ip_frame, small_nic_config};
use super::input::Input;
use crate::frames::assert_frame_arrives;
use crate::raw_virtio::{CONFIG_OFFSET, Element, ISR_OFFSET, RawVirtio, SEND_QUEUE};

const FUNCTION: FunctionId = FunctionId { nic: 0, function: 0 };

struct FuzzedDriver<'a> {
    simulation: &'a Simulation,
    raw: RawVirtio,
    read_only: &'a DmaMemory,
    mac: MacAddr,
    peer: MacAddr,
}

/// Returns the data of a valid `command`.
fn make_command_data(command: Command) -> Vec<u8> {
    match command {
        Command::SetMacTables => [[1, 0, 0, 0, 2, 0, 0, 0, 0, 9], [1, 0, 0, 0, 1, 1, 1, 1, 1, 1]].concat(),
        Command::SetQueuePairs => vec![2, 0],
        Command::AddVlan | Command::RemoveVlan => vec![5, 0],
        Command::SetRss => [&[0x3f, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1, 0, 2, 0, 40][..], &[0x6d; 40]].concat(),
        Command::SetHash => [&[0x3f][..], &[0; 11], &[40], &[0x5a; 40]].concat(),
        Command::SetMac | Command::SetOffloads => vec![2, 0, 0, 0, 0, 0, 0, 0],
        Command::GetStats => [[0; 8], 1u64.to_le_bytes()].concat(),
        _ => [1, 0, 0, 0].repeat(3),
    }
}

impl FuzzedDriver<'_> {
    /// Submits `buffer` in up to three parts, possibly through an indirect table.
    fn submit(&mut self, input: &mut Input, queue: usize, (mut address, mut len, flags): Element) {
        if input.next_byte() > 250 {
            address = self.read_only.address();
        }
        let mut chain = Vec::new();
        for _ in 0..input.choose(&[0, 0, 1, 2]) {
            let part_len = input.next_below(len + 1);
            chain.push((address, part_len, flags));
            (address, len) = (address + part_len, len - part_len);
        }
        chain.push((address, len, flags));
        if input.next_byte() > 192 {
            let table = input.maybe_mutate_message(self.raw.encode_table(&chain));
            chain = vec![self.raw.create_buffer(&table, INDIRECT)];
        }
        self.raw.submit(queue, &chain);
    }

    fn send_frame(&mut self, input: &mut Input, queue: usize) {
        let to = input.choose(&[self.peer, self.mac, MacAddr::BROADCAST]);
        let (frame, mut header) = (make_ip_frame(input, to, 20_000), Header::default());
        if let Some(ip) = IpHeaders::locate(&frame).filter(|_| input.next_bool())
            && let Some(transport) = ip.transport
        {
            let tcp_type = if ip.is_v6 { GSO_TCPV6 } else { GSO_TCPV4 };
            header.flags = NEEDS_CSUM;
            header.gso_type = input.choose(&[GSO_NONE, if transport.is_tcp { tcp_type } else { GSO_UDP_L4 }]);
            header.mss.set((frame.len() / 64 + input.next_len(9400)) as u16);
            header.checksum_start.set(transport.start as u16);
            header.checksum_offset.set((transport.checksum_offset() - transport.start) as u16);
        }
        let packet = self.raw.create_packet(input.maybe_mutate_value(header), &frame);
        self.submit(input, queue, packet);
    }

    fn run_ring_action(&mut self, input: &mut Input) {
        let (action, runtime) = (input.next_below(32), self.simulation.runtime());
        let receive_queue = 2 * usize::from(action % 4 == 3 && self.raw.control_queue() > 2);
        match action {
            0..4 => self.send_frame(input, receive_queue + SEND_QUEUE),
            4..12 => {
                let buffer = self.raw.create_buffer(&vec![0; 20 + input.next_len(9400)], WRITE);
                self.submit(input, receive_queue, buffer);
            }
            12..18 => {
                let to = input.choose(&[self.mac, MacAddr::BROADCAST, MacAddr([1; 6])]);
                inject_frame(self.simulation, make_ip_frame(input, to, 9900));
            }
            18..24 => runtime.sleep(input.next_delay()),
            24..29 => {
                let commands: Vec<_> = (0..0x900).filter_map(Command::from_repr).collect();
                let command = input.choose(&commands);
                let data = input.maybe_mutate_message(make_command_data(command));
                self.raw.submit_command(input.maybe_mutate_value(command as u16), &data);
                runtime.sleep(input.next_delay());
            }
            _ => {
                let queue = input.choose(&[0, SEND_QUEUE, self.raw.control_queue()]);
                let area = self.raw.memory.span().at(input.choose(&self.raw.area_offsets(queue)), 128);
                let mut bytes = area.to_vec();
                input.mutate_field(&mut bytes);
                area.write_bytes(0, &bytes);
                self.raw.kick(queue);
            }
        }
    }

    fn run_register_action(&mut self, input: &mut Input) {
        let (device, now) = (self.raw.device.clone(), self.simulation.runtime().now());
        match input.next_below(16) {
            0..4 => self.run_ring_action(input),
            4..7 => self.raw.write(2 * input.next_below(common::LEN / 2), input.next_number() as u16),
            7 => self.raw.write(common::DEVICE_STATUS, input.choose(&[0u8, 3, 7, 11, 15, 0x4f, 0x8f])),
            8 => {
                self.raw.write(common::QUEUE_SELECT, input.next_below(18) as u16);
                self.raw.write(common::QUEUE_RESET, 1u16);
            }
            9 | 10 => {
                self.raw.configure_queue(input.next_below(17));
                self.raw.write(common::QUEUE_SIZE, input.choose(&[8, 8, 1, 3, 1024, 0u16]));
                self.raw.write(common::QUEUE_ENABLE, 1u16);
            }
            11..14 => {
                let region = input.choose(&[Region::Bar(0), Region::Bar(0), Region::Config, Region::Bar(2)]);
                let base_offset =
                    input.choose(&[0, common::QUEUE_DESC, ISR_OFFSET, CONFIG_OFFSET, 0x3000, 0x4000]);
                let (offset, mut data) =
                    (base_offset.wrapping_add(input.next_number() as usize), input.next_bytes(64));
                _ = device.write(region, offset, &data).and(device.read(region, offset, &mut data));
            }
            14 => {
                _ = device.set_interrupts(
                    input.choose(&[InterruptKind::Intx, InterruptKind::MsiX]),
                    input.next_below(4),
                )
            }
            _ => {
                let faults = [
                    Fault::DmaFault,
                    Fault::Reboot,
                    Fault::StuckSend,
                    Fault::LinkDown,
                    Fault::IgnoreCommand(None),
                ];
                let fault = input.choose(&faults);
                self.simulation
                    .with_firmware(|firmware| firmware.inject_fault(now, FUNCTION, fault))
                    .unwrap();
            }
        }
    }
}

pub(super) fn run_registers(bytes: &[u8]) {
    run(bytes, |driver, input| driver.run_register_action(input));
}

pub(super) fn run_rings(bytes: &[u8]) {
    run(bytes, |driver, input| driver.run_ring_action(input));
}

fn run(bytes: &[u8], run_action: fn(&mut FuzzedDriver<'_>, &mut Input)) {
    let input = &mut Input::new(bytes);
    let (clock, strict) =
        (input.choose(&[Clock::Fast, Clock::Fast, Clock::Virtual]), input.next_byte() > 160);
    let simulation =
        &Simulation::new(&Cluster { clock, strict, model: Model::VirtioNet, ..Cluster::new(2) }).unwrap();
    let (runtime, device) = (simulation.runtime(), simulation.device(0).unwrap());
    let mut peer = Nic::open(simulation.device(1).unwrap(), &small_nic_config()).unwrap();
    let _trace = input
        .next_bool()
        .then(|| simulation.with_firmware(|firmware| firmware.start_recording(FUNCTION, StreamKind::Trace)));
    let read_only =
        &DmaMemory::map(&device, MappedRegion::new_anonymous(PAGE_SIZE).unwrap(), Access::READ).unwrap();
    read_only.span().fill(0xa5);

    let mut features = Features::all() - Features::MTU - Features::ORDER_PLATFORM;
    for optional in [Features::RING_PACKED, Features::EVENT_IDX, Features::MRG_RXBUF, Features::HASH_REPORT] {
        features.set(optional, input.next_bool());
    }
    features.set(Features::MQ | Features::RSS, input.next_bool());
    let raw = RawVirtio::start(device.clone(), features);
    assert!(raw.read_status().contains(DeviceStatus::FEATURES_OK | DeviceStatus::DRIVER_OK));
    let mut driver = FuzzedDriver { simulation, mac: raw.read_mac(), raw, read_only, peer: peer.mac() };
    while !input.is_empty() {
        run_action(&mut driver, input);
    }
    runtime.sleep(Duration::from_micros(300));
    simulation.with_firmware(|firmware| firmware.list_queues(None, 4));
    drop(driver);
    simulation
        .with_firmware(|firmware| firmware.inject_fault(runtime.now(), FUNCTION, Fault::Clear))
        .unwrap();

    assert!(read_only.span().to_vec() == [0xa5; PAGE_SIZE]);
    assert!(simulation.status().violations.iter().all(|violation| violation.function == FUNCTION));
    runtime.sleep(Duration::from_millis(100));
    let mut reopened = Nic::open(device.clone(), &small_nic_config()).unwrap();
    while peer.receive_frame(Duration::ZERO).unwrap().is_some() {}
    assert_frame_arrives(&mut reopened, &mut peer, 100);
    assert_frame_arrives(&mut peer, &mut reopened, 1000);
}
