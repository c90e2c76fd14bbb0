//! Fuzzes the registers, descriptors and buffers of a running 82599 or 82576. Invariants: read-only memory is not
//! modified, every arriving frame is counted once, and a reset restores the function.

use std::time::Duration;

use lanai_driver::ethernet::IpHeaders;
use lanai_driver::seam::{Access, DmaMemory, InterruptKind, MappedRegion, PAGE_SIZE, Region};
use lanai_driver::{BusAddr, MacAddr, Nic};
use lanai_firmware::cluster::{Clock, Cluster, Model};
use lanai_firmware::device::Register;
use lanai_firmware::models::find_registers;
use lanai_firmware::trace::StreamKind;
use lanai_firmware::{Counter, Fault, FunctionId, Simulation};
use lanai_protocol::intel::descriptor::{Descriptor, tx};
use lanai_protocol::intel::{QUEUE_TAIL, RAL};

use super::frames::{inject_frame, make_ip_frame, small_nic_config};
use super::input::Input;
use crate::frames::assert_frame_arrives;
use crate::raw_intel_driver::{DATA, LAST, RawIntelDriver};

const FUNCTION: FunctionId = FunctionId { nic: 0, function: 0 };

struct FuzzedDriver<'a> {
    simulation: &'a Simulation,
    driver: RawIntelDriver,
    read_only: &'a DmaMemory,
    registers: &'static [Register],
    /// The NIC's factory address, and that of its peer.
    macs: [MacAddr; 2],
}

impl FuzzedDriver<'_> {
    fn choose_address(&self, input: &mut Input) -> BusAddr {
        match input.next_byte() {
            index @ ..240 => self.driver.buffer_address(usize::from(index % 60)),
            ..248 => self.driver.memory.address() + input.next_below(self.driver.memory.span().len()),
            _ => self.read_only.address(),
        }
    }

    /// Sends a frame in two buffers, after a context that matches its headers.
    fn send_frame(&self, input: &mut Input) {
        let to = input.choose(&[self.macs[1], self.macs[0], MacAddr::BROADCAST]);
        let frame = make_ip_frame(input, to, 20_000);
        let whole = self.driver.stage_frame(input.next_below(48), &frame);
        let headers = IpHeaders::locate(&frame).and_then(|ip| Some((ip.transport?, ip)));
        let Some((transport, ip)) = headers.filter(|_| input.next_bool()) else {
            return self.driver.post(self.driver.tx, &[input.maybe_mutate_value(whole)]);
        };
        let context = Descriptor::new(
            (ip.start << tx::MAC_LEN_SHIFT | (transport.start - ip.start)) as u64,
            tx::ADVANCED
                | tx::TYPE_CONTEXT
                | tx::CONTEXT_IPV4
                | (u32::from(transport.is_tcp) * tx::CONTEXT_TCP),
            (input.next_len(9400) << tx::MSS_SHIFT | (transport.payload_offset - transport.start) << 8)
                as u32,
        );
        let command = DATA | input.choose(&[0, tx::SEGMENT, tx::INSERT_VLAN]);
        let options = whole.second.get() | input.choose(&[tx::INSERT_CHECKSUM, tx::INSERT_IP_CHECKSUM]);
        let (address, first_len) = (whole.address.get(), input.next_below(frame.len()) as u32);
        let descriptors = [
            context,
            Descriptor::new(address, command | first_len, options),
            Descriptor::new(
                address + u64::from(first_len),
                command | LAST | (frame.len() as u32 - first_len),
                0,
            ),
        ];
        self.driver.post(self.driver.tx, &descriptors.map(|descriptor| input.maybe_mutate_value(descriptor)));
    }

    fn count_arrivals(&self) -> u64 {
        let status = self.simulation.status();
        let function = status.functions.iter().find(|function| function.id == FUNCTION).unwrap();
        function.count(Counter::ReceivedFrames) + function.drops.values().sum::<u64>()
    }

    fn receive_frame(&self, input: &mut Input) {
        let to = input.choose(&[self.macs[0], MacAddr::BROADCAST, MacAddr([1; 6])]);
        let (frame, initial_count) = (make_ip_frame(input, to, 9400), self.count_arrivals());
        let is_for_function = frame.len() >= 14 && frame[..6] == to.0;
        inject_frame(self.simulation, frame);
        assert!(!is_for_function || self.count_arrivals() == initial_count + 1);
    }

    fn access_register(&self, input: &mut Input) {
        let row = &self.registers[input.next_below(self.registers.len())];
        let offset = row.elements().take(1 + input.next_len(128)).last().unwrap().offset;
        let value = match input.next_bool() {
            true => self.driver.read(offset) ^ 1 << input.next_below(32),
            false => input.next_number() as u32,
        };
        self.driver.write(offset, value);
    }

    fn run_action(&self, input: &mut Input) {
        let (driver, device) = (&self.driver, self.driver.bar.device());
        let queue = input.choose(&[driver.tx, driver.rx]);
        match input.next_below(32) {
            0..5 => self.send_frame(input),
            5..10 => {
                let descriptor = Descriptor::new(self.choose_address(input).0, 0, 0);
                driver.post(driver.rx, &[input.maybe_mutate_value(descriptor)]);
            }
            10..15 => self.receive_frame(input),
            15..19 => self.simulation.runtime().sleep(input.next_delay()),
            19..25 => self.access_register(input),
            25 => driver.write(
                queue.block + input.choose(&[QUEUE_TAIL, 0, 8, 0xc, 0x10, 0x14, 0x38]),
                input.next_number() as u32,
            ),
            26 => driver.configure_queue(
                queue,
                self.choose_address(input),
                128 * input.next_number() as u16 as u32,
            ),
            27..29 => {
                let region = input.choose(&[Region::Bar(0), Region::Config, Region::Bar(3), Region::Bar(4)]);
                let offset = input.choose(&[0, queue.block, RAL]).wrapping_add(input.next_number() as usize);
                let mut data = input.next_bytes(128);
                _ = device.write(region, offset, &data).and(device.read(region, offset, &mut data));
            }
            29 => {
                let kind = input.choose(&[InterruptKind::Intx, InterruptKind::Msi, InterruptKind::MsiX]);
                _ = device.set_interrupts(kind, input.next_below(3));
            }
            _ => inject_device_fault(
                self.simulation,
                input.choose(&[Fault::DmaFault, Fault::Reboot, Fault::StuckSend, Fault::FailCommand(None)]),
            ),
        }
    }
}

fn inject_device_fault(simulation: &Simulation, fault: Fault) {
    let now = simulation.runtime().now();
    simulation.with_firmware(|firmware| firmware.inject_fault(now, FUNCTION, fault)).unwrap();
}

pub(super) fn run_82576(bytes: &[u8]) {
    run(Model::Igb, bytes);
}

pub(super) fn run_82599(bytes: &[u8]) {
    run(Model::Ixgbe, bytes);
}

fn run(model: Model, bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let (clock, strict) = (input.choose(&[Clock::Fast, Clock::Fast, Clock::Virtual]), input.next_bool());
    let simulation = &Simulation::new(&Cluster { model, clock, strict, ..Cluster::new(2) }).unwrap();
    let device = &simulation.device(0).unwrap();
    let mut peer = Nic::open(simulation.device(1).unwrap(), &small_nic_config()).unwrap();
    let start_trace =
        || simulation.with_firmware(|firmware| firmware.start_recording(FUNCTION, StreamKind::Trace));
    let _trace = input.next_bool().then(start_trace);
    let read_only =
        &DmaMemory::map(device, MappedRegion::new_anonymous(PAGE_SIZE).unwrap(), Access::READ).unwrap();
    read_only.span().fill(0xa5);

    let (driver, registers) =
        (RawIntelDriver::start(device, input.next_below(3)), find_registers(device.read_id().unwrap()));
    let fuzzed =
        FuzzedDriver { simulation, macs: [driver.read_mac(), peer.mac()], driver, read_only, registers };
    while !input.is_empty() {
        fuzzed.run_action(input);
    }
    simulation.runtime().sleep(Duration::from_millis(100));
    simulation.with_firmware(|firmware| firmware.list_queues(None, 4));
    drop(fuzzed);
    inject_device_fault(simulation, Fault::Clear);

    assert!(read_only.span().to_vec() == [0xa5; PAGE_SIZE]);
    assert!(simulation.status().violations.iter().all(|violation| violation.function == FUNCTION));
    simulation.runtime().sleep(Duration::from_secs(1));
    let mut reopened = Nic::open(device.clone(), &small_nic_config()).unwrap();
    while peer.receive_frame(Duration::ZERO).unwrap().is_some() {}
    assert_frame_arrives(&mut reopened, &mut peer, 100);
    assert_frame_arrives(&mut peer, &mut reopened, 1000);
}
