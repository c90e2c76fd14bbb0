//! The allocation and lifetime of libfabric objects, and the functions of `struct fi_ops`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::returns::{return_int, unsupported};
use crate::error::{Errno, Result};
use crate::sys::{fi_ops, fid};

/// The provider's state for one class of libfabric object.
pub(super) trait ObjectClass: Sized + Send + Sync + 'static {
    /// The `FI_CLASS_*` value. Each implementation has a different one.
    const FCLASS: usize;
    /// The C structure, such as `fid_cq`. Its first field is a `fid`.
    type Header;

    /// Builds the C structure, with the class's operation tables.
    fn build_header(&self, fid: fid) -> Self::Header;

    /// Prepares for `fi_close`. By default, fails with `FI_EBUSY` while another object refers to this one.
    fn close(this: &Arc<Self>) -> Result {
        if Arc::strong_count(this) == 1 { Ok(()) } else { Err(Errno(libc::EBUSY)) }
    }

    fn bind(&self, _other: AnyObject, _flags: u64) -> Result {
        Err(Errno::UNSUPPORTED)
    }

    /// # Safety
    /// `argument` is null, or points to the argument type of `command`.
    unsafe fn control(&self, _command: c_int, _argument: *mut c_void) -> Result {
        Err(Errno::UNSUPPORTED)
    }
}

/// The allocation to which the application holds a pointer, from [`create`](Self::create) until `fi_close`.
#[repr(C)]
pub(super) struct Object<T: ObjectClass> {
    header: T::Header,
    state: Arc<T>,
}

impl<T: ObjectClass> Object<T> {
    const OPS: &'static fi_ops = &fi_ops {
        size: size_of::<fi_ops>(),
        close: Some(close::<T>),
        bind: Some(bind::<T>),
        control: Some(control::<T>),
        ops_open: unsupported(),
        tostr: None,
        ops_set: None,
    };

    /// Runs an entry point that opens an object: calls `build_state`, and stores the object's address in `output`.
    ///
    /// # Safety
    /// `output` is null or writable.
    pub(super) unsafe fn create(
        output: *mut *mut T::Header,
        context: *mut c_void,
        build_state: impl FnOnce() -> Result<T>,
    ) -> c_int {
        return_int(|| {
            if output.is_null() {
                return Err(Errno::INVALID);
            }
            let state = Arc::new(build_state()?);
            let header =
                state.build_header(fid { fclass: T::FCLASS, context, ops: table_pointer(Self::OPS) });
            // SAFETY: guaranteed by the caller.
            unsafe { output.write(Box::into_raw(Box::new(Object { header, state })).cast()) };
            Ok(())
        })
    }

    /// Returns the state of the object that starts with `header`.
    ///
    /// # Safety
    /// `header` is an object from [`create`](Self::create) that stays open during `'a`.
    #[inline(always)]
    pub(super) unsafe fn state<'a>(header: *mut T::Header) -> &'a Arc<T> {
        // SAFETY: guaranteed by the caller. `header` is the first field of a `repr(C)` structure.
        unsafe { &(*header.cast::<Object<T>>()).state }
    }
}

/// Converts an operation table to the non-const pointer that libfabric declares. libfabric never writes to it.
pub(super) const fn table_pointer<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}

/// Null, or an open object of this provider whose class is not known yet.
#[derive(Clone, Copy)]
pub(super) struct AnyObject(*mut fid);

impl AnyObject {
    pub(super) fn downcast<T: ObjectClass>(self) -> Option<Arc<T>> {
        // SAFETY: the object is open, and `fclass` identifies the type with which it was created.
        unsafe { (self.0.as_ref()?.fclass == T::FCLASS).then(|| Object::<T>::state(self.0.cast()).clone()) }
    }
}

unsafe extern "C" fn close<T: ObjectClass>(fid: *mut fid) -> c_int {
    return_int(|| {
        // SAFETY: the call contract.
        T::close(unsafe { Object::state(fid.cast()) })?;
        // SAFETY: `create` boxed the object, and the application does not use it after closing it.
        drop(unsafe { Box::from_raw(fid.cast::<Object<T>>()) });
        Ok(())
    })
}

unsafe extern "C" fn bind<T: ObjectClass>(fid: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the call contract.
    return_int(|| unsafe { Object::<T>::state(fid.cast()) }.bind(AnyObject(other), flags))
}

unsafe extern "C" fn control<T: ObjectClass>(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the call contract.
    return_int(|| unsafe { Object::<T>::state(fid.cast()).control(command, argument) })
}
