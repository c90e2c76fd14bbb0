//! An interrupt vector on which a driver can wait.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use lanai_protocol::Time;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::{Error, Result, Runtime, Signal};

enum Source {
    EventFd(OwnedFd),
    Simulated { pending: AtomicBool, signal: Signal, runtime: Runtime },
}

/// One interrupt vector. Interrupts that arrive while no thread waits are merged into one pending interrupt.
#[derive(Clone)]
pub struct Interrupt(Arc<Source>);

impl Interrupt {
    /// Creates a vector, which is an eventfd in real time and a flag in virtual time.
    ///
    /// # Errors
    /// [`Error::System`] if the eventfd cannot be created.
    pub fn new(runtime: &Runtime) -> Result<Interrupt> {
        Ok(Interrupt(Arc::new(if runtime.is_virtual() {
            Source::Simulated { pending: false.into(), signal: Signal::default(), runtime: runtime.clone() }
        } else {
            let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
            Source::EventFd(eventfd(0, flags).map_err(Error::system("create an eventfd"))?)
        })))
    }

    /// Returns the eventfd, which is readable while an interrupt is pending, or `None` in virtual time.
    pub fn eventfd(&self) -> Option<BorrowedFd<'_>> {
        match &*self.0 {
            Source::EventFd(event) => Some(event.as_fd()),
            Source::Simulated { .. } => None,
        }
    }

    /// Raises the interrupt, as the device does. This also wakes a thread in [`Interrupt::wait`].
    pub fn raise(&self) {
        match &*self.0 {
            // The write fails only if the counter is at its maximum, in which case an interrupt is pending.
            Source::EventFd(event) => _ = rustix::io::write(event, &1u64.to_ne_bytes()),
            Source::Simulated { pending, signal, .. } => {
                pending.store(true, SeqCst);
                signal.notify();
            }
        }
    }

    /// Clears the pending interrupt, and returns whether there was one.
    pub fn take_pending(&self) -> bool {
        match &*self.0 {
            Source::EventFd(event) => rustix::io::read(event, &mut [0; 8]).is_ok(),
            Source::Simulated { pending, .. } => pending.swap(false, SeqCst),
        }
    }

    /// Waits for an interrupt and clears it. Returns `false` if there is none by `deadline`.
    pub fn wait(&self, deadline: Time) -> bool {
        match &*self.0 {
            Source::EventFd(event) => loop {
                let remaining = deadline - Runtime::system().now();
                // The result is not needed, because the eventfd and the clock are checked next.
                _ = poll(
                    &mut [PollFd::new(event, PollFlags::IN)],
                    Timespec::try_from(remaining).ok().as_ref(),
                );
                let was_pending = self.take_pending();
                if was_pending || Runtime::system().now() >= deadline {
                    return was_pending;
                }
            },
            Source::Simulated { signal, runtime, .. } => {
                self.take_pending()
                    || signal
                        .wait_for(runtime, deadline, || self.take_pending().then_some(()))
                        .inspect(|()| runtime.simulate_interrupt_latency())
                        .is_some()
            }
        }
    }
}
