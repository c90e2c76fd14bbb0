//! Observation of the command and handoff mailboxes.
//!
//! The firmware executes the commands. The emulator needs to know of some: the switch must learn the address and the
//! promiscuous mode, a Reset or a handoff restarts a stopped function, and faults can be injected into commands.

use lanai_protocol::myri10g::{Command, CommandRequest, Status, bar0};
use zerocopy::transmute;

use super::host::FrameSink;
use super::root_complex::{BAR0_ADDRESS, RootComplex};
use crate::device::DeviceContext;
use crate::fault::CommandFault;
use crate::models::myri10g::mailbox::Mailbox;
use crate::stats::Counter;
use crate::trace::TraceCategory;

#[derive(Default)]
pub(super) struct CommandObserver {
    mailbox: Mailbox,
    handoff_mailbox: Mailbox,
    /// The current request is kept from the firmware until it is complete, because a fault may select it.
    is_withholding: bool,
}

impl CommandObserver {
    /// Handles a write of `data` at `offset` in the mailbox, and runs the firmware.
    pub(super) fn write(
        &mut self,
        root: &mut RootComplex,
        context: &DeviceContext,
        offset: usize,
        data: &[u8],
    ) {
        let address = BAR0_ADDRESS + bar0::COMMAND;
        if self.mailbox.find_skipped_byte(0, bar0::MAILBOX_LEN).is_none() {
            self.is_withholding = context.faults().has_command_faults();
        }
        if !self.is_withholding {
            root.write_memory(context, address + offset, data);
        }
        let Some(bytes) = self.mailbox.write(offset, data) else {
            return root.run_until_idle(context, FrameSink::Hold);
        };
        let request: CommandRequest = transmute!(bytes);
        let (command, arguments) = (Command(request.command.get()), request.arguments.map(|word| word.get()));
        let fault = self.is_withholding.then(|| context.faults().take_command_fault(command.0)).flatten();
        trace_command(context, command, arguments, fault);
        context.stats().add(Counter::Commands, usize::from(fault != Some(CommandFault::Ignore)));
        match fault {
            Some(CommandFault::Ignore) => {}
            Some(CommandFault::Fail) => {
                context.stats().add(Counter::RefusedCommands, 1);
                let reply = context
                    .dma()
                    .write_word(request.reply_address() + 4, Status::NO_RESOURCES.0.to_be_bytes());
                context.check_dma(reply, format_args!("the reply to command {command}"));
            }
            None => {
                if self.is_withholding {
                    root.write_memory(context, address, &bytes);
                }
                if root.chip().fault().is_none() {
                    apply_command(context, command, arguments);
                }
                if matches!(command, Command::DMA_TEST | Command::ALIGNMENT_TEST) {
                    root.run_dma_test(context);
                }
                let sink = if command == Command::RESET { FrameSink::Discard } else { FrameSink::Hold };
                root.run_until_idle(context, sink);
            }
        }
    }

    /// Handles a write of `data` at `offset` in the handoff mailbox, and runs the firmware. The vendor's firmware
    /// halts with a read timeout if a handoff finds a read pending, so the reads are discarded before the last write.
    pub(super) fn write_handoff(
        &mut self,
        root: &mut RootComplex,
        context: &DeviceContext,
        offset: usize,
        data: &[u8],
    ) {
        if self.handoff_mailbox.write(offset, data).is_some() {
            context.recover();
            root.run_until_idle(context, FrameSink::Discard);
        }
        root.write_memory(context, BAR0_ADDRESS + bar0::HANDOFF + offset, data);
        root.run_until_idle(context, FrameSink::Hold);
    }
}

fn trace_command(
    context: &DeviceContext,
    command: Command,
    arguments: [u32; 3],
    fault: Option<CommandFault>,
) {
    let outcome = match fault {
        Some(CommandFault::Ignore) => "ignored",
        Some(CommandFault::Fail) => "fails",
        None => "passed to the firmware",
    };
    let [first, second, third] = arguments;
    let message = format_args!("{command} {first:#x} {second:#x} {third:#x}: {outcome}");
    context.tracer().trace(TraceCategory::Command, message);
}

/// Applies the effect of `command` on the rest of the emulator.
fn apply_command(context: &DeviceContext, command: Command, arguments: [u32; 3]) {
    let link = context.link();
    match command {
        Command::RESET => {
            context.recover();
            link.set_promiscuous(false);
        }
        // If another function has the address, the switch goes on forwarding its frames there.
        Command::SET_MAC => _ = link.claim_address(command.mac_from_arguments(arguments)),
        Command::PROMISCUOUS_ON => link.set_promiscuous(true),
        Command::PROMISCUOUS_OFF => link.set_promiscuous(false),
        _ => {}
    }
}
