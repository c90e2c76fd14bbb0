//! Latency and bandwidth between two nodes in virtual time, through each of the library's interfaces.

use std::time::Duration;

use lanai_driver::{Config, Nic};
use lanai_firmware::Simulation;
use lanai_firmware::cluster::Cluster;
use lanai_userlib::port::Operation;
use lanai_userlib::{
    Adapter, Descriptor, Envelope, Filter, MemoryAttributes, Port, PortAddr, Queue, Region, Reliability,
    RemoteAddr, Vi, ViAttributes,
};

use crate::error::{CommandError, Result};

/// The timeout of every wait, in virtual time.
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);
const WARM_UP_ROUND_TRIPS: u32 = 4;
const MEASURED_ROUND_TRIPS: u32 = 16;
/// Larger messages take thousands of polls each, so their latency is measured with blocking waits.
const MAX_POLLED_BYTES: usize = 16 << 10;
/// The number of messages in flight during a bandwidth measurement.
const WINDOW_SIZE: usize = 16;
/// The amount of data over which bandwidth is measured, within the limits on the message count.
const TARGET_STREAM_BYTES: usize = 1 << 20;
const MAX_STREAM_MESSAGES: usize = 256;
const MAX_POSTED_RECEIVE_BYTES: usize = 64 << 20;

/// The API that transfers the messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Interface {
    Port,
    Vi(Reliability),
    /// RDMA writes with immediate data, which notifies the target.
    RdmaWrite,
}

/// The configuration of both endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Method {
    pub(super) interface: Interface,
    pub(super) uses_software_transport: bool,
    /// Whether threads sleep until an interrupt instead of polling.
    pub(super) is_blocking: bool,
}

impl Method {
    /// The configuration that corresponds to GM's benchmarks.
    pub(super) const GM: Method =
        Method { interface: Interface::Port, uses_software_transport: false, is_blocking: false };

    /// Selects blocking waits, which are much faster to simulate. A wake-up costs the cluster's `interrupt-latency`.
    pub(super) const fn with_blocking(self) -> Method {
        Method { is_blocking: true, ..self }
    }
}

enum Connection {
    Port { port: Port, peer: PortAddr },
    Vi { vi: Vi, rdma_target: Option<RemoteAddr> },
}

/// One end of a connection that transfers messages of one size.
struct Endpoint {
    connection: Connection,
    adapter: Adapter,
    size_bytes: usize,
    is_blocking: bool,
    pending_send_count: usize,
    /// Keeps the target of the peer's RDMA writes registered.
    _region: Option<Region>,
}

impl Endpoint {
    fn post_receive(&self) -> Result<()> {
        let buffer = self.adapter.buffer(self.size_bytes)?;
        match &self.connection {
            Connection::Port { port, .. } => port.receive(Filter::ANY, buffer, 0),
            Connection::Vi { vi, .. } => vi.post_receive(buffer, 0),
        }
        .map_err(CommandError::failed)
    }

    fn post_send(&mut self) -> Result<()> {
        let buffer = self.adapter.buffer(self.size_bytes)?;
        self.pending_send_count += 1;
        match &self.connection {
            Connection::Port { port, peer } => port.send(Envelope::new(*peer, 0), buffer, 0),
            Connection::Vi { vi, rdma_target: None } => vi.post_send(Descriptor::send(buffer)),
            Connection::Vi { vi, rdma_target: Some(target) } => {
                vi.post_send(Descriptor::write(buffer, *target).immediate(0))
            }
        }
        .map_err(CommandError::failed)
    }

    /// Waits for one successful completion on `queue`.
    fn wait_for_completion(&mut self, queue: Queue) -> Result<()> {
        let deadline = self.adapter.runtime().now() + TIMEOUT;
        let timeout = if self.is_blocking { TIMEOUT } else { Duration::ZERO };
        let is_send = queue == Queue::Send;
        loop {
            let result = match &self.connection {
                Connection::Port { port, .. } => port
                    .wait_for(timeout, |completion| (completion.operation == Operation::Send) == is_send)
                    .map(|completion| completion.result),
                Connection::Vi { vi, .. } => vi.wait(queue, timeout).map(|completion| completion.result),
            };
            match result {
                Err(lanai_userlib::Error::Timeout { .. }) if self.adapter.runtime().now() < deadline => {}
                result => break result?.map_err(CommandError::failed)?,
            }
        }
        self.pending_send_count -= usize::from(is_send);
        Ok(())
    }

    fn drain_sends(&mut self) -> Result<()> {
        (0..self.pending_send_count).try_for_each(|_| self.wait_for_completion(Queue::Send))
    }
}

fn open_adapter(simulation: &Simulation, cluster: &Cluster, node: usize, method: Method) -> Result<Adapter> {
    let device = simulation.device(node)?;
    if !method.uses_software_transport {
        return Ok(Adapter::new(device)?);
    }
    // The frames hold as much payload as the firmware's packets, so that only the transport backend differs.
    let mtu = cluster.card_timing().packet.bytes() + lanai_transport::FRAME_OVERHEAD
        - lanai_protocol::ethernet::HEADER_LEN;
    Ok(Adapter::on_host(Nic::open(device, &Config { mtu, ..Config::default() })?)?)
}

/// Connects the first and the last node of `cluster`.
fn connect_endpoints(
    simulation: &Simulation,
    cluster: &Cluster,
    method: Method,
    size_bytes: usize,
) -> Result<[Endpoint; 2]> {
    let local = open_adapter(simulation, cluster, 0, method)?;
    let remote = open_adapter(simulation, cluster, cluster.nodes - 1, method)?;
    let (mut local_region, mut remote_region) = (None, None);
    let [local_connection, remote_connection] = if method.interface == Interface::Port {
        let (local_port, remote_port) = (local.port(1)?, remote.port(1)?);
        let (local_address, remote_address) = (local_port.address(), remote_port.address());
        [
            Connection::Port { port: local_port, peer: remote_address },
            Connection::Port { port: remote_port, peer: local_address },
        ]
    } else {
        let reliability =
            if let Interface::Vi(level) = method.interface { level } else { Reliability::default() };
        let attributes = ViAttributes { reliability, ..ViAttributes::default() };
        let (local_vi, remote_vi) = (local.vi(attributes)?, remote.vi(attributes)?);
        local_vi.connect_local(&remote_vi, TIMEOUT)?;
        if method.interface == Interface::RdmaWrite {
            let register_region = |adapter: &Adapter| {
                adapter.register(adapter.buffer(size_bytes.max(1))?, MemoryAttributes::SHARED)
            };
            local_region = Some(register_region(&local)?);
            remote_region = Some(register_region(&remote)?);
        }
        [
            Connection::Vi { vi: local_vi, rdma_target: remote_region.as_ref().map(Region::remote) },
            Connection::Vi { vi: remote_vi, rdma_target: local_region.as_ref().map(Region::remote) },
        ]
    };
    let endpoints = [(local_connection, local, local_region), (remote_connection, remote, remote_region)];
    let is_blocking = method.is_blocking;
    Ok(endpoints.map(|(connection, adapter, _region)| Endpoint {
        connection,
        adapter,
        size_bytes,
        is_blocking,
        pending_send_count: 0,
        _region,
    }))
}

/// Runs `run_remote` in a thread on the last node and `run_local` on the first, and returns the result of `run_local`.
fn run_endpoints(
    cluster: &Cluster,
    method: Method,
    size_bytes: usize,
    run_remote: impl FnOnce(&mut Endpoint) -> Result<()> + Send + 'static,
    run_local: impl FnOnce(&mut Endpoint) -> Result<f64>,
) -> Result<f64> {
    let simulation = Simulation::new(cluster).map_err(CommandError::invalid_input)?;
    let [mut local, mut remote] = connect_endpoints(&simulation, cluster, method, size_bytes)?;
    // The thread returns its endpoint, so that the connection stays open until the local sends have completed.
    let remote_thread = simulation.runtime().spawn("remote", move || -> Result<Endpoint> {
        run_remote(&mut remote)?;
        remote.drain_sends()?;
        Ok(remote)
    })?;
    let measurement = run_local(&mut local)?;
    local.drain_sends()?;
    remote_thread.join(TIMEOUT)??;
    Ok(measurement)
}

/// Returns half the round-trip time of a message, in microseconds.
pub(super) fn measure_latency(cluster: &Cluster, method: Method, size_bytes: usize) -> Result<f64> {
    let (method, round_trip_count) = if size_bytes > MAX_POLLED_BYTES {
        (method.with_blocking(), 2)
    } else {
        (method, MEASURED_ROUND_TRIPS)
    };
    let echo_messages = move |endpoint: &mut Endpoint| {
        endpoint.post_receive()?;
        for _ in 0..WARM_UP_ROUND_TRIPS + round_trip_count {
            endpoint.wait_for_completion(Queue::Receive)?;
            endpoint.post_receive()?;
            endpoint.post_send()?;
        }
        Ok(())
    };
    run_endpoints(cluster, method, size_bytes, echo_messages, |endpoint| {
        let mut time_round_trips = |count| -> Result<Duration> {
            let start = endpoint.adapter.runtime().now();
            for _ in 0..count {
                endpoint.post_receive()?;
                endpoint.post_send()?;
                endpoint.wait_for_completion(Queue::Receive)?;
            }
            Ok(endpoint.adapter.runtime().now() - start)
        };
        time_round_trips(WARM_UP_ROUND_TRIPS)?;
        Ok(time_round_trips(round_trip_count)?.as_secs_f64() * 1e6 / f64::from(2 * round_trip_count))
    })
}

/// Returns the rate of a one-way stream at its receiver, in MB/s.
pub(super) fn measure_bandwidth(cluster: &Cluster, method: Method, size_bytes: usize) -> Result<f64> {
    // The messages of a window can complete together, so whole windows are timed, without the first and the last.
    let timed_count = (TARGET_STREAM_BYTES / size_bytes.max(1))
        .clamp(WINDOW_SIZE, MAX_STREAM_MESSAGES)
        .next_multiple_of(WINDOW_SIZE);
    let total_count = timed_count + 2 * WINDOW_SIZE;
    let send_messages = move |endpoint: &mut Endpoint| {
        for _ in 0..total_count {
            if endpoint.pending_send_count == WINDOW_SIZE {
                endpoint.wait_for_completion(Queue::Send)?;
            }
            endpoint.post_send()?;
        }
        Ok(())
    };
    run_endpoints(cluster, method.with_blocking(), size_bytes, send_messages, |endpoint| {
        // An unreliable send completes before it arrives, so it is lost unless receives are posted in advance.
        let posted_count = total_count.min(MAX_POSTED_RECEIVE_BYTES / size_bytes.max(1));
        (0..posted_count).try_for_each(|_| endpoint.post_receive())?;
        let mut arrival_times = Vec::with_capacity(total_count);
        for index in 0..total_count {
            endpoint.wait_for_completion(Queue::Receive)?;
            arrival_times.push(endpoint.adapter.runtime().now());
            if index + posted_count < total_count {
                endpoint.post_receive()?;
            }
        }
        let elapsed = arrival_times[WINDOW_SIZE - 1 + timed_count] - arrival_times[WINDOW_SIZE - 1];
        Ok((timed_count * size_bytes) as f64 / elapsed.as_secs_f64() / 1e6)
    })
}

/// Returns the sum of the rates, in MB/s, at which both nodes stream messages to each other concurrently. The time
/// includes start-up, so `size_bytes` must be large.
pub(super) fn measure_two_way_bandwidth(cluster: &Cluster, method: Method, size_bytes: usize) -> Result<f64> {
    let exchange_messages = |endpoint: &mut Endpoint| {
        (0..WINDOW_SIZE).try_for_each(|_| endpoint.post_receive())?;
        (0..WINDOW_SIZE).try_for_each(|_| endpoint.post_send())?;
        (0..WINDOW_SIZE).try_for_each(|_| endpoint.wait_for_completion(Queue::Receive))?;
        endpoint.drain_sends()
    };
    run_endpoints(cluster, method.with_blocking(), size_bytes, exchange_messages, |endpoint| {
        let start = endpoint.adapter.runtime().now();
        exchange_messages(endpoint)?;
        let elapsed = endpoint.adapter.runtime().now() - start;
        Ok((2 * WINDOW_SIZE * size_bytes) as f64 / elapsed.as_secs_f64() / 1e6)
    })
}
