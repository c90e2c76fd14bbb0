//! Creating and splitting groups.

use lanai_transport::collective::{ClusterLayout, Reducer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::api::Group;
use super::bootstrap::{discard_bootstrap_messages, run_bootstrap};
use super::context::GroupContext;
use super::firmware::FirmwareClient;
use super::members::MemberTable;
use super::options::GroupOptions;
use super::selection::Topology;
use crate::{Port, PortAddr, PortOptions, Result};

/// One member's contribution to the topology exchange.
#[derive(Clone, Copy, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct MemberInfo {
    /// A timestamp, which makes the group's ID differ from those of earlier groups with the same members.
    nonce: u32,
    cluster: u32,
    has_offload: u32,
    has_timing_model: u32,
}

impl Group {
    /// Creates a group on `port`. All `members` must call this with the same list, and a member's rank is its index
    /// in the list.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) if `members` is too long, contains a duplicate or lacks `port`.
    /// [`Error::Group`](crate::Error::Group) if a member does not call within the timeout or passes another list.
    pub fn create(port: Port, members: &[PortAddr], options: GroupOptions) -> Result<Group> {
        let members = MemberTable::new(port.address(), members)?;
        let context = GroupContext::new(port, members);
        run_bootstrap(&context, options.timeout)?;
        let group = Group::from_open_ports(context, options)?;
        discard_bootstrap_messages(group.context());
        Ok(group)
    }

    /// Creates a group of the members that pass the same `colour`, ranked by `key` and then by their rank in this
    /// group. The new group has a new port and this group's options. All members must call this.
    ///
    /// # Errors
    /// As for [`Adapter::open_port`](crate::Adapter::open_port) and [`barrier`](Self::barrier).
    pub fn split(&self, colour: u32, key: u32) -> Result<Group> {
        let port = self.skip_call_on_error(self.adapter().open_port(None, PortOptions::default()))?;
        let entries = self.all_gather(&[[colour, key, port.address().port.into()]])?;
        let mut keyed_addresses = Vec::new();
        for (&[member_colour, member_key, port_number], member) in entries.iter().zip(self.members()) {
            if member_colour == colour {
                keyed_addresses.push((member_key, PortAddr { port: port_number as u16, ..*member }));
            }
        }
        keyed_addresses.sort_by_key(|(key, _)| *key);
        let addresses = Vec::from_iter(keyed_addresses.into_iter().map(|(_, address)| address));
        let members = MemberTable::new(port.address(), &addresses)?;
        let cluster = Some(self.cluster_of(self.rank()) as u16);
        Group::from_open_ports(GroupContext::new(port, members), GroupOptions { cluster, ..self.options() })
    }

    /// Creates a group whose members' ports are all open. A temporary group on `bootstrap_context` runs the
    /// collectives that determine the topology.
    fn from_open_ports(bootstrap_context: GroupContext, options: GroupOptions) -> Result<Group> {
        let bootstrap_options = GroupOptions { timeout: options.timeout, ..GroupOptions::default() };
        let bootstrap_group = Group::from_context(bootstrap_context, bootstrap_options);
        let mut context = bootstrap_group.exchange_topology(options.cluster)?;
        if context.topology().can_offload {
            // The all-reduce is also a barrier: no firmware gets a message for the group before it has joined.
            let mut all_joined = [u8::from(FirmwareClient::new(&context).join_group()?)];
            let result = bootstrap_group.all_reduce(&mut all_joined, Reducer::Min);
            if result.is_err() || all_joined == [0] {
                FirmwareClient::new(&context).abort_group();
                context.disable_offload();
            }
            result?;
        }
        Ok(Group::from_context(context, options))
    }

    /// Gathers each member's cluster and capabilities, and returns a context with that topology and a new ID.
    fn exchange_topology(&self, cluster_override: Option<u16>) -> Result<GroupContext> {
        let has_offload = self.adapter().is_offloaded();
        let firmware_cluster =
            if has_offload { FirmwareClient::new(self.context()).query_cluster()? } else { None };
        let infos = self.all_gather(&[MemberInfo {
            nonce: self.runtime().now().as_nanos() as u32,
            cluster: cluster_override.map(u32::from).or(firmware_cluster).unwrap_or(0),
            has_offload: has_offload.into(),
            has_timing_model: firmware_cluster.is_some().into(),
        }])?;
        let topology = Topology {
            layout: ClusterLayout::new(infos.iter().map(|info| info.cluster)),
            can_offload: infos.iter().all(|info| info.has_offload != 0),
            has_timing_model: infos.iter().all(|info| info.has_timing_model != 0),
        };
        Ok(self.context().derive(topology, &infos))
    }
}
