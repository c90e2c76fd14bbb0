//! Tests of VIs, RDMA and ports, with the offloaded and the software transport.
//!
//! Between two offloaded transports, the emulator normally uses its direct path, which bypasses framing and the CRC.
//! The helpers in this module therefore run such tests twice: with the direct path and without it.

mod access_revocation;
mod address_reuse;
mod connections;
mod direct_path;
mod flooding_peer;
mod limits;
mod networks;
mod overload;
mod port_delivery;
mod port_flow_control;
mod ports;
mod processes;
mod software_transport;
mod threads;
mod timeouts;
mod vis;

use std::sync::Arc;
use std::time::Duration;

use lanai_driver::seam::Device;
use lanai_driver::{Config, Nic};
use lanai_firmware::Simulation;
use lanai_firmware::cluster::Cluster;
use lanai_test_support::random_bytes;
use lanai_userlib::{Adapter, Buffer, Cause, Fault, Vi, ViAttributes};

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Transport {
    Offload,
    Software,
}

const TRANSPORT_PAIRS: [[Transport; 2]; 4] = [
    [Transport::Offload; 2],
    [Transport::Software; 2],
    [Transport::Offload, Transport::Software],
    [Transport::Software, Transport::Offload],
];

fn open_adapter(simulation: &Simulation, nic: usize, transport: Transport) -> Adapter {
    open_adapter_on(simulation.device(nic).unwrap(), transport)
}

fn open_adapter_on(device: Arc<dyn Device>, transport: Transport) -> Adapter {
    match transport {
        Transport::Offload => Adapter::new(device),
        Transport::Software => Adapter::on_host(Nic::open(device, &Config::default()).unwrap()),
    }
    .unwrap()
}

/// Returns a cluster of two NICs with the direct path enabled or disabled.
fn make_cluster(direct_path: bool) -> Cluster {
    Cluster { direct_path, ..Cluster::new(2) }
}

/// Returns a cluster for each transport pair, and one more for two offloaded transports without the direct path.
fn all_configurations() -> impl Iterator<Item = (Cluster, [Transport; 2])> {
    let with_direct_path = TRANSPORT_PAIRS.map(|transports| (make_cluster(true), transports));
    with_direct_path.into_iter().chain([(make_cluster(false), [Transport::Offload; 2])])
}

fn start_simulation(cluster: &Cluster) -> Simulation {
    println!("direct path {}, seed {}", cluster.direct_path, cluster.seed);
    Simulation::new(cluster).unwrap()
}

/// Runs `test` on a simulation of two NICs, with and without the direct path.
fn with_and_without_direct_path(test: impl Fn(&Simulation)) {
    for direct_path in [true, false] {
        test(&start_simulation(&make_cluster(direct_path)));
    }
}

/// Runs `test` on adapters of nic0 and nic1 with `transports`, and asserts that they cause no violation.
fn run_simulation(cluster: &Cluster, transports: [Transport; 2], test: impl FnOnce(Adapter, Adapter)) {
    println!("{transports:?}");
    let simulation = start_simulation(cluster);
    test(open_adapter(&simulation, 0, transports[0]), open_adapter(&simulation, 1, transports[1]));
    assert_eq!(simulation.status().violations, []);
}

/// Runs `test` on two offloaded transports, with and without the direct path.
fn run_offloaded(test: impl Fn(Adapter, Adapter)) {
    for direct_path in [true, false] {
        run_simulation(&make_cluster(direct_path), [Transport::Offload; 2], &test);
    }
}

/// Runs `test` on two offloaded transports with the direct path only, for tests that are too slow to run twice.
fn run_with_direct_path(test: impl FnOnce(Adapter, Adapter)) {
    run_simulation(&make_cluster(true), [Transport::Offload; 2], test);
}

/// Runs `test` on each of [`all_configurations`].
fn run_on_each_transport_pair(test: impl Fn(Adapter, Adapter)) {
    for (cluster, transports) in all_configurations() {
        run_simulation(&cluster, transports, &test);
    }
}

/// Copies `bytes` to a DMA-mapped buffer if `is_mapped`, and otherwise to unmapped heap memory.
fn make_buffer(adapter: &Adapter, is_mapped: bool, bytes: &[u8]) -> Buffer {
    let mut buffer =
        if is_mapped { adapter.buffer(bytes.len()).unwrap() } else { vec![0; bytes.len()].into() };
    buffer.copy_from_slice(bytes);
    buffer
}

/// Returns the completion result of an operation with `peer` that failed with `cause`.
fn fault_from(peer: &Adapter, cause: Cause) -> Result<(), Fault> {
    Err(Fault { peer: peer.mac(), cause })
}

fn wait_until(adapter: &Adapter, mut predicate: impl FnMut() -> bool) {
    adapter.runtime().poll_for("the condition", TIMEOUT, || Ok(predicate().then_some(()))).unwrap();
}

fn connect_vis(local: &Adapter, remote: &Adapter, attributes: ViAttributes) -> (Vi, Vi) {
    let (local_vi, remote_vi) = (local.vi(attributes).unwrap(), remote.vi(attributes).unwrap());
    local_vi.connect_local(&remote_vi, TIMEOUT).unwrap();
    (local_vi, remote_vi)
}
