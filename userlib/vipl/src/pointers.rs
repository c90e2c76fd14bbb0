//! Pointers to strings, addresses and arrays, whose length their C types do not express.
//!
//! Only a C caller can create these values. Every `unsafe` block here relies on the requirements that `vipl.h` states
//! for them.

use std::ffi::{CStr, c_char, c_ulong};
use std::ptr::NonNull;

use lanai_userlib::{MacAddr, ViAddr};

use crate::abi::{AddressHeader, ReturnCode};
use crate::call::{Result, reject_parameter, require};

pub(crate) const HOST_ADDRESS_LEN: usize = size_of::<MacAddr>();

/// A `VIP_CHAR *`: a string to read, or a buffer for one.
#[repr(transparent)]
pub(crate) struct StringPtr(Option<NonNull<c_char>>);

impl StringPtr {
    pub(crate) fn as_c_str(&self) -> Option<&CStr> {
        // SAFETY: the caller's string ends with a NUL.
        self.0.map(|start| unsafe { CStr::from_ptr(start.as_ptr()) })
    }

    pub(crate) fn to_str(&self) -> Result<&str> {
        require(self.as_c_str().and_then(|text| text.to_str().ok()))
    }

    /// Writes `text` and a NUL, if they fit in the `capacity` that the caller has declared.
    pub(crate) fn write_str(&self, text: &str, capacity: usize) -> Result {
        let start = require(self.0.filter(|_| text.len() < capacity))?.cast::<u8>();
        // SAFETY: the buffer has `capacity` bytes.
        unsafe {
            start.as_ptr().copy_from(text.as_ptr(), text.len());
            start.add(text.len()).write(0);
        }
        Ok(())
    }
}

/// A `VIP_NET_ADDRESS *`. Programs often keep addresses in byte arrays, so it may be unaligned.
#[repr(transparent)]
pub(crate) struct NetAddress(Option<NonNull<AddressHeader>>);

impl NetAddress {
    pub(crate) fn require_non_null(&self) -> Result {
        require(self.0).map(drop)
    }

    fn payload_ptr(&self) -> Result<*mut u8> {
        Ok(require(self.0)?.as_ptr().wrapping_add(1).cast())
    }

    pub(crate) fn host_len(&self) -> Result<usize> {
        // SAFETY: an address starts with this length.
        Ok(unsafe { require(self.0)?.cast::<u16>().read_unaligned() }.into())
    }

    pub(crate) fn host(&self) -> Result<MacAddr> {
        match self.host_len()? {
            HOST_ADDRESS_LEN => {
                // SAFETY: the host address follows the header.
                Ok(MacAddr(unsafe { self.payload_ptr()?.cast::<[u8; HOST_ADDRESS_LEN]>().read() }))
            }
            len => {
                Err(reject_parameter(format_args!("HostAddressLen is {len}; expected {HOST_ADDRESS_LEN}")))
            }
        }
    }

    pub(crate) fn discriminator(&self) -> Result<&[u8]> {
        // SAFETY: the address has the lengths that its header specifies.
        unsafe {
            let header = require(self.0)?.read_unaligned();
            let start = self.payload_ptr()?.add(header.host_len.into());
            Ok(std::slice::from_raw_parts(start, header.discriminator_len.into()))
        }
    }

    pub(crate) fn read_address(&self) -> Result<ViAddr> {
        Ok(ViAddr::new(self.host()?, self.discriminator()?))
    }

    /// Writes the host address and its length, and leaves the discriminator's length unchanged.
    pub(crate) fn write_host(&self, host: MacAddr) -> Result {
        // SAFETY: an output address has space for a host address.
        unsafe {
            require(self.0)?.cast::<u16>().write_unaligned(HOST_ADDRESS_LEN as u16);
            self.payload_ptr()?.cast::<[u8; HOST_ADDRESS_LEN]>().write(host.0);
        }
        Ok(())
    }

    pub(crate) fn write_address(&self, address: &ViAddr) -> Result {
        let discriminator = &address.discriminator.0;
        let header = AddressHeader {
            host_len: HOST_ADDRESS_LEN as u16,
            discriminator_len: discriminator.len() as u16,
        };
        // SAFETY: this output address has space for a host address and the longest discriminator.
        unsafe {
            require(self.0)?.write_unaligned(header);
            self.payload_ptr()?.add(HOST_ADDRESS_LEN).copy_from(discriminator.as_ptr(), discriminator.len());
        }
        self.write_host(address.node)
    }
}

/// A `VIP_AUTODISCOVERY_LIST`.
#[repr(C)]
pub(crate) struct DiscoveryList {
    _hop_count: c_ulong,
    addresses: *const NetAddress,
    count: c_ulong,
}

impl DiscoveryList {
    /// Writes as many of `nodes` as fit, and sets the count to the number of `nodes`. Fails with
    /// `VIP_ERROR_RESOURCE` if some do not fit.
    pub(crate) fn write_nodes(&mut self, nodes: &[MacAddr]) -> Result {
        let addresses = if self.addresses.is_null() {
            &[]
        } else {
            // SAFETY: the array has `count` entries.
            unsafe { std::slice::from_raw_parts(self.addresses, self.count as usize) }
        };
        for (address, node) in addresses.iter().zip(nodes) {
            address.write_address(&ViAddr::new(*node, ""))?;
        }
        self.count = nodes.len() as c_ulong;
        if nodes.len() <= addresses.len() { Ok(()) } else { Err(ReturnCode::Resource) }
    }
}
