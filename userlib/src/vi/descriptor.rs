//! The descriptors that are posted on a VI, and their completions.

use lanai_transport::MAX_SEGMENTS;

use crate::buffer::owned::Buffer;
use crate::fault::Fault;
use crate::memory::attributes::{RemoteAddr, Segment};

/// The local memory of a descriptor.
#[derive(Debug, Default)]
pub enum Data {
    /// No memory: the length is zero.
    #[default]
    None,
    /// A buffer, which the library owns until the descriptor completes.
    Buffer(Buffer),
    /// A range of a registered region.
    Segment(Segment),
    /// A scatter-gather list of up to [`MAX_SEGMENTS`] ranges.
    Segments(Vec<Segment>),
}

impl Data {
    /// Returns the buffer of [`Data::Buffer`], and `None` for the other variants.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        if let Data::Buffer(buffer) = self { Some(buffer) } else { None }
    }

    #[inline]
    pub(super) fn segments(&self) -> &[Segment] {
        match self {
            Data::Segment(segment) => std::slice::from_ref(segment),
            Data::Segments(segments) => segments,
            Data::None | Data::Buffer(_) => &[],
        }
    }

    /// Returns the number of extents that describe the data to the engine. Empty data has one empty extent.
    #[inline]
    pub(super) fn extent_count(&self) -> usize {
        if let Data::Segments(segments) = self { segments.len().clamp(1, MAX_SEGMENTS) } else { 1 }
    }
}

impl From<Buffer> for Data {
    #[inline]
    fn from(buffer: Buffer) -> Data {
        Data::Buffer(buffer)
    }
}

impl From<Segment> for Data {
    #[inline]
    fn from(segment: Segment) -> Data {
        Data::Segment(segment)
    }
}

impl From<Vec<Segment>> for Data {
    fn from(segments: Vec<Segment>) -> Data {
        Data::Segments(segments)
    }
}

/// The operation of a descriptor on the send queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Operation {
    /// Sends a message, which completes the peer's oldest receive.
    #[default]
    Send,
    /// Writes to the peer's memory. The write consumes a receive only if it has immediate data.
    Write(RemoteAddr),
    /// Reads from the peer's memory. The VI must be reliable.
    Read(RemoteAddr),
}

/// A work request for the send queue.
#[derive(Debug, Default)]
pub struct Descriptor {
    /// Operation to execute.
    pub operation: Operation,
    /// Local source of a send or write, or local destination of a read.
    pub data: Data,
    /// Immediate data, which is returned in the peer's receive completion.
    pub immediate: Option<u32>,
    /// Whether the descriptor starts only after all earlier RDMA reads have completed.
    pub fence: bool,
    /// User value, which is returned in the completion.
    pub context: u64,
}

impl Descriptor {
    /// Creates a descriptor that sends `data` as a message.
    #[inline]
    pub fn send(data: impl Into<Data>) -> Descriptor {
        Descriptor {
            operation: Operation::Send,
            data: data.into(),
            immediate: None,
            fence: false,
            context: 0,
        }
    }

    /// Creates a descriptor for an RDMA write of `data` to `target`.
    #[inline]
    pub fn write(data: impl Into<Data>, target: RemoteAddr) -> Descriptor {
        Descriptor { operation: Operation::Write(target), ..Descriptor::send(data) }
    }

    /// Creates a descriptor for an RDMA read from `source` into `data`. A buffer is filled up to its length.
    #[inline]
    pub fn read(data: impl Into<Data>, source: RemoteAddr) -> Descriptor {
        Descriptor { operation: Operation::Read(source), ..Descriptor::send(data) }
    }

    /// Sets the immediate data.
    #[inline]
    pub fn immediate(self, immediate: u32) -> Descriptor {
        Descriptor { immediate: Some(immediate), ..self }
    }

    /// Sets the [`fence`](Self::fence) flag.
    #[inline]
    pub fn fenced(self) -> Descriptor {
        Descriptor { fence: true, ..self }
    }

    /// Sets the user value that is returned in the completion.
    #[inline]
    pub fn context(self, context: u64) -> Descriptor {
        Descriptor { context, ..self }
    }

    /// Returns the maximum number of sink keys that the descriptor needs.
    #[inline]
    pub(super) fn max_sink_count(&self) -> usize {
        match self.operation {
            Operation::Send => 0,
            Operation::Write(_) => 1,
            Operation::Read(_) => self.data.extent_count(),
        }
    }

    /// Converts the descriptor to a successful completion of `len` bytes.
    #[inline(always)]
    pub(super) fn into_completion(self, len: usize) -> Completion {
        let kind = match self.operation {
            Operation::Send => Kind::Send,
            Operation::Write(_) => Kind::Write,
            Operation::Read(_) => Kind::Read,
        };
        Completion::new(kind, self.data, len as u32, self.context)
    }
}

/// The operation that a [`Completion`] reports. The discriminants are VIPL's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A message was sent.
    Send = 0,
    /// A message was received.
    Receive = 1,
    /// An RDMA write to the peer's memory.
    Write = 2,
    /// A receive that a peer's RDMA write with immediate data consumed. The receive's memory is not modified.
    RemoteWrite = 3,
    /// An RDMA read from the peer's memory.
    Read = 4,
}

/// The result of a descriptor. The library no longer accesses the descriptor's memory.
#[derive(Debug)]
pub struct Completion {
    /// User value from the post.
    pub context: u64,
    /// Local memory from the post. The length of a received buffer is the message length.
    pub data: Data,
    /// Number of bytes transferred.
    pub len: u32,
    /// The sender's immediate data, in the completion of a receive.
    pub immediate: Option<u32>,
    /// Operation that completed.
    pub kind: Kind,
    /// Whether the descriptor failed only because the connection had ended, for the cause in `result`.
    pub is_flushed: bool,
    /// Completion status.
    pub result: Result<(), Fault>,
}

impl Completion {
    #[inline]
    pub(super) fn new(kind: Kind, data: Data, len: u32, context: u64) -> Completion {
        Completion { context, data, len, immediate: None, kind, is_flushed: false, result: Ok(()) }
    }

    /// Returns the posted buffer, or an empty buffer if the descriptor had none.
    ///
    /// # Errors
    /// The fault in [`result`](Self::result).
    #[inline]
    pub fn into_buffer(self) -> Result<Buffer, Fault> {
        match (self.result, self.data) {
            (Err(fault), _) => Err(fault),
            (Ok(()), Data::Buffer(buffer)) => Ok(buffer),
            (Ok(()), _) => Ok(Buffer::default()),
        }
    }

    /// Sets the result to `fault`, unless the descriptor has already failed.
    #[cold]
    pub(super) fn set_fault(&mut self, fault: Fault, is_flushed: bool) {
        if self.result.is_ok() {
            self.result = Err(fault);
            self.is_flushed = is_flushed;
            self.len = 0;
        }
    }
}
