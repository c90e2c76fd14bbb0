//! End-to-end tests of the driver, the user library and the emulator.

mod collectives;
mod device_interface;
mod ethernet;
mod faults;
mod forwarding;
mod fuzz;
mod harness;
mod intel;
mod messaging;
mod models;
mod myri10g;
mod offloads;
mod processor;
mod qos;
mod server;
mod soak;
mod table;
mod tcp;
mod timing;
mod virtio;
mod wrong_drivers;
