//! The hooks that keep the library's `SIGSEGV` handler installed and the signal unblocked. The kernel kills a thread
//! that faults while it blocks the signal.

use std::ffi::c_int;
use std::{mem, ptr};

use libc::{SIGSEGV, sighandler_t, sigset_t};

use crate::{state, trap};

/// Calls `call` with a copy of the signal set `mask` that lacks `SIGSEGV`.
///
/// # Safety
/// `mask` is null or valid.
unsafe fn without_sigsegv<T>(mask: *const sigset_t, call: impl FnOnce(*const sigset_t) -> T) -> T {
    // SAFETY: the caller's guarantee.
    let Some(mut mask) = unsafe { mask.as_ref() }.copied() else { return call(mask) };
    // SAFETY: the set is valid.
    unsafe { libc::sigdelset(&mut mask, SIGSEGV) };
    call(&mask)
}

/// Replaces the program's action for `SIGSEGV` with `new_action`, if there is one, and returns the previous action.
/// `next` does the same in the kernel, for as long as the library's handler is not installed.
fn exchange_sigsegv_action(
    new_action: Option<libc::sigaction>,
    next: impl FnOnce() -> libc::sigaction,
) -> libc::sigaction {
    let mut state = state::lock();
    let Some(trap) = state.as_mut().and_then(|state| state.trap.as_mut()) else { return next() };
    let old_action = trap.program_action;
    if let Some(action) = new_action {
        trap::replace_program_action(trap, action);
    }
    old_action
}

/// Implements `signal` or one of its variants, which is `next` and installs `handler` with `flags`.
fn set_handler(
    number: c_int,
    handler: sighandler_t,
    flags: c_int,
    next: impl FnOnce() -> sighandler_t,
) -> sighandler_t {
    if number != SIGSEGV {
        return next();
    }
    // SAFETY: zeros are a valid `sigaction`.
    let to_action =
        |handler| libc::sigaction { sa_sigaction: handler, sa_flags: flags, ..unsafe { mem::zeroed() } };
    exchange_sigsegv_action(Some(to_action(handler)), || to_action(next())).sa_sigaction
}

define_hooks!([sigaction] (next; number: c_int, action: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    if state::holds_lock() {
        return next(number, action, old);
    }
    let mut action = action.as_ref().copied();
    action.iter_mut().for_each(|action| _ = libc::sigdelset(&mut action.sa_mask, SIGSEGV));
    let action_pointer = action.as_ref().map_or(ptr::null(), ptr::from_ref);
    if number != SIGSEGV {
        return next(number, action_pointer, old);
    }
    let old_action = exchange_sigsegv_action(action, || {
        let mut old_action = mem::zeroed();
        next(number, action_pointer, &mut old_action);
        old_action
    });
    if !old.is_null() {
        old.write(old_action);
    }
    0
});

define_hooks!([signal, bsd_signal] (next; number: c_int, handler: sighandler_t) -> sighandler_t {
    set_handler(number, handler, libc::SA_RESTART, || next(number, handler))
});

define_hooks!([sysv_signal, __sysv_signal] (next; number: c_int, handler: sighandler_t) -> sighandler_t {
    set_handler(number, handler, libc::SA_RESETHAND | libc::SA_NODEFER, || next(number, handler))
});

define_hooks!([sigprocmask, pthread_sigmask] (next; how: c_int, mask: *const sigset_t, old: usize) -> c_int {
    if how == libc::SIG_UNBLOCK { next(how, mask, old) } else { without_sigsegv(mask, |mask| next(how, mask, old)) }
});

define_hooks!([pthread_attr_setsigmask_np] (next; attributes: usize, mask: *const sigset_t) -> c_int {
    without_sigsegv(mask, |mask| next(attributes, mask))
});

// A handler that interrupts one of the following calls runs with the call's mask.

define_hooks!([sigsuspend] (next; mask: *const sigset_t) -> c_int { without_sigsegv(mask, |mask| next(mask)) });

define_hooks!(
    [ppoll, __ppoll_chk] (next; fds: usize, count: usize, timeout: usize, mask: *const sigset_t, fds_len: usize) -> c_int {
        without_sigsegv(mask, |mask| next(fds, count, timeout, mask, fds_len))
    }
);

define_hooks!(
    [epoll_pwait, epoll_pwait2]
    (next; fd: usize, events: usize, count: usize, timeout: usize, mask: *const sigset_t) -> c_int {
        without_sigsegv(mask, |mask| next(fd, events, count, timeout, mask))
    }
);

define_hooks!(
    [pselect]
    (next; count: usize, read: usize, write: usize, except: usize, timeout: usize, mask: *const sigset_t) -> c_int {
        without_sigsegv(mask, |mask| next(count, read, write, except, timeout, mask))
    }
);
