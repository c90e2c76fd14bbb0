//! The configuration of a group.

use std::time::Duration;

use lanai_transport::collective::{Algorithm, Site};

/// The configuration of a member's collective calls. All fields except `timeout` and `cluster` must be equal on all
/// members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupOptions {
    /// Overrides algorithm selection. An operation that lacks this algorithm uses the closest one that it has.
    pub algorithm: Option<Algorithm>,
    /// Overrides the choice between host and firmware. [`Site::Card`] applies only to calls that the firmware of all
    /// members can execute.
    pub site: Option<Site>,
    /// Whether broadcast, reduce, gather, scatter and scan return only after all members have made the same call.
    /// If false, a member returns after its own steps, and may detect a failure only in a later call.
    pub confirm: bool,
    /// The timeout for each message of a collective, for group creation, and for the delivery of this member's
    /// messages when the group is dropped.
    pub timeout: Duration,
    /// This member's cluster, overriding the one that its firmware reports. Only group creation reads it.
    pub cluster: Option<u16>,
}

impl Default for GroupOptions {
    fn default() -> GroupOptions {
        GroupOptions {
            algorithm: None,
            site: None,
            confirm: true,
            timeout: Duration::from_secs(60),
            cluster: None,
        }
    }
}
