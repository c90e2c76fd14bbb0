//! `vipl-*` and `fabric-*`: the `msg-*` workloads, through the entry points that C programs call.
//!
//! Both libraries are linked statically, so neither has to be installed. Each call still goes through an exported
//! symbol or a function table, as it does in a C program.

#![expect(unsafe_code, reason = "the benchmarks call C entry points")]

mod interface;
mod libfabric;
mod vipl;

use std::ffi::CString;

use interface::CApiEndpoint;
pub(crate) use libfabric::LibfabricEndpoint;
pub(crate) use vipl::ViplEndpoint;

use super::endpoint::EndpointPair;
use super::workload::Workload;
use crate::bench::options::Options;
use crate::bench::testbed::Testbed;
use crate::error::{CommandError, Result};
use crate::report::Row;

pub(crate) fn run<E: CApiEndpoint>(options: &Options, workload: Workload) -> Result<Vec<Row>> {
    let [inbound, outbound] = workload.build_configs(options)?;
    let testbed = Testbed::new(options, 2)?;
    let open = |nic: usize, tx, rx| -> Result<E> {
        let name =
            CString::new(testbed.device_names()[nic].to_string()).map_err(CommandError::invalid_input)?;
        Ok(E::open(&name, tx, rx)?)
    };
    let (mut local, mut remote) = (open(0, outbound, inbound)?, open(1, inbound, outbound)?);
    E::connect([&local, &remote])?;
    local.recycle_buffers()?;
    remote.recycle_buffers()?;
    let mut endpoints = EndpointPair { local: Some(local), remote: Some(remote) };
    let mut rows = workload.run(options, inbound, &mut endpoints)?;
    endpoints.local.iter_mut().chain(&mut endpoints.remote).try_for_each(E::flush_sends)?;
    rows.iter_mut().for_each(|row| row.name = row.name.replacen("msg", E::ROW_PREFIX, 1));
    Ok(rows)
}
