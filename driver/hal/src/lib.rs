//! The hardware abstraction layer (HAL): PCI functions, memory that is shared with them, time and threads.
//!
//! Code that uses these only through this crate runs unchanged on a real NIC, against a firmware process, and in
//! virtual time. A [`Device`] is one PCI function, with [`Bar`] for its registers, [`DmaMemory`] for its memory and
//! [`Interrupt`] for its vectors. Its [`Runtime`] provides the clock and the threads.

#![warn(unreachable_pub, clippy::missing_errors_doc, clippy::missing_panics_doc)]

mod arch;
mod bar;
pub mod channel;
mod device;
mod dma;
mod error;
mod host;
pub mod image_file;
mod interrupt;
mod memory;
pub mod register_mailbox;
mod runtime;
pub mod socket_directory;
mod sync;

pub use arch::barrier::Barrier;
pub use arch::cycles::read_cycle_counter;
pub use arch::prefetch::prefetch;
pub use bar::{Bar, Doorbell};
pub use device::{BarLayout, ClaimState, Device, DriverClaim};
pub use dma::DmaMemory;
pub use error::{Error, FailureCause, Result, ValidationError};
pub use host::pci_address::{InvalidPciAddress, PciAddress};
pub use host::setup_error::{GroupMember, HostSetupError};
pub use host::shell;
pub use host::usage::HostUsage;
pub use interrupt::Interrupt;
pub use lanai_protocol::pci::{Access, InterruptKind, PciId, Region};
pub use memory::checksum_copy::{ChecksumCopier, ChecksumCopyJob, with_checksum_copier};
pub use memory::fork::{ProcessGeneration, ProcessLocal};
pub use memory::heap::discard_pages;
pub use memory::iova_allocator::IovaAllocator;
pub use memory::mapped_region::{MappedRegion, PAGE_SIZE};
pub use memory::ring::{Ring, RingView};
pub use memory::span::{Atomic, Span};
pub use memory::store_observer::{StoreObserver, StoreObserverPause, add_store_observer};
pub use runtime::{Backoff, Executor, JoinHandle, Lock, LockGuard, PollPolicy, Runtime, Signal, WaitKey};
pub use sync::lock_mutex;
