//! A benchmark endpoint on the libfabric provider. It sends tagged messages, as MPI does.
//!
//! libfabric's data transfer calls are inline functions that call through the provider's operation tables, so the
//! benchmark does the same and does not need libfabric.
//!
//! # Safety
//! Each `unsafe` block makes a call as libfabric's manual requires. A buffer is accessed only while it is not posted,
//! and all objects are closed before any buffer is freed.

use std::ffi::{CStr, c_int};
use std::mem::{MaybeUninit, zeroed};
use std::ptr::{null, null_mut};
use std::time::Instant;

use lanai_fi::sys::*;
use lanai_userlib::{Error, Resource, Result};

use super::interface::{CApiEndpoint, call_error};
use crate::bench::messaging::endpoint::{Endpoint, MAX_INLINE_SIZE, StreamConfig, TIMEOUT};
use crate::bench::messaging::payload::FILL_BYTE;

/// The first index that an address vector assigns.
const PEER_ADDRESS: fi_addr_t = 0;
const COMPLETIONS_PER_READ: usize = 64;
const DATA_TAG: u64 = 0;
/// The tag of the message that [`CApiEndpoint::flush_sends`] sends. No receive matches it.
const FLUSH_TAG: u64 = 1;

/// Calls `$function` in the operation table `$table` of `$object`. Returns its count, or `None` for `FI_EAGAIN`.
macro_rules! call {
    ($object:expr => $($table:ident).+, $function:ident($($argument:expr),*)) => {{
        // SAFETY: see the module's documentation.
        let code = unsafe {
            let function = (*(*$object).$($table).+).$function.expect("the provider implements the function");
            function($object.cast(), $($argument),*)
        };
        check_return_code(stringify!($function), code as isize)
    }};
}

#[inline]
fn check_return_code(function: &str, code: isize) -> Result<Option<usize>> {
    match code {
        0.. => Ok(Some(code as usize)),
        _ if code == -(rustix::io::Errno::AGAIN.raw_os_error() as isize) => Ok(None),
        _ => Err(call_error(function, code)),
    }
}

/// The open objects, which are closed in reverse order.
#[derive(Default)]
struct OpenObjects(Vec<*mut fid>);

impl OpenObjects {
    /// Calls `open` with the address that receives the new object.
    fn open<T>(&mut self, open: impl FnOnce(*mut *mut T) -> Result<Option<usize>>) -> Result<*mut T> {
        let mut object = null_mut();
        open(&raw mut object)?.ok_or_else(|| call_error("open", "FI_EAGAIN"))?;
        self.0.push(object.cast());
        Ok(object)
    }
}

impl Drop for OpenObjects {
    fn drop(&mut self) {
        for &object in self.0.iter().rev() {
            // Closing in reverse order cannot fail with `FI_EBUSY`.
            _ = call!(object => ops, close());
        }
    }
}

pub(crate) struct LibfabricEndpoint {
    /// Declared first, so that the endpoint is closed before `_memory` is freed.
    _objects: OpenObjects,
    av: *mut fid_av,
    cq: *mut fid_cq,
    ep: *mut fid_ep,
    send_size: usize,
    receive_size: usize,
    /// The buffers that are not posted. A buffer's address is also the context of its operation.
    send_buffers: Vec<*mut u8>,
    receive_buffers: Vec<*mut u8>,
    inline_message: [u8; MAX_INLINE_SIZE],
    _memory: [Vec<Vec<u8>>; 2],
}

impl LibfabricEndpoint {
    #[inline]
    fn post_receive(&self, buffer: *mut u8) -> Result<()> {
        let (buffer, len) = (buffer.cast(), self.receive_size);
        let result =
            call!(self.ep => tagged, recv(buffer, len, null_mut(), PEER_ADDRESS, DATA_TAG, 0, buffer))?;
        result.map(drop).ok_or(Error::Full(Resource::PortReceiveQueue))
    }

    #[inline]
    fn post_send(&self, buffer: *mut u8, len: usize, tag: u64) -> Result<()> {
        let result =
            call!(self.ep => tagged, send(buffer.cast(), len, null_mut(), PEER_ADDRESS, tag, buffer.cast()))?;
        result.map(drop).ok_or(Error::Full(Resource::PortSendQueue))
    }

    #[inline]
    fn inject_message(&self) -> Result<()> {
        let message = self.inline_message.as_ptr().cast();
        let mut first_retry_time = None;
        while call!(self.ep => tagged, inject(message, self.send_size, PEER_ADDRESS, DATA_TAG))?.is_none() {
            if first_retry_time.get_or_insert_with(Instant::now).elapsed() > TIMEOUT {
                return Err(Error::Timeout {
                    operation: "free space in the transmit queue",
                    timeout: TIMEOUT,
                });
            }
        }
        Ok(())
    }

    /// Returns the message of a completed receive. For a send, adds its buffer to `send_buffers` and returns `None`.
    #[inline]
    fn handle_completion<'a>(&mut self, entry: &fi_cq_tagged_entry) -> Option<&'a mut [u8]> {
        let buffer = entry.op_context.cast();
        if entry.flags & FI_RECV == 0 {
            self.send_buffers.push(buffer);
            return None;
        }
        // SAFETY: see the module's documentation.
        Some(unsafe { std::slice::from_raw_parts_mut(buffer, entry.len) })
    }

    #[inline]
    fn wait_for_entry(&self) -> Result<fi_cq_tagged_entry> {
        let mut entry = MaybeUninit::<fi_cq_tagged_entry>::uninit();
        call!(self.cq => ops, sread(entry.as_mut_ptr().cast(), 1, null(), TIMEOUT.as_millis() as c_int))?
            .ok_or(Error::Timeout { operation: "completion", timeout: TIMEOUT })?;
        // SAFETY: the call has written the entry.
        Ok(unsafe { entry.assume_init() })
    }
}

impl CApiEndpoint for LibfabricEndpoint {
    const ROW_PREFIX: &str = "fabric";

    fn open(device_name: &CStr, tx: StreamConfig, rx: StreamConfig) -> Result<LibfabricEndpoint> {
        // SAFETY: the provider is a static, and zero means "any" in every attribute.
        let (provider, mut fabric_attr, mut domain_attr, mut info, mut av_attr, mut cq_attr) = unsafe {
            (
                *lanai_fi::get_provider(),
                zeroed::<fi_fabric_attr>(),
                zeroed::<fi_domain_attr>(),
                zeroed::<fi_info>(),
                zeroed::<fi_av_attr>(),
                zeroed::<fi_cq_attr>(),
            )
        };
        fabric_attr.name = provider.name.cast_mut();
        domain_attr.name = device_name.as_ptr().cast_mut();
        info.caps = FI_TAGGED | FI_DIRECTED_RECV;
        info.domain_attr = &raw mut domain_attr;
        cq_attr.format = FI_CQ_FORMAT_TAGGED;
        cq_attr.wait_obj = FI_WAIT_UNSPEC;

        let mut objects = OpenObjects::default();
        let open_fabric = provider.fabric.expect("the provider implements the function");
        let fabric = objects.open(|output| {
            // SAFETY: see the module's documentation.
            check_return_code("fabric", unsafe { open_fabric(&mut fabric_attr, output, null_mut()) } as isize)
        })?;
        let domain = objects.open(|output| call!(fabric => ops, domain(&mut info, output, null_mut())))?;
        let av = objects.open(|output| call!(domain => ops, av_open(&mut av_attr, output, null_mut())))?;
        let cq = objects.open(|output| call!(domain => ops, cq_open(&mut cq_attr, output, null_mut())))?;
        let ep = objects.open(|output| call!(domain => ops, endpoint(&mut info, output, null_mut())))?;
        call!(ep => fid.ops, bind(av.cast(), 0))?;
        call!(ep => fid.ops, bind(cq.cast(), FI_SEND | FI_RECV))?;
        call!(ep => fid.ops, control(FI_ENABLE, null_mut()))?;

        let mut memory = [tx, rx].map(|config| vec![vec![FILL_BYTE; config.size]; config.depth]);
        let [send_buffers, receive_buffers] =
            memory.each_mut().map(|buffers| buffers.iter_mut().map(Vec::as_mut_ptr).collect());
        Ok(LibfabricEndpoint {
            _objects: objects,
            av,
            cq,
            ep,
            send_size: tx.size,
            receive_size: rx.size,
            send_buffers,
            receive_buffers,
            inline_message: [FILL_BYTE; MAX_INLINE_SIZE],
            _memory: memory,
        })
    }

    fn connect([first, second]: [&LibfabricEndpoint; 2]) -> Result<()> {
        for (endpoint, peer) in [(first, second), (second, first)] {
            let mut address = [0u8; 8];
            let mut address_len = address.len();
            call!(peer.ep => cm, getname(address.as_mut_ptr().cast(), &mut address_len))?;
            call!(endpoint.av => ops, insert(address.as_ptr().cast(), 1, null_mut(), 0, null_mut()))?;
        }
        Ok(())
    }

    /// Injected messages have no completion, so this waits for an empty send that is ordered after them.
    fn flush_sends(&mut self) -> Result<()> {
        self.post_send(null_mut(), 0, FLUSH_TAG)?;
        while !self.wait_for_entry()?.op_context.is_null() {}
        Ok(())
    }
}

impl Endpoint for LibfabricEndpoint {
    #[inline]
    fn send(&mut self, count: usize, mut fill: impl FnMut(&mut [u8])) -> Result<usize> {
        for sent_count in 0..count {
            if let Some(bytes) = self.inline_message.get_mut(..self.send_size) {
                fill(bytes);
                self.inject_message()?;
                continue;
            }
            let Some(buffer) = self.send_buffers.pop() else { return Ok(sent_count) };
            // SAFETY: see the module's documentation.
            fill(unsafe { std::slice::from_raw_parts_mut(buffer, self.send_size) });
            self.post_send(buffer, self.send_size, DATA_TAG)?;
        }
        Ok(count)
    }

    #[inline]
    fn receive(&mut self, count: usize, mut inspect: impl FnMut(&[u8])) -> Result<usize> {
        let mut entries = [MaybeUninit::<fi_cq_tagged_entry>::uninit(); COMPLETIONS_PER_READ];
        let mut received_count = 0;
        while received_count < count {
            let max_count = COMPLETIONS_PER_READ.min(count - received_count);
            let Some(entry_count) = call!(self.cq => ops, read(entries.as_mut_ptr().cast(), max_count))?
            else {
                break;
            };
            for entry in &entries[..entry_count] {
                // SAFETY: the call has written `entry_count` entries.
                if let Some(message) = self.handle_completion(unsafe { entry.assume_init_ref() }) {
                    inspect(message);
                    self.post_receive(message.as_mut_ptr())?;
                    received_count += 1;
                }
            }
        }
        Ok(received_count)
    }

    #[inline]
    fn wait_for_message(&mut self, inspect: impl FnOnce(&[u8])) -> Result<()> {
        loop {
            if let Some(message) = self.handle_completion(&self.wait_for_entry()?) {
                inspect(message);
                self.receive_buffers.push(message.as_mut_ptr());
                return Ok(());
            }
        }
    }

    fn wait_for_send(&mut self) -> Result<()> {
        self.handle_completion(&self.wait_for_entry()?);
        Ok(())
    }

    /// Reposts the receive buffers. Send completions share the queue with receives, and are reaped with them.
    #[inline]
    fn recycle_buffers(&mut self) -> Result<()> {
        while let Some(buffer) = self.receive_buffers.pop() {
            self.post_receive(buffer)?;
        }
        Ok(())
    }
}
