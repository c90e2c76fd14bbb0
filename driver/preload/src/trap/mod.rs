//! The `SIGSEGV` handler, which emulates accesses to trapped pages and passes every other fault to the program.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod x86;

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{mem, ptr};

use corosensei::stack::DefaultStack;
use libc::{SIGSEGV, siginfo_t, ucontext_t};

#[cfg(target_arch = "x86_64")]
use self::x86::emulate_instruction;
use crate::error::{Result, to_errno};
use crate::state::{self, State, TrapState};

const STACK_SIZE: usize = 256 << 10;

static IS_INSTALLED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The value of `SharedFiles::migration_count` at this thread's last fault outside a BAR.
    static SEEN_MIGRATION_COUNT: Cell<u64> = const { Cell::new(0) };
}

#[cfg(not(target_arch = "x86_64"))]
fn emulate_instruction(_: &mut ucontext_t, _: &crate::memory::bars::BarMappings) -> Result<()> {
    let message = "cannot access a trapped page of a BAR: instructions are emulated only on x86-64";
    Err(crate::error::report_errno(crate::error::Errno::NOSYS, message))
}

/// Returns whether the program has ever opened a VFIO file. Until then, most hooks have nothing to do.
pub(crate) fn is_installed() -> bool {
    IS_INSTALLED.load(Relaxed)
}

/// Installs the handler in place of the program's action, unless that has been done.
pub(crate) fn install(state: &mut State) -> Result<()> {
    if state.trap.is_some() {
        return Ok(());
    }
    #[cfg(target_arch = "x86_64")]
    x86::initialize_decoder();
    // SAFETY: zeros are a valid `sigaction`, and the call only fills it.
    let program_action = unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(SIGSEGV, ptr::null(), &mut action);
        action
    };
    let trap = state
        .trap
        .insert(TrapState { program_action, stack: DefaultStack::new(STACK_SIZE).map_err(to_errno)? });
    replace_program_action(trap, program_action);
    IS_INSTALLED.store(true, Relaxed);
    Ok(())
}

/// Records `action` as the program's. The handler adopts its choice of stack, on which it will call it.
pub(crate) fn replace_program_action(trap: &mut TrapState, action: libc::sigaction) {
    trap.program_action = action;
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` requires.
    unsafe {
        let mut own_action: libc::sigaction = mem::zeroed();
        own_action.sa_sigaction = handle_sigsegv as *const () as usize;
        own_action.sa_flags = libc::SA_SIGINFO | action.sa_flags & (libc::SA_ONSTACK | libc::SA_RESTART);
        libc::sigfillset(&mut own_action.sa_mask);
        libc::sigaction(SIGSEGV, &own_action, ptr::null_mut());
    }
}

unsafe extern "C-unwind" fn handle_sigsegv(_: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the signal's information and the interrupted context, and `errno` is the thread's own.
    unsafe {
        let saved_errno = *libc::__errno_location();
        let is_handled =
            is_fault(&*info) && try_resolve_fault((*info).si_addr().addr(), &mut *context.cast());
        *libc::__errno_location() = saved_errno;
        if !is_handled {
            lanai_forward_sigsegv(info, context.cast());
        }
    }
}

/// Returns whether an instruction has caused the signal, and not a call such as `kill`.
fn is_fault(info: &siginfo_t) -> bool {
    info.si_code > 0
}

/// Returns whether the library has caused the fault at `address`, and the program can continue in `context`.
fn try_resolve_fault(address: usize, context: &mut ucontext_t) -> bool {
    let State { bars, shared_files, trap: Some(trap), .. } = &mut *state::lock_in_signal_handler() else {
        return false;
    };
    if bars.find(address).is_some() {
        return corosensei::on_stack(&mut trap.stack, || emulate_instruction(context, bars)).is_ok();
    }
    // Private memory may have been write-protected while it was moved. If not, the instruction faults again.
    SEEN_MIGRATION_COUNT.replace(shared_files.migration_count()) != shared_files.migration_count()
}

/// Delivers a `SIGSEGV` that is not a register access according to the program's action. It is exported so that a
/// debugger, which has to ignore the signal, can stop here.
///
/// # Safety
/// The arguments are those of the running signal handler.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C-unwind" fn lanai_forward_sigsegv(info: *mut siginfo_t, context: *mut ucontext_t) {
    let mut state = state::lock_in_signal_handler();
    let Some(trap) = &mut state.trap else { return };
    let action = trap.program_action;
    // SAFETY: the caller's guarantee. The program has installed a function with the signature that its flags declare.
    unsafe {
        match action.sa_sigaction {
            libc::SIG_IGN if !is_fault(&*info) => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::signal(SIGSEGV, libc::SIG_DFL);
                // A fault recurs after the return, so that a core dump shows the original instruction.
                if !is_fault(&*info) {
                    libc::raise(SIGSEGV);
                }
            }
            handler => {
                if action.sa_flags & libc::SA_RESETHAND != 0 {
                    trap.program_action.sa_sigaction = libc::SIG_DFL;
                }
                drop(state);
                let mut mask = action.sa_mask;
                for signal in
                    (1..=64).filter(|&signal| libc::sigismember(&(*context).uc_sigmask, signal) == 1)
                {
                    libc::sigaddset(&mut mask, signal);
                }
                libc::sigdelset(&mut mask, SIGSEGV);
                state::set_signal_mask(&mask, ptr::null_mut());
                // A handler without `SA_SIGINFO` ignores the other two registers, which the kernel sets too.
                let handler: unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut ucontext_t) =
                    mem::transmute(handler);
                handler(SIGSEGV, info, context);
            }
        }
    }
}
