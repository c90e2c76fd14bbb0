//! The delivery of asynchronous errors to the handler of each NIC handle.

use std::ffi::c_int;
use std::time::Duration;

use lanai_userlib::{Adapter, Cause, Error};

use crate::abi::{AsyncError, Context, ErrorDescriptor, Handle, Resource, ReturnCode};
use crate::call::{log_failure, run_entry_point};
use crate::error_queue::ErrorHandler;
use crate::objects::{NICS, VIS};

/// Errors are polled, because a thread that blocked on the adapter would be woken by every message.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Queues an error for each broken connection of `adapter` at the NIC handle that owns its VI. Returns false if the
/// device has failed.
fn dispatch_errors(adapter: &Adapter) -> bool {
    loop {
        let (vi_context, fault) = match adapter.wait_broken_connection(Duration::ZERO) {
            Ok(broken_connection) => broken_connection,
            Err(error) => return matches!(error, Error::Timeout { .. }),
        };
        log::info!("a connection failed: {fault}");
        let error = match fault.cause {
            Cause::NoReceive => AsyncError::ReceiveQueueEmpty,
            Cause::RemoteProtection => AsyncError::RdmaProtection,
            _ => AsyncError::ConnectionLost,
        };
        let handle = Handle(vi_context as usize);
        if let Ok(vi) = VIS.get(handle) {
            vi.nic.errors.push_error(handle, error);
        }
    }
}

/// Calls the handler of `nic_handle` for each error, until the handle is closed or the device fails.
fn run_error_thread(nic_handle: Handle) {
    while let Ok(nic) = NICS.get(nic_handle) {
        let is_device_working = dispatch_errors(&nic.adapter);
        let (vi_error, handler) = (nic.errors.pop_error(), nic.errors.handler());
        // The handler may close the NIC.
        drop(nic);
        let call_handler = |vi, resource, error| {
            let (nic, cq) = (nic_handle, Handle::NULL);
            if let Some((handler, context)) = handler {
                handler(
                    context,
                    &mut ErrorDescriptor { nic, vi, cq, descriptor: 0, operation: 0, resource, error },
                );
            }
        };
        match vi_error {
            Some((vi, error)) => call_handler(vi, Resource::Vi, error),
            None if is_device_working => std::thread::sleep(POLL_INTERVAL),
            None => return call_handler(Handle::NULL, Resource::Nic, AsyncError::Catastrophic),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn VipErrorCallback(nic_handle: Handle, context: Context, handler: Option<ErrorHandler>) -> c_int {
    run_entry_point(|| {
        let nic = NICS.get(nic_handle)?;
        // Errors that occurred while there was no handler are discarded.
        dispatch_errors(&nic.adapter);
        nic.errors.set_handler(handler.map(|handler| (handler, context)), || {
            let thread = std::thread::Builder::new().name("vipl-errors".into());
            let result = thread.spawn(move || run_error_thread(nic_handle));
            result.map(drop).map_err(|error| log_failure(ReturnCode::Resource, error))
        })
    })
}
