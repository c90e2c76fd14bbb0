//! The provider's identity, capabilities and limits.

use std::ffi::CStr;

use crate::sys::*;

pub(crate) const PROVIDER_NAME: &CStr = c"lanai";
/// The value of `ep_attr->protocol`. The top bit marks a provider-specific protocol.
pub(crate) const PROTOCOL: u32 = 1 << 31 | 0x14c1;
pub(crate) const PROTOCOL_VERSION: u32 = 1;

pub(crate) const MESSAGE_CAPS: u64 = FI_MSG | FI_TAGGED;
pub(crate) const COMM_CAPS: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
pub(crate) const TX_CAPS: u64 = MESSAGE_CAPS | FI_RMA | FI_SEND | FI_READ | FI_WRITE;
pub(crate) const RX_CAPS: u64 =
    MESSAGE_CAPS | FI_RMA | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_DIRECTED_RECV | FI_SOURCE;
pub(crate) const ALL_CAPS: u64 = TX_CAPS | RX_CAPS | COMM_CAPS;

/// The supported flags of sends, receives and RMA. A receive satisfies every completion level, and ignores the flags
/// that apply only to sends.
pub(crate) const OPERATION_FLAGS: u64 = FI_COMPLETION
    | FI_MORE
    | FI_INJECT
    | FI_REMOTE_CQ_DATA
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_DELIVERY_COMPLETE;

/// The maximum number of endpoints of a domain: the number of ports of an adapter, less a margin.
pub(crate) const MAX_ENDPOINTS: usize = 60_000;
/// The maximum number of buffers in an I/O vector.
pub(crate) const MAX_IOV_COUNT: usize = 16;
/// The default and minimum of `tx_attr->size`, which limits only RMA and sends with `FI_INJECT`.
pub(crate) const DEFAULT_TX_QUEUE_SIZE: usize = 1 << 14;
/// The default and minimum of `rx_attr->size`. The receive queue grows beyond it.
pub(crate) const DEFAULT_RX_QUEUE_SIZE: usize = 1 << 16;
/// The maximum number of entries for which an empty queue or table keeps memory.
pub(crate) const MAX_IDLE_CAPACITY: usize = 1 << 14;

/// Encodes a version as the `FI_VERSION` macro does.
pub(crate) const fn encode_version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// The API version that added authorization keys, `err_data_size` and the `mr_mode` bits.
pub(crate) const API_VERSION_1_5: u32 = encode_version(1, 5);
