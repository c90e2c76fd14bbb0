//! The traffic patterns of the messaging benchmarks, which run on any [`Endpoint`].

use super::endpoint::{Endpoint, EndpointPair, StreamConfig};
use super::payload;
use super::stream::{self, CREDIT_CONFIG};
use crate::bench::options::Options;
use crate::error::{CommandError, Result};
use crate::report::Row;

/// Maximum number of round trips after which a ping-pong endpoint reposts its receive buffers.
const REPOST_INTERVAL: usize = 8;

/// The traffic that a benchmark generates between two connected endpoints.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Workload {
    /// A stream of small messages.
    Rate,
    /// A stream of large messages.
    Bandwidth,
    /// A ping-pong.
    Latency,
}

impl Workload {
    /// Returns the configurations of the inbound and the outbound messages of the measuring endpoint.
    pub(super) fn build_configs(self, options: &Options) -> Result<[StreamConfig; 2]> {
        let default_size = if self == Workload::Bandwidth { 1 << 20 } else { 8 };
        let config = StreamConfig::from_options(options, default_size)?;
        if self == Workload::Latency {
            let depth = config.depth.clamp(3, 2 * REPOST_INTERVAL);
            return Ok([StreamConfig { depth, ..config }; 2]);
        }
        Ok([config, CREDIT_CONFIG])
    }

    /// Runs the workload with the inbound configuration `config`, and returns its rows, the primary result first.
    pub(super) fn run(
        self,
        options: &Options,
        config: StreamConfig,
        endpoints: &mut EndpointPair<impl Endpoint>,
    ) -> Result<Vec<Row>> {
        if self == Workload::Latency {
            return PingPong { options, config }.run(endpoints);
        }
        let rate = stream::measure_rate(options, config, endpoints)?;
        let row = |name, value, unit| options.new_row(name, value, unit).with("bytes", config.size);
        let rate_row = row("msg-rate", rate / 1e6, "Mmsg/s");
        let bandwidth_row = row("msg-bandwidth", rate * config.size as f64 / 1e9, "GB/s");
        Ok(if self == Workload::Rate { vec![rate_row, bandwidth_row] } else { vec![bandwidth_row, rate_row] })
    }
}

/// One message in flight, which the remote endpoint echoes.
struct PingPong<'a> {
    options: &'a Options,
    config: StreamConfig,
}

impl PingPong<'_> {
    #[inline]
    fn send_message(&self, endpoint: &mut impl Endpoint, sequence: u64) -> Result<()> {
        while endpoint.send(1, |message| payload::write_sequence(message, sequence))? == 0 {
            endpoint.wait_for_send()?;
        }
        // Recycling here overlaps with the transfer of the message.
        if sequence.is_multiple_of(self.config.depth as u64 / 2) {
            endpoint.recycle_buffers()?;
        }
        Ok(())
    }

    #[inline]
    fn receive_message(&self, endpoint: &mut impl Endpoint, sequence: u64) -> Result<()> {
        let mut is_valid = false;
        endpoint.wait_for_message(|message| {
            is_valid = payload::is_valid(message, sequence, self.config.size, self.options.read_all)
        })?;
        if is_valid {
            Ok(())
        } else {
            Err(CommandError::Failed(format!("message {sequence} is corrupted or out of order")))
        }
    }

    fn run<E: Endpoint>(self, EndpointPair { local, remote }: &mut EndpointPair<E>) -> Result<Vec<Row>> {
        let mut echo = |sequence| {
            remote.as_mut().map_or(Ok(()), |remote| {
                self.receive_message(remote, sequence).and_then(|()| self.send_message(remote, sequence))
            })
        };
        let Some(local) = local else { return (0..).try_for_each(echo).map(|()| Vec::new()) };
        let mut sequence = 0;
        self.options.measure_latency("msg-latency", self.config.size, || {
            self.send_message(local, sequence)?;
            echo(sequence)?;
            self.receive_message(local, sequence)?;
            sequence += 1;
            Ok(())
        })
    }
}
