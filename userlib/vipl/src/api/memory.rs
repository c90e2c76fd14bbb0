//! Protection tags and registered memory.

use std::ffi::{c_int, c_ulong};

use lanai_userlib::Buffer;

use crate::abi::{Handle, MemAttributes, ReturnCode};
use crate::call::{Out, Result, reject_parameter, require, run_entry_point};
use crate::objects::{NICS, Nic};

fn register_buffer(nic: &Nic, buffer: Buffer, attributes: &MemAttributes) -> Result<u32> {
    nic.regions.register_buffer(&nic.adapter, buffer, attributes, nic.ptags.acquire_ptag(attributes.ptag)?)
}

fn validate_length(length: c_ulong) -> Result<usize> {
    match isize::try_from(length) {
        Ok(length @ 1..) => Ok(length as usize),
        _ => {
            Err(reject_parameter(format_args!("the region length is {length}; expected 1 to {}", isize::MAX)))
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn VipCreatePtag(nic: Handle, ptag_out: Out<Handle>) -> c_int {
    run_entry_point(|| {
        let nic = NICS.get(nic)?;
        require(ptag_out)?.write(nic.ptags.create_ptag(&nic.adapter)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipDestroyPtag(nic: Handle, ptag: Handle) -> c_int {
    run_entry_point(|| NICS.get(nic)?.ptags.destroy_ptag(ptag))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn VipRegisterMem(
    nic: Handle,
    start: *mut u8,
    length: c_ulong,
    attributes: Option<&MemAttributes>,
    region_out: Out<u32>,
) -> c_int {
    run_entry_point(|| {
        let (nic, region_out, length) = (NICS.get(nic)?, require(region_out)?, validate_length(length)?);
        if start.is_null() || start.addr().checked_add(length).is_none() {
            return Err(ReturnCode::InvalidParameter);
        }
        // SAFETY: the caller keeps registered memory valid until it deregisters it or closes the NIC.
        let buffer = unsafe { Buffer::from_raw(start, length) };
        region_out.write(register_buffer(&nic, buffer, require(attributes)?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn LanaiAllocateMem(
    nic: Handle,
    length: c_ulong,
    attributes: Option<&MemAttributes>,
    start_out: Out<*mut u8>,
    region_out: Out<u32>,
) -> c_int {
    run_entry_point(|| {
        let (nic, start_out, region_out) = (NICS.get(nic)?, require(start_out)?, require(region_out)?);
        let mut buffer = nic.adapter.buffer(validate_length(length)?)?;
        let start = buffer.as_mut_ptr();
        region_out.write(register_buffer(&nic, buffer, require(attributes)?)?);
        start_out.write(start);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipDeregisterMem(nic: Handle, start: usize, region: u32) -> c_int {
    run_entry_point(|| NICS.get(nic)?.regions.deregister_region(start, region))
}

#[unsafe(no_mangle)]
extern "C" fn VipQueryMem(
    nic: Handle,
    start: usize,
    region: u32,
    attributes_out: Out<MemAttributes>,
) -> c_int {
    run_entry_point(|| {
        require(attributes_out)?.write(NICS.get(nic)?.regions.query_attributes(start, region)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn VipSetMemAttributes(
    nic: Handle,
    start: usize,
    region: u32,
    attributes: Option<&MemAttributes>,
) -> c_int {
    run_entry_point(|| {
        let (nic, attributes) = (NICS.get(nic)?, require(attributes)?);
        nic.regions.set_attributes(start, region, attributes, nic.ptags.acquire_ptag(attributes.ptag)?)
    })
}
