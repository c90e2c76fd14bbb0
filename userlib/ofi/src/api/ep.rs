//! Opening, binding, enabling and closing endpoints.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, OnceLock};

use lanai_hal::lock_mutex;

use super::av::AvObject;
use super::cq::CqObject;
use super::object::{AnyObject, Object, ObjectClass, table_pointer};
use super::returns::{fail_with, return_int, return_ssize, unsupported};
use super::transfer::{EndpointHeader, get_endpoint};
use super::{msg, rma, tagged};
use crate::domain::Domain;
use crate::endpoint::{Direction, Endpoint};
use crate::eq::EventQueue;
use crate::error::{Errno, Result, check_flags, reject_argument, require};
use crate::ffi::write_bytes;
use crate::hints::Hints;
use crate::sys::*;

static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(cancel),
    getopt: fail_with::<{ libc::ENOPROTOOPT }, _>(),
    setopt: fail_with::<{ libc::ENOPROTOOPT }, _>(),
    tx_ctx: unsupported(),
    rx_ctx: unsupported(),
    rx_size_left: unsupported(),
    tx_size_left: unsupported(),
};

static CM_OPS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: unsupported(),
    getname: Some(getname),
    getpeer: unsupported(),
    connect: unsupported(),
    listen: unsupported(),
    accept: unsupported(),
    reject: unsupported(),
    shutdown: unsupported(),
    join: unsupported(),
};

/// A table of stubs for `fi_ops_atomic` and `fi_ops_collective`, and larger than both. libfabric's inline functions
/// call their entries without checking `size`. An entry ignores all arguments after the first, which the C calling
/// conventions of x86-64 and AArch64 allow.
#[repr(C)]
struct UnsupportedOps {
    size: usize,
    functions: [Option<unsafe extern "C" fn(*mut fid_ep) -> isize>; 16],
}

static UNSUPPORTED_OPS: UnsupportedOps =
    UnsupportedOps { size: size_of::<UnsupportedOps>(), functions: [unsupported(); _] };

/// An endpoint with the objects that are bound to it, which cannot be closed before it.
struct EndpointObject {
    endpoint: Arc<Endpoint>,
    av: OnceLock<Arc<AvObject>>,
    cqs: Mutex<Vec<Arc<CqObject>>>,
    domain: Arc<Domain>,
}

impl EndpointObject {
    fn require_same_domain(&self, domain: &Arc<Domain>) -> Result {
        if Arc::ptr_eq(domain, &self.domain) { Ok(()) } else { Err(Errno(FI_EDOMAIN)) }
    }

    fn bind_av(&self, av: Arc<AvObject>) -> Result {
        self.require_same_domain(av.domain())?;
        self.endpoint.bindings().bind_av(av.addresses().clone())?;
        self.av.get_or_init(|| av);
        Ok(())
    }

    fn bind_cq(&self, cq: &Arc<CqObject>, flags: u64) -> Result {
        self.require_same_domain(cq.queue().domain())?;
        check_flags(flags, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION)?;
        let is_selective = flags & FI_SELECTIVE_COMPLETION != 0;
        for (direction, flag) in [(Direction::Transmit, FI_SEND), (Direction::Receive, FI_RECV)] {
            if flags & flag != 0 {
                self.endpoint.bindings().bind_queue(direction, cq.queue().entries().clone(), is_selective)?;
                lock_mutex(&self.cqs).push(cq.clone());
            }
        }
        Ok(())
    }

    fn enable(&self) -> Result {
        self.endpoint.enable()?;
        for cq in &*lock_mutex(&self.cqs) {
            cq.queue().attach_endpoint(&self.endpoint);
        }
        Ok(())
    }

    /// Executes `FI_GETOPSFLAG` or `FI_SETOPSFLAG` for the direction in `flags`.
    fn access_default_flags(&self, command: c_int, flags: &mut u64) -> Result {
        let direction = match *flags & (FI_SEND | FI_RECV) {
            FI_SEND => Direction::Transmit,
            FI_RECV => Direction::Receive,
            _ => return Err(reject_argument("the flags must have exactly one of FI_TRANSMIT and FI_RECV")),
        };
        if command == FI_SETOPSFLAG {
            return self.endpoint.bindings().set_default_flags(direction, *flags & !(FI_SEND | FI_RECV));
        }
        *flags = self.endpoint.bindings().default_flags(direction);
        Ok(())
    }
}

impl ObjectClass for EndpointObject {
    const FCLASS: usize = FI_CLASS_EP;
    type Header = EndpointHeader;

    fn build_header(&self, fid: fid) -> EndpointHeader {
        let ep = fid_ep {
            fid,
            ops: table_pointer(&OPS),
            cm: table_pointer(&CM_OPS),
            msg: table_pointer(&msg::OPS),
            rma: table_pointer(&rma::OPS),
            tagged: table_pointer(&tagged::OPS),
            atomic: table_pointer(&UNSUPPORTED_OPS).cast(),
            collective: table_pointer(&UNSUPPORTED_OPS).cast(),
        };
        EndpointHeader::new(ep, self.endpoint.clone())
    }

    fn close(this: &Arc<Self>) -> Result {
        for cq in &*lock_mutex(&this.cqs) {
            cq.queue().detach_endpoint(&this.endpoint);
        }
        if !this.domain.is_inherited() {
            this.endpoint.close();
        }
        Ok(())
    }

    fn bind(&self, other: AnyObject, flags: u64) -> Result {
        if self.endpoint.bindings().is_enabled() {
            Err(Errno(FI_EOPBADSTATE))
        } else if let Some(cq) = other.downcast() {
            self.bind_cq(&cq, flags)
        } else if let Some(av) = other.downcast() {
            self.bind_av(av)
        } else {
            require(other.downcast::<EventQueue>()).map(drop)
        }
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        match command {
            FI_ENABLE => self.enable(),
            FI_GETOPSFLAG | FI_SETOPSFLAG => {
                // SAFETY: the argument of these commands is a `uint64_t`.
                self.access_default_flags(command, require(unsafe { argument.cast::<u64>().as_mut() })?)
            }
            _ => Err(Errno::UNSUPPORTED),
        }
    }
}

pub(super) unsafe extern "C" fn open_endpoint(
    domain: *mut fid_domain,
    info: *mut fi_info,
    output: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the call contract.
    let (domain, hints) = unsafe { (Object::<Domain>::state(domain), Hints::from_raw(info)) };
    let open = || {
        require(hints.info())?;
        let endpoint = Arc::new(Endpoint::open(domain, hints, context.expose_provenance())?);
        Ok(EndpointObject { endpoint, av: OnceLock::new(), cqs: Mutex::default(), domain: domain.clone() })
    };
    // SAFETY: the call contract.
    unsafe { Object::<EndpointObject>::create(output.cast(), context, open) }
}

unsafe extern "C" fn getname(ep: fid_t, output: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the call contract. `len` holds the capacity of `output`.
    return_int(|| unsafe {
        let name = get_endpoint(ep.cast()).port().address().to_bytes();
        let capacity = len.replace(name.len());
        write_bytes(output, capacity, &name);
        if capacity < name.len() { Err(Errno(FI_ETOOSMALL)) } else { Ok(()) }
    })
}

unsafe extern "C" fn cancel(ep: fid_t, context: *mut c_void) -> isize {
    return_ssize(|| {
        // SAFETY: the call contract.
        unsafe { get_endpoint(ep.cast()) }.cancel_receive(context.addr());
        Ok(())
    })
}
