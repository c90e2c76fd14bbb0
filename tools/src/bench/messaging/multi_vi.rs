//! `msg-rate --vis N`: sends round-robin on many VIs, and receives through a completion queue.

use lanai_userlib::vi::MAX_INJECT;
use lanai_userlib::{Error, Vi, ViAttributes};

use super::endpoint::{StreamConfig, TIMEOUT};
use super::payload;
use super::stream::BURST_SIZE;
use crate::bench::options::Options;
use crate::bench::testbed::Testbed;
use crate::error::{CommandError, Result};
use crate::report::Row;

struct Connection {
    sender: Vi,
    receiver: Vi,
    sent_count: u64,
    received_count: u64,
}

pub(crate) fn measure_rate(options: &Options, vi_count: usize) -> Result<Vec<Row>> {
    let stream = StreamConfig::from_options(options, 8)?;
    if options.processes || options.ports || stream.size > MAX_INJECT {
        return Err(CommandError::invalid_input(format!(
            "--vis cannot be used with --processes, --ports or a --size above {MAX_INJECT}"
        )));
    }
    let config = StreamConfig { depth: stream.depth.div_ceil(vi_count), ..stream };
    let testbed = Testbed::new(options, 2)?;
    let (local, remote) = (testbed.open_adapter(0, options)?, testbed.open_adapter(1, options)?);
    let completion_queue = remote.create_completion_queue();
    let connect = |context| {
        let attributes = ViAttributes { context, ..ViAttributes::default() };
        let (sender, receiver) =
            (local.vi(attributes)?, remote.create_vi_with_queues(attributes, None, Some(&completion_queue))?);
        for buffer in config.allocate_buffers(&remote)? {
            receiver.post_receive(buffer, 0).map_err(Error::from)?;
        }
        sender.connect_local(&receiver, TIMEOUT)?;
        Ok(Connection { sender, receiver, sent_count: 0, received_count: 0 })
    };
    let mut connections = (0..vi_count as u64).map(connect).collect::<Result<Vec<_>>>()?;

    let (mut message, mut next_index) = (vec![payload::FILL_BYTE; config.size], 0);
    let rate = options.measure_rate(|| {
        for _ in 0..BURST_SIZE {
            let connection = &mut connections[next_index];
            if connection.sent_count == connection.received_count + config.depth as u64 {
                break;
            }
            payload::write_sequence(&mut message, connection.sent_count);
            connection.sender.inject(&message, None)?;
            connection.sent_count += 1;
            next_index = (next_index + 1) % vi_count;
        }
        let mut verified_count = 0;
        while let Some(entry) = completion_queue.poll() {
            let Connection { receiver, received_count, .. } = &mut connections[entry.vi_context as usize];
            let (mut batch, mut is_valid) = (receiver.batch(), false);
            batch.recycle(1, |message, _| {
                is_valid = payload::is_valid(message, *received_count, config.size, options.read_all)
            })?;
            if !is_valid {
                return Err(CommandError::Failed(format!(
                    "message {received_count} of VI {} is corrupted or out of order",
                    entry.vi_context
                )));
            }
            *received_count += 1;
            verified_count += 1;
        }
        Ok(verified_count)
    })?;
    Ok(vec![
        options.new_row("msg-rate", rate / 1e6, "Mmsg/s").with("bytes", config.size).with("vis", vi_count),
    ])
}
