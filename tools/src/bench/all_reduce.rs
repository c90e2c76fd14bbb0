//! `all-reduce`: the latency of an all-reduce between two processes.

use std::ops::DerefMut;

use lanai_userlib::group::Sum;
use lanai_userlib::{Envelope, Filter, Group, GroupOptions, PortAddr};

use super::benchmark::Benchmark;
use super::options::{Options, PROGRESS_TIMEOUT};
use super::testbed::Testbed;
use crate::error::{CommandError, Result};
use crate::report::Row;

const PORT: u16 = 1;
/// Each call doubles the values, which would overflow `f64` after about 1,000 calls.
const CALLS_BETWEEN_FILLS: i32 = 900;

/// Sums doubles in place, as `MPI_Allreduce` with `MPI_IN_PLACE` does.
pub(crate) fn run(options: &Options) -> Result<Vec<Row>> {
    let bytes = options.size.unwrap_or(1 << 20);
    if !bytes.is_multiple_of(8) || !(8..=1 << 30).contains(&bytes) {
        return Err(CommandError::invalid_input(format!(
            "--size is {bytes}; expected a multiple of 8 from 8 bytes to 1 GiB"
        )));
    }
    let mut testbed = Testbed::new(options, 2)?;
    let port = testbed.open_adapter(0, options)?.port(PORT)?;
    let members = match options.peer_of {
        Some(node) => {
            let parent_address = PortAddr { node, port: PORT };
            port.inject(Envelope::new(parent_address, 0), &[])?;
            [parent_address, port.address()]
        }
        None => {
            testbed.start_peer(Benchmark::AllReduce, options, port.address().node)?;
            [port.address(), port.receive_vec(Filter::tag(0), PROGRESS_TIMEOUT)?.0.peer]
        }
    };
    let group = Group::create(port, &members, GroupOptions::default())?;
    let mut data: Box<dyn DerefMut<Target = [f64]>> =
        if options.heap_memory { Box::new(vec![0.0; bytes / 8]) } else { Box::new(group.array(bytes / 8)?) };
    let mut call_count = CALLS_BETWEEN_FILLS;
    let mut run_once = || {
        if call_count == CALLS_BETWEEN_FILLS {
            data.iter_mut().zip(1..).for_each(|(value, index)| *value = (index * (group.rank() + 1)) as f64);
            call_count = 0;
        }
        group.all_reduce(&mut data, Sum)?;
        call_count += 1;
        // An error propagates to all later results, so one full check before each refill is sufficient.
        let stride = if options.read_all || call_count == CALLS_BETWEEN_FILLS { 1 } else { 4095 };
        // The first call returns 1 + 2 times the 1-based index, and each later call doubles that.
        let scale = 1.5 * 2f64.powi(call_count);
        let mut values = data.iter().enumerate().step_by(stride);
        if !values.all(|(index, value)| *value == (index + 1) as f64 * scale) {
            return Err(CommandError::failed("the all-reduce returned an incorrect sum"));
        }
        Ok(1)
    };
    if options.peer_of.is_some() {
        // The parent process kills this one when it has finished measuring.
        loop {
            run_once()?;
        }
    }
    let latency_us = 1e6 / options.measure_rate(run_once)?;
    Ok(vec![options.new_row("all-reduce", latency_us, "us").with("bytes", bytes)])
}
