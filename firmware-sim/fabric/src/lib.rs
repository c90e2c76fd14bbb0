//! The network between lanai's emulated NICs: a simulator, a mapper, a traffic generator and a delay predictor. The
//! crate is independent of PCI and of any NIC model.
//!
//! A [`NetworkConfig`] describes a network, and builds a [`Network`], which holds the validated wiring and routes. A
//! [`NetworkSimulator`] moves packets over it. A *node* is a NIC, identified by its index. A *cable* joins two ports,
//! and consists of one *link* in each direction. A source route has one [`Turn`] for each switch: the output port minus
//! the input port. A *site* is a part of the network that only WAN links connect to the rest.
//!
//! ```
//! use lanai_fabric::{NetworkConfig, NetworkEvent, NetworkSimulator, Packet};
//! use lanai_protocol::Time;
//!
//! let network = NetworkConfig::with_topology("mesh:4x4".parse()?).build(16)?;
//! let route = network.routes().find_route(0, 15).unwrap();
//! let mut simulator = NetworkSimulator::new(network, 1);
//! simulator.send(Time::ZERO, 0, &route, Packet::new(64, "hello"));
//! while let Some(event) = simulator.poll(Time::NEVER) {
//!     if let NetworkEvent::Delivered(delivery) = event {
//!         assert_eq!((delivery.destination, delivery.payload), (15, "hello"));
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(unreachable_pub, clippy::missing_errors_doc, clippy::missing_panics_doc)]
#![forbid(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

mod admission;
mod config;
mod engine;
mod faults;
mod graph;
mod link;
pub mod mapper;
mod network;
pub mod predict;
mod routing;
mod switching;
mod topology;
pub mod traffic;
pub mod units;
mod wiring;

pub use admission::{AdmissionControl, AdmissionError, Reservation};
pub use config::{CableConfig, ConfigError, ConfigErrorKind, NetworkConfig, RouteConfig, WideAreaConfig};
pub use engine::{
    Deadlock, Delivery, DropReason, LinkStats, MulticastId, NetworkEvent, NetworkSimulator, Packet,
};
pub use faults::{CableTransition, FaultEffects, LinkFaults, Outage};
pub use link::{Framing, LinkParams, LinkProfile};
pub use network::Network;
pub use routing::{NoRoute, RouteError, Routes, Turn};
pub use switching::{ChannelPolicy, SwitchParams};
pub use topology::{Topology, TopologyError};
pub use wiring::{Cable, CableEnd, Hop, LinkId, MAX_NODES, MAX_PORTS, MAX_SWITCHES, Wiring, WiringError};
