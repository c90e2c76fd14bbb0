//! The types of `vipl.h`.

use std::ffi::{c_int, c_ulong};

/// The value of any `VIP_*_HANDLE` except a memory handle.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    pub const NULL: Handle = Handle(0);
}

pub type Boolean = c_int;
/// An application's context pointer, which the library only passes back.
pub type Context = usize;

/// The values of `VIP_RETURN` other than `VIP_SUCCESS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReturnCode {
    NotDone = 1,
    InvalidParameter,
    Resource,
    Timeout,
    Reject,
    InvalidReliability,
    InvalidMtu,
    InvalidQos,
    InvalidPtag,
    InvalidRdmaRead,
    DescriptorError,
    InvalidState,
    NameService,
    NoMatch,
    NotReachable,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ViAttributes {
    pub reliability: u16,
    pub max_transfer_size: c_ulong,
    pub qos: usize,
    pub ptag: Handle,
    pub rdma_write: Boolean,
    pub rdma_read: Boolean,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct MemAttributes {
    pub ptag: Handle,
    pub rdma_write: Boolean,
    pub rdma_read: Boolean,
}

#[repr(C)]
pub struct NicAttributes {
    pub name: [u8; 64],
    pub hardware_version: c_ulong,
    pub provider_version: c_ulong,
    pub address_len: u16,
    pub address: *const u8,
    pub thread_safe: Boolean,
    pub max_discriminator_len: u16,
    pub max_register_bytes: c_ulong,
    pub max_register_regions: c_ulong,
    pub max_register_block_bytes: c_ulong,
    pub max_vis: c_ulong,
    pub max_descriptors_per_queue: c_ulong,
    pub max_segments: c_ulong,
    pub max_cqs: c_ulong,
    pub max_cq_entries: c_ulong,
    pub max_transfer_size: c_ulong,
    pub native_mtu: c_ulong,
    pub max_ptags: c_ulong,
    pub reliability_support: u16,
    pub rdma_read_support: u16,
}

/// The header of a `VIP_NET_ADDRESS`. The host address and the discriminator follow it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AddressHeader {
    pub host_len: u16,
    pub discriminator_len: u16,
}

#[repr(C)]
pub struct ControlSegment {
    pub next: u64,
    pub next_handle: u32,
    pub segment_count: u16,
    pub control: u16,
    pub reserved: u32,
    pub immediate: u32,
    pub length: u32,
    pub status: u32,
}

/// A data segment, or an address segment, in which `length` is reserved.
#[repr(C)]
pub struct Segment {
    pub address: u64,
    pub handle: u32,
    pub length: u32,
}

#[repr(C)]
pub struct ErrorDescriptor {
    pub nic: Handle,
    pub vi: Handle,
    pub cq: Handle,
    pub descriptor: usize,
    pub operation: c_ulong,
    pub resource: Resource,
    pub error: AsyncError,
}

#[repr(C)]
pub enum Resource {
    Nic,
    Vi,
}

/// The values of `VIP_ERROR_CODE` that the library reports.
#[repr(C)]
pub enum AsyncError {
    ConnectionLost = 1,
    ReceiveQueueEmpty = 2,
    RdmaProtection = 4,
    Catastrophic = 10,
}
