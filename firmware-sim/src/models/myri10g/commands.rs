//! Execution of the requests in the command mailbox.

use std::fmt;
use std::ops::RangeInclusive;
use std::task::Poll;

use lanai_protocol::myri10g::extension::{self, Features};
use lanai_protocol::myri10g::{Command, CommandRequest, SendDescriptor, Status};
use lanai_protocol::{BusAddr, Time};
use lanai_transport::ATTACH_COMMAND;

use super::ethernet::Ethernet;
use super::gather::MAX_HEADER_BYTES;
use super::settings::check_range;
use super::transport::Transport;
use super::{sram, strict};
use crate::device::{DeviceContext, ReadTransaction};
use crate::fault::CommandFault;
use crate::stats::Counter;
use crate::trace::TraceCategory;

/// The command numbers that only firmware with slices implements.
const SLICE_COMMANDS: RangeInclusive<u32> = Command::SLICE_LIMIT.0..=Command::SET_RSS.0;

/// The result of a command, with its value if it returns one.
type CommandResult = Result<Option<usize>, Status>;

/// Custom firmware commands, for [`Myri10g::with_commands`](crate::Myri10g::with_commands). The model provides the
/// mailbox, command faults and tracing.
pub trait Commands: Send {
    /// Executes a `command` that the built-in firmware does not implement, and returns its value.
    ///
    /// The call is inside a [`ReadTransaction`], so it is repeated if a DMA read was pending.
    ///
    /// # Errors
    ///
    /// Returns the status for the reply, which must be [`Status::UNKNOWN_COMMAND`] for any other command.
    fn run(&mut self, context: &DeviceContext, command: Command, arguments: [u32; 3]) -> Result<u32, Status>;

    /// Returns the custom command called `name`, so that a fault can select it by name.
    fn find_command(&self, _name: &str) -> Option<Command> {
        None
    }
}

#[derive(Default)]
pub(super) struct CommandProcessor {
    custom_commands: Option<Box<dyn Commands>>,
    /// The command whose DMA reads are outstanding.
    pending: Option<(CommandRequest, ReadTransaction)>,
}

impl CommandProcessor {
    pub(super) fn set_custom_commands(&mut self, commands: Box<dyn Commands>) {
        self.custom_commands = Some(commands);
    }

    pub(super) fn find_command(&self, name: &str) -> Option<Command> {
        let standard_numbers = 0..=64;
        let extension_numbers = Command::EXTEND.0..Command::EXTEND.0 + 64;
        let mut built_in = standard_numbers.chain(extension_numbers).map(Command);
        built_in
            .find(|command| command.name().as_deref() == Some(name))
            .or_else(|| self.custom_commands.as_ref()?.find_command(name))
    }

    pub(super) fn cancel_pending(&mut self) {
        self.pending = None;
    }

    /// Starts `request`, and cancels any pending command.
    pub(super) fn start(
        &mut self,
        context: &DeviceContext,
        now: Time,
        request: CommandRequest,
        ethernet: &mut Ethernet,
        transport: &mut Transport,
    ) {
        let (command, _) = decode_request(&request);
        ethernet.settings_mut().has_queried_slice_limit |= command == Command::SLICE_LIMIT;
        if context.is_strict() {
            strict::validate_command(context, ethernet.settings(), command, request.reply_address());
        }
        self.cancel_pending();
        match context.faults().take_command_fault(command.0) {
            Some(CommandFault::Ignore) => trace_command(context, &request, format_args!("ignored")),
            Some(CommandFault::Fail) => send_reply(context, &request, Err(Status::NO_RESOURCES)),
            None => {
                self.pending = Some((request, ReadTransaction::default()));
                self.resume(context, now, ethernet, transport);
            }
        }
    }

    /// Attempts the pending command, and replies unless its DMA reads are still outstanding.
    pub(super) fn resume(
        &mut self,
        context: &DeviceContext,
        now: Time,
        ethernet: &mut Ethernet,
        transport: &mut Transport,
    ) {
        let Some((request, reads)) = &mut self.pending else { return };
        let (command, arguments) = decode_request(request);
        let execute = || {
            let result = execute_built_in(context, now, command, arguments, ethernet, transport);
            match (result, &mut self.custom_commands) {
                (Err(Status::UNKNOWN_COMMAND), Some(custom)) => {
                    Ok(Some(custom.run(context, command, arguments)? as usize))
                }
                _ => result,
            }
        };
        if let Poll::Ready(result) = reads.run(context, execute) {
            send_reply(context, request, result);
            self.pending = None;
        }
    }
}

fn decode_request(request: &CommandRequest) -> (Command, [u32; 3]) {
    (Command(request.command.get()), request.arguments.map(|word| word.get()))
}

fn execute_built_in(
    context: &DeviceContext,
    now: Time,
    command: Command,
    arguments: [u32; 3],
    ethernet: &mut Ethernet,
    transport: &mut Transport,
) -> CommandResult {
    if SLICE_COMMANDS.contains(&command.0) && !ethernet.firmware().supports_slices {
        return Err(Status::UNKNOWN_COMMAND);
    }
    let address = BusAddr::from_halves(arguments[1], arguments[0]);
    let slice_index = ethernet.resolve_slice_index(arguments[0]);
    let (has_extension, is_up) = (ethernet.settings().extension.is_some(), ethernet.settings().is_up);
    let value = match command {
        Command::ALIGNMENT_STATUS | Command::VERSION => 0,
        Command::SEND_RING_OFFSET => sram::send_ring_offset(slice_index?),
        Command::SMALL_RING_OFFSET => sram::small_ring_offset(slice_index?),
        Command::BIG_RING_OFFSET => sram::big_ring_offset(slice_index?),
        Command::SEND_RING_SIZE => ethernet.firmware().send_slot_count * size_of::<SendDescriptor>(),
        Command::RECEIVE_RING_SIZE => ethernet.firmware().receive_ring_bytes(),
        Command::CLAIM_OFFSET => sram::CLAIMS,
        Command::DEASSERT_OFFSET => sram::DEASSERT,
        Command::COALESCING_OFFSET => sram::COALESCING,
        Command::RSS_TABLE_OFFSET => sram::RSS_TABLE,
        Command::RSS_KEY_OFFSET => sram::RSS_KEY,
        Command::DCA_OFFSET => sram::DCA_TAGS,
        Command::SLICE_LIMIT => sram::MAX_SLICES,
        Command::TSO6_HEADER_LIMIT => MAX_HEADER_BYTES,
        Command::DMA_TEST | Command::ALIGNMENT_TEST if is_up => return Err(Status::BUSY),
        Command::DMA_TEST | Command::ALIGNMENT_TEST => run_dma_test(context, address, arguments[2])?,
        Command::EXTEND => {
            ethernet.settings_mut().extension =
                Some(Features::from_bits(arguments[0]).ok_or(Status::OUT_OF_RANGE)?);
            extension::MAGIC as usize
        }
        Command::STATUS_OFFSET if has_extension => sram::STATUS,
        _ => {
            match command {
                Command(ATTACH_COMMAND) if has_extension && !is_up => transport.attach(context, address)?,
                Command(lanai_fabric::mapper::CLAIM_COMMAND) if has_extension => {
                    context.link().set_mapper(true)
                }
                Command::RESET if ethernet.has_outstanding_read(now) => return Err(Status::BUSY),
                Command::RESET => {
                    transport.detach();
                    ethernet.reset(context);
                }
                Command::UP if transport.is_attached() => return Err(Status::BUSY),
                _ => ethernet.configure(context, now, command, arguments)?,
            }
            return Ok(None);
        }
    };
    Ok(Some(value))
}

fn trace_command(context: &DeviceContext, request: &CommandRequest, result: fmt::Arguments<'_>) {
    let (command, [first, second, third]) = decode_request(request);
    context
        .tracer()
        .trace(TraceCategory::Command, format_args!("{command} {first:#x} {second:#x} {third:#x}: {result}"));
}

fn send_reply(context: &DeviceContext, request: &CommandRequest, result: CommandResult) {
    match result {
        Ok(Some(value)) => trace_command(context, request, format_args!("returns {value:#x}")),
        Ok(None) => trace_command(context, request, format_args!("succeeds")),
        Err(status) => trace_command(context, request, format_args!("fails with {status}")),
    }
    context.stats().add(Counter::Commands, 1);
    context.stats().add(Counter::RefusedCommands, usize::from(result.is_err()));
    let (dma, address) = (context.dma(), request.reply_address());
    // A command without a value leaves the value word unchanged. Linux relies on that after a Reset.
    let value_write = match result {
        Ok(Some(value)) => dma.write(address, &(value as u32).to_be_bytes()),
        _ => Ok(()),
    };
    let status = result.err().unwrap_or(Status::OK);
    let reply_write = value_write.and_then(|()| dma.write_word(address + 4, status.0.to_be_bytes()));
    context.check_dma(reply_write, format_args!("the reply to command {}", decode_request(request).0));
}

/// Reads and writes `address` once, with the lengths in the high and low half of `lengths`, in whole units of 8 bytes.
/// Returns a transfer count in the high half, and the timer ticks for that many transfers on eight PCIe lanes in the
/// low half.
fn run_dma_test(context: &DeviceContext, address: BusAddr, lengths: u32) -> Result<usize, Status> {
    const TRANSFER_COUNT: usize = 32;
    const BYTES_PER_TICK: usize = 800;
    let (read_len, write_len) = ((lengths >> 16 & 0xfff8) as usize, (lengths & 0xfff8) as usize);
    let (mut buffer, max_len) = ([0; 4096], read_len.max(write_len));
    check_range((1..=buffer.len()).contains(&max_len))?;
    let dma = context.dma();
    let result =
        dma.read(address, &mut buffer[..read_len]).and_then(|()| dma.write(address, &buffer[..write_len]));
    check_range(context.check_dma(result, "the DMA test"))?;
    Ok(TRANSFER_COUNT << 16 | (TRANSFER_COUNT * max_len).div_ceil(BYTES_PER_TICK))
}
