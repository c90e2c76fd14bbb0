//! Packet capture and event tracing. The emulator never blocks on a slow reader.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt::{Display, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crossbeam_queue::SegQueue;
use lanai_protocol::Time;
use serde::{Deserialize, Serialize};

use crate::frame::Frame;
use crate::id::{FunctionId, FunctionSelector};

/// The capacity of one recorder. Further records are counted and dropped.
const MAX_QUEUED_BYTES: usize = 16 << 20;
/// The number of messages in the history of a function.
const HISTORY_LEN: usize = 24;

/// The kind of records that a [`Recorder`] collects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StreamKind {
    /// Transmitted and received frames.
    Frames,
    /// Interactions between the driver and the device.
    Trace,
    /// The same as `Trace`, and the instructions that a model's processor executes.
    Instructions,
}

/// The category of a trace message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum TraceCategory {
    /// A reset, a configuration-space write or an ignored BAR access.
    Pci,
    /// The creation or removal of a DMA mapping.
    Map,
    /// A trapped register access.
    Register,
    /// A firmware command and its result.
    Command,
    /// A doorbell write.
    Doorbell,
    /// A descriptor or buffer that the driver posted.
    Ring,
    /// A DMA transfer.
    Dma,
    /// A delivered interrupt.
    Interrupt,
    /// An injected fault or a violation.
    Fault,
    /// A line of the firmware's own log.
    Log,
    /// A PCI Express packet.
    Tlp,
    /// An instruction that the model's processor executed.
    Instruction,
}

/// The content of a [`TraceRecord`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TraceEvent {
    /// The function transmitted this frame.
    Sent(#[serde(with = "hex")] Vec<u8>),
    /// This frame reached the function, which may then have dropped it.
    Arrived(#[serde(with = "hex")] Vec<u8>),
    /// A trace message.
    Traced(TraceCategory, String),
}

/// One timestamped event of one function.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TraceRecord {
    /// Timestamp in nanoseconds of the emulator's clock, which is `CLOCK_MONOTONIC` in a firmware process.
    pub nanos: u64,
    /// The function on which the event occurred.
    pub function: FunctionId,
    /// The event.
    pub event: TraceEvent,
}

impl TraceRecord {
    fn memory_size(&self) -> usize {
        let heap_size = match &self.event {
            TraceEvent::Sent(bytes) | TraceEvent::Arrived(bytes) => bytes.len(),
            TraceEvent::Traced(_, message) => message.len(),
        };
        size_of::<TraceRecord>() + heap_size
    }
}

/// A bounded, lock-free queue of records from the emulator to one reader.
pub struct Recorder {
    target: FunctionSelector,
    kind: StreamKind,
    records: SegQueue<TraceRecord>,
    queued_bytes: AtomicUsize,
    dropped_count: AtomicU64,
}

impl Recorder {
    pub(crate) fn new(target: FunctionSelector, kind: StreamKind) -> Recorder {
        Recorder { target, kind, records: SegQueue::new(), queued_bytes: 0.into(), dropped_count: 0.into() }
    }

    pub(crate) fn target(&self) -> FunctionSelector {
        self.target
    }

    /// Removes and returns the oldest record.
    pub fn pop(&self) -> Option<TraceRecord> {
        let record = self.records.pop()?;
        self.queued_bytes.fetch_sub(record.memory_size(), Relaxed);
        Some(record)
    }

    /// Returns the number of records in the queue.
    pub fn queued_count(&self) -> usize {
        self.records.len()
    }

    /// Returns the number of records that were dropped because the queue was full.
    pub fn dropped_count(&self) -> u64 {
        self.dropped_count.load(Relaxed)
    }

    fn push(&self, create_record: impl FnOnce() -> TraceRecord) {
        if self.queued_bytes.load(Relaxed) >= MAX_QUEUED_BYTES {
            self.dropped_count.fetch_add(1, Relaxed);
            return;
        }
        let record = create_record();
        self.queued_bytes.fetch_add(record.memory_size(), Relaxed);
        self.records.push(record);
    }
}

/// Writes the events of one function to the recorders that select it.
pub struct Tracer {
    function: FunctionId,
    /// The timestamp of new records: the `now` of the current call into the function.
    timestamp: Time,
    frame_recorders: Vec<Arc<Recorder>>,
    trace_recorders: Vec<Arc<Recorder>>,
    /// The latest messages, oldest first. Only strict mode keeps them.
    history: Option<RefCell<VecDeque<(Time, TraceCategory, String)>>>,
}

impl Tracer {
    pub(crate) fn new(function: FunctionId, keeps_history: bool) -> Tracer {
        let (frame_recorders, trace_recorders) = Default::default();
        let history = keeps_history.then(RefCell::default);
        Tracer { function, timestamp: Time::ZERO, frame_recorders, trace_recorders, history }
    }

    /// Returns the latest messages, oldest first, with their timestamps.
    pub(crate) fn list_history(&self) -> Vec<(Time, TraceCategory, String)> {
        self.history.iter().flat_map(|history| history.borrow().clone()).collect()
    }

    /// Replaces the attached recorders with those of `recorders` that select this function.
    pub(crate) fn attach(&mut self, recorders: &[Arc<Recorder>]) {
        let selected = recorders.iter().filter(|recorder| recorder.target.matches(self.function)).cloned();
        (self.frame_recorders, self.trace_recorders) =
            selected.partition(|recorder| recorder.kind == StreamKind::Frames);
    }

    #[inline]
    pub(crate) fn set_timestamp(&mut self, now: Time) {
        self.timestamp = now;
    }

    /// Returns whether a recorder collects the messages of [`Tracer::trace`].
    #[inline]
    pub fn is_tracing(&self) -> bool {
        !self.trace_recorders.is_empty()
    }

    /// Returns whether a recorder collects messages of [`TraceCategory::Instruction`].
    pub fn is_tracing_instructions(&self) -> bool {
        self.trace_recorders.iter().any(|recorder| recorder.kind == StreamKind::Instructions)
    }

    /// Records `message`, which is formatted only if a recorder is attached or strict mode is enabled.
    #[inline]
    pub fn trace(&self, category: TraceCategory, message: impl Display) {
        if self.is_tracing() | self.history.is_some() {
            self.record_message(category, &message);
        }
    }

    #[inline]
    pub(crate) fn is_capturing(&self) -> bool {
        !self.frame_recorders.is_empty()
    }

    /// Records `frames`. `to_event` is [`TraceEvent::Sent`] or [`TraceEvent::Arrived`].
    #[inline]
    pub(crate) fn capture(&self, frames: &[Frame<'_>], to_event: fn(Vec<u8>) -> TraceEvent) {
        if self.is_capturing() {
            self.record_frames(frames, to_event);
        }
    }

    #[cold]
    fn record_message(&self, category: TraceCategory, message: &dyn Display) {
        if let Some(history) = &self.history
            && !matches!(category, TraceCategory::Tlp | TraceCategory::Instruction)
        {
            let mut history = history.borrow_mut();
            let oldest = if history.len() == HISTORY_LEN { history.pop_front() } else { None };
            let mut text = oldest.map(|(.., text)| text).unwrap_or_default();
            text.clear();
            _ = write!(text, "{message}");
            history.push_back((self.timestamp, category, text));
        }
        let is_selected = |recorder: &&Arc<Recorder>| {
            category != TraceCategory::Instruction || recorder.kind == StreamKind::Instructions
        };
        for recorder in self.trace_recorders.iter().filter(is_selected) {
            recorder.push(|| self.create_record(TraceEvent::Traced(category, message.to_string())));
        }
    }

    #[cold]
    fn record_frames(&self, frames: &[Frame<'_>], to_event: fn(Vec<u8>) -> TraceEvent) {
        for recorder in &self.frame_recorders {
            for frame in frames {
                recorder.push(|| self.create_record(to_event(frame.to_vec())));
            }
        }
    }

    fn create_record(&self, event: TraceEvent) -> TraceRecord {
        TraceRecord { nanos: self.timestamp.as_nanos(), function: self.function, event }
    }
}
