//! The failure state of one function.

use std::cell::{Cell, RefCell};

use crate::violation::Violation;

/// Whether a function has stopped, and the violation that stopped it.
#[derive(Default)]
pub(super) struct FailureState {
    has_failed: Cell<bool>,
    /// `violation` has not yet been logged or passed to the device model.
    is_unreported: Cell<bool>,
    violation: RefCell<Option<Violation>>,
}

impl FailureState {
    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed.get()
    }

    /// Stops the function. `violation` is `None` for a surprise removal, which is not reported.
    pub(super) fn set_failed(&self, violation: Option<Violation>) {
        self.has_failed.set(true);
        self.is_unreported.set(violation.is_some());
        self.violation.replace(violation);
    }

    /// Lets the function run again. An unreported violation is still reported.
    pub(super) fn clear(&self) {
        self.has_failed.set(false);
    }

    /// Returns the violation that has stopped the function, if it is stopped.
    pub(super) fn current_violation(&self) -> Option<Violation> {
        self.violation.borrow().clone().filter(|_| self.has_failed())
    }

    /// Returns each violation once.
    #[inline]
    pub(super) fn take_unreported(&self) -> Option<Violation> {
        if self.is_unreported.take() { self.violation.borrow().clone() } else { None }
    }
}
