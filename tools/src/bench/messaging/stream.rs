//! A unidirectional stream. A VI needs a posted receive for each message, so the receiver grants credits.

use super::endpoint::{Endpoint, EndpointPair, StreamConfig};
use super::payload;
use crate::bench::options::Options;
use crate::error::{CommandError, Result};

/// Maximum number of messages per doorbell.
pub(super) const BURST_SIZE: usize = 256;
/// The credit messages, each of which holds the sender's new sequence limit.
pub(super) const CREDIT_CONFIG: StreamConfig = StreamConfig { size: 8, depth: 16, uses_heap_memory: false };

/// Streams from `endpoints.remote` to `endpoints.local`, and returns the messages received per second.
pub(super) fn measure_rate(
    options: &Options,
    config: StreamConfig,
    endpoints: &mut EndpointPair<impl Endpoint>,
) -> Result<f64> {
    let burst_size = if options.unbatched { 1 } else { BURST_SIZE };
    let sequence_limit = config.depth as u64;
    let mut sender = endpoints.remote.as_mut().map(|endpoint| Sender {
        endpoint,
        burst_size,
        next_sequence: 0,
        sequence_limit,
    });
    let mut send = || sender.as_mut().map_or(Ok(()), Sender::send_burst);
    let Some(endpoint) = &mut endpoints.local else {
        loop {
            send()?;
        }
    };
    let checks_all_bytes = options.read_all;
    let mut receiver = Receiver {
        endpoint,
        burst_size,
        config,
        checks_all_bytes,
        next_sequence: 0,
        last_credit_sequence: 0,
    };
    options.measure_rate(|| {
        send()?;
        receiver.receive_burst()
    })
}

struct Sender<'a, E> {
    endpoint: &'a mut E,
    burst_size: usize,
    next_sequence: u64,
    sequence_limit: u64,
}

impl<E: Endpoint> Sender<'_, E> {
    #[inline]
    fn send_burst(&mut self) -> Result<()> {
        let count = self.burst_size.min((self.sequence_limit - self.next_sequence) as usize);
        let sent_count = self.endpoint.send(count, |message| {
            payload::write_sequence(message, self.next_sequence);
            self.next_sequence += 1;
        })?;
        if sent_count < self.burst_size {
            let parse_credit = |bytes: &[u8]| bytes.first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
            self.endpoint.receive(CREDIT_CONFIG.depth, |bytes| {
                self.sequence_limit = self.sequence_limit.max(parse_credit(bytes))
            })?;
            self.endpoint.recycle_buffers()?;
        }
        Ok(())
    }
}

struct Receiver<'a, E> {
    endpoint: &'a mut E,
    burst_size: usize,
    config: StreamConfig,
    checks_all_bytes: bool,
    next_sequence: u64,
    last_credit_sequence: u64,
}

impl<E: Endpoint> Receiver<'_, E> {
    /// Receives and verifies one burst, and returns the number of messages in it.
    #[inline]
    fn receive_burst(&mut self) -> Result<u64> {
        let (mut sequence, mut is_valid, StreamConfig { size, depth, .. }) =
            (self.next_sequence, true, self.config);
        let count = self.endpoint.receive(self.burst_size, |message| {
            is_valid &= payload::is_valid(message, sequence, size, self.checks_all_bytes);
            sequence += 1;
        })?;
        if !is_valid {
            return Err(CommandError::Failed(format!(
                "a message between {} and {sequence} is corrupted or out of order",
                self.next_sequence
            )));
        }
        self.next_sequence = sequence;
        if sequence - self.last_credit_sequence >= depth.div_ceil(4) as u64 {
            self.last_credit_sequence = sequence;
            self.endpoint.send(1, |credit| payload::write_sequence(credit, sequence + depth as u64))?;
            self.endpoint.recycle_buffers()?;
        }
        Ok(count as u64)
    }
}
