//! Posting descriptors and retrieving completed ones.

use std::ffi::{c_int, c_ulong};
use std::mem::MaybeUninit;
use std::time::Duration;

use lanai_userlib::provider::ViBatchExt;
use lanai_userlib::vi::{Completion, MAX_DEPTH};
use lanai_userlib::{Error, MemoryHandle, Queue};

use crate::abi::{Context, Handle, ReturnCode};
use crate::call::{
    Out, Result, log_failure, reject_parameter, require, run_entry_point, timeout_from_ms, wait_in_slices,
};
use crate::descriptor::{DescriptorPtr, PostedDescriptor, complete_descriptor};
use crate::objects::{VIS, Vi};

/// The interval at which a notification request polls a VI in the error state for a new descriptor.
const BROKEN_VI_POLL_INTERVAL: Duration = Duration::from_millis(10);

type NotifyHandler = extern "C" fn(Context, Handle, Handle, DescriptorPtr);

#[inline(always)]
fn post_descriptor(vi: Handle, queue: Queue, descriptor: DescriptorPtr, region: u32) -> Result {
    let vis = VIS.read();
    let outside_region = || reject_parameter("the descriptor is not in the specified region");
    let vi = vis.find(vi)?;
    let mut batch = vi.inner.batch();
    let region_len = match batch.region_len_from(MemoryHandle(region), descriptor.addr() as u64) {
        Some(region_len) => region_len,
        // After a device failure the adapter has no regions, but must still complete the descriptor as flushed.
        None => {
            drop(batch);
            let region_len =
                vi.nic.regions.region_len_from(region, descriptor.addr()).ok_or_else(outside_region)?;
            batch = vi.inner.batch();
            region_len
        }
    };
    // SAFETY: registered memory is valid, and a posted descriptor belongs to the library.
    let posted = unsafe { PostedDescriptor::new(descriptor, region_len) }?;
    let result = match queue {
        Queue::Send => batch.post_send(posted.as_send()),
        Queue::Receive => {
            let (data, context) = posted.as_receive();
            batch.post_receive(data, context)
        }
    };
    Ok(result.map_err(Error::from)?)
}

/// Dequeues the oldest descriptor if it is complete. The standard defines an empty queue as a descriptor error.
#[inline(always)]
fn poll_queue(vi: &Vi, queue: Queue) -> Result<Completion> {
    let mut batch = vi.inner.batch();
    match batch.poll(queue) {
        Some(completion) => Ok(completion),
        None if batch.free_slot_count(queue) == MAX_DEPTH => Err(ReturnCode::DescriptorError),
        None => Err(ReturnCode::NotDone),
    }
}

/// Writes the completed descriptor to `out`, or null if there is none.
#[inline(always)]
fn return_descriptor(out: &mut MaybeUninit<DescriptorPtr>, completion: Result<Completion>) -> Result {
    let (descriptor, result) = match completion {
        Ok(completion) => complete_descriptor(&completion),
        Err(code) => (std::ptr::null_mut(), Err(code)),
    };
    out.write(descriptor);
    result
}

#[inline(always)]
fn poll_completion(vi: Handle, queue: Queue) -> Result<Completion> {
    poll_queue(VIS.read().find(vi)?, queue)
}

fn require_no_completion_queue(vi: &Vi, queue: Queue) -> Result {
    if vi.has_completion_queue[queue as usize] {
        let reason = "the work queue has a completion queue; wait on that instead";
        return Err(log_failure(ReturnCode::Resource, reason));
    }
    Ok(())
}

fn block_for_completion(handle: Handle, queue: Queue, timeout: Duration) -> Result<Completion> {
    let completion = wait_in_slices(timeout, |slice| match VIS.get(handle)?.inner.wait(queue, slice) {
        // The connection is broken and the queue is empty.
        Err(Error::Fault(_)) => Err(ReturnCode::DescriptorError),
        result => Ok(result?),
    })?;
    // Closing the NIC flushes the queue, after which the application may have freed the descriptor.
    VIS.with(handle, |_| Ok(completion))
}

#[inline]
fn wait_for_completion(handle: Handle, queue: Queue, timeout_ms: c_ulong) -> Result<Completion> {
    match VIS.with(handle, |vi| require_no_completion_queue(vi, queue).and_then(|()| poll_queue(vi, queue))) {
        Err(ReturnCode::NotDone) => block_for_completion(handle, queue, timeout_from_ms(timeout_ms)),
        result => result,
    }
}

fn request_notification(
    handle: Handle,
    queue: Queue,
    context: Context,
    handler: Option<NotifyHandler>,
) -> Result {
    let (vi, handler) = (VIS.get(handle)?, require(handler)?);
    require_no_completion_queue(&vi, queue)?;
    let nic = vi.nic.handle;
    vi.notifiers[queue as usize].submit_job(move || {
        loop {
            match block_for_completion(handle, queue, Duration::MAX) {
                Ok(completion) => return handler(context, nic, handle, complete_descriptor(&completion).0),
                // The request stays pending until a descriptor is posted.
                Err(ReturnCode::DescriptorError) => std::thread::sleep(BROKEN_VI_POLL_INTERVAL),
                Err(_) => return,
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipPostSend(vi: Handle, descriptor: DescriptorPtr, region: u32) -> c_int {
    run_entry_point(|| post_descriptor(vi, Queue::Send, descriptor, region))
}

#[unsafe(no_mangle)]
extern "C" fn VipPostRecv(vi: Handle, descriptor: DescriptorPtr, region: u32) -> c_int {
    run_entry_point(|| post_descriptor(vi, Queue::Receive, descriptor, region))
}

#[unsafe(no_mangle)]
extern "C" fn VipSendDone(vi: Handle, descriptor: Out<DescriptorPtr>) -> c_int {
    run_entry_point(|| return_descriptor(require(descriptor)?, poll_completion(vi, Queue::Send)))
}

#[unsafe(no_mangle)]
extern "C" fn VipRecvDone(vi: Handle, descriptor: Out<DescriptorPtr>) -> c_int {
    run_entry_point(|| return_descriptor(require(descriptor)?, poll_completion(vi, Queue::Receive)))
}

#[unsafe(no_mangle)]
extern "C" fn VipSendWait(vi: Handle, timeout_ms: c_ulong, descriptor: Out<DescriptorPtr>) -> c_int {
    run_entry_point(|| {
        return_descriptor(require(descriptor)?, wait_for_completion(vi, Queue::Send, timeout_ms))
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipRecvWait(vi: Handle, timeout_ms: c_ulong, descriptor: Out<DescriptorPtr>) -> c_int {
    run_entry_point(|| {
        return_descriptor(require(descriptor)?, wait_for_completion(vi, Queue::Receive, timeout_ms))
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipSendNotify(vi: Handle, context: Context, handler: Option<NotifyHandler>) -> c_int {
    run_entry_point(|| request_notification(vi, Queue::Send, context, handler))
}

#[unsafe(no_mangle)]
extern "C" fn VipRecvNotify(vi: Handle, context: Context, handler: Option<NotifyHandler>) -> c_int {
    run_entry_point(|| request_notification(vi, Queue::Receive, context, handler))
}
