//! `fi_domain` and the domain's operation table.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::object::{AnyObject, Object, ObjectClass, table_pointer};
use super::returns::unsupported;
use super::{av, cq, ep, mr};
use crate::domain::{Domain, Fabric};
use crate::eq::EventQueue;
use crate::error::{Result, check_flags, require};
use crate::hints::Hints;
use crate::sys::*;

/// The address of this static identifies the provider's domains.
static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: Some(av::open_av),
    cq_open: Some(cq::open_cq),
    endpoint: Some(ep::open_endpoint),
    scalable_ep: unsupported(),
    cntr_open: unsupported(),
    poll_open: unsupported(),
    stx_ctx: unsupported(),
    srx_ctx: unsupported(),
    query_atomic: unsupported(),
    query_collective: unsupported(),
    endpoint2: unsupported(),
};

impl ObjectClass for Domain {
    const FCLASS: usize = FI_CLASS_DOMAIN;
    type Header = fid_domain;

    fn build_header(&self, fid: fid) -> fid_domain {
        fid_domain { fid, ops: table_pointer(&OPS), mr: table_pointer(&mr::OPS) }
    }

    /// Accepts an event queue. Registration is synchronous, so the domain never writes to it.
    fn bind(&self, other: AnyObject, flags: u64) -> Result {
        check_flags(flags, 0)?;
        require(other.downcast::<EventQueue>()).map(drop)
    }
}

pub(super) unsafe extern "C" fn open_domain(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    output: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the call contract.
    unsafe {
        let (api_version, fabric) = ((*fabric).api_version, Object::<Fabric>::state(fabric).clone());
        Object::<Domain>::create(output, context, || Domain::open(fabric, api_version, Hints::from_raw(info)))
    }
}

/// Returns the state of `domain`, unless it belongs to another provider.
///
/// # Safety
/// `domain` is a domain of any provider that stays open during `'a`.
pub(super) unsafe fn downcast_domain<'a>(domain: *mut fid_domain) -> Option<&'a Arc<Domain>> {
    // SAFETY: every domain has the field `ops`, and only an `Object<Domain>` has this value in it.
    unsafe { std::ptr::eq((*domain).ops, &OPS).then(|| Object::state(domain)) }
}
