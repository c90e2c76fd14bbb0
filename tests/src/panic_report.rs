//! Captures the state of a thread's clusters when it panics. By the time that a testbed is dropped, unwinding has
//! already closed its devices.

use std::cell::RefCell;
use std::panic;
use std::sync::{Arc, Mutex, Once, Weak};

use lanai_hal::lock_mutex;

thread_local! {
    static REPORTS: RefCell<Vec<Weak<PanicReport>>> = const { RefCell::new(Vec::new()) };
}

/// The state of one cluster at the last panic of the thread that started it.
pub(crate) struct PanicReport {
    create_text: Box<dyn Fn() -> Option<String> + Send + Sync>,
    text: Mutex<Option<String>>,
}

impl PanicReport {
    /// Makes each panic of this thread call `create_text`, which must not panic, while the result exists.
    pub(crate) fn register(
        create_text: impl Fn() -> Option<String> + Send + Sync + 'static,
    ) -> Arc<PanicReport> {
        static INSTALL_HOOK: Once = Once::new();
        INSTALL_HOOK.call_once(|| {
            let previous_hook = panic::take_hook();
            panic::set_hook(Box::new(move |info| {
                previous_hook(info);
                _ = REPORTS.try_with(|reports| {
                    for report in reports.borrow().iter().filter_map(Weak::upgrade) {
                        *lock_mutex(&report.text) = (report.create_text)();
                    }
                });
            }));
        });
        let report = Arc::new(PanicReport { create_text: Box::new(create_text), text: Mutex::default() });
        REPORTS.with_borrow_mut(|reports| {
            reports.retain(|report| report.strong_count() > 0);
            reports.push(Arc::downgrade(&report));
        });
        report
    }

    pub(crate) fn take_text(&self) -> Option<String> {
        lock_mutex(&self.text).take()
    }
}
