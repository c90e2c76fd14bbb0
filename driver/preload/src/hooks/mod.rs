//! The exported functions, which the dynamic loader binds in place of the C library's.
//!
//! Each has the contract of the function that it replaces. On x86-64 and aarch64, integer and pointer arguments are
//! passed in the same registers whether or not they are variadic, so a hook declares those that it does not inspect as
//! `usize`. The hooks may unwind, because `pthread_cancel` unwinds through blocking calls.

#![allow(unsafe_code)]

/// Defines a hook for each of the names. In the body, `next` is the replaced function.
macro_rules! define_hooks {
    ([$($name:ident),+] $signature:tt -> $result:ty $body:block) => {
        $(define_hooks!(@one $name $signature -> $result $body);)+
    };
    (@one $name:ident ($next:ident; $($argument:ident: $type:ty),*) -> $result:ty $body:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            static NEXT: super::NextFunction = super::NextFunction::new(concat!(stringify!($name), "\0"));
            #[used]
            #[unsafe(link_section = ".init_array")]
            static RESOLVE_AT_LOAD: extern "C" fn() = {
                extern "C" fn resolve() {
                    NEXT.resolve();
                }
                resolve
            };
            // SAFETY: the replaced function has this signature, and the program calls the hook as it would call that.
            unsafe {
                let $next = std::mem::transmute::<usize, unsafe extern "C-unwind" fn($($type),*) -> $result>(NEXT.address());
                $body
            }
        }
    };
}

mod files;
mod memory;
mod paths;
mod signals;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Result, report};

/// A replaced function. It is resolved when the library is loaded, because `dlsym` takes the loader's lock and so must
/// not run in a signal handler or under the state's lock. The constructors of other libraries can call a hook earlier.
struct NextFunction {
    /// NUL-terminated.
    name: &'static str,
    address: AtomicUsize,
}

impl NextFunction {
    const fn new(name: &'static str) -> NextFunction {
        NextFunction { name, address: AtomicUsize::new(0) }
    }

    /// Returns whether the C library has the function.
    fn resolve(&self) -> bool {
        // SAFETY: `name` is a C string.
        let address = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr().cast()) };
        self.address.store(address as usize, Relaxed);
        !address.is_null()
    }

    fn address(&self) -> usize {
        if self.address.load(Relaxed) == 0 && !self.resolve() {
            report(format_args!("the C library has no function {}", self.name.trim_end_matches('\0')));
            std::process::abort();
        }
        self.address.load(Relaxed)
    }
}

/// Returns the value of `result`, or sets `errno` and returns `failure`.
fn to_c_result<T>(result: Result<T>, failure: T) -> T {
    result.unwrap_or_else(|errno| {
        // SAFETY: `errno` belongs to the calling thread.
        unsafe { *libc::__errno_location() = errno.raw_os_error() };
        failure
    })
}
