//! Adapts the emulator's register tables to physical NICs.

use lanai_driver::pci::{ConfigSpace, find_virtio_capability};
use lanai_firmware::device::{RegisterInfo, RegisterKind};
use lanai_firmware::models::find_registers;
use lanai_protocol::myri10g;
use lanai_protocol::pci::PciId;
use lanai_protocol::virtio::pci::{self as virtio, Structure};

/// The structure on each page of the emulated virtio device's BAR. The doorbells have no fixed offsets, so they are
/// omitted.
const VIRTIO_PAGES: [Structure; 3] = [Structure::Common, Structure::Isr, Structure::Device];
const VIRTIO_PAGE_SIZE: usize = 0x1000;
/// Writable registers of the Intel NICs for which a read clears interrupt causes or takes a semaphore.
const READ_SENSITIVE_NAMES: [&str; 3] = ["ICR", "EICR", "SWSM"];

/// Returns whether reading `register` can change the state of a physical NIC.
pub(super) fn has_read_effect(register: &RegisterInfo) -> bool {
    matches!(register.kind, RegisterKind::ClearOnRead | RegisterKind::Unmodelled)
        || READ_SENSITIVE_NAMES.contains(&register.name.as_str())
}

/// Returns the named registers of the function with `id` and `config`.
pub(super) fn list_physical_registers(id: PciId, config: &ConfigSpace) -> Vec<RegisterInfo> {
    match id {
        virtio::ID | virtio::TRANSITIONAL_ID => {
            let registers = RegisterInfo::list(find_registers(virtio::ID)).into_iter();
            registers.filter_map(|register| relocate_virtio_register(register, config)).collect()
        }
        _ if myri10g::IDS.contains(&id) => RegisterInfo::list(find_registers(myri10g::ID)),
        _ => RegisterInfo::list(find_registers(id)),
    }
}

/// Moves `register` to the address that the capabilities in `config` give its structure, if that is long enough.
fn relocate_virtio_register(register: RegisterInfo, config: &ConfigSpace) -> Option<RegisterInfo> {
    let structure = *VIRTIO_PAGES.get(register.offset / VIRTIO_PAGE_SIZE)?;
    let body = find_virtio_capability(config, structure)?;
    let offset = register.offset % VIRTIO_PAGE_SIZE;
    (offset + register.width <= body.len.get() as usize).then(|| RegisterInfo {
        bar: body.bar,
        offset: body.offset.get() as usize + offset,
        ..register
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_physical_registers_follows_virtio_capabilities() {
        let mut bytes = vec![0; 256];
        (bytes[6], bytes[0x34]) = (0x10, 0x40);
        // The common structure has 56 bytes at 0x8000 in BAR 4, and the ISR is at 0x20 in BAR 1.
        bytes[0x40..0x50].copy_from_slice(&[9, 0x50, 16, 1, 4, 0, 0, 0, 0, 0x80, 0, 0, 56, 0, 0, 0]);
        bytes[0x50..0x60].copy_from_slice(&[9, 0, 16, 3, 1, 0, 0, 0, 0x20, 0, 0, 0, 1, 0, 0, 0]);
        let registers = list_physical_registers(virtio::TRANSITIONAL_ID, &ConfigSpace::new(bytes));
        let find_address = |name: &str| {
            let register = registers.iter().find(|register| register.name == name)?;
            Some((register.bar, register.offset, register.width))
        };
        assert_eq!(
            ["DEVICE_STATUS", "ISR", "QUEUE_RESET"].map(find_address),
            [Some((4, 0x8014, 1)), Some((1, 0x20, 1)), None]
        );
    }

    #[test]
    fn list_physical_registers_skips_io_and_reserved_bars() {
        let mut bytes = vec![0; 256];
        (bytes[6], bytes[0x10], bytes[0x34]) = (0x10, 1, 0x40);
        // The ISR is offered in BAR 0, which is an I/O BAR, in the reserved BAR 6, and in BAR 2.
        for (offset, next, bar) in [(0x40, 0x50, 0), (0x50, 0x60, 6), (0x60, 0, 2)] {
            bytes[offset..offset + 16]
                .copy_from_slice(&[9, next, 16, 3, bar, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0]);
        }
        let registers = list_physical_registers(virtio::ID, &ConfigSpace::new(bytes));
        assert_eq!(registers.iter().find(|register| register.name == "ISR").unwrap().bar, 2);
    }
}
