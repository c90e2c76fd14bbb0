//! The network of the `fast` clock, which copies each frame to its receiver during the sender's poll.

use lanai_protocol::Time;

use super::switch::Switch;
use super::timed::{TimedNetwork, is_mapper_packet};
use crate::cluster::Cluster;
use crate::device::DeviceContext;
use crate::frame::Frame;
use crate::function_table::Peers;

pub(super) struct InstantNetwork {
    cluster: Box<Cluster>,
    topology: lanai_fabric::Network,
    /// Carries the mapper's source-routed packets, which need the cluster's topology. Created on first use.
    mapper_network: Option<Box<TimedNetwork>>,
}

impl InstantNetwork {
    pub(super) fn new(cluster: &Cluster, topology: lanai_fabric::Network) -> InstantNetwork {
        InstantNetwork { cluster: Box::new(cluster.clone()), topology, mapper_network: None }
    }

    #[inline]
    pub(super) fn allows_direct_path(&self) -> bool {
        self.cluster.direct_path
    }

    #[inline]
    pub(super) fn mapper_network(&self) -> Option<&TimedNetwork> {
        self.mapper_network.as_deref()
    }

    #[inline]
    pub(super) fn mapper_network_mut(&mut self) -> Option<&mut TimedNetwork> {
        self.mapper_network.as_deref_mut()
    }

    /// Transmits `frames`, which have the same source and destination addresses.
    #[inline]
    pub(super) fn transmit(
        &mut self,
        now: Time,
        switch: &mut Switch,
        peers: &mut Peers<'_>,
        sender: &DeviceContext,
        frames: &[Frame<'_>],
    ) {
        if !sender.link().is_mapper() {
            return switch.forward(now, peers, Some(sender), frames);
        }
        for frame in frames {
            if is_mapper_packet(sender, frame) {
                let create_network = || Box::new(TimedNetwork::new(&self.cluster, self.topology.clone()));
                self.mapper_network
                    .get_or_insert_with(create_network)
                    .transmit(now, switch, peers, sender, frame, None);
            } else {
                switch.forward(now, peers, Some(sender), std::slice::from_ref(frame));
            }
        }
    }
}
