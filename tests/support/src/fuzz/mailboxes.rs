//! Fuzzes the mailboxes, registers, descriptors and buffers of a running function. Invariants: read-only memory is not
//! modified, a sibling function keeps working, and a reset restores the function.

use std::sync::Arc;
use std::time::Duration;

use lanai_driver::ethernet::{IpHeaders, Offload};
use lanai_driver::seam::{Access, Device, DmaMemory, InterruptKind, MappedRegion, PAGE_SIZE, Region};
use lanai_driver::{BusAddr, MacAddr, Nic};
use lanai_firmware::cluster::{Clock, Cluster};
use lanai_firmware::trace::StreamKind;
use lanai_firmware::{Fault, FunctionId, Simulation};
use lanai_protocol::myri10g::{
    self, BootRequest, Command, CommandRequest, ReceiveEntry, TOKEN, bar0, extension,
};
use zerocopy::IntoBytes;

use super::frames::{inject_frame, make_ip_frame, small_nic_config};
use super::input::Input;
use crate::frames::assert_frame_arrives;
use crate::raw_driver::{BUFFER_OFFSET, RawDriver};

const FUNCTION: FunctionId = FunctionId { nic: 0, function: 0 };
/// Offset of the command reply buffer in the driver's DMA memory.
const REPLY_OFFSET: usize = BUFFER_OFFSET - 8;
const RING_SLOTS: usize = 1024;
/// Distance in SRAM between the rings of consecutive slices.
const SLICE_BYTES: usize = 0xf000;

struct FuzzedDriver<'a> {
    simulation: &'a Simulation,
    device: &'a Arc<dyn Device>,
    raw_driver: RawDriver,
    read_only: &'a DmaMemory,
    peer: MacAddr,
    /// For the send ring and the two receive rings: the SRAM offset, and the next slot index in each of two slices.
    rings: [(usize, [usize; 2]); 3],
    claim_offset: usize,
}

impl FuzzedDriver<'_> {
    fn write_bar0(&self, offset: usize, bytes: &[u8]) {
        _ = self.device.write(Region::Bar(0), offset, bytes);
    }

    fn choose_address(&self, input: &mut Input) -> BusAddr {
        match input.next_byte() {
            page @ ..240 => {
                self.raw_driver.memory.address() + BUFFER_OFFSET + usize::from(page % 60) * PAGE_SIZE
            }
            ..248 => self.raw_driver.memory.address() + input.next_below(self.raw_driver.memory.span().len()),
            _ => self.read_only.address(),
        }
    }

    fn send_command(&self, input: &mut Input, command: Command, arguments: [u32; 3]) {
        self.raw_driver.memory.span().write(REPLY_OFFSET + 4, &u32::MAX);
        let request =
            CommandRequest::new(command, arguments, self.raw_driver.memory.address() + REPLY_OFFSET);
        self.write_bar0(bar0::COMMAND, input.maybe_mutate_value(request).as_bytes());
    }

    fn send_arbitrary_command(&self, input: &mut Input) {
        let extended = [0, 1, 0x10, 0x100].map(|number| Command::EXTEND.0 + number);
        let number = input.next_below(64);
        let command = Command(extended.get(number.wrapping_sub(60)).copied().unwrap_or(number as u32));
        let mut arguments = [(); 3].map(|()| input.next_number() as u32);
        if input.next_bool() {
            let address = self.choose_address(input);
            arguments = [address.low(), address.high(), arguments[2]];
        }
        self.send_command(input, command, arguments);
    }

    fn add_slice(&self, input: &mut Input) {
        let ring = self.choose_address(input);
        let (slice_flags, hash) = (input.choose(&[1, 3]), input.next_below(6) as u32);
        for (command, arguments) in [
            (Command::SLICE_LIMIT, [0; 3]),
            (Command::ENABLE_SLICES, [2, slice_flags, 0]),
            (Command::SET_COMPLETION_RING, [ring.low(), ring.high(), 1]),
            (Command::SET_RSS_TABLE_SIZE, [128, 0, 0]),
            (Command::SET_RSS, [1, hash, 0]),
        ] {
            self.send_command(&mut Input::default(), command, arguments);
        }
        (0..2).for_each(|slice| self.write_bar0(bar0::SEND_GO + slice * bar0::DOORBELL_STRIDE, &[1; 4]));
    }

    fn write_ring_entry(&mut self, ring: usize, slice: usize, entry: &[u8]) {
        let (offset, next) = &mut self.rings[ring];
        let position = *offset + slice * SLICE_BYTES + next[slice] % RING_SLOTS * entry.len();
        next[slice] += 1;
        self.write_bar0(position, entry);
    }

    fn send_frame(&mut self, input: &mut Input, slice: usize) {
        let to = input.choose(&[self.peer, self.raw_driver.card.mac(), MacAddr::BROADCAST]);
        let (frame, position) = (make_ip_frame(input, to, 20_000), BUFFER_OFFSET + input.next_below(1 << 16));
        self.raw_driver.memory.span().write_bytes(position, &frame);
        let headers = IpHeaders::locate(&frame).and_then(|ip| Some((ip.is_v6, ip.transport?)));
        let offload = match (input.next_below(3), headers) {
            (1, Some((_, tcp))) => {
                Offload::Checksum { start: tcp.start as u8, field_offset: tcp.checksum_offset() as u8 }
            }
            (2, Some((is_v6, tcp))) => {
                let mss = (frame.len() / 64 + input.next_len(9400)) as u16;
                Offload::Segment {
                    start: tcp.start as u8,
                    payload_offset: tcp.payload_offset as u8,
                    is_v6,
                    mss,
                }
            }
            _ => Offload::None,
        };
        _ = myri10g::build_descriptors(
            self.raw_driver.memory.address() + position,
            frame.len(),
            offload,
            &mut |descriptor| {
                self.write_ring_entry(0, slice, input.maybe_mutate_value(descriptor).as_bytes());
            },
        );
    }

    fn run_action(&mut self, input: &mut Input) {
        let action = input.next_below(32);
        let slice = action / 28;
        match action % 28 {
            0..3 => self.send_frame(input, slice),
            3..8 => {
                let (ring, entry) = (1 + input.next_below(2), ReceiveEntry::new(self.choose_address(input)));
                self.write_ring_entry(ring, slice, input.maybe_mutate_value(entry).as_bytes());
            }
            8..12 => {
                let to = input.choose(&[self.raw_driver.card.mac(), MacAddr::BROADCAST, MacAddr([1; 6])]);
                inject_frame(self.simulation, make_ip_frame(input, to, 9400));
            }
            12..16 => self.simulation.runtime().sleep(input.next_delay()),
            16..20 => self.send_arbitrary_command(input),
            20 => self.add_slice(input),
            21 => self.write_bar0(
                self.claim_offset + 4 * input.next_below(4),
                input.maybe_mutate_value(TOKEN.to_be()).as_bytes(),
            ),
            22 => {
                let arguments = [(); 4].map(|()| input.next_number() as u32);
                let request = BootRequest::new(self.choose_address(input), arguments);
                self.write_bar0(
                    input.choose(&[bar0::HANDOFF, bar0::KEEP_ALIVE]),
                    input.maybe_mutate_value(request).as_bytes(),
                );
            }
            23..26 => {
                let base_offsets = [
                    0,
                    self.claim_offset,
                    bar0::SRAM_SIZE,
                    bar0::SEND_STOP,
                    extension::WAKEUP_DOORBELL,
                    bar0::COMMAND,
                ];
                let region = input.choose(&[Region::Bar(0), Region::Config, Region::Bar(2), Region::Bar(9)]);
                let offset = input.choose(&base_offsets).wrapping_add(input.next_number() as usize);
                let mut data = input.next_bytes(128);
                _ = self.device.write(region, offset, &data).and(self.device.read(region, offset, &mut data));
            }
            26 => {
                let kind = input.choose(&[InterruptKind::Intx, InterruptKind::Msi, InterruptKind::MsiX]);
                _ = self.device.set_interrupts(kind, input.next_below(3));
            }
            _ => self.simulation.with_firmware(|firmware| match input.next_bool() {
                true => firmware
                    .unmap_dma(
                        self.simulation.runtime().now(),
                        FUNCTION,
                        self.choose_address(input),
                        input.next_number(),
                    )
                    .unwrap(),
                false => {
                    let faults = [Fault::DmaFault, Fault::Reboot, Fault::StuckSend, Fault::SpuriousInterrupt];
                    firmware
                        .inject_fault(self.simulation.runtime().now(), FUNCTION, input.choose(&faults))
                        .unwrap();
                }
            }),
        }
    }
}

pub(super) fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let clock = input.choose(&[Clock::Fast, Clock::Fast, Clock::Virtual]);
    let simulation =
        &Simulation::new(&Cluster { clock, strict: input.next_bool(), ..Cluster::new(2) }).unwrap();
    let device = &simulation.device(0).unwrap();
    let [mut sibling, mut peer] =
        [0, 1].map(|nic| Nic::open(simulation.device(nic).unwrap(), &small_nic_config()).unwrap());
    let _trace = input
        .next_bool()
        .then(|| simulation.with_firmware(|firmware| firmware.start_recording(FUNCTION, StreamKind::Trace)));
    let read_only =
        &DmaMemory::map(device, MappedRegion::new_anonymous(PAGE_SIZE).unwrap(), Access::READ).unwrap();
    read_only.span().fill(0xa5);

    let raw_driver = RawDriver::configure(device);
    let offset = |command| raw_driver.card.ask(command, 0).unwrap();
    let rings = [Command::SEND_RING_OFFSET, Command::SMALL_RING_OFFSET, Command::BIG_RING_OFFSET];
    let (rings, claim_offset) = (rings.map(|ring| (offset(ring), [0; 2])), offset(Command::CLAIM_OFFSET));
    let mut driver =
        FuzzedDriver { simulation, device, raw_driver, read_only, peer: peer.mac(), rings, claim_offset };
    if input.next_byte() > 192 {
        driver.add_slice(input);
    }
    driver.send_command(&mut Input::default(), Command::UP, [0; 3]);
    while !input.is_empty() {
        driver.run_action(input);
    }
    simulation.runtime().sleep(Duration::from_micros(300));
    simulation.with_firmware(|firmware| firmware.list_queues(None, 4));
    device.reset().unwrap();
    drop(driver);
    simulation
        .with_firmware(|firmware| firmware.inject_fault(simulation.runtime().now(), FUNCTION, Fault::Clear))
        .unwrap();

    assert!(read_only.span().to_vec() == [0xa5; PAGE_SIZE]);
    assert!(simulation.status().violations.iter().all(|violation| violation.function == FUNCTION));
    simulation.runtime().sleep(Duration::from_millis(100));
    let mut reopened = Nic::open(device.clone(), &small_nic_config()).unwrap();
    for nic in [&mut sibling, &mut peer] {
        while nic.receive_frame(Duration::ZERO).unwrap().is_some() {}
        assert_frame_arrives(&mut reopened, nic, 100);
        assert_frame_arrives(nic, &mut reopened, 1000);
    }
}
