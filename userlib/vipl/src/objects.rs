//! The objects to which handles refer, and the table of each type.

use std::sync::{Arc, Mutex};

use lanai_userlib::vi::ConnectRequest;
use lanai_userlib::{Adapter, CompletionQueue, Discriminator, Listener, MacAddr};
use rustc_hash::FxHashMap;

use crate::abi::Handle;
use crate::error_queue::ErrorQueue;
use crate::handle::{DependentCount, HandleTable};
use crate::hosts::HostTable;
use crate::notify::Notifier;
use crate::ptag::{NicPtags, Ptag};
use crate::regions::RegionTable;

pub(crate) static NICS: HandleTable<Nic> = HandleTable::new();
pub(crate) static VIS: HandleTable<Vi> = HandleTable::new();
pub(crate) static CQS: HandleTable<Cq> = HandleTable::new();
pub(crate) static REQUESTS: HandleTable<PendingRequest> = HandleTable::new();

/// A `VIP_NIC_HANDLE`. All handles of a process for one NIC share `adapter`.
pub(crate) struct Nic {
    pub(crate) handle: Handle,
    pub(crate) name: String,
    pub(crate) regions: RegionTable,
    pub(crate) listeners: Mutex<FxHashMap<Discriminator, Arc<Listener>>>,
    /// `None` unless the name service is initialized.
    pub(crate) hosts: Mutex<Option<Arc<HostTable>>>,
    pub(crate) ptags: NicPtags,
    pub(crate) errors: ErrorQueue,
    pub(crate) adapter: Arc<Adapter>,
    /// The storage to which `LocalNicAddress` points.
    pub(crate) address: MacAddr,
    /// The process that opened the handle. A forked child that closes it must not disconnect the parent's VIs.
    pub(crate) process_id: u32,
}

/// A `VIP_VI_HANDLE`. The arrays are indexed by [`Queue`](lanai_userlib::Queue).
pub(crate) struct Vi {
    pub(crate) inner: lanai_userlib::Vi,
    pub(crate) nic: Arc<Nic>,
    /// `None` after `VipDestroyVi`.
    pub(crate) dependencies: Mutex<Option<ViDependencies>>,
    pub(crate) has_completion_queue: [bool; 2],
    pub(crate) notifiers: [Notifier; 2],
}

/// The references that keep a VI's protection tag and completion queues from being destroyed.
pub(crate) struct ViDependencies {
    pub(crate) ptag: Arc<Ptag>,
    pub(crate) _completion_queues: [Option<DependentCount>; 2],
}

/// A `VIP_CQ_HANDLE`.
pub(crate) struct Cq {
    pub(crate) nic: Handle,
    pub(crate) inner: CompletionQueue,
    pub(crate) dependents: DependentCount,
    pub(crate) notifier: Notifier,
}

/// A `VIP_CONN_HANDLE`: a connection request that has not been accepted or rejected.
pub(crate) struct PendingRequest {
    pub(crate) nic: Handle,
    pub(crate) inner: Mutex<ConnectRequest>,
}
