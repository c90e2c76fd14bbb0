//! The file descriptor that an event loop polls.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use lanai_hal::Interrupt;
use rustix::event::epoll;

use crate::{Error, Result};

/// An epoll instance that is readable while a queue's interrupt is pending. A recovery replaces the interrupt's
/// eventfd, and this keeps the event loop's registration valid. In virtual time there is neither.
pub(super) struct PollDescriptor(Option<OwnedFd>);

impl PollDescriptor {
    pub(super) fn new(interrupt: &Interrupt) -> Result<PollDescriptor> {
        let epoll = interrupt.eventfd().map(|_| epoll::create(epoll::CreateFlags::CLOEXEC)).transpose();
        let descriptor = PollDescriptor(epoll.map_err(Error::system("create an epoll instance"))?);
        descriptor.add_interrupt(interrupt).map(|()| descriptor)
    }

    fn add_interrupt(&self, interrupt: &Interrupt) -> Result<()> {
        let Some((epoll, eventfd)) = self.get().zip(interrupt.eventfd()) else { return Ok(()) };
        epoll::add(epoll, eventfd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
            .map_err(Error::system("add an interrupt to an epoll instance"))
    }

    pub(super) fn replace_interrupt(&self, old: &Interrupt, new: &Interrupt) -> Result<()> {
        if let Some((epoll, eventfd)) = self.get().zip(old.eventfd()) {
            // It is not registered if the previous replacement failed.
            _ = epoll::delete(epoll, eventfd);
        }
        self.add_interrupt(new)
    }

    pub(super) fn get(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_ref().map(AsFd::as_fd)
    }
}
