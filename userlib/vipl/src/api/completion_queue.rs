//! Completion queues.

use std::ffi::{c_int, c_ulong};
use std::time::Duration;

use lanai_userlib::Queue;
use lanai_userlib::vi::CompletionEntry;

use crate::abi::{Boolean, Context, Handle, ReturnCode};
use crate::call::{Out, Result, require, run_entry_point, timeout_from_ms, wait_in_slices};
use crate::handle::DependentCount;
use crate::notify::Notifier;
use crate::objects::{CQS, Cq, NICS};

type NotifyHandler = extern "C" fn(Context, Handle, Handle, Boolean);

/// Accepts any non-zero size, since the queue grows as needed.
fn check_size(entry_count: c_ulong) -> Result {
    if entry_count == 0 { Err(ReturnCode::InvalidParameter) } else { Ok(()) }
}

fn export_entry(entry: CompletionEntry) -> (Handle, Boolean) {
    (Handle(entry.vi_context as usize), (entry.queue == Queue::Receive).into())
}

#[inline]
fn write_entry(
    vi: Out<Handle>,
    is_receive: Out<Boolean>,
    get_entry: impl FnOnce() -> Result<CompletionEntry>,
) -> Result {
    let (vi_out, queue_out) = (require(vi)?, require(is_receive)?);
    let (vi, is_receive) = export_entry(get_entry()?);
    vi_out.write(vi);
    queue_out.write(is_receive);
    Ok(())
}

#[inline]
fn poll_entry(cq: Handle) -> Result<CompletionEntry> {
    CQS.with(cq, |cq| cq.inner.poll().ok_or(ReturnCode::NotDone))
}

fn wait_for_entry(cq: Handle, timeout: Duration) -> Result<CompletionEntry> {
    // A poll takes the table's lock once. A blocking wait takes it twice, and clones the queue's `Arc`.
    match poll_entry(cq) {
        Err(ReturnCode::NotDone) => {}
        result => return result,
    }
    let entry = wait_in_slices(timeout, |slice| Ok(CQS.get(cq)?.inner.wait(slice)?))?;
    CQS.with(cq, |_| Ok(entry))
}

#[unsafe(no_mangle)]
extern "C" fn VipCreateCQ(nic: Handle, entry_count: c_ulong, cq: Out<Handle>) -> c_int {
    run_entry_point(|| {
        check_size(entry_count)?;
        let (out, inner) = (require(cq)?, NICS.get(nic)?.adapter.create_completion_queue());
        let cq = Cq { nic, inner, dependents: DependentCount::default(), notifier: Notifier::default() };
        out.write(CQS.insert_with(|_| Ok(cq))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipDestroyCQ(cq: Handle) -> c_int {
    run_entry_point(|| {
        CQS.with(cq, |cq| cq.dependents.require_none())?;
        CQS.remove(cq).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipResizeCQ(cq: Handle, entry_count: c_ulong) -> c_int {
    run_entry_point(|| CQS.with(cq, |_| check_size(entry_count)))
}

#[unsafe(no_mangle)]
extern "C" fn VipCQDone(cq: Handle, vi: Out<Handle>, is_receive: Out<Boolean>) -> c_int {
    run_entry_point(|| write_entry(vi, is_receive, || poll_entry(cq)))
}

#[unsafe(no_mangle)]
extern "C" fn VipCQWait(cq: Handle, timeout_ms: c_ulong, vi: Out<Handle>, is_receive: Out<Boolean>) -> c_int {
    run_entry_point(|| write_entry(vi, is_receive, || wait_for_entry(cq, timeout_from_ms(timeout_ms))))
}

#[unsafe(no_mangle)]
extern "C" fn VipCQNotify(handle: Handle, context: Context, handler: Option<NotifyHandler>) -> c_int {
    run_entry_point(|| {
        let (cq, handler) = (CQS.get(handle)?, require(handler)?);
        let nic = cq.nic;
        cq.notifier.submit_job(move || {
            if let Ok((vi, is_receive)) = wait_for_entry(handle, Duration::MAX).map(export_entry) {
                handler(context, nic, vi, is_receive);
            }
        })
    })
}
