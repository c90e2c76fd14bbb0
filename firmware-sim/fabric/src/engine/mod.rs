//! Discrete-event simulation of packets, with events for each packet and hop and none for single bytes.
//!
//! Each link has an output port at its sender, and an input buffer for each virtual channel at its receiver. A
//! packet waits in an input buffer, requests an output port, and is transmitted into the next input buffer.
//! `datapath` connects those components, and `simulator` adds routing, multicast and deadlock detection.
//!
//! A packet's *head* and *tail* are its first and last byte. A *slack buffer* is Myrinet's small input FIFO, which
//! sends the symbol STOP to its sender at an upper watermark and GO at a lower one. A switch's *packet memory* holds
//! complete packets, for multicast and for links without flow control.

mod arbiter;
mod datapath;
mod deadlock;
mod event_queue;
mod ids;
mod input_buffer;
mod multicast;
mod output_port;
mod packet;
mod packet_table;
mod simulator;
mod slack_buffer;
mod time;

pub use deadlock::Deadlock;
pub use multicast::MulticastId;
pub use output_port::LinkStats;
pub use packet::{Delivery, DropReason, NetworkEvent, Packet};
pub use simulator::NetworkSimulator;
