//! `msg-rate`, `msg-bandwidth` and `msg-latency`, through the Rust API.

use lanai_userlib::{PortAddr, ViAddr, ViAttributes};

use super::endpoint::{Endpoint, EndpointPair, FreeBuffers, PortEndpoint, StreamConfig, TIMEOUT, ViEndpoint};
use super::multi_vi;
use super::workload::Workload;
use crate::bench::benchmark::Benchmark;
use crate::bench::options::Options;
use crate::bench::testbed::Testbed;
use crate::error::Result;
use crate::report::Row;

const PORT: u16 = 1;
const DISCRIMINATOR: &str = "bench";

/// Connects two endpoints and runs `workload` on them. A peer process is started as `benchmark`.
pub(crate) fn run(benchmark: Benchmark, options: &Options, workload: Workload) -> Result<Vec<Row>> {
    if let Some(vi_count) = options.vis {
        return multi_vi::measure_rate(options, vi_count as usize);
    }
    let [inbound, outbound] = workload.build_configs(options)?;
    let mut testbed = Testbed::new(options, 2)?;
    let mut endpoints = connect_vi_endpoints(benchmark, options, &mut testbed, [inbound, outbound])?;
    // Both branches kill the peer process before closing the endpoints, so that it reports no broken connection.
    if options.ports {
        let local = endpoints.local.map(into_port_endpoint).transpose()?;
        let remote = endpoints.remote.map(into_port_endpoint).transpose()?;
        let mut endpoints = EndpointPair { local, remote };
        let rows = workload.run(options, inbound, &mut endpoints);
        drop(testbed);
        rows
    } else {
        let rows = workload.run(options, inbound, &mut endpoints);
        drop(testbed);
        // A run ends with messages in flight, for which a dropped VI would wait and then log a warning.
        [endpoints.local, endpoints.remote].iter().flatten().for_each(|endpoint| endpoint.vi.disconnect());
        rows
    }
}

/// Creates the endpoints of this process, and connects them to each other or to that of the other process.
fn connect_vi_endpoints(
    benchmark: Benchmark,
    options: &Options,
    testbed: &mut Testbed,
    [inbound, outbound]: [StreamConfig; 2],
) -> Result<EndpointPair<ViEndpoint>> {
    let open_endpoint = |nic, tx, rx| -> Result<ViEndpoint> {
        let adapter = testbed.open_adapter(nic, options)?;
        let vi = adapter.vi(ViAttributes::default())?;
        let mut endpoint = ViEndpoint { vi, buffers: FreeBuffers::new(&adapter, tx, rx)? };
        if !options.ports {
            endpoint.recycle_buffers()?;
        }
        Ok(endpoint)
    };
    if let Some(node) = options.peer_of {
        let remote = open_endpoint(0, inbound, outbound)?;
        remote.vi.connect("", &ViAddr::new(node, DISCRIMINATOR), TIMEOUT)?;
        return Ok(EndpointPair { local: None, remote: Some(remote) });
    }
    let local = open_endpoint(0, outbound, inbound)?;
    if options.processes {
        let listener = local.vi.adapter().listen(DISCRIMINATOR)?;
        testbed.start_peer(benchmark, options, local.vi.adapter().mac())?;
        listener.wait(TIMEOUT)?.accept(&local.vi)?;
        return Ok(EndpointPair { local: Some(local), remote: None });
    }
    let remote = open_endpoint(1, inbound, outbound)?;
    local.vi.connect_local(&remote.vi, TIMEOUT)?;
    Ok(EndpointPair { local: Some(local), remote: Some(remote) })
}

/// Opens a port on the adapter of a connected VI, and posts the endpoint's receive buffers to it.
fn into_port_endpoint(ViEndpoint { vi, buffers }: ViEndpoint) -> Result<PortEndpoint> {
    let peer = PortAddr { node: vi.peer(), port: PORT };
    let mut endpoint = PortEndpoint { port: vi.adapter().port(PORT)?, peer, buffers, _vi: vi };
    endpoint.recycle_buffers()?;
    Ok(endpoint)
}
