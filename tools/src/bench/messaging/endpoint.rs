//! The endpoint interface of the messaging benchmarks, and its implementations for a VI and a port.

use std::time::Duration;

use lanai_userlib::port::Operation;
use lanai_userlib::{
    Adapter, Buffer, Descriptor, Envelope, Filter, MAX_MESSAGE, Port, PortAddr, Queue, Result, Vi,
};

use super::payload::FILL_BYTE;
use crate::bench::options::{Options, check_size};

/// Target number of bytes in flight in a stream.
const WINDOW_BYTES: usize = 256 << 10;
const MIN_DEPTH: usize = 2;
const MAX_DEPTH: usize = 2048;
/// Timeout of each wait for a connection or a completion.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(15);
/// Maximum size of a message that is sent with `inject` instead of from a posted buffer.
pub(crate) const MAX_INLINE_SIZE: usize = lanai_userlib::vi::MAX_INJECT;

/// The parameters of the messages in one direction.
#[derive(Clone, Copy)]
pub(crate) struct StreamConfig {
    pub size: usize,
    /// Maximum number of messages in flight.
    pub depth: usize,
    pub uses_heap_memory: bool,
}

impl StreamConfig {
    /// Returns the configuration for `--size` and `--ordinary`, with a depth that keeps [`WINDOW_BYTES`] in flight.
    pub(crate) fn from_options(options: &Options, default_size: usize) -> crate::error::Result<StreamConfig> {
        let size = options.size.unwrap_or(default_size);
        check_size(size, 0..=MAX_MESSAGE)?;
        let depth = (WINDOW_BYTES / size.max(1)).clamp(MIN_DEPTH, MAX_DEPTH);
        Ok(StreamConfig { size, depth, uses_heap_memory: options.heap_memory })
    }

    pub(crate) fn allocate_buffer(self, adapter: &Adapter, len: usize) -> Result<Buffer> {
        let mut buffer = if self.uses_heap_memory { vec![0; len].into() } else { adapter.buffer(len)? };
        buffer.fill(FILL_BYTE);
        Ok(buffer)
    }

    pub(crate) fn allocate_buffers(self, adapter: &Adapter) -> Result<Vec<Buffer>> {
        (0..self.depth).map(|_| self.allocate_buffer(adapter, self.size)).collect()
    }
}

/// The buffers of an endpoint that are not posted.
pub(crate) struct FreeBuffers {
    send_size: usize,
    inline_message: [u8; MAX_INLINE_SIZE],
    send_buffers: Vec<Buffer>,
    receive_buffers: Vec<Buffer>,
}

impl FreeBuffers {
    pub(crate) fn new(adapter: &Adapter, tx: StreamConfig, rx: StreamConfig) -> Result<FreeBuffers> {
        let send_buffers = if tx.size > MAX_INLINE_SIZE { tx.allocate_buffers(adapter)? } else { Vec::new() };
        Ok(FreeBuffers {
            send_size: tx.size,
            inline_message: [FILL_BYTE; MAX_INLINE_SIZE],
            send_buffers,
            receive_buffers: rx.allocate_buffers(adapter)?,
        })
    }
}

pub(crate) trait Endpoint {
    /// Sends up to `count` messages, each written by `fill`, with one doorbell. Returns the number sent.
    fn send(&mut self, count: usize, fill: impl FnMut(&mut [u8])) -> Result<usize>;
    /// Passes up to `count` received messages to `inspect` and reposts their buffers. Returns the number received.
    fn receive(&mut self, count: usize, inspect: impl FnMut(&[u8])) -> Result<usize>;
    /// Waits for one message and passes it to `inspect`. [`Endpoint::recycle_buffers`] reposts its buffer.
    fn wait_for_message(&mut self, inspect: impl FnOnce(&[u8])) -> Result<()>;
    /// Waits for one send completion. The caller must ensure that no message arrives during the call.
    fn wait_for_send(&mut self) -> Result<()>;
    /// Reaps send completions, and posts the free receive buffers.
    fn recycle_buffers(&mut self) -> Result<()>;
}

/// The endpoints in this process. `local` takes the measurement; `None` denotes an endpoint in the other process.
pub(crate) struct EndpointPair<E> {
    pub local: Option<E>,
    pub remote: Option<E>,
}

pub(crate) struct ViEndpoint {
    pub vi: Vi,
    pub buffers: FreeBuffers,
}

impl Endpoint for ViEndpoint {
    #[inline]
    fn send(&mut self, count: usize, mut fill: impl FnMut(&mut [u8])) -> Result<usize> {
        let (mut batch, buffers) = (self.vi.batch(), &mut self.buffers);
        if let Some(bytes) = buffers.inline_message.get_mut(..buffers.send_size) {
            for _ in 0..count {
                fill(bytes);
                batch.inject(bytes, None)?;
            }
            return Ok(count);
        }
        let count = count.min(buffers.send_buffers.len());
        for mut buffer in buffers.send_buffers.drain(buffers.send_buffers.len() - count..) {
            fill(&mut buffer);
            batch.post_send(Descriptor::send(buffer))?;
        }
        Ok(count)
    }

    #[inline]
    fn receive(&mut self, count: usize, mut inspect: impl FnMut(&[u8])) -> Result<usize> {
        self.vi.batch().recycle(count, |message, _| inspect(message))
    }

    #[inline]
    fn wait_for_message(&mut self, inspect: impl FnOnce(&[u8])) -> Result<()> {
        let buffer = self.vi.wait(Queue::Receive, TIMEOUT)?.into_buffer()?;
        inspect(&buffer);
        self.buffers.receive_buffers.push(buffer);
        Ok(())
    }

    fn wait_for_send(&mut self) -> Result<()> {
        self.buffers.send_buffers.push(self.vi.wait(Queue::Send, TIMEOUT)?.into_buffer()?);
        Ok(())
    }

    #[inline]
    fn recycle_buffers(&mut self) -> Result<()> {
        let mut batch = self.vi.batch();
        while let Some(completion) = batch.take_completion(Queue::Send) {
            completion.result?;
            self.buffers.send_buffers.extend(completion.data.into_buffer());
        }
        self.buffers.receive_buffers.drain(..).try_for_each(|buffer| Ok(batch.post_receive(buffer, 0)?))
    }
}

pub(crate) struct PortEndpoint {
    pub port: Port,
    pub peer: PortAddr,
    pub buffers: FreeBuffers,
    /// The connection through which the endpoints exchanged their addresses.
    pub _vi: Vi,
}

impl Endpoint for PortEndpoint {
    #[inline]
    fn send(&mut self, count: usize, mut fill: impl FnMut(&mut [u8])) -> Result<usize> {
        let (mut batch, buffers, envelope) =
            (self.port.batch(), &mut self.buffers, Envelope::new(self.peer, 0));
        if let Some(bytes) = buffers.inline_message.get_mut(..buffers.send_size) {
            for _ in 0..count {
                fill(bytes);
                batch.inject(envelope, bytes)?;
            }
            return Ok(count);
        }
        let count = count.min(buffers.send_buffers.len());
        for mut buffer in buffers.send_buffers.drain(buffers.send_buffers.len() - count..) {
            fill(&mut buffer);
            batch.send(envelope, buffer, 0)?;
        }
        Ok(count)
    }

    #[inline]
    fn receive(&mut self, count: usize, mut inspect: impl FnMut(&[u8])) -> Result<usize> {
        let (mut batch, filter, mut received_count) = (self.port.batch(), Filter::tag(0).from(self.peer), 0);
        let mut next = batch.poll();
        while let Some(completion) = next {
            completion.result?;
            if completion.operation == Operation::Receive {
                inspect(&completion.buffer);
                batch.receive(filter, completion.buffer, 0)?;
                received_count += 1;
            } else {
                self.buffers.send_buffers.push(completion.buffer);
            }
            next = if received_count < count { batch.take_completion() } else { None };
        }
        Ok(received_count)
    }

    #[inline]
    fn wait_for_message(&mut self, inspect: impl FnOnce(&[u8])) -> Result<()> {
        loop {
            let completion = self.port.wait(TIMEOUT)?;
            completion.result?;
            if completion.operation == Operation::Receive {
                inspect(&completion.buffer);
                self.buffers.receive_buffers.push(completion.buffer);
                return Ok(());
            }
            self.buffers.send_buffers.push(completion.buffer);
        }
    }

    fn wait_for_send(&mut self) -> Result<()> {
        let completion = self.port.wait(TIMEOUT)?;
        self.buffers.send_buffers.push(completion.buffer);
        Ok(completion.result?)
    }

    /// Only posts receives. Send completions share the port's queue, and are reaped with the receive completions.
    #[inline]
    fn recycle_buffers(&mut self) -> Result<()> {
        if self.buffers.receive_buffers.is_empty() {
            return Ok(());
        }
        let (mut batch, filter) = (self.port.batch(), Filter::tag(0).from(self.peer));
        self.buffers.receive_buffers.drain(..).try_for_each(|buffer| Ok(batch.receive(filter, buffer, 0)?))
    }
}
