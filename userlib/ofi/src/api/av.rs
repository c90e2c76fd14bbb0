//! The `fi_av_*` functions.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use lanai_userlib::PortAddr;

use super::object::{Object, ObjectClass, table_pointer};
use super::returns::{return_count, return_int, unsupported};
use crate::av::{AddressVector, FI_ADDR_NOTAVAIL, parse_address};
use crate::domain::Domain;
use crate::error::{Result, check_flags, log_failure, reject_argument, require};
use crate::ffi::{borrow_slice, borrow_string, write_bytes, write_element, write_string};
use crate::sys::*;

static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    insertsvc: Some(insertsvc),
    insertsym: unsupported(),
    remove: Some(remove),
    lookup: Some(lookup),
    straddr: Some(straddr),
    av_set: unsupported(),
};

pub(super) struct AvObject {
    addresses: Arc<AddressVector>,
    domain: Arc<Domain>,
}

impl AvObject {
    fn open(domain: &Arc<Domain>, attr: &mut fi_av_attr) -> Result<AvObject> {
        if !attr.name.is_null() || attr.rx_ctx_bits != 0 || attr.flags & !FI_SYMMETRIC != 0 {
            let reason = "shared, asynchronous and scalable address vectors are not supported";
            return Err(log_failure(libc::ENOSYS, reason));
        }
        match attr.type_ {
            FI_AV_UNSPEC => attr.type_ = FI_AV_TABLE,
            FI_AV_MAP | FI_AV_TABLE => {}
            other => {
                let reason =
                    format_args!("the address vector type is {other}; expected FI_AV_MAP or FI_AV_TABLE");
                return Err(reject_argument(reason));
            }
        }
        Ok(AvObject { addresses: Arc::default(), domain: domain.clone() })
    }

    pub(super) fn addresses(&self) -> &Arc<AddressVector> {
        &self.addresses
    }

    pub(super) fn domain(&self) -> &Arc<Domain> {
        &self.domain
    }
}

impl ObjectClass for AvObject {
    const FCLASS: usize = FI_CLASS_AV;
    type Header = fid_av;

    fn build_header(&self, fid: fid) -> fid_av {
        fid_av { fid, ops: table_pointer(&OPS) }
    }
}

pub(super) unsafe extern "C" fn open_av(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    output: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the call contract.
    let (domain, attr) = unsafe { (Object::<Domain>::state(domain), attr.as_mut()) };
    // SAFETY: the call contract.
    unsafe { Object::<AvObject>::create(output, context, || AvObject::open(domain, require(attr)?)) }
}

unsafe extern "C" fn insert(
    av: *mut fid_av,
    addresses: *const c_void,
    count: usize,
    indexes: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the call contract.
    let (av, addresses) = unsafe { (Object::<AvObject>::state(av), borrow_slice(addresses.cast(), count)) };
    return_count(|| {
        check_flags(flags, FI_MORE | FI_SYNC_ERR)?;
        let statuses = if flags & FI_SYNC_ERR != 0 { context.cast::<c_int>() } else { std::ptr::null_mut() };
        let mut inserted_count = 0;
        for (position, address) in addresses.iter().enumerate() {
            let index = av.addresses.insert(PortAddr::from_bytes(*address));
            inserted_count += usize::from(index.is_some());
            // SAFETY: `indexes` has `count` entries. With `FI_SYNC_ERR`, `context` is an array of `count` integers.
            unsafe {
                write_element(indexes, position, index.unwrap_or(FI_ADDR_NOTAVAIL));
                write_element(statuses, position, index.map_or(libc::EADDRNOTAVAIL, |_| 0));
            }
        }
        Ok(inserted_count)
    }) as c_int
}

unsafe extern "C" fn insertsvc(
    av: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    index: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the call contract.
    let (node, service) = unsafe { (borrow_string(node), borrow_string(service)) };
    // An unparsable name becomes the zero address, which `insert` reports as unavailable.
    let address = parse_address(node.as_deref(), service.as_deref()).unwrap_or_default().to_bytes();
    // SAFETY: the call contract.
    unsafe { insert(av, address.as_ptr().cast(), 1, index, flags, context) }
}

unsafe extern "C" fn remove(av: *mut fid_av, indexes: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
    // SAFETY: the call contract.
    let (av, indexes) = unsafe { (Object::<AvObject>::state(av), borrow_slice(indexes, count)) };
    return_int(|| {
        check_flags(flags, 0)?;
        indexes.iter().try_for_each(|index| require(av.addresses.remove(*index)).map(drop))
    })
}

unsafe extern "C" fn lookup(
    av: *mut fid_av,
    index: fi_addr_t,
    output: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the call contract. `len` holds the capacity of `output`.
    return_int(|| unsafe {
        let address = Object::<AvObject>::state(av).addresses.resolve(index)?.to_bytes();
        write_bytes(output, len.replace(address.len()), &address);
        Ok(())
    })
}

unsafe extern "C" fn straddr(
    _: *mut fid_av,
    address: *const c_void,
    output: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the call contract. `len` holds the capacity of `output`.
    unsafe {
        let text = format!("lanai://{}", PortAddr::from_bytes(*address.cast()));
        write_string(output, len.replace(text.len() + 1), &text);
    }
    output
}
