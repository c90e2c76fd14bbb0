//! A Myri-10G model that corrupts frames or DMA writes at points chosen by the fuzzer input.

use std::sync::{Arc, Mutex};

use lanai_driver::seam::{Access, BarLayout, InterruptKind, Span};
use lanai_firmware::cluster::Cluster;
use lanai_firmware::device::{
    DeviceContext, DeviceModel, NetDevice, PciDevice, PollResult, ResetCause, TxPort,
};
use lanai_firmware::{ConfigSpace, Firmware, Frame, Myri10g, Simulation, Violation};
use lanai_hal::lock_mutex;
use lanai_protocol::myri10g::{Command, CommandRequest, InterruptBlock, bar0};
use lanai_protocol::{BusAddr, Time};
use lanai_transport::ring::{self, Consumer};
use lanai_transport::{ATTACH_COMMAND, Header, Packet, Payload};
use zerocopy::{FromBytes, IntoBytes};

use super::input::Input;

/// The data that a device corrupts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mutation {
    /// Received frames are dropped, duplicated or corrupted, as on a faulty link.
    LinkFaults,
    /// Received frames are dropped, duplicated, or modified and given a valid CRC.
    ForgedFrames,
    /// Command replies and SRAM contents are corrupted.
    CommandReplies,
    /// Completions, interrupt blocks and transport events are corrupted.
    WriteBacks,
}

/// The fuzzer input that all devices share. Each mutation is preceded by the number of opportunities to skip.
#[derive(Default)]
pub(super) struct MutationSchedule {
    input: Input,
    skip_count: u8,
}

impl MutationSchedule {
    pub(super) fn start(&mut self, mut input: Input) {
        (self.skip_count, self.input) = (input.next_byte() % 32, input);
    }

    fn maybe_mutate<T>(&mut self, mutate: impl FnOnce(&mut Input) -> T) -> Option<T> {
        if self.input.is_empty() || self.skip_count > 0 {
            self.skip_count = self.skip_count.saturating_sub(1);
            return None;
        }
        let result = mutate(&mut self.input);
        self.skip_count = self.input.next_byte() % 32;
        Some(result)
    }
}

/// Starts a simulation of corrupting devices, which behave correctly until [`MutationSchedule::start`] is called.
pub(super) fn start_simulation(
    cluster: &Cluster,
    mutation: Mutation,
) -> (Simulation, Arc<Mutex<MutationSchedule>>) {
    let schedule = Arc::<Mutex<MutationSchedule>>::default();
    let shared_schedule = schedule.clone();
    let create_device = move |slot| -> lanai_driver::Result<Box<dyn DeviceModel>> {
        let (inner, schedule) = (Myri10g::new(slot)?, shared_schedule.clone());
        Ok(Box::new(CorruptingDevice {
            inner,
            mutation,
            schedule,
            write_back_addresses: Vec::new(),
            events: None,
        }))
    };
    (Simulation::from_firmware(Firmware::with_model(cluster, Box::new(create_device)).unwrap()), schedule)
}

struct CorruptingDevice {
    inner: Myri10g,
    mutation: Mutation,
    schedule: Arc<Mutex<MutationSchedule>>,
    /// Bus addresses of the driver's completion rings and interrupt blocks.
    write_back_addresses: Vec<BusAddr>,
    /// Bus address of the transport's rings, and a consumer that tracks the events already visited.
    events: Option<(BusAddr, Consumer<ring::EventRing>)>,
}

fn mutate_memory(input: &mut Input, span: Span<'_>) {
    let mut bytes = span.to_vec();
    input.mutate_field(&mut bytes);
    span.write_bytes(0, &bytes);
}

fn forge_frame(input: &mut Input, frame: &[u8]) -> Vec<u8> {
    let Some(mut packet) =
        Packet::<Span>::parse(frame).ok().filter(|_| lanai_transport::is_transport_frame(frame))
    else {
        let mut frame = frame.to_vec();
        input.mutate_field(&mut frame[14..]);
        return frame;
    };
    let mut payload = Vec::new();
    packet.payload.append_to(&mut payload);
    match input.next_below(8) {
        0..4 => input.mutate_field(packet.header.as_mut_bytes()),
        4..7 => input.mutate_field(&mut payload),
        _ => payload.resize(input.next_len(1400), 0),
    }
    let header =
        Header { payload_len: (payload.len() as u32).into(), ..input.maybe_mutate_value(packet.header) };
    let payload = input.maybe_mutate_message(payload);
    let packet = Packet::<Span> {
        header: Header { payload_len: (payload.len() as u32).into(), ..header },
        payload: Payload::Bytes(&payload),
        ..packet
    };
    let mut forged = vec![0; packet.frame_len()];
    packet.emit(&mut forged);
    forged
}

impl CorruptingDevice {
    /// Returns the frames to deliver instead of `frame`.
    fn mutate_frame(&self, input: &mut Input, frame: Vec<u8>) -> Vec<Vec<u8>> {
        match (self.mutation, input.next_below(8)) {
            (_, 7) => vec![],
            (_, 6) => vec![frame.clone(), frame],
            (Mutation::ForgedFrames, 0..4) => vec![forge_frame(input, &frame)],
            (Mutation::ForgedFrames, _) => vec![forge_frame(input, &frame), frame],
            _ => {
                let mut corrupted = frame;
                input.mutate_field(&mut corrupted);
                vec![corrupted]
            }
        }
    }

    fn intercept_command(&mut self, context: &DeviceContext, request: CommandRequest) {
        let address = BusAddr::from_halves(request.arguments[1].get(), request.arguments[0].get());
        match Command(request.command.get()) {
            Command::RESET => (self.write_back_addresses, self.events) = (Vec::new(), None),
            Command::SET_COMPLETION_RING | Command::SET_INTERRUPT_BLOCK => {
                self.write_back_addresses.push(address)
            }
            Command(ATTACH_COMMAND) => self.events = Some((address, Consumer::default())),
            _ => {}
        }
        let Some(reply) = context.dma().span(request.reply_address(), 8, Access::WRITE) else { return };
        if self.mutation == Mutation::CommandReplies {
            let sram = &self.inner.bar_layout(0).mapped[0].1;
            lock_mutex(&self.schedule).maybe_mutate(|input| match input.next_below(8) {
                0..4 => mutate_memory(input, reply.at(0, 4)),
                4 => mutate_memory(input, reply),
                _ => {
                    let start = input.choose(&[0, 0x100, 0x180, 0x800, bar0::STRINGS]);
                    mutate_memory(input, sram.span().at(start, 128));
                }
            });
        }
    }

    fn mutate_write_backs(&mut self, context: &DeviceContext) {
        let schedule = &mut *lock_mutex(&self.schedule);
        let map_writable = |address, len| context.dma().span(address, len, Access::WRITE);
        for write_back in self
            .write_back_addresses
            .iter()
            .filter_map(|address| map_writable(*address, size_of::<InterruptBlock>()))
        {
            schedule.maybe_mutate(|input| mutate_memory(input, write_back));
        }
        let Some((address, events)) = &mut self.events else { return };
        let Some(rings) = map_writable(*address, ring::SHARED_BYTES) else { return };
        while let Some(body) = events.pop(rings).map(|entry| entry.bytes) {
            // The word before the body holds the event's kind and length.
            let start = body.as_ptr().addr().get() - rings.as_ptr().addr().get();
            let word: u32 = rings.read(start - 4);
            schedule.maybe_mutate(|input| mutate_memory(input, rings.at(start - 4, 4 + body.len())));
            // Restore the word if the entry's size in cache lines changed. Otherwise the library would lose
            // synchronization with the ring and be interrupted endlessly, and virtual time would not advance.
            let count_cache_lines = |word: u32| (word % (1 << 24) + 8).div_ceil(64);
            if count_cache_lines(rings.read(start - 4)) != count_cache_lines(word) {
                rings.write(start - 4, &word);
            }
        }
    }
}

impl PciDevice for CorruptingDevice {
    fn write_bar(&mut self, context: &DeviceContext, now: Time, bar: u8, offset: usize, data: &[u8]) {
        self.inner.write_bar(context, now, bar, offset, data);
        if let (bar0::COMMAND, Ok(request)) = (offset, CommandRequest::read_from_bytes(data)) {
            self.intercept_command(context, request);
        }
    }

    fn config_space(&self) -> ConfigSpace {
        self.inner.config_space()
    }

    fn bar_layout(&self, index: u8) -> BarLayout {
        self.inner.bar_layout(index)
    }

    fn vector_count(&self, kind: InterruptKind) -> usize {
        self.inner.vector_count(kind)
    }

    fn read_bar(&mut self, context: &DeviceContext, now: Time, bar: u8, offset: usize, data: &mut [u8]) {
        self.inner.read_bar(context, now, bar, offset, data);
    }

    fn reset(&mut self, context: &DeviceContext, now: Time, cause: ResetCause) {
        self.inner.reset(context, now, cause);
    }

    fn halt(&mut self, context: &DeviceContext, cause: &Violation) {
        self.inner.halt(context, cause);
    }
}

impl NetDevice for CorruptingDevice {
    fn poll(&mut self, context: &DeviceContext, now: Time, tx_port: &mut dyn TxPort) -> PollResult {
        let poll_result = self.inner.poll(context, now, tx_port);
        if self.mutation == Mutation::WriteBacks && poll_result == PollResult::Busy {
            self.mutate_write_backs(context);
        }
        poll_result
    }

    fn receive(&mut self, context: &DeviceContext, now: Time, frames: &[Frame<'_>]) {
        if matches!(self.mutation, Mutation::CommandReplies | Mutation::WriteBacks) {
            self.inner.receive(context, now, frames);
            if self.mutation == Mutation::WriteBacks {
                self.mutate_write_backs(context);
            }
            return;
        }
        for frame in frames {
            let replaced =
                lock_mutex(&self.schedule).maybe_mutate(|input| self.mutate_frame(input, frame.to_vec()));
            for mut bytes in replaced.unwrap_or_else(|| vec![frame.to_vec()]) {
                self.inner.receive(context, now, Frame::new(&mut bytes[..]).as_slice());
            }
        }
    }

    fn enter_idle(&mut self, context: &DeviceContext, now: Time) -> Time {
        self.inner.enter_idle(context, now)
    }

    fn exit_idle(&mut self) {
        self.inner.exit_idle();
    }

    fn shut_down(&mut self, context: &DeviceContext, tx_port: &mut dyn TxPort) {
        self.inner.shut_down(context, tx_port);
    }
}
