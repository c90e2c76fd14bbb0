//! Allocation of port numbers.

use std::collections::BTreeSet;

use super::address::PortAddr;

/// The lowest number that the library allocates.
const FIRST_DYNAMIC_NUMBER: u16 = 0x400;

/// Allocates the lowest free dynamic number in amortized logarithmic time.
pub(super) struct NumberAllocator {
    /// Every free dynamic number below this value is in `released`.
    next_number: u16,
    released: BTreeSet<u16>,
}

impl Default for NumberAllocator {
    fn default() -> NumberAllocator {
        NumberAllocator { next_number: FIRST_DYNAMIC_NUMBER, released: BTreeSet::new() }
    }
}

impl NumberAllocator {
    /// Returns the lowest free dynamic number. `is_open` identifies the numbers that the application has chosen itself.
    pub(super) fn allocate(&mut self, mut is_open: impl FnMut(u16) -> bool) -> Option<u16> {
        loop {
            let number = match self.released.pop_first() {
                Some(number) => number,
                None if self.next_number == PortAddr::OFFLOAD_PORT => return None,
                None => {
                    self.next_number += 1;
                    self.next_number - 1
                }
            };
            if !is_open(number) {
                return Some(number);
            }
        }
    }

    /// Records that port `number` has closed, also if the application chose that number.
    pub(super) fn release(&mut self, number: u16) {
        if (FIRST_DYNAMIC_NUMBER..self.next_number).contains(&number) {
            self.released.insert(number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allocation_returns_lowest_free_number_and_tests_each_number_once() {
        let (mut allocator, mut lookup_count) = (NumberAllocator::default(), 0);
        let allocated = std::iter::from_fn(|| {
            allocator.allocate(|number| {
                lookup_count += 1;
                number % 7 == 0
            })
        });
        let dynamic_numbers = FIRST_DYNAMIC_NUMBER..PortAddr::OFFLOAD_PORT;
        assert!(allocated.eq(dynamic_numbers.clone().filter(|number| number % 7 != 0)));
        assert_eq!(lookup_count, dynamic_numbers.len());
        [1, 7000, 2000, 3000].into_iter().for_each(|number| allocator.release(number));
        assert_eq!(
            [(); 3].map(|()| allocator.allocate(|number| number == 3000)),
            [Some(2000), Some(7000), None]
        );
    }
}
