//! A count of comparisons and index operations, with which tests check asymptotic cost. Other builds count nothing.

#[cfg(test)]
thread_local! {
    pub(super) static STEP_COUNT: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

#[inline(always)]
pub(super) fn count_step() {
    #[cfg(test)]
    STEP_COUNT.set(STEP_COUNT.get() + 1);
}
