//! The event queue. All control operations are synchronous, so it holds only the events that the application writes.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use lanai_hal::lock_mutex;

use crate::domain::Fabric;
use crate::error::{Errno, Result};
use crate::signals::WaitSlices;
use crate::sys::FI_ETOOSMALL;

#[derive(Clone)]
pub(crate) struct Event {
    pub(crate) kind: u32,
    pub(crate) payload: Vec<u8>,
}

pub(crate) struct EventQueue {
    events: Mutex<VecDeque<Event>>,
    event_written: Condvar,
    _fabric: Arc<Fabric>,
}

impl EventQueue {
    pub(crate) fn new(fabric: Arc<Fabric>) -> EventQueue {
        EventQueue { events: Mutex::default(), event_written: Condvar::new(), _fabric: fabric }
    }

    pub(crate) fn write_event(&self, event: Event) {
        lock_mutex(&self.events).push_back(event);
        self.event_written.notify_all();
    }

    /// Waits up to `timeout_ms` for an event. It stays in the queue if `is_peek` is set or its payload exceeds
    /// `capacity`.
    pub(crate) fn read_event(&self, capacity: usize, timeout_ms: c_int, is_peek: bool) -> Result<Event> {
        let mut slices = WaitSlices::new(timeout_ms);
        let mut events = lock_mutex(&self.events);
        while events.is_empty() {
            // A signal handler may run in `next`, and may call `fi_eq_write`.
            drop(events);
            let slice = slices.next().ok_or(Errno::AGAIN)?;
            let result = self
                .event_written
                .wait_timeout_while(lock_mutex(&self.events), slice, |events| events.is_empty());
            (events, _) = result.unwrap_or_else(PoisonError::into_inner);
        }
        if events[0].payload.len() > capacity {
            return Err(Errno(FI_ETOOSMALL));
        }
        if is_peek { Ok(events[0].clone()) } else { events.pop_front().ok_or(Errno::AGAIN) }
    }
}
