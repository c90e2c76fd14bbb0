//! Replacements for `std::sync`, built on loom's primitives.

pub use loom::sync::{Mutex, MutexGuard, Notify};

/// Locks `mutex`, like the HAL's function of the same name.
///
/// # Panics
/// If `mutex` is poisoned.
pub fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

/// Loom's atomics, with two additions: a check can weaken their orderings, and a `SeqCst` store is ordered before a
/// later `SeqCst` load.
pub mod atomic {
    use std::cell::Cell;
    use std::panic::Location;
    pub use std::sync::atomic::Ordering;
    use std::sync::atomic::Ordering::{Relaxed, SeqCst};

    thread_local! {
        /// A source file name, and the operation in that file whose ordering is replaced by `Relaxed`.
        pub(crate) static RELAXED_OPERATION: Cell<Option<(&'static str, &'static str)>> = const { Cell::new(None) };
    }

    loom::thread_local! {
        /// Whether the thread's last `SeqCst` access was a write.
        static HAS_SEQ_CST_WRITE: Cell<bool> = Cell::new(false);
    }

    /// Returns `ordering`, or `Relaxed` if the caller's `operation` is the weakened one.
    #[track_caller]
    fn effective_ordering(operation: &str, ordering: Ordering) -> Ordering {
        let caller_file = Location::caller().file();
        let is_weakened = RELAXED_OPERATION
            .get()
            .is_some_and(|(file_name, relaxed)| caller_file.ends_with(file_name) && relaxed == operation);
        if is_weakened { Relaxed } else { ordering }
    }

    /// Returns the ordering for an access. Loom treats `SeqCst` accesses as acquire and release only, so this inserts
    /// a fence between a `SeqCst` write and the next `SeqCst` load.
    #[track_caller]
    fn prepare_access(operation: &str, ordering: Ordering) -> Ordering {
        let ordering = effective_ordering(operation, ordering);
        if ordering == SeqCst {
            let is_load = operation == "load";
            let follows_write = HAS_SEQ_CST_WRITE.with(|has_write| has_write.replace(!is_load));
            if is_load && follows_write {
                loom::sync::atomic::fence(SeqCst);
            }
        }
        ordering
    }

    /// Executes a fence, unless the check has weakened it.
    #[track_caller]
    pub fn fence(ordering: Ordering) {
        if effective_ordering("fence", ordering) != Relaxed {
            loom::sync::atomic::fence(ordering);
        }
    }

    macro_rules! define_atomic {
        ($name:ident($value:ty): $($update:ident),*) => {
            /// Wraps loom's atomic of the same name.
            #[derive(Default)]
            pub struct $name(loom::sync::atomic::$name);

            impl $name {
                /// Creates an atomic that holds `value`.
                pub fn new(value: $value) -> $name {
                    $name(value.into())
                }

                /// Loads the value.
                #[track_caller]
                pub fn load(&self, ordering: Ordering) -> $value {
                    self.0.load(prepare_access("load", ordering))
                }

                /// Stores `value`.
                #[track_caller]
                pub fn store(&self, value: $value, ordering: Ordering) {
                    self.0.store(value, prepare_access("store", ordering));
                }

                $(
                    /// Updates the value as the standard library's method does, and returns the previous one.
                    #[track_caller]
                    pub fn $update(&self, value: $value, ordering: Ordering) -> $value {
                        self.0.$update(value, prepare_access(stringify!($update), ordering))
                    }
                )*
            }
        };
    }

    define_atomic!(AtomicBool(bool): swap);
    define_atomic!(AtomicU32(u32): swap);
    define_atomic!(AtomicU64(u64): fetch_add);

    impl AtomicU64 {
        /// Applies `update` atomically.
        ///
        /// # Errors
        /// The current value, if `update` returns `None`.
        pub fn fetch_update(
            &self,
            set_ordering: Ordering,
            fetch_ordering: Ordering,
            update: impl FnMut(u64) -> Option<u64>,
        ) -> Result<u64, u64> {
            self.0.fetch_update(set_ordering, fetch_ordering, update)
        }
    }
}
