//! The eventfds through which a client receives interrupts.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use lanai_protocol::pci::InterruptKind;

use super::command_error::CommandError;
use super::eventfd::EventfdSignaller;

/// The file system of eventfds, from `<linux/magic.h>`.
const ANON_INODE_FS_MAGIC: rustix::fs::FsWord = 0x0904_1934;

/// The eventfd of one interrupt vector.
pub(super) struct IrqEventfd {
    file: OwnedFd,
    signaller: &'static EventfdSignaller,
    is_masked: AtomicBool,
}

impl IrqEventfd {
    /// Rejects a pipe, a socket or a regular file. Other anonymous inodes pass, and are never signalled.
    pub(super) fn new(file: OwnedFd) -> Result<Arc<IrqEventfd>, CommandError> {
        if !rustix::fs::fstatfs(&file).is_ok_and(|file_system| file_system.f_type == ANON_INODE_FS_MAGIC) {
            return Err(CommandError::invalid("the interrupt's file descriptor is not an eventfd"));
        }
        let signaller = EventfdSignaller::instance().expect("`Server::bind` has created it");
        Ok(Arc::new(IrqEventfd { file, signaller, is_masked: AtomicBool::default() }))
    }

    pub(super) fn set_masked(&self, is_masked: bool) {
        self.is_masked.store(is_masked, SeqCst);
    }

    pub(super) fn signal(&self) {
        if !self.is_masked.load(SeqCst)
            && let Err(error) = self.signaller.signal(self.file.as_fd())
        {
            log::debug!("cannot signal an interrupt's eventfd: {error}");
        }
    }
}

/// The vectors of the one interrupt type that is enabled.
#[derive(Default)]
pub(super) struct IrqVectors {
    pub(super) kind: Option<InterruptKind>,
    pub(super) eventfds: Vec<Option<Arc<IrqEventfd>>>,
}
