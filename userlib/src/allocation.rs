//! Fallible heap allocation, for lengths that a peer or a caller chooses.

use zerocopy::FromZeros;

use crate::error::{Error, Result};

/// Allocates `element_count` zeroed elements. Pages that are never accessed use no physical memory.
pub(crate) fn allocate_zeroed<T: FromZeros + Clone>(element_count: usize) -> Result<Vec<T>> {
    // `vec!` aborts the process on failure, so a fallible reservation tests the size first.
    if Vec::<T>::new().try_reserve_exact(element_count).is_err() {
        return Err(Error::invalid("element count", element_count, "a count that fits in memory"));
    }
    Ok(vec![T::new_zeroed(); element_count])
}
