//! Access to C strings, arrays and output buffers.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};

/// The address of an application's context pointer, which the provider only compares and returns.
pub(crate) type Context = usize;

/// # Safety
/// Unless `len` is 0, `start` points to `len` values that are not modified during `'a`.
#[inline]
pub(crate) unsafe fn borrow_slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: guaranteed by the caller.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

/// Returns `None` for a null pointer.
///
/// # Safety
/// `string` is null, or a NUL-terminated string that is not modified during `'a`.
pub(crate) unsafe fn borrow_string<'a>(string: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: guaranteed by the caller.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_string_lossy())
}

/// Writes `value` to `array[index]`, unless `array` is null.
///
/// # Safety
/// `array` is null, or writable at `index`.
#[inline]
pub(crate) unsafe fn write_element<T>(array: *mut T, index: usize, value: T) {
    if !array.is_null() {
        // SAFETY: guaranteed by the caller.
        unsafe { array.add(index).write(value) }
    }
}

/// Copies up to `capacity` bytes of `bytes` to `output`, unless `output` is null.
///
/// # Safety
/// `output` is null, or writable for `capacity` bytes.
pub(crate) unsafe fn write_bytes(output: *mut c_void, capacity: usize, bytes: &[u8]) {
    if !output.is_null() {
        // SAFETY: guaranteed by the caller.
        unsafe { output.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len().min(capacity)) }
    }
}

/// Copies `text` to `output` as a NUL-terminated string, truncated to `capacity` bytes.
///
/// # Safety
/// As for [`write_bytes`].
pub(crate) unsafe fn write_string(output: *mut c_char, capacity: usize, text: &str) {
    let prefix = &text.as_bytes()[..text.len().min(capacity.saturating_sub(1))];
    // SAFETY: guaranteed by the caller.
    unsafe { write_bytes(output.cast(), capacity, &[prefix, &[0]].concat()) }
}
