//! The emulator's error type.

use lanai_protocol::pci::{InterruptKind, Region};

use crate::fault::{Fault, InvalidFault};
use crate::id::{FUNCTIONS_PER_NIC, FunctionId, FunctionSelector};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// The reason why an operation on a [`Firmware`](crate::Firmware) failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The NIC index is out of range.
    #[error("there is no nic{nic}; the last is nic{}", nic_count - 1)]
    UnknownNic {
        /// The requested index.
        nic: usize,
        /// The number of NICs in the cluster, at least 1.
        nic_count: usize,
    },
    /// The function number is out of range.
    #[error("there is no {id}; a NIC has functions 0 to {}", FUNCTIONS_PER_NIC - 1)]
    UnknownFunction {
        /// The requested function.
        id: FunctionId,
    },
    /// No client is connected to the function.
    #[error("{id} is not connected")]
    NotConnected {
        /// The requested function.
        id: FunctionId,
    },
    /// Every function of the NIC is connected.
    #[error("all {FUNCTIONS_PER_NIC} functions are in use")]
    NoFreeFunction {
        /// Index of the NIC.
        nic: usize,
    },
    /// The model factory failed.
    #[error(transparent)]
    CreateModel(lanai_hal::Error),
    /// A register access extends past the end of its region.
    #[error("{len} bytes at {offset:#x} are outside {region:?}, which has {region_size} bytes")]
    OutOfBounds {
        /// The BAR or configuration space.
        region: Region,
        /// Size of the region in bytes.
        region_size: usize,
        /// Offset of the access.
        offset: usize,
        /// Length of the access in bytes.
        len: usize,
    },
    /// A peek request exceeds the length limit.
    #[error("cannot read {len} bytes: one request reads at most {max_len} bytes")]
    PeekTooLong {
        /// The requested length in bytes.
        len: usize,
        /// The limit in bytes.
        max_len: usize,
    },
    /// More interrupt vectors were requested than the function has.
    #[error("cannot connect {requested} vectors: {id} has only {available} {kind:?} vectors")]
    TooManyVectors {
        /// The function.
        id: FunctionId,
        /// The interrupt type.
        kind: InterruptKind,
        /// The requested number of vectors.
        requested: usize,
        /// The function's number of vectors.
        available: usize,
    },
    /// A fault's parameter is out of range.
    #[error(transparent)]
    InvalidFault(#[from] InvalidFault),
    /// The fault applies to a connected function and cannot be deferred.
    #[error("cannot inject fault `{fault}`: {target} has no connected PCI function")]
    NoFaultTarget {
        /// The selected functions.
        target: FunctionSelector,
        /// The fault.
        fault: Fault,
    },
    /// A `watch` request was passed to [`Firmware::handle_request`](crate::Firmware::handle_request).
    #[error("a `watch` request needs a control socket; in process, use Firmware::start_recording")]
    WatchNeedsSocket,
}

/// Checks that `selector` is within a cluster of `nic_count` NICs.
pub(crate) fn check_selector(selector: FunctionSelector, nic_count: usize) -> Result<()> {
    let nic = selector.nic;
    match selector.function {
        _ if nic >= nic_count => Err(Error::UnknownNic { nic, nic_count }),
        Some(function) if usize::from(function) >= FUNCTIONS_PER_NIC => {
            Err(Error::UnknownFunction { id: FunctionId { nic, function } })
        }
        _ => Ok(()),
    }
}

impl From<Error> for lanai_hal::Error {
    /// Converts `error` to the form in which a driver receives it from an in-process device.
    fn from(error: Error) -> lanai_hal::Error {
        match error {
            Error::CreateModel(source) => source,
            Error::NotConnected { id } => lanai_hal::Error::Gone { device: id.to_string() },
            Error::NoFreeFunction { nic } => {
                lanai_hal::Error::refused(format!("a connection to nic{nic}"), error)
            }
            _ => lanai_hal::Error::invalid_input(error),
        }
    }
}
