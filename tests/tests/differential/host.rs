//! A driver without policy, which applies one operation at a time and records what it can observe afterwards.

use std::collections::BTreeSet;
use std::fmt::{self, Debug};
use std::sync::mpsc;
use std::time::Duration;

use lanai_driver::myri10g::Card;
use lanai_driver::seam::{DmaMemory, Interrupt, InterruptKind, PAGE_SIZE};
use lanai_firmware::Frame;
use lanai_harness::{Fault, Testbed};
use lanai_protocol::myri10g::{
    Command, CommandRequest, Completion, InterruptBlock, RECEIVE_PAD, SendDescriptor, Status, TOKEN, bar0,
};
use lanai_protocol::{BusAddr, MacAddr};
use zerocopy::transmute;

use crate::requests::SendRequest;

pub const MAX_SLICES: usize = 4;
/// The MAC address that the operations set, which is the factory address of `nic0.0`.
pub const OWN_MAC: MacAddr = MacAddr([0, 0x60, 0xdd, 0, 0, 0]);
/// The buffers of each receive ring, which are one page each.
const BUFFERS_PER_RING: usize = 16;
/// The content of a reply's value word before each command.
pub const UNWRITTEN_VALUE: u32 = 0xa5a5_a5a5;
/// The time in which both NICs finish the work that an operation causes.
const PROCESSING_TIME: Duration = Duration::from_millis(10);
/// The time in which Myricom's firmware detects the link state.
const LINK_DETECTION_TIME: Duration = Duration::from_millis(100);
/// The time in which Myricom's firmware interrupts for a dropped frame: its rate limit of 1 s, and one link check. That
/// check takes about 17 timer expiries, each of which can be 32 ms late on an idle `z8e` model.
const DROP_REPORT_TIME: Duration = Duration::from_millis(1600);
const MAX_INTERRUPT_COUNT: usize = 20;
/// While the host holds a token, the firmware rewrites the send count at this interval, which must not be short.
const COALESCING_DELAY_US: u32 = 4000;

// Offsets in the DMA memory. The interrupt blocks are at offset 0.
const REPLY_OFFSET: usize = 0x800;
const TEST_PAGE_OFFSET: usize = 0x1000;
const COMPLETION_RINGS_OFFSET: usize = 0x2000;
const MAX_COMPLETION_BYTES: usize = 0x4000;
const RECEIVE_BUFFERS_OFFSET: usize = COMPLETION_RINGS_OFFSET + MAX_SLICES * MAX_COMPLETION_BYTES;
const SEND_BUFFERS_OFFSET: usize = RECEIVE_BUFFERS_OFFSET + MAX_SLICES * 2 * BUFFERS_PER_RING * PAGE_SIZE;
const SEND_PAGE_COUNT: usize = 256;

/// The settings of a bring-up.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub slice_count: usize,
    pub interrupt_kind: InterruptKind,
    pub max_frame_len: u32,
    pub max_small_len: u32,
    pub has_flow_control: bool,
    pub hash_type: u32,
}

/// A frame, which is displayed as its length and its headers.
#[derive(Clone, PartialEq)]
pub struct FrameBytes(pub Vec<u8>);

impl Debug for FrameBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes ", self.0.len())?;
        self.0.iter().take(96).try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

#[derive(Debug)]
pub enum Operation {
    /// Resets the NIC, and runs all commands that precede Up.
    Configure(Settings),
    Command(Command, [u32; 3]),
    Send {
        slice: usize,
        requests: Vec<SendRequest>,
    },
    /// Posts up to `count` buffers, `page_offset` bytes into their pages.
    Post {
        slice: usize,
        is_big: bool,
        count: usize,
        page_offset: usize,
    },
    Receive(Vec<FrameBytes>),
    /// Fills all receive rings, and receives a frame.
    RefillAndReceive(FrameBytes),
    /// Acknowledges an interrupt, if there is one, and returns the interrupt token.
    Acknowledge {
        slice: usize,
    },
    ReturnReceiveToken {
        slice: usize,
    },
    Inject(Fault),
}

/// The reply to a command.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reply {
    pub status: Status,
    pub value: u32,
}

/// The state of one slice after an operation.
#[derive(Debug, PartialEq)]
pub struct SliceObservation {
    has_interrupted: bool,
    pub block: InterruptBlock,
    /// The checksum and length of each new completion.
    pub completions: Vec<(u16, u16)>,
    /// The valid entries of the send, small and big ring.
    owned_counts: [usize; 3],
}

pub struct Observation {
    reply: Option<Reply>,
    pub sent_frames: Vec<FrameBytes>,
    pub slices: Vec<SliceObservation>,
    receive_buffers: Vec<u8>,
}

impl Observation {
    /// Compares this observation of the behavioural model with that of the `vendor`'s firmware.
    pub fn describe_differences(&self, vendor: &Observation) -> Vec<String> {
        fn compare<T: PartialEq + Debug>(name: &str, model: &[T], vendor: &[T]) -> Option<String> {
            if model == vendor {
                return None;
            }
            let index = model.iter().zip(vendor).take_while(|(model, vendor)| model == vendor).count();
            let (model, vendor) = (model.get(index), vendor.get(index));
            Some(format!("{name} {index:#x}:\n  model:  {model:?}\n  vendor: {vendor:?}"))
        }
        let differences = [
            compare("reply", self.reply.as_slice(), vendor.reply.as_slice()),
            compare("sent frame", &self.sent_frames, &vendor.sent_frames),
            compare("slice", &self.slices, &vendor.slices),
            compare("receive buffer byte", &self.receive_buffers, &vendor.receive_buffers),
        ];
        differences.into_iter().flatten().collect()
    }
}

/// A ring in SRAM, and the number of entries that the host has written to it.
struct SramRing {
    offset: usize,
    bytes: usize,
    entry_len: usize,
    written_count: usize,
}

impl SramRing {
    fn entry_offset(&self, count: usize) -> usize {
        self.offset + count * self.entry_len % self.bytes
    }
}

struct Slice {
    /// The send, small and big ring.
    rings: [SramRing; 3],
    completed_count: usize,
    interrupt: Interrupt,
}

pub struct Host {
    card: Card,
    memory: DmaMemory,
    slices: Vec<Slice>,
    claim_offset: usize,
    /// `Some` if the interrupt is INTx.
    deassert_offset: Option<usize>,
    /// The offsets, from the first receive buffer, of the padding before each frame. Its content is undefined.
    pad_offsets: BTreeSet<usize>,
    next_send_page: usize,
    sent_frames: mpsc::Receiver<FrameBytes>,
    testbed: Testbed,
}

impl Host {
    /// Opens the only NIC of `testbed`, and loads `image`.
    pub fn open(testbed: Testbed, image: &[u8]) -> Host {
        let (device, (sender, sent_frames)) = (testbed.device(0), mpsc::channel());
        let uplink = move |frame: &Frame<'_>| sender.send(FrameBytes(frame.to_vec())).is_ok();
        testbed.simulation().with_firmware(|firmware| firmware.set_uplink(Box::new(uplink)));
        Host {
            card: Card::open_with(&device, Some(image)).unwrap(),
            memory: DmaMemory::new(&device, SEND_BUFFERS_OFFSET + SEND_PAGE_COUNT * PAGE_SIZE).unwrap(),
            slices: Vec::new(),
            claim_offset: 0,
            deassert_offset: None,
            pad_offsets: BTreeSet::new(),
            next_send_page: 0,
            sent_frames,
            testbed,
        }
    }

    pub fn testbed(&self) -> &Testbed {
        &self.testbed
    }

    /// Returns the address of a page that the NIC may overwrite.
    pub fn test_page(&self) -> BusAddr {
        self.memory.address() + TEST_PAGE_OFFSET
    }

    /// Runs `command`. The status is [`Status::PENDING`] if the NIC does not reply.
    pub fn run_command(&self, command: Command, arguments: [u32; 3]) -> Reply {
        let read_reply = || self.memory.span().read::<[u32; 2]>(REPLY_OFFSET).map(u32::from_be);
        self.memory.span().write(REPLY_OFFSET, &[UNWRITTEN_VALUE, Status::PENDING.0]);
        let words: [u64; 8] =
            transmute!(CommandRequest::new(command, arguments, self.memory.address() + REPLY_OFFSET));
        self.card.bar().write_all(bar0::COMMAND, &words).unwrap();
        let is_answered = || Ok((read_reply()[1] != Status::PENDING.0).then_some(()));
        _ = self.testbed.runtime().poll_for(command, LINK_DETECTION_TIME, is_answered);
        let [value, status] = read_reply();
        Reply { status: Status(status), value }
    }

    /// Returns the host's view after an operation with `reply`, and consumes the completions.
    pub fn observe(&mut self, reply: Option<Reply>) -> Observation {
        let slices = (0..self.slices.len()).map(|index| self.observe_slice(index)).collect();
        let buffer_bytes = self.slices.len() * 2 * BUFFERS_PER_RING * PAGE_SIZE;
        let mut receive_buffers = self.memory.span().at(RECEIVE_BUFFERS_OFFSET, buffer_bytes).to_vec();
        self.pad_offsets.iter().for_each(|offset| receive_buffers[*offset..][..RECEIVE_PAD].fill(0));
        Observation { reply, sent_frames: self.sent_frames.try_iter().collect(), slices, receive_buffers }
    }

    /// Executes `operation`, waits until the NIC has processed it, and returns the reply if it is a command.
    pub fn execute(&mut self, operation: &Operation) -> Option<Reply> {
        let mut reply = None;
        match *operation {
            Operation::Configure(settings) => self.configure(settings),
            Operation::Command(command, arguments) => reply = Some(self.run_command(command, arguments)),
            Operation::Send { slice, ref requests } => {
                requests.iter().for_each(|request| self.send(slice, request));
                self.run_send_queue(slice);
            }
            Operation::Post { slice, is_big, count, page_offset } => {
                self.post(slice, is_big, count, page_offset)
            }
            Operation::Receive(ref frames) => frames.iter().for_each(|frame| self.receive(frame.clone())),
            Operation::RefillAndReceive(ref frame) => {
                (0..2 * self.slices.len())
                    .for_each(|ring| self.post(ring / 2, ring % 2 == 1, BUFFERS_PER_RING, 0));
                self.receive(frame.clone());
            }
            Operation::Acknowledge { slice } => _ = self.acknowledge(slice),
            Operation::ReturnReceiveToken { slice } => self.write_word(self.claim_offset + 8 * slice, TOKEN),
            Operation::Inject(fault) => self.testbed.inject(0, fault),
        }
        let changes_link = matches!(operation, Operation::Inject(_) | Operation::Command(Command::UP, _));
        self.testbed.runtime().sleep(if changes_link { LINK_DETECTION_TIME } else { PROCESSING_TIME });
        reply
    }

    pub fn count_drops(&self) -> u64 {
        self.testbed.status().functions[0].drops.values().sum()
    }

    pub fn wait_for_drop_report(&self) {
        self.testbed.runtime().sleep(DROP_REPORT_TIME);
    }

    pub fn reset(&mut self) {
        self.card.reset().unwrap();
        self.slices.clear();
        self.pad_offsets.clear();
    }

    pub fn configure(&mut self, settings: Settings) {
        let Settings { slice_count, interrupt_kind, .. } = settings;
        self.reset();
        self.memory.span().at(0, SEND_BUFFERS_OFFSET).fill(0);
        let card = &self.card;
        let ask = |command, argument| card.ask(command, argument).unwrap();
        ask(Command::SET_COMPLETION_SIZE, ask(Command::RECEIVE_RING_SIZE, 0));
        if slice_count > 1 {
            ask(Command::SLICE_LIMIT, 0);
            card.command(Command::ENABLE_SLICES, [slice_count as u32, 0b11, 0]).unwrap();
            ask(Command::SET_RSS_TABLE_SIZE, slice_count);
            let table: Vec<u8> = (0..slice_count as u8).rev().collect();
            card.bar().write_all(ask(Command::RSS_TABLE_OFFSET, 0), &table).unwrap();
            card.command(Command::SET_RSS, [1, settings.hash_type, 0]).unwrap();
            card.bar().write_all(ask(Command::RSS_KEY_OFFSET, 0), b"a 16-byte secret").unwrap();
            ask(Command::RSS_KEY_CHANGED, 0);
        }
        let interrupts = card.device().set_interrupts(interrupt_kind, slice_count).unwrap();
        for (index, interrupt) in interrupts.into_iter().enumerate() {
            let completion_ring = self.memory.address() + completion_ring_offset(index);
            card.tell(Command::SET_COMPLETION_RING, completion_ring, index as u32).unwrap();
            let block = self.memory.address() + block_offset(index);
            card.tell(Command::SET_INTERRUPT_BLOCK, block, (index as u32) << 16 | 64).unwrap();
            let rings = [
                (Command::SEND_RING_OFFSET, Command::SEND_RING_SIZE, 16),
                (Command::SMALL_RING_OFFSET, Command::RECEIVE_RING_SIZE, 8),
                (Command::BIG_RING_OFFSET, Command::RECEIVE_RING_SIZE, 8),
            ];
            let rings = rings.map(|(offset_command, size_command, entry_len)| SramRing {
                offset: ask(offset_command, index),
                bytes: ask(size_command, index),
                entry_len,
                written_count: 0,
            });
            self.slices.push(Slice { rings, completed_count: 0, interrupt });
        }
        self.claim_offset = ask(Command::CLAIM_OFFSET, 0);
        self.deassert_offset =
            (interrupt_kind == InterruptKind::Intx).then(|| ask(Command::DEASSERT_OFFSET, 0));
        self.write_word(ask(Command::COALESCING_OFFSET, 0), COALESCING_DELAY_US);
        card.command(Command::SET_MAC, Command::SET_MAC.mac_arguments(OWN_MAC)).unwrap();
        ask(if settings.has_flow_control { Command::PAUSE_ON } else { Command::PAUSE_OFF }, 0);
        ask(Command::SET_MTU, settings.max_frame_len as usize);
        ask(Command::SET_SMALL_SIZE, settings.max_small_len as usize);
        ask(Command::SET_BIG_SIZE, if settings.max_frame_len > 2046 { PAGE_SIZE } else { 2048 });
    }

    fn write_word(&self, offset: usize, value: u32) {
        self.card.bar().write(offset, value.to_be()).unwrap();
    }

    fn send(&mut self, slice: usize, request: &SendRequest) {
        let mut descriptors = Vec::new();
        for (descriptor, bytes) in request.list_buffers() {
            let offset =
                SEND_BUFFERS_OFFSET + self.next_send_page * PAGE_SIZE + descriptor.address().0 as usize;
            self.next_send_page = (self.next_send_page + 1) % SEND_PAGE_COUNT;
            self.memory.span().write_bytes(offset, bytes);
            descriptors
                .push(SendDescriptor { address: (self.memory.address() + offset).0.into(), ..descriptor });
        }
        let ring = &mut self.slices[slice].rings[0];
        for (index, descriptor) in descriptors.iter().enumerate().rev() {
            let words: [u32; 4] = transmute!(*descriptor);
            self.card.bar().write_all(ring.entry_offset(ring.written_count + index), &words).unwrap();
        }
        ring.written_count += descriptors.len();
    }

    /// With several send queues, lets the NIC poll that of `slice` until it is empty.
    fn run_send_queue(&self, slice: usize) {
        if self.slices.len() > 1 {
            self.write_word(bar0::SEND_GO + slice * bar0::DOORBELL_STRIDE, 1);
            let is_empty = || Ok((self.count_owned_entries(slice, 0) == 0).then_some(()));
            self.testbed.runtime().poll_for("the sends", PROCESSING_TIME, is_empty).unwrap();
            self.write_word(bar0::SEND_STOP + slice * bar0::DOORBELL_STRIDE, 1);
        }
    }

    fn post(&mut self, slice: usize, is_big: bool, count: usize, page_offset: usize) {
        let ring_index = 1 + usize::from(is_big);
        for _ in 0..count.min(BUFFERS_PER_RING - self.count_owned_entries(slice, ring_index)) {
            let ring = &mut self.slices[slice].rings[ring_index];
            let page =
                (2 * slice + usize::from(is_big)) * BUFFERS_PER_RING + ring.written_count % BUFFERS_PER_RING;
            let address = self.memory.address() + RECEIVE_BUFFERS_OFFSET + page * PAGE_SIZE + page_offset;
            self.pad_offsets.insert((page * PAGE_SIZE + page_offset) & !3);
            let words = [address.high(), address.low()].map(u32::to_be);
            self.card.bar().write_all(ring.entry_offset(ring.written_count), &words).unwrap();
            ring.written_count += 1;
        }
    }

    /// Returns the number of recently written entries of a ring that are still valid.
    fn count_owned_entries(&self, slice: usize, ring_index: usize) -> usize {
        let ring = &self.slices[slice].rings[ring_index];
        let recent_counts = ring.written_count.saturating_sub(BUFFERS_PER_RING)..ring.written_count;
        let read_last_byte = |count| {
            let word: u32 = self.card.bar().read(ring.entry_offset(count) + ring.entry_len - 4).unwrap();
            word.to_ne_bytes()[3]
        };
        let is_valid = |byte: &u8| if ring_index == 0 { *byte != 0 } else { byte & 1 == 0 };
        recent_counts.map(read_last_byte).filter(is_valid).count()
    }

    fn receive(&self, FrameBytes(mut bytes): FrameBytes) {
        let (now, frame) = (self.testbed.runtime().now(), Frame::new(&mut bytes[..]).unwrap());
        self.testbed.simulation().with_firmware(|firmware| firmware.receive_from_uplink(now, frame));
    }

    /// Acknowledges the interrupt of `slice`, and returns its `valid` byte, which is 0 if there is none.
    fn acknowledge(&self, slice: usize) -> u8 {
        let read_valid = || self.memory.span().read::<InterruptBlock>(block_offset(slice)).valid;
        let valid = read_valid();
        if valid != 0 {
            if let Some(offset) = self.deassert_offset {
                self.write_word(offset, 0);
                let is_cleared = || Ok((read_valid() == 0).then_some(()));
                self.testbed.runtime().poll_for("the deassertion", PROCESSING_TIME, is_cleared).unwrap();
            }
            self.memory.span().write(block_offset(slice) + 60, &0u32);
            self.write_word(self.claim_offset + 8 * slice + 4, TOKEN);
        }
        valid
    }

    /// Handles interrupts until there are none. Their number depends on timing, so they are not observed.
    pub fn handle_interrupts(&self) {
        let handle_interrupt = |slice: usize| {
            self.slices[slice].interrupt.take_pending();
            let valid = self.acknowledge(slice);
            if valid & InterruptBlock::RECEIVED != 0 {
                self.write_word(self.claim_offset + 8 * slice, TOKEN);
            }
            valid != 0
        };
        for _ in 0..MAX_INTERRUPT_COUNT {
            if (0..self.slices.len()).filter(|slice| handle_interrupt(*slice)).count() == 0 {
                return;
            }
            self.testbed.runtime().sleep(PROCESSING_TIME);
        }
        panic!("the NIC has interrupted {MAX_INTERRUPT_COUNT} times without new work");
    }

    /// Observes the slice at `index`, and consumes its completions.
    fn observe_slice(&mut self, index: usize) -> SliceObservation {
        let owned_counts = [0, 1, 2].map(|ring_index| self.count_owned_entries(index, ring_index));
        let (slice, memory) = (&mut self.slices[index], self.memory.span());
        let take_completion = || {
            let offset = completion_ring_offset(index) + 4 * slice.completed_count % slice.rings[1].bytes;
            let completion = Some(memory.read::<Completion>(offset)).filter(|slot| slot.len != 0)?;
            memory.write(offset, &0u32);
            slice.completed_count += 1;
            Some((completion.sum.get(), completion.len.get()))
        };
        SliceObservation {
            completions: std::iter::from_fn(take_completion).collect(),
            has_interrupted: slice.interrupt.take_pending(),
            block: memory.read(block_offset(index)),
            owned_counts,
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        _ = self.card.stop();
    }
}

fn block_offset(slice: usize) -> usize {
    slice * size_of::<InterruptBlock>()
}

fn completion_ring_offset(slice: usize) -> usize {
    COMPLETION_RINGS_OFFSET + slice * MAX_COMPLETION_BYTES
}
