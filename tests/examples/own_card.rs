//! A custom device model with its driver, and a custom firmware command for the Myri-10G model.
//!
//! `cargo run -p lanai-harness --example own_card` runs their tests. With any options of `lanai sim`, such as
//! `-- --nodes 4 --strict`, the example serves the model to other programs instead.

use std::process::ExitCode;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use lanai_driver::myri10g;
use lanai_driver::seam::{Bar, Device, DmaMemory, Interrupt, InterruptKind, PciId};
use lanai_driver::{BusAddr, Result};
use lanai_firmware::device::{
    DeviceContext, DeviceModel, DeviceParams, NetDevice, PciDevice, PollResult, ReadTransaction, Register,
    ResetCause, TxPort,
};
use lanai_firmware::toolkit::{Gatherer, Offloads, RegisterFile};
use lanai_firmware::{Commands, ConfigSpace, Frame, Myri10g};
use lanai_harness::{Counter, Fault, Rule, Setup, Testbed};
use lanai_protocol::Time;
use lanai_protocol::checksum::Sum;
use lanai_protocol::myri10g::{Command, Status};

// Offsets of the 64-bit registers in BAR0.
/// The bus address of the frame to send.
const SEND_ADDRESS: usize = 0x00;
/// The length of that frame. Writing this register starts the send.
const SEND_LEN: usize = 0x08;
/// The bus address of the receive buffer. The NIC clears this register when it has used the buffer.
const RECEIVE_ADDRESS: usize = 0x10;
/// The length of the last received frame. Reading this register clears it.
const RECEIVED_LEN: usize = 0x18;
const BAR_SIZE: usize = 4096;
const BUFFER_LEN: usize = 2048;

/// The table gives the registers their access rules, and their names in `lanai trace` and `lanai regs`.
const REGISTERS: &[Register] = &[
    Register::new("SEND_ADDRESS", SEND_ADDRESS).width(8),
    Register::new("SEND_LEN", SEND_LEN).width(8),
    Register::new("RECEIVE_ADDRESS", RECEIVE_ADDRESS).width(8),
    Register::new("RECEIVED_LEN", RECEIVED_LEN).width(8).clear_on_read(),
];

// The model's own rule and counter, in addition to the generic constants of `Rule` and `Counter`.
const SEND_TOO_LONG: Rule = Rule::new("send-too-long");
const MISSED: Counter = Counter::new(0, "missed").into_drop();

/// A NIC with four registers, one buffer in each direction and one interrupt.
struct MinimalNic {
    registers: RegisterFile,
    reads: ReadTransaction,
    gatherer: Gatherer,
}

impl MinimalNic {
    fn create(params: DeviceParams) -> Result<Box<dyn DeviceModel>> {
        let registers = RegisterFile::new(params, REGISTERS, 0, BAR_SIZE, &[])?;
        Ok(Box::new(MinimalNic { registers, reads: Default::default(), gatherer: Default::default() }))
    }

    fn get_register(&self, offset: usize) -> u64 {
        self.registers.span().read(offset)
    }

    fn set_register(&self, offset: usize, value: u64) {
        self.registers.span().write(offset, &value);
    }
}

impl PciDevice for MinimalNic {
    fn config_space(&self) -> ConfigSpace {
        ConfigSpace::ethernet(PciId { vendor: 0x1234, device: 0x0001 })
            .with_bar(0, BAR_SIZE, false)
            .with_msi(0x40)
    }

    fn registers(&self) -> &'static [Register] {
        REGISTERS
    }

    fn read_bar(&mut self, context: &DeviceContext, _now: Time, _bar: u8, offset: usize, data: &mut [u8]) {
        self.registers.read(context, offset, data);
    }

    fn write_bar(&mut self, context: &DeviceContext, _now: Time, _bar: u8, offset: usize, data: &[u8]) {
        self.registers.write(context, offset, data);
    }

    fn reset(&mut self, _context: &DeviceContext, _now: Time, _cause: ResetCause) {
        self.registers.reset();
        self.reads = ReadTransaction::default();
    }
}

impl NetDevice for MinimalNic {
    fn poll(&mut self, context: &DeviceContext, _now: Time, tx: &mut dyn TxPort) -> PollResult {
        let (address, len) = (BusAddr(self.get_register(SEND_ADDRESS)), self.get_register(SEND_LEN) as usize);
        if len == 0 || self.reads.is_waiting() || context.faults().is_send_stuck() || tx.capacity() == 0 {
            return PollResult::IDLE;
        }
        if len > BUFFER_LEN {
            context.fail(SEND_TOO_LONG, format_args!("the length {len} exceeds {BUFFER_LEN}"));
            return PollResult::Busy;
        }
        // A read of memory that this process cannot map is asynchronous. The NIC is polled when it completes.
        self.gatherer.clear();
        let Poll::Ready(result) = self.reads.run(context, || self.gatherer.append(context, address, len))
        else {
            return PollResult::IDLE;
        };
        self.set_register(SEND_LEN, 0);
        if context.check_dma(result, "the frame to send")
            && let Err(error) =
                self.gatherer.send(context, tx, &Offloads { pads: true, ..Offloads::default() })
        {
            context.fail(error.rule(), error);
        }
        PollResult::Busy
    }

    fn receive(&mut self, context: &DeviceContext, _now: Time, frames: &[Frame<'_>]) {
        for frame in frames {
            let address = BusAddr(self.get_register(RECEIVE_ADDRESS));
            if frame.size() > BUFFER_LEN {
                context.stats().add(Counter::TooLong, 1);
            } else if address.0 == 0 {
                context.stats().add(MISSED, 1);
            } else {
                context.check_dma(context.dma().write(address, &frame.to_vec()), "the receive buffer");
                self.set_register(RECEIVE_ADDRESS, 0);
                self.set_register(RECEIVED_LEN, frame.size() as u64);
                context.stats().add(Counter::ReceivedFrames, 1);
                context.raise_interrupt(0);
            }
        }
    }
}

/// The driver for `MinimalNic`. It uses only the hardware abstraction layer, so it would also run on real hardware.
struct Driver {
    bar: Bar,
    memory: DmaMemory,
    interrupt: Interrupt,
}

impl Driver {
    fn open(device: &Arc<dyn Device>) -> Result<Driver> {
        let (bar, memory) = (Bar::map(device, 0)?, DmaMemory::new(device, 2 * BUFFER_LEN)?);
        let interrupt = device.set_interrupts(InterruptKind::Msi, 1)?.remove(0);
        device.set_bus_master(true)?;
        bar.write(RECEIVE_ADDRESS, (memory.address() + BUFFER_LEN).0)?;
        Ok(Driver { bar, memory, interrupt })
    }

    fn send(&self, frame: &[u8]) -> Result<()> {
        self.memory.span().write_bytes(0, frame);
        self.bar.write_all(SEND_ADDRESS, &[self.memory.address().0, frame.len() as u64])
    }

    fn read_received_frame(&self) -> Result<Vec<u8>> {
        let len = self.bar.read::<u64>(RECEIVED_LEN)? as usize;
        Ok(self.memory.span().at(BUFFER_LEN, len.min(BUFFER_LEN)).to_vec())
    }
}

/// Exercises sockets, DMA checks, the network and fault injection, for which the model contains no code.
fn test_minimal_nic(testbed: &Testbed) -> Result<()> {
    let (sender, receiver) = (Driver::open(&testbed.device(0))?, Driver::open(&testbed.device(1))?);
    sender.send(&[0xff; 100])?;
    assert!(receiver.interrupt.wait(testbed.runtime().now() + Duration::from_secs(20)));
    assert_eq!(receiver.read_received_frame()?, [0xff; 100]);
    sender.send(&[0xff; 100])?;
    testbed.expect_total(MISSED, 1);
    assert!(testbed.report().contains("write SEND_ADDRESS at BAR0+0x0"));

    testbed.inject(0, Fault::Loss(1.0));
    sender.send(&[0xff; 100])?;
    testbed.expect_total(Counter::Lost, 1);

    sender.bar.write_all(SEND_ADDRESS, &[0xdead_0000u64, 64])?;
    println!("{:?}: {}", testbed.backend(), testbed.expect_violation(Rule::UnmappedDma));
    receiver.bar.write(SEND_LEN, BUFFER_LEN as u64 + 1)?;
    testbed.expect_violation(SEND_TOO_LONG);
    Ok(())
}

/// Returns the Internet checksum of driver memory. The arguments are the address's low and high word, and a length.
struct ChecksumCommand;

const CHECKSUM: Command = Command(0x7000_0000);

impl Commands for ChecksumCommand {
    fn run(
        &mut self,
        context: &DeviceContext,
        command: Command,
        [low, high, len]: [u32; 3],
    ) -> std::result::Result<u32, Status> {
        if command != CHECKSUM {
            return Err(Status::UNKNOWN_COMMAND);
        }
        let mut buffer = [0; 4096];
        let bytes = buffer.get_mut(..len as usize).ok_or(Status::OUT_OF_RANGE)?;
        let result = context.dma().read(BusAddr::from_halves(high, low), bytes);
        if !context.check_dma(result, "the checksum input") {
            return Err(Status::OUT_OF_RANGE);
        }
        Ok(Sum::of(bytes).0.into())
    }

    fn find_command(&self, name: &str) -> Option<Command> {
        (name == "checksum").then_some(CHECKSUM)
    }
}

fn test_checksum_command(testbed: &Testbed) -> Result<()> {
    let device = testbed.device(0);
    let (card, memory) = (myri10g::Card::open(&device)?, DmaMemory::new(&device, 4096)?);
    memory.span().write_bytes(0, &[0x12, 0x00, 0x00, 0x34]);
    let sum = card.tell(CHECKSUM, memory.address(), 4)?;
    assert_eq!(sum, 0x1234);
    println!("{:?}: the checksum is {sum:#x}", testbed.backend());

    testbed.inject(0, "fail-command checksum".parse().unwrap());
    assert!(card.tell(CHECKSUM, memory.address(), 4).is_err());
    Ok(())
}

#[cfg_attr(test, test)]
fn test_models() {
    Setup::new(2)
        .custom_model(MinimalNic::create)
        .on_each_backend(|testbed| test_minimal_nic(testbed).unwrap());
    Setup::new(1)
        .custom_model(|params| Ok(Box::new(Myri10g::new(params)?.with_commands(ChecksumCommand))))
        .on_each_backend(|testbed| test_checksum_command(testbed).unwrap());
}

fn main() -> ExitCode {
    if std::env::args_os().len() > 1 {
        return lanai_firmware::sim::serve_model(MinimalNic::create);
    }
    test_models();
    ExitCode::SUCCESS
}
