//! The implementations of [`Device`](lanai_hal::Device).

pub mod vfio;
pub mod vfio_user;

use crate::{BusAddr, Error, Result};

/// Checks that `len` bytes at `address` are one whole DMA mapping. `mapped_len` is the length of the mapping that
/// starts there.
fn check_unmap_range(address: BusAddr, len: usize, mapped_len: Option<usize>) -> Result<()> {
    if mapped_len != Some(len) {
        let range = format_args!("{len} bytes at {address}");
        return Err(Error::invalid_argument("the range to unmap", range, "exactly one DMA mapping"));
    }
    Ok(())
}
