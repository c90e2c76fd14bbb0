//! The `fi_cq_*` functions.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::offset_of;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Arc, LazyLock};

use lanai_userlib::Cause;

use super::object::{Object, ObjectClass, table_pointer};
use super::returns::{return_count, return_int};
use crate::cq::CompletionQueue;
use crate::domain::Domain;
use crate::entries::Entry;
use crate::error::{Errno, Result, check_flags, log_failure, reject_argument, require};
use crate::ffi::{write_element, write_string};
use crate::limits::API_VERSION_1_5;
use crate::sys::*;

static OPS: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read: Some(read),
    readfrom: Some(readfrom),
    readerr: Some(readerr),
    sread: Some(sread),
    sreadfrom: Some(sreadfrom),
    signal: Some(signal),
    strerror: Some(strerror),
};

pub(super) struct CqObject {
    queue: CompletionQueue,
    /// The size in bytes of an entry. Each format is a prefix of `fi_cq_tagged_entry`.
    entry_size: usize,
    can_block: bool,
}

impl CqObject {
    fn open(domain: &Arc<Domain>, attr: &mut fi_cq_attr) -> Result<CqObject> {
        check_flags(attr.flags, FI_AFFINITY)?;
        if attr.format == FI_CQ_FORMAT_UNSPEC {
            attr.format = FI_CQ_FORMAT_CONTEXT;
        }
        let entry_size = match attr.format {
            FI_CQ_FORMAT_CONTEXT => offset_of!(fi_cq_tagged_entry, flags),
            FI_CQ_FORMAT_MSG => offset_of!(fi_cq_tagged_entry, buf),
            FI_CQ_FORMAT_DATA => offset_of!(fi_cq_tagged_entry, tag),
            FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
            other => return Err(reject_argument(format_args!("{other} is not an fi_cq_format"))),
        };
        let can_block = parse_wait_object(attr.wait_obj)?;
        Ok(CqObject { queue: CompletionQueue::new(domain.clone()), entry_size, can_block })
    }

    pub(super) fn queue(&self) -> &CompletionQueue {
        &self.queue
    }

    /// # Safety
    /// `entries`, and `sources` unless it is null, are writable for `max_count` entries.
    #[inline]
    unsafe fn read_into(
        &self,
        entries: *mut c_void,
        max_count: usize,
        sources: *mut fi_addr_t,
    ) -> Result<usize> {
        self.queue.read_entries(max_count, |index, entry| {
            let tagged_entry = export_entry(&entry);
            // SAFETY: guaranteed by the caller. `entry_size` does not exceed the size of `tagged_entry`.
            unsafe {
                // A copy of constant size needs no call of `memcpy`.
                if self.entry_size == size_of::<fi_cq_tagged_entry>() {
                    entries.cast::<fi_cq_tagged_entry>().add(index).write(tagged_entry);
                } else {
                    let output = entries.cast::<u8>().add(index * self.entry_size);
                    output.copy_from_nonoverlapping((&raw const tagged_entry).cast(), self.entry_size);
                }
                write_element(sources, index, entry.source);
            }
        })
    }
}

impl ObjectClass for CqObject {
    const FCLASS: usize = FI_CLASS_CQ;
    type Header = fid_cq;

    fn build_header(&self, fid: fid) -> fid_cq {
        fid_cq { fid, ops: table_pointer(&OPS) }
    }
}

/// Validates a wait object, and returns whether a queue with it allows blocking reads.
pub(super) fn parse_wait_object(wait_object: fi_wait_obj) -> Result<bool> {
    match wait_object {
        FI_WAIT_NONE => Ok(false),
        FI_WAIT_UNSPEC | FI_WAIT_YIELD => Ok(true),
        other => {
            let reason =
                format_args!("wait_obj is {other}; expected FI_WAIT_NONE, FI_WAIT_UNSPEC or FI_WAIT_YIELD");
            Err(log_failure(libc::ENOSYS, reason))
        }
    }
}

#[inline(always)]
fn export_entry(entry: &Entry) -> fi_cq_tagged_entry {
    let Entry { context, flags, len, data, tag, .. } = *entry;
    fi_cq_tagged_entry {
        op_context: with_exposed_provenance_mut(context),
        flags,
        len,
        buf: null_mut(),
        data,
        tag,
    }
}

pub(super) unsafe extern "C" fn open_cq(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    output: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the call contract.
    let (domain, attr) = unsafe { (Object::<Domain>::state(domain), attr.as_mut()) };
    // SAFETY: the call contract.
    unsafe { Object::<CqObject>::create(output, context, || CqObject::open(domain, require(attr)?)) }
}

unsafe extern "C" fn read(cq: *mut fid_cq, entries: *mut c_void, max_count: usize) -> isize {
    // SAFETY: the call contract.
    unsafe { readfrom(cq, entries, max_count, null_mut()) }
}

unsafe extern "C" fn readfrom(
    cq: *mut fid_cq,
    entries: *mut c_void,
    max_count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: the call contract.
    return_count(|| unsafe { Object::<CqObject>::state(cq).read_into(entries, max_count, sources) })
}

unsafe extern "C" fn sread(
    cq: *mut fid_cq,
    entries: *mut c_void,
    max_count: usize,
    condition: *const c_void,
    timeout_ms: c_int,
) -> isize {
    // SAFETY: the call contract.
    unsafe { sreadfrom(cq, entries, max_count, null_mut(), condition, timeout_ms) }
}

unsafe extern "C" fn sreadfrom(
    cq: *mut fid_cq,
    entries: *mut c_void,
    max_count: usize,
    sources: *mut fi_addr_t,
    _condition: *const c_void,
    timeout_ms: c_int,
) -> isize {
    // SAFETY: the call contract.
    let cq = unsafe { Object::<CqObject>::state(cq) };
    return_count(|| {
        if !cq.can_block {
            return Err(log_failure(libc::ENOSYS, "a completion queue with FI_WAIT_NONE cannot block"));
        }
        // SAFETY: the call contract.
        cq.queue.read_blocking(timeout_ms, || unsafe { cq.read_into(entries, max_count, sources) })
    })
}

unsafe extern "C" fn signal(cq: *mut fid_cq) -> c_int {
    return_int(|| {
        // SAFETY: the call contract.
        unsafe { Object::<CqObject>::state(cq) }.queue.signal_readers();
        Ok(())
    })
}

unsafe extern "C" fn readerr(cq: *mut fid_cq, output: *mut fi_cq_err_entry, _flags: u64) -> isize {
    // SAFETY: the call contract.
    let queue = &unsafe { Object::<CqObject>::state(cq) }.queue;
    return_count(|| {
        let (entry, details) = queue.read_error().ok_or(Errno::AGAIN)?;
        // SAFETY: the call contract. An error entry starts with the fields of a tagged entry. Before API version 1.5
        // it ended with `err_data`.
        unsafe {
            output.cast::<fi_cq_tagged_entry>().write(export_entry(&entry));
            (*output).olen = details.overflow_len;
            (*output).err = details.errno.0;
            (*output).prov_errno = details.cause.map_or(0, |cause| cause as c_int);
            let has_data_buffer = queue.domain().api_version() >= API_VERSION_1_5
                && std::mem::take(&mut (*output).err_data_size) != 0;
            if !has_data_buffer {
                (*output).err_data = null_mut();
            }
        }
        Ok(1)
    })
}

/// Implements `fi_cq_strerror` and `fi_eq_strerror`. `prov_errno` is the value of a [`Cause`].
pub(super) unsafe extern "C" fn strerror<Queue>(
    _: *mut Queue,
    prov_errno: c_int,
    _err_data: *const c_void,
    output: *mut c_char,
    capacity: usize,
) -> *const c_char {
    static MESSAGES: LazyLock<Vec<CString>> = LazyLock::new(|| {
        let describe =
            |number| Cause::from_repr(number).map_or("no further detail".into(), |cause| cause.to_string());
        (0..=u8::MAX).map(|number| CString::new(describe(number.into())).unwrap_or_default()).collect()
    });
    let message = MESSAGES.get(prov_errno as usize).unwrap_or(&MESSAGES[0]);
    // SAFETY: the call contract.
    unsafe { write_string(output, capacity, &message.to_string_lossy()) };
    message.as_ptr()
}
