//! `all-to-all`: the speed of the emulator. Each node sends one message to each other node, on the timed network in
//! virtual time.

use std::time::{Duration, Instant};

use lanai_firmware::Simulation;
use lanai_firmware::cluster::{Clock, Cluster};
use lanai_userlib::{Adapter, Envelope, Filter, Port, PortAddr};

use super::options::{Options, check_size};
use crate::error::{CommandError, Result};
use crate::report::Row;

const DEFAULT_SIZE: usize = 1024;
const MAX_SIZE: usize = 1 << 20;
/// Maximum difference between the numbers of messages that a node has sent and received.
const WINDOW: usize = 8;
/// Timeout of each wait, in virtual time.
const TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) fn run(options: &Options) -> Result<Vec<Row>> {
    let (node_count, bytes) = (usize::from(options.nics), options.size.unwrap_or(DEFAULT_SIZE));
    if !options.devices.is_empty() {
        return Err(CommandError::invalid_input(
            "all-to-all does not take --devices: it simulates its own NICs",
        ));
    }
    check_size(bytes, 0..=MAX_SIZE)?;
    let started = Instant::now();
    let simulation = Simulation::new(&Cluster { clock: Clock::Virtual, ..Cluster::new(node_count) })
        .map_err(CommandError::invalid_input)?;
    let open = |node| Ok(Adapter::new(simulation.device(node)?)?.port(1)?);
    let ports: Vec<Port> = (0..node_count).map(open).collect::<Result<_>>()?;
    let addresses: std::sync::Arc<[PortAddr]> = ports.iter().map(Port::address).collect();

    let (runtime, start) = (simulation.runtime(), simulation.runtime().now());
    let spawn = |(node, port): (usize, Port)| {
        let addresses = addresses.clone();
        runtime.spawn("node", move || exchange_messages(&port, node, &addresses, bytes).map(|()| port))
    };
    let threads: Vec<_> = ports.into_iter().enumerate().map(spawn).collect::<lanai_driver::Result<_>>()?;
    let ports: Vec<Port> = threads.into_iter().map(|thread| thread.join(TIMEOUT)?).collect::<Result<_>>()?;
    let simulated = runtime.now() - start;
    drop(ports);

    let (wall_seconds, message_count) =
        (started.elapsed().as_secs_f64(), (node_count * (node_count - 1)) as f64);
    let row =
        |name: &str, value, unit| Row::new(name, value, unit).with("nodes", node_count).with("bytes", bytes);
    Ok(vec![
        row("all-to-all", wall_seconds, "s"),
        row("all-to-all-rate", message_count / wall_seconds, "msg/s"),
        row("all-to-all-simulated", simulated.as_secs_f64() * 1e3, "ms"),
        row("all-to-all-memory", read_peak_rss_mib()?, "MiB"),
    ])
}

/// Sends one message to each other node in ring order, and verifies that exactly one arrives from each.
fn exchange_messages(port: &Port, node: usize, addresses: &[PortAddr], bytes: usize) -> Result<()> {
    let node_count = addresses.len();
    let build_message = |from: usize, to: usize| {
        [from as u16, to as u16].map(u16::to_le_bytes).concat().repeat(bytes.div_ceil(4))
    };
    let mut has_received = vec![false; node_count];
    for step in 1..node_count + WINDOW {
        if step < node_count {
            let to = (node + step) % node_count;
            port.inject(Envelope::new(addresses[to], node as u64), &build_message(node, to)[..bytes])?;
        }
        if step > WINDOW {
            let (envelope, content) = port.receive_vec(Filter::ANY, TIMEOUT)?;
            let from = envelope.tag as usize;
            let is_new =
                has_received.get_mut(from).is_some_and(|has_received| !std::mem::replace(has_received, true));
            if !is_new || envelope.peer != addresses[from] || content != build_message(from, node)[..bytes] {
                return Err(CommandError::failed(format!(
                    "node {node} received a corrupted or duplicate message from {}",
                    envelope.peer
                )));
            }
        }
    }
    Ok(port.flush(TIMEOUT)?)
}

fn read_peak_rss_mib() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kibibytes = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
    Ok(kibibytes.ok_or_else(|| CommandError::failed("/proc/self/status has no VmHWM field"))? / 1024.0)
}
