//! The messages of the control socket. A `bar` of `None` selects configuration space.

use serde::{Deserialize, Serialize};

use crate::fault::Fault;
use crate::id::{FunctionId, FunctionSelector};
use crate::trace::{StreamKind, TraceRecord};

/// A request to a firmware process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case")]
pub enum Request {
    /// Returns a [`Status`](crate::Status).
    Status,
    /// Returns pairs of a function and its [queues](crate::stats::QueueStatus).
    Queues {
        /// The functions to list, or `None` for all.
        target: Option<FunctionSelector>,
        /// The maximum number of entries to decode in each queue.
        entries: usize,
    },
    /// Returns the text of [`Firmware::report`](crate::Firmware::report).
    Report,
    /// Returns the same text for the function of the most recent violation, as it was at that time.
    ViolationReport,
    /// Returns a list of [`ActiveFault`](crate::fault::ActiveFault)s.
    Faults,
    /// Injects a fault, and returns an [`InjectionResult`](crate::fault::InjectionResult).
    Inject {
        /// The affected NIC or function.
        target: FunctionSelector,
        /// The fault to inject.
        fault: Fault,
    },
    /// Returns the size of a BAR in bytes.
    BarSize {
        /// The function, which need not be connected.
        function: FunctionId,
        /// Index of the BAR.
        bar: u8,
    },
    /// Returns the model's [registers](crate::device::RegisterInfo).
    Registers {
        /// The function, which need not be connected.
        function: FunctionId,
    },
    /// Returns pairs of a name and a value for the registers of the model's processor, if it has one.
    ProcessorRegisters {
        /// The connected function.
        function: FunctionId,
    },
    /// Reads from a connected function, and returns the bytes.
    Peek {
        /// The function.
        function: FunctionId,
        /// Index of the BAR, or `None` for configuration space.
        bar: Option<u8>,
        /// The offset of the first byte.
        offset: usize,
        /// The number of bytes.
        len: usize,
    },
    /// Reads from the power-on state of a function, and returns the bytes.
    PeekPowerOn {
        /// The function, which need not be connected.
        function: FunctionId,
        /// Index of the BAR, or `None` for configuration space.
        bar: Option<u8>,
        /// The offset of the first byte.
        offset: usize,
        /// The number of bytes.
        len: usize,
    },
    /// Writes to a connected function, without notifying its driver.
    Poke {
        /// The function.
        function: FunctionId,
        /// Index of the BAR, or `None` for configuration space.
        bar: Option<u8>,
        /// The offset of the first byte.
        offset: usize,
        /// The bytes to write.
        data: Vec<u8>,
    },
    /// Streams [`Report`]s on this connection until it is closed.
    Watch {
        /// The functions to record.
        target: FunctionSelector,
        /// The kind of records.
        subject: StreamKind,
    },
}

/// One line of the stream that follows [`Request::Watch`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Report {
    /// One recorded event.
    Record(TraceRecord),
    /// The total number of records that were dropped because the reader was too slow.
    Missed(u64),
}

/// The response value of [`Request::Watch`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct WatchReply {
    /// The Unix time at which the emulator's clock was zero. A client cannot compute it, because its own
    /// monotonic clock may be in another time namespace.
    pub(crate) clock_origin_nanos: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Response<T> {
    Ok(T),
    Error(String),
}
