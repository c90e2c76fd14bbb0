//! Single-threaded shared memory for unit tests. A bus address is an index into it.

use std::cell::Cell;

use lanai_protocol::BusAddr;

use crate::memory::{AddressSpace, SharedSlice};

pub(crate) type TestSlice<'a> = &'a [Cell<u8>];

pub(crate) fn allocate_memory(len: usize) -> Vec<Cell<u8>> {
    vec![Cell::new(0); len]
}

pub(crate) fn read_bytes(slice: TestSlice<'_>) -> Vec<u8> {
    slice.iter().map(Cell::get).collect()
}

impl SharedSlice for TestSlice<'_> {
    fn size(self) -> usize {
        self.len()
    }

    fn subslice(self, offset: usize, len: usize) -> Self {
        &self[offset..offset + len]
    }

    fn copy_out(self, offset: usize, destination: &mut [u8]) {
        let source = self.subslice(offset, destination.len());
        source.iter().zip(destination).for_each(|(cell, byte)| *byte = cell.get());
    }

    fn copy_in(self, offset: usize, bytes: &[u8]) {
        self.subslice(offset, bytes.len()).iter().zip(bytes).for_each(|(cell, byte)| cell.set(*byte));
    }

    fn copy_from_shared(self, source: Self) {
        self.copy_in(0, &read_bytes(source));
    }

    fn load_acquire(self, offset: usize) -> u32 {
        self.read_value(offset)
    }

    fn store_release(self, offset: usize, word: u32) {
        self.copy_in(offset, &word.to_ne_bytes());
    }
}

impl AddressSpace for TestSlice<'_> {
    type Slice = Self;

    fn readable_slice(self, address: BusAddr, len: usize) -> Option<Self> {
        self.get(address.0 as usize..)?.get(..len)
    }

    fn writable_slice(self, address: BusAddr, len: usize) -> Option<Self> {
        self.readable_slice(address, len)
    }
}
