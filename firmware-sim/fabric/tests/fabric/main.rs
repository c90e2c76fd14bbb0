//! Tests of the crate's public interface.

mod admission;
mod byte_model;
mod config;
mod contention;
mod engine;
mod fit;
mod import;
mod mixed_rates;
mod properties;
mod routing;
mod steady_state;
mod traffic;
mod traffic_faults;

use lanai_fabric::{Delivery, Network, NetworkConfig, NetworkEvent, NetworkSimulator};
use lanai_protocol::Time;

fn parse_config(text: &str) -> NetworkConfig {
    toml::from_str(text).unwrap()
}

fn build_network(text: &str) -> Network {
    parse_config(text).build(2).unwrap()
}

fn build_topology(topology: &str) -> Network {
    build_network(&format!("topology = '{topology}'"))
}

/// Returns a ring of four switches whose custom routes all take two hops in the same direction.
fn configure_deadlocking_ring(keys: &str) -> NetworkConfig {
    let format_route =
        |from: usize| format!("[[route]]\nfrom = {from}\nto = {}\nports = [2, 2, 0]\n", (from + 2) % 4);
    parse_config(&format!("topology = 'torus:4'\n{keys}\n{}", (0..4).map(format_route).collect::<String>()))
}

fn drain_events<P: Clone>(simulator: &mut NetworkSimulator<P>) -> Vec<NetworkEvent<P>> {
    std::iter::from_fn(|| simulator.poll(Time::NEVER)).collect()
}

fn collect_deliveries<P: Clone>(simulator: &mut NetworkSimulator<P>) -> Vec<Delivery<P>> {
    let to_delivery =
        |event| if let NetworkEvent::Delivered(delivery) = event { Some(delivery) } else { None };
    drain_events(simulator).into_iter().filter_map(to_delivery).collect()
}

fn from_nanos(nanos: u64) -> Time {
    Time::from_nanos(nanos)
}
