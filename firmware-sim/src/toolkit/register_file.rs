//! The storage and access rules of one BAR's registers, from their table.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use lanai_hal::{BarLayout, MappedRegion, Span};

use crate::device::{DeviceContext, DeviceParams, Register, RegisterKind, RegisterRef};
use crate::stats::Counter;
use crate::trace::TraceCategory;

/// The limit of warnings for one function, so that a driver cannot flood the log.
const MAX_WARNINGS: usize = 256;

/// A driver's write to one register, which [`RegisterFile::write`] has applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegisterWrite {
    /// The register.
    pub register: RegisterRef,
    /// The stored value before the write.
    pub old: u64,
    /// The written value, before any mask. Bytes that the write did not cover are those of `old` in a read-write
    /// register, and otherwise 0.
    pub value: u64,
}

/// The registers of one BAR.
///
/// The driver maps the *plain* pages and accesses them without a trap, so no access rule applies there and the model
/// polls them. All values are in memory that the driver could change, and are untrusted.
///
/// An access to an undeclared offset or a [`RegisterKind::Unmodelled`] register acts on plain storage. It is counted as
/// `unmodelled-accesses`, traced, and logged once.
pub struct RegisterFile {
    table: &'static [Register],
    bar: u8,
    memory: MappedRegion,
    plain_pages: &'static [Range<usize>],
    logged_offsets: RefCell<BTreeSet<usize>>,
}

impl RegisterFile {
    /// Creates BAR `bar` of `size` bytes with the rows of `table` that are in it, at their reset values.
    /// `plain_pages` lists ranges of offsets, which must be whole pages.
    ///
    /// # Errors
    ///
    /// Fails if the memory cannot be allocated.
    ///
    /// # Panics
    ///
    /// Panics if a register is outside the BAR.
    pub fn new(
        params: DeviceParams,
        table: &'static [Register],
        bar: u8,
        size: usize,
        plain_pages: &'static [Range<usize>],
    ) -> lanai_hal::Result<RegisterFile> {
        let memory = params.allocate_bar_memory(size)?;
        let file = RegisterFile { table, bar, memory, plain_pages, logged_offsets: RefCell::default() };
        file.store_reset_values();
        Ok(file)
    }

    /// Returns the layout of BAR `index`, which is empty unless it is this BAR.
    pub fn layout(&self, index: u8) -> BarLayout {
        if index != self.bar {
            return BarLayout::default();
        }
        let map_range =
            |range: &Range<usize>| Some((range.start, self.memory.get(range.start, range.len())?));
        BarLayout { size: self.memory.len(), mapped: self.plain_pages.iter().filter_map(map_range).collect() }
    }

    /// Restores the reset values.
    pub fn reset(&self) {
        self.span().fill(0);
        self.store_reset_values();
    }

    fn store_reset_values(&self) {
        let rows = self.table.iter().filter(|row| row.bar == self.bar && row.reset_value != 0);
        rows.flat_map(Register::elements)
            .for_each(|element| self.store(element, element.register.reset_value));
    }

    /// Returns the storage of the whole BAR, for registers that are not 32 bits wide.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        self.memory.span()
    }

    /// Returns the storage of the 32-bit register at `offset`.
    ///
    /// # Panics
    ///
    /// Panics if `offset` is unaligned or outside the BAR, as do `get`, `set` and `update`.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU32 {
        self.span().atomic(offset)
    }

    /// Returns the 32-bit register at `offset`, and makes the driver's earlier stores visible.
    #[inline]
    pub fn get(&self, offset: usize) -> u32 {
        u32::from_le(self.word(offset).load(Ordering::Acquire))
    }

    /// Sets the 32-bit register at `offset` after all earlier stores, ignoring its access rules.
    #[inline]
    pub fn set(&self, offset: usize, value: u32) {
        self.word(offset).store(value.to_le(), Ordering::Release);
    }

    /// Replaces the 32-bit register at `offset` with the result of `change`, not atomically.
    #[inline]
    pub fn update(&self, offset: usize, change: impl FnOnce(u32) -> u32) {
        self.set(offset, change(self.get(offset)));
    }

    fn load(&self, element: RegisterRef) -> u64 {
        let mut bytes = [0; 8];
        self.span().read_bytes(element.offset, &mut bytes[..element.register.width]);
        u64::from_le_bytes(bytes)
    }

    fn store(&self, element: RegisterRef, value: u64) {
        self.span().store_ascending(element.offset, &value.to_le_bytes()[..element.register.width]);
    }

    /// Splits `len` bytes at `offset` into registers and undeclared parts of at most one aligned word.
    fn split(&self, offset: usize, len: usize) -> impl Iterator<Item = (Option<RegisterRef>, Range<usize>)> {
        let (mut start, end) = (offset, offset + len);
        let find = |offset| RegisterRef::find(self.table, self.bar, offset);
        std::iter::from_fn(move || {
            let element = (start < end).then(|| find(start))?;
            let part_end = match element {
                Some(element) => element.offset + element.register.width,
                None => (start + 1..).find(|next| next % 4 == 0 || find(*next).is_some())?,
            };
            let part = start..part_end.min(end);
            start = part.end;
            Some((element, part))
        })
    }

    /// Returns the registers that `len` bytes at `offset` overlap. A model uses this to compute values before a
    /// [`read`](Self::read).
    pub fn list_accessed(&self, offset: usize, len: usize) -> Vec<RegisterRef> {
        self.split(offset, len).filter_map(|(element, _)| element).collect()
    }

    /// Performs a trapped read. A tool's read clears nothing.
    ///
    /// # Panics
    ///
    /// Panics if the range is outside the BAR.
    pub fn read(&self, context: &DeviceContext, offset: usize, data: &mut [u8]) {
        self.span().read_bytes(offset, data);
        if context.is_peeking() {
            return;
        }
        for (element, part) in self.split(offset, data.len()) {
            match element.map(|element| element.register.kind) {
                None | Some(RegisterKind::Unmodelled) => {
                    self.log_unmodelled(context, "read of", element, part.start)
                }
                Some(RegisterKind::ClearOnRead) => self.span().at(part.start, part.len()).fill(0),
                Some(_) => {}
            }
        }
    }

    /// Performs a trapped write, and returns the part for each declared register, on which the model then acts.
    ///
    /// # Panics
    ///
    /// Panics if the range is outside the BAR.
    pub fn write(&self, context: &DeviceContext, offset: usize, data: &[u8]) -> Vec<RegisterWrite> {
        let mut writes = Vec::new();
        for (element, part) in self.split(offset, data.len()) {
            let bytes = &data[part.start - offset..part.end - offset];
            let Some(register) = element.filter(|element| element.register.kind != RegisterKind::Unmodelled)
            else {
                self.log_unmodelled(context, "write to", element, part.start);
                self.span().store_ascending(part.start, bytes);
                continue;
            };
            let (old, Register { kind, write_mask, .. }) = (self.load(register), *register.register);
            let mut value = if kind == RegisterKind::ReadWrite { old } else { 0 }.to_le_bytes();
            value[part.start - register.offset..][..bytes.len()].copy_from_slice(bytes);
            let value = u64::from_le_bytes(value);
            match kind {
                RegisterKind::ReadWrite => self.store(register, old & !write_mask | value & write_mask),
                RegisterKind::WriteOneToClear => self.store(register, old & !(value & write_mask)),
                _ => {}
            }
            writes.push(RegisterWrite { register, old, value });
        }
        writes
    }

    /// Logs the unmodelled registers and undeclared words in the plain pages that differ from their reset values.
    /// This reads every plain page, so call it at a rare event, such as the start of a queue.
    pub fn log_unmodelled_plain_writes(&self, context: &DeviceContext) {
        let offsets = self.plain_pages.iter().flat_map(|range| range.clone().step_by(4));
        for offset in offsets.filter(|offset| self.get(*offset) != 0) {
            let element = RegisterRef::find(self.table, self.bar, offset);
            let is_changed = |element: RegisterRef| {
                element.register.kind == RegisterKind::Unmodelled
                    && self.load(element) != element.register.reset_value
            };
            if element.is_none_or(is_changed) && !self.logged_offsets.borrow().contains(&offset) {
                self.log_unmodelled(context, "write to", element, offset);
            }
        }
    }

    #[cold]
    fn log_unmodelled(
        &self,
        context: &DeviceContext,
        operation: &str,
        element: Option<RegisterRef>,
        offset: usize,
    ) {
        let name = element.map_or_else(|| "the register".into(), |element| element.to_string());
        let message = format!("{operation} {name} at BAR{}+{offset:#x}, which is not modelled", self.bar);
        context.stats().add(Counter::UnmodelledAccesses, 1);
        context.tracer().trace(TraceCategory::Register, &message);
        let mut logged_offsets = self.logged_offsets.borrow_mut();
        if logged_offsets.len() < MAX_WARNINGS && logged_offsets.insert(offset) {
            log::warn!("{}: {message}", context.id());
        }
    }
}
