//! The conversion of results and panics to C return values, and entry points that only return an error.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Errno, Result};
use crate::sys::FI_EOTHER;

/// Runs the body of an entry point that returns a count or a negative error number. A panic becomes `FI_EOTHER`.
#[inline(always)]
pub(super) fn return_count(body: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Errno(FI_EOTHER))) {
        Ok(count) => count as isize,
        Err(Errno(number)) => -number as isize,
    }
}

/// Runs the body of an entry point that returns 0 or a negative error number as an `ssize_t`.
#[inline(always)]
pub(super) fn return_ssize(body: impl FnOnce() -> Result) -> isize {
    return_count(|| body().map(|()| 0))
}

/// Runs the body of an entry point that returns 0 or a negative error number as an `int`.
pub(super) fn return_int(body: impl FnOnce() -> Result) -> c_int {
    return_ssize(body) as c_int
}

/// A function pointer type for which there is a function that ignores its arguments and returns `-ERRNO`.
pub(super) trait ErrorStub<const ERRNO: c_int> {
    const STUB: Self;
}

/// Implements [`ErrorStub`] for the given parameter list and for each of its suffixes.
macro_rules! implement_error_stubs {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<const ERRNO: c_int, R: From<i16>, $first, $($rest),*> ErrorStub<ERRNO>
            for unsafe extern "C" fn($first, $($rest),*) -> R
        {
            const STUB: Self = {
                extern "C" fn stub<const ERRNO: c_int, R: From<i16>, $first, $($rest),*>(
                    _: $first, $(_: $rest),*
                ) -> R {
                    R::from(-ERRNO as i16)
                }
                stub::<ERRNO, R, $first, $($rest),*>
            };
        }
        implement_error_stubs!($($rest)*);
    };
}

implement_error_stubs!(A B C D E F G H);

/// Returns a table entry that fails with `ERRNO`.
pub(super) const fn fail_with<const ERRNO: c_int, F: ErrorStub<ERRNO>>() -> Option<F> {
    Some(F::STUB)
}

/// Returns a table entry that fails with `FI_ENOSYS`.
pub(super) const fn unsupported<F: ErrorStub<{ libc::ENOSYS }>>() -> Option<F> {
    Some(F::STUB)
}
