//! Copies to and from addresses that the program passes. As in the kernel, an invalid address gives `EFAULT`.

#![allow(unsafe_code)]

use std::io;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{Errno, Result, to_errno};

/// An address in the program, such as the argument of an ioctl.
#[derive(Clone, Copy)]
pub(crate) struct UserAddress(usize);

impl UserAddress {
    /// # Safety
    /// The program has passed `address` to a call or an instruction that may access the memory there.
    pub(crate) unsafe fn new(address: usize) -> UserAddress {
        UserAddress(address)
    }

    /// Returns the address as a number, for an ioctl whose argument is not a pointer.
    pub(crate) fn value(self) -> usize {
        self.0
    }

    pub(crate) fn add(self, offset: usize) -> UserAddress {
        UserAddress(self.0.wrapping_add(offset))
    }

    pub(crate) fn read<T: FromBytes + IntoBytes>(self) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read_bytes(value.as_mut_bytes())?;
        Ok(value)
    }

    pub(crate) fn read_bytes(self, bytes: &mut [u8]) -> Result<()> {
        let (local, remote) = self.to_vectors(bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the kernel writes only to `bytes`, and checks the other range.
        check_copy(unsafe { libc::process_vm_readv(libc::gettid(), &local, 1, &remote, 1, 0) }, bytes.len())
    }

    pub(crate) fn write(self, value: &(impl IntoBytes + Immutable + ?Sized)) -> Result<()> {
        let bytes = value.as_bytes();
        let (local, remote) = self.to_vectors(bytes.as_ptr().cast_mut(), bytes.len());
        // SAFETY: the kernel only reads `bytes`, and the program has asked for the write to the other range.
        check_copy(unsafe { libc::process_vm_writev(libc::gettid(), &local, 1, &remote, 1, 0) }, bytes.len())
    }

    fn to_vectors(self, local: *mut u8, len: usize) -> (libc::iovec, libc::iovec) {
        (
            libc::iovec { iov_base: local.cast(), iov_len: len },
            libc::iovec { iov_base: self.0 as _, iov_len: len },
        )
    }
}

fn check_copy(result: isize, expected_len: usize) -> Result<()> {
    match usize::try_from(result) {
        Ok(len) if len == expected_len => Ok(()),
        Ok(_) => Err(Errno::FAULT),
        Err(_) => Err(to_errno(io::Error::last_os_error())),
    }
}
