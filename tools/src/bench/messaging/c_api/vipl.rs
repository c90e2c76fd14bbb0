//! A benchmark endpoint that calls the VIPL C API.
//!
//! Safety argument for this module: each call follows the contract in `vipl.h`. All descriptors and buffers are in
//! one registered region that is valid until the NIC is closed, and each is accessed only while it is not posted.

use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use lanai_userlib::{Reliability, Result};
use vipl::abi::{
    AddressHeader, ControlSegment, Handle, MemAttributes, NicAttributes, ReturnCode, Segment, ViAttributes,
};

use super::interface::{CApiEndpoint, call_error};
use crate::bench::messaging::endpoint::{Endpoint, StreamConfig, TIMEOUT};
use crate::bench::messaging::payload::FILL_BYTE;

const TIMEOUT_MS: c_ulong = TIMEOUT.as_millis() as c_ulong;

#[repr(C, align(64))]
struct Descriptor {
    control: ControlSegment,
    data: Segment,
}

#[repr(C)]
struct Address {
    header: AddressHeader,
    host: [u8; 6],
}

type DescriptorPtr = *mut Descriptor;

unsafe extern "C" {
    fn VipOpenNic(name: *const c_char, nic: &mut Handle) -> c_int;
    fn VipCloseNic(nic: Handle) -> c_int;
    fn VipQueryNic(nic: Handle, attributes: *mut NicAttributes) -> c_int;
    fn VipCreatePtag(nic: Handle, ptag: &mut Handle) -> c_int;
    fn VipRegisterMem(
        nic: Handle,
        address: *mut u8,
        len: c_ulong,
        attributes: &MemAttributes,
        region: &mut u32,
    ) -> c_int;
    fn LanaiAllocateMem(
        nic: Handle,
        len: c_ulong,
        attributes: &MemAttributes,
        address: &mut *mut u8,
        region: &mut u32,
    ) -> c_int;
    fn VipCreateVi(
        nic: Handle,
        attributes: &ViAttributes,
        send_cq: Handle,
        receive_cq: Handle,
        vi: &mut Handle,
    ) -> c_int;
    fn VipConnectPeerRequest(vi: Handle, local: &Address, peer: &Address, timeout: c_ulong) -> c_int;
    fn VipConnectPeerWait(vi: Handle, peer: *mut ViAttributes) -> c_int;
    fn VipPostSend(vi: Handle, descriptor: DescriptorPtr, region: u32) -> c_int;
    fn VipPostRecv(vi: Handle, descriptor: DescriptorPtr, region: u32) -> c_int;
    fn VipSendDone(vi: Handle, descriptor: &mut DescriptorPtr) -> c_int;
    fn VipRecvDone(vi: Handle, descriptor: &mut DescriptorPtr) -> c_int;
    fn VipSendWait(vi: Handle, timeout: c_ulong, descriptor: &mut DescriptorPtr) -> c_int;
    fn VipRecvWait(vi: Handle, timeout: c_ulong, descriptor: &mut DescriptorPtr) -> c_int;
}

/// Calls a VIPL function. Returns `Ok(false)` for `VIP_NOT_DONE`.
macro_rules! call {
    ($function:ident $arguments:tt) => {
        // SAFETY: the arguments follow the contract in `vipl.h`.
        match unsafe { $function $arguments } {
            0 => Ok(true),
            code if code == ReturnCode::NotDone as c_int => Ok(false),
            code => Err(call_error(stringify!($function), code)),
        }
    };
}

pub(crate) struct ViplEndpoint {
    nic: Handle,
    vi: Handle,
    region: u32,
    /// Free send descriptors.
    send_descriptors: Vec<DescriptorPtr>,
    receive_descriptors: Vec<DescriptorPtr>,
    posted_send_count: usize,
    heap_memory: Vec<u8>,
}

/// Returns the start of the buffer of `descriptor`, with the length that `len` selects from it.
#[inline]
fn data_slice<'a>(descriptor: DescriptorPtr, len: impl FnOnce(&Descriptor) -> u32) -> &'a mut [u8] {
    // SAFETY: the descriptor and its buffer are in the endpoint's region, and are not posted.
    unsafe {
        let start = std::ptr::with_exposed_provenance_mut((*descriptor).data.address as usize);
        std::slice::from_raw_parts_mut(start, len(&*descriptor) as usize)
    }
}

#[inline]
fn received_data<'a>(received: DescriptorPtr) -> &'a [u8] {
    data_slice(received, |descriptor| descriptor.control.length)
}

/// Returns the number of bytes that one descriptor and its buffer occupy.
fn descriptor_stride(config: StreamConfig) -> usize {
    (size_of::<Descriptor>() + config.size).next_multiple_of(align_of::<Descriptor>())
}

impl ViplEndpoint {
    /// Initializes `config.depth` descriptors at `*next`, each followed by its buffer, and advances `*next` past
    /// them.
    fn initialize_descriptors(&self, next: &mut *mut u8, config: StreamConfig) -> Vec<DescriptorPtr> {
        let initialize = |_| {
            let descriptor: DescriptorPtr =
                std::mem::replace(next, next.wrapping_add(descriptor_stride(config))).cast();
            let address = descriptor.wrapping_add(1).expose_provenance() as u64;
            let data = Segment { address, handle: self.region, length: config.size as u32 };
            // SAFETY: the region has space for all descriptors, and none is posted yet.
            unsafe { ((*descriptor).control.segment_count, (*descriptor).data) = (1, data) };
            data_slice(descriptor, |descriptor| descriptor.data.length).fill(FILL_BYTE);
            descriptor
        };
        (0..config.depth).map(initialize).collect()
    }

    fn query_address(&self) -> Result<Address> {
        let mut attributes = MaybeUninit::uninit();
        call!(VipQueryNic(self.nic, attributes.as_mut_ptr()))?;
        // SAFETY: `VipQueryNic` has initialized `attributes`, whose `address` points to the 6-byte MAC address.
        let host = unsafe { *attributes.assume_init().address.cast() };
        Ok(Address { header: AddressHeader { host_len: 6, discriminator_len: 0 }, host })
    }

    #[inline]
    fn complete_send(&mut self, descriptor: DescriptorPtr) {
        self.send_descriptors.push(descriptor);
        self.posted_send_count -= 1;
    }
}

impl CApiEndpoint for ViplEndpoint {
    const ROW_PREFIX: &str = "vipl";

    fn open(device_name: &CStr, tx: StreamConfig, rx: StreamConfig) -> Result<ViplEndpoint> {
        let ([mut nic, mut ptag, vi], [send_descriptors, receive_descriptors]) =
            ([Handle::NULL; 3], Default::default());
        call!(VipOpenNic(device_name.as_ptr(), &mut nic))?;
        let mut endpoint = ViplEndpoint {
            nic,
            vi,
            region: 0,
            send_descriptors,
            receive_descriptors,
            posted_send_count: 0,
            heap_memory: vec![],
        };
        call!(VipCreatePtag(nic, &mut ptag))?;

        let (attributes, mut start) = (MemAttributes { ptag, rdma_write: 0, rdma_read: 0 }, null_mut());
        let len =
            align_of::<Descriptor>() + tx.depth * descriptor_stride(tx) + rx.depth * descriptor_stride(rx);
        if tx.uses_heap_memory || rx.uses_heap_memory {
            endpoint.heap_memory = vec![0; len];
            start = endpoint.heap_memory.as_mut_ptr();
            call!(VipRegisterMem(nic, start, len as c_ulong, &attributes, &mut endpoint.region))?;
        } else {
            call!(LanaiAllocateMem(nic, len as c_ulong, &attributes, &mut start, &mut endpoint.region))?;
        }
        start = start.wrapping_add(start.align_offset(align_of::<Descriptor>()));
        (endpoint.send_descriptors, endpoint.receive_descriptors) = (
            endpoint.initialize_descriptors(&mut start, tx),
            endpoint.initialize_descriptors(&mut start, rx),
        );

        let attributes = ViAttributes {
            reliability: Reliability::Delivery as u16,
            max_transfer_size: tx.size.max(rx.size).max(1) as c_ulong,
            qos: 0,
            ptag,
            rdma_write: 0,
            rdma_read: 0,
        };
        call!(VipCreateVi(nic, &attributes, Handle::NULL, Handle::NULL, &mut endpoint.vi))?;
        Ok(endpoint)
    }

    fn connect([a, b]: [&ViplEndpoint; 2]) -> Result<()> {
        let (local, remote, mut peer) = (a.query_address()?, b.query_address()?, MaybeUninit::uninit());
        call!(VipConnectPeerRequest(a.vi, &local, &remote, TIMEOUT_MS))?;
        call!(VipConnectPeerRequest(b.vi, &remote, &local, TIMEOUT_MS))?;
        call!(VipConnectPeerWait(a.vi, peer.as_mut_ptr()))?;
        call!(VipConnectPeerWait(b.vi, peer.as_mut_ptr())).map(drop)
    }
}

impl Endpoint for ViplEndpoint {
    #[inline]
    fn send(&mut self, count: usize, mut fill: impl FnMut(&mut [u8])) -> Result<usize> {
        for sent_count in 0..count {
            let Some(descriptor) = self.send_descriptors.pop() else { return Ok(sent_count) };
            fill(data_slice(descriptor, |descriptor| descriptor.data.length));
            call!(VipPostSend(self.vi, descriptor, self.region))?;
            self.posted_send_count += 1;
        }
        Ok(count)
    }

    #[inline]
    fn receive(&mut self, count: usize, mut inspect: impl FnMut(&[u8])) -> Result<usize> {
        let mut completed_descriptor = null_mut();
        for received_count in 0..count {
            if !call!(VipRecvDone(self.vi, &mut completed_descriptor))? {
                return Ok(received_count);
            }
            inspect(received_data(completed_descriptor));
            call!(VipPostRecv(self.vi, completed_descriptor, self.region))?;
        }
        Ok(count)
    }

    #[inline]
    fn wait_for_message(&mut self, inspect: impl FnOnce(&[u8])) -> Result<()> {
        let mut completed_descriptor = null_mut();
        call!(VipRecvWait(self.vi, TIMEOUT_MS, &mut completed_descriptor))?;
        inspect(received_data(completed_descriptor));
        self.receive_descriptors.push(completed_descriptor);
        Ok(())
    }

    fn wait_for_send(&mut self) -> Result<()> {
        let mut completed_descriptor = null_mut();
        call!(VipSendWait(self.vi, TIMEOUT_MS, &mut completed_descriptor))?;
        self.complete_send(completed_descriptor);
        Ok(())
    }

    #[inline]
    fn recycle_buffers(&mut self) -> Result<()> {
        while let Some(descriptor) = self.receive_descriptors.pop() {
            call!(VipPostRecv(self.vi, descriptor, self.region))?;
        }
        let mut completed_descriptor = null_mut();
        while self.posted_send_count != 0 && call!(VipSendDone(self.vi, &mut completed_descriptor))? {
            self.complete_send(completed_descriptor);
        }
        Ok(())
    }
}

impl Drop for ViplEndpoint {
    fn drop(&mut self) {
        // `VipCloseNic` fails only for a handle that is not open.
        _ = call!(VipCloseNic(self.nic));
    }
}
