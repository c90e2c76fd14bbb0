//! MSI and MSI-X as PCI specifies them, for every device model: enable bits, masks, the table and the pending
//! bits. Their locations come from the capabilities in the model's configuration space.

use std::cell::Cell;

use lanai_protocol::pci::{InterruptKind, msi, msix};

use super::config_space::ConfigSpace;

/// The table and the pending bit array.
struct MsixTable {
    control_offset: usize,
    table_location: msix::Location,
    pending_location: msix::Location,
    entries: Vec<u8>,
    pending_bits: Vec<Cell<u8>>,
}

impl MsixTable {
    fn new(config: &ConfigSpace, capability: usize) -> MsixTable {
        let vector_count = msix::vector_count(config.read_u16(capability + msix::CONTROL));
        let mut table = MsixTable {
            control_offset: capability + msix::CONTROL,
            table_location: config.read_u32(capability + msix::TABLE).into(),
            pending_location: config.read_u32(capability + msix::PENDING_BITS).into(),
            entries: vec![0; vector_count * msix::ENTRY_SIZE],
            pending_bits: vec![Cell::new(0); vector_count.next_multiple_of(64) / 8],
        };
        (0..vector_count).for_each(|vector| table.set_masked(vector, true));
        table
    }

    fn set_masked(&mut self, vector: usize, is_masked: bool) {
        if let Some(control) = self.entries.get_mut(msix::vector_control_offset(vector)) {
            *control = if is_masked { msix::VECTOR_MASKED } else { 0 };
        }
    }

    fn is_masked(&self, config: &ConfigSpace, vector: usize) -> bool {
        let control = self.entries.get(msix::vector_control_offset(vector));
        config.read_u16(self.control_offset) & msix::FUNCTION_MASK != 0
            || control.is_none_or(|control| control & msix::VECTOR_MASKED != 0)
    }
}

/// The message-signalled interrupts of one function.
pub(super) struct MsiState {
    msi_control_offset: Option<usize>,
    msix: Option<MsixTable>,
}

impl MsiState {
    /// Creates the power-on state for `config`: every MSI-X vector is masked, and none is pending.
    pub(super) fn new(config: &ConfigSpace) -> MsiState {
        MsiState {
            msi_control_offset: config.find_capability(msi::ID).map(|capability| capability + msi::CONTROL),
            msix: config.find_capability(msix::ID).map(|capability| MsixTable::new(config, capability)),
        }
    }

    /// Returns the offset of the control register for `kind`, and its enable bit.
    fn enable_bit(&self, kind: InterruptKind) -> Option<(usize, u16)> {
        match kind {
            InterruptKind::Intx => None,
            InterruptKind::Msi => Some((self.msi_control_offset?, msi::ENABLE)),
            InterruptKind::MsiX => Some((self.msix.as_ref()?.control_offset, msix::ENABLE)),
        }
    }

    fn is_enabled(&self, config: &ConfigSpace, kind: InterruptKind) -> bool {
        self.enable_bit(kind).is_none_or(|(offset, bit)| config.read_u16(offset) & bit != 0)
    }

    /// Sets or clears the enable bit of `kind` in `config`.
    pub(super) fn set_enabled(&self, config: &mut ConfigSpace, kind: InterruptKind, is_enabled: bool) {
        if let Some((offset, bit)) = self.enable_bit(kind) {
            let control = config.read_u16(offset) & !bit | if is_enabled { bit } else { 0 };
            config.set(offset, &control.to_le_bytes());
        }
    }

    /// Sets or clears the mask bit of the MSI-X `vector`.
    pub(super) fn set_masked(&mut self, vector: usize, is_masked: bool) {
        self.msix.iter_mut().for_each(|table| table.set_masked(vector, is_masked));
    }

    /// Returns whether the message for `vector` is sent now. A masked MSI-X vector becomes pending instead.
    pub(super) fn request_message(&self, config: &ConfigSpace, kind: InterruptKind, vector: usize) -> bool {
        if !self.is_enabled(config, kind) {
            return false;
        }
        match &self.msix {
            Some(table) if kind == InterruptKind::MsiX && table.is_masked(config, vector) => {
                if let Some(bits) = table.pending_bits.get(vector / 8) {
                    bits.update(|bits| bits | 1 << (vector % 8));
                }
                false
            }
            // A message is a memory write.
            _ => config.is_bus_master(),
        }
    }

    /// Returns the MSI-X vectors whose pending bits are set.
    pub(super) fn pending_vectors(&self) -> impl Iterator<Item = usize> {
        let bits = self.msix.as_ref().map_or(&[][..], |table| &table.pending_bits);
        (0..8 * bits.len()).filter(|vector| bits[vector / 8].get() >> (vector % 8) & 1 != 0)
    }

    /// Clears and returns the pending vectors whose messages can now be sent.
    pub(super) fn take_unmasked_vectors(&self, config: &ConfigSpace) -> Vec<usize> {
        let can_send = self.is_enabled(config, InterruptKind::MsiX) && config.is_bus_master();
        let Some(table) = self.msix.as_ref().filter(|_| can_send) else { return Vec::new() };
        let take_pending = |vector: &usize| {
            let (bits, bit) = (&table.pending_bits[vector / 8], 1 << (vector % 8));
            let is_ready = bits.get() & bit != 0 && !table.is_masked(config, *vector);
            if is_ready {
                bits.set(bits.get() & !bit);
            }
            is_ready
        };
        (0..table.entries.len() / msix::ENTRY_SIZE).filter(take_pending).collect()
    }

    /// Reads at `offset` in `bar`. Returns `false` unless the access starts in the table or the pending bit array.
    pub(super) fn read(&self, bar: u8, offset: usize, data: &mut [u8]) -> bool {
        let Some(table) = &self.msix else { return false };
        if let Some(start) = table.table_location.index_of(bar, offset, table.entries.len()) {
            let mut bytes = table.entries[start..].iter().copied();
            data.fill_with(|| bytes.next().unwrap_or(0));
        } else if let Some(start) = table.pending_location.index_of(bar, offset, table.pending_bits.len()) {
            let mut bytes = table.pending_bits[start..].iter().map(Cell::get);
            data.fill_with(|| bytes.next().unwrap_or(0));
        } else {
            return false;
        }
        true
    }

    /// Writes at `offset` in `bar`, with the same result as [`MsiState::read`]. The pending bits are read-only.
    pub(super) fn write(&mut self, bar: u8, offset: usize, data: &[u8]) -> bool {
        let Some(table) = &mut self.msix else { return false };
        let Some(start) = table.table_location.index_of(bar, offset, table.entries.len()) else {
            return table.pending_location.index_of(bar, offset, table.pending_bits.len()).is_some();
        };
        table.entries[start..].iter_mut().zip(data).for_each(|(old, new)| *old = *new);
        true
    }
}
