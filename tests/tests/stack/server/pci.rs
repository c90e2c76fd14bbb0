//! The command register, MSI and MSI-X of an emulated function, on both backends.

use std::sync::Arc;

use lanai_driver::pci::{Capability, ConfigSpace};
use lanai_driver::seam::{Device, Interrupt, InterruptKind, Region};
use lanai_harness::{Fault, Setup, Testbed};
use lanai_protocol::myri10g::bar0;
use lanai_protocol::pci::{BUS_MASTER, COMMAND, MEMORY_SPACE, msi, msix};

const TABLE_BAR: Region = Region::Bar(2);
const PENDING_BITS: usize = 0x800;

fn read_word(device: &Arc<dyn Device>, region: Region, offset: usize) -> [u8; 4] {
    let mut word = [0; 4];
    device.read(region, offset, &mut word).unwrap();
    word
}

fn write_config(device: &Arc<dyn Device>, offset: usize, value: u16) {
    device.write(Region::Config, offset, &value.to_le_bytes()).unwrap();
}

fn find_control_register(device: &Arc<dyn Device>, id: u16) -> usize {
    let capabilities = ConfigSpace::read(&**device).unwrap().capabilities();
    capabilities.iter().find(|capability| capability.id == id).unwrap().offset + 2
}

fn take_pending_interrupts(interrupts: &[Interrupt]) -> Vec<bool> {
    interrupts.iter().map(Interrupt::take_pending).collect()
}

/// Makes the function raise every vector, and returns for each of `interrupts` whether it was delivered.
fn raise_all_vectors(testbed: &Testbed, interrupts: &[Interrupt]) -> Vec<bool> {
    testbed.inject(0, Fault::SpuriousInterrupt);
    take_pending_interrupts(interrupts)
}

#[test]
fn bar_reads_all_ones_and_ignores_writes_without_memory_decoding() {
    Setup::new(1).on_each_backend(|testbed| {
        let device = testbed.device(0);
        for (region, offset) in [(Region::Bar(0), bar0::STAGING), (TABLE_BAR, 0)] {
            write_config(&device, COMMAND, MEMORY_SPACE);
            device.write(region, offset, &[4; 4]).unwrap();
            write_config(&device, COMMAND, BUS_MASTER);
            device.write(region, offset, &[8; 4]).unwrap();
            assert_eq!(read_word(&device, region, offset), [0xff; 4]);
            write_config(&device, COMMAND, MEMORY_SPACE);
            assert_eq!(read_word(&device, region, offset), [4; 4]);
        }
    });
}

#[test]
fn message_interrupt_needs_bus_mastering_and_its_enable_bit() {
    let kinds = [
        (InterruptKind::Msi, Capability::MSI, msi::ENABLE),
        (InterruptKind::MsiX, Capability::MSIX, msix::ENABLE),
    ];
    for (kind, id, enable_bit) in kinds {
        Setup::new(1).on_each_backend(|testbed| {
            let device = testbed.device(0);
            let (interrupts, control) =
                (device.set_interrupts(kind, 1).unwrap(), find_control_register(&device, id));
            assert_eq!(raise_all_vectors(testbed, &interrupts), [false]);
            device.set_bus_master(true).unwrap();
            assert_eq!(take_pending_interrupts(&interrupts), [false]);
            assert_eq!(raise_all_vectors(testbed, &interrupts), [true]);
            write_config(&device, control, 0);
            assert_eq!(raise_all_vectors(testbed, &interrupts), [false]);
            write_config(&device, control, enable_bit);
            assert_eq!(raise_all_vectors(testbed, &interrupts), [true]);
        });
    }
}

#[test]
fn excessive_vector_count_leaves_enabled_vectors_unchanged() {
    Setup::new(1).on_each_backend(|testbed| {
        let device = testbed.device(0);
        device.set_bus_master(true).unwrap();
        let interrupts = device.set_interrupts(InterruptKind::Msi, 1).unwrap();
        let excessive_count = device.vector_count(InterruptKind::MsiX).unwrap() + 1;
        assert!(device.set_interrupts(InterruptKind::MsiX, excessive_count).is_err());
        assert_eq!(raise_all_vectors(testbed, &interrupts), [true]);
    });
}

#[test]
fn function_mask_keeps_vectors_pending_until_they_can_be_sent() {
    Setup::new(1).on_each_backend(|testbed| {
        let device = testbed.device(0);
        let interrupts = device.set_interrupts(InterruptKind::MsiX, 2).unwrap();
        let control = find_control_register(&device, Capability::MSIX);
        device.set_bus_master(true).unwrap();
        write_config(&device, control, msix::ENABLE | msix::FUNCTION_MASK);
        assert_eq!(raise_all_vectors(testbed, &interrupts), [false, false]);
        device.write(TABLE_BAR, PENDING_BITS, &[0; 4]).unwrap();
        assert_eq!(read_word(&device, TABLE_BAR, PENDING_BITS), [0b11, 0, 0, 0]);

        device.set_bus_master(false).unwrap();
        write_config(&device, control, msix::ENABLE);
        assert_eq!(take_pending_interrupts(&interrupts), [false, false]);
        device.set_bus_master(true).unwrap();
        assert_eq!(take_pending_interrupts(&interrupts), [true, true]);
        assert_eq!(read_word(&device, TABLE_BAR, PENDING_BITS), [0; 4]);
    });
}

#[test]
fn vector_mask_keeps_only_its_vector_pending() {
    Setup::new(1).on_each_backend(|testbed| {
        let (device, vector_control) = (testbed.device(0), msix::vector_control_offset(1));
        device.set_bus_master(true).unwrap();
        assert_eq!(read_word(&device, TABLE_BAR, vector_control), [1, 0, 0, 0], "masked at power-on");
        let interrupts = device.set_interrupts(InterruptKind::MsiX, 2).unwrap();
        device.write(TABLE_BAR, vector_control, &[1, 0, 0, 0]).unwrap();
        assert_eq!(raise_all_vectors(testbed, &interrupts), [true, false]);
        assert_eq!(read_word(&device, TABLE_BAR, PENDING_BITS), [0b10, 0, 0, 0]);
        device.write(TABLE_BAR, vector_control, &[0; 4]).unwrap();
        assert_eq!(take_pending_interrupts(&interrupts), [false, true]);
    });
}

#[test]
fn reset_clears_pending_bits_and_keeps_connected_vectors() {
    Setup::new(1).on_each_backend(|testbed| {
        let device = testbed.device(0);
        let interrupts = device.set_interrupts(InterruptKind::MsiX, 1).unwrap();
        write_config(
            &device,
            find_control_register(&device, Capability::MSIX),
            msix::ENABLE | msix::FUNCTION_MASK,
        );
        raise_all_vectors(testbed, &interrupts);
        device.reset().unwrap();
        device.set_bus_master(true).unwrap();
        assert_eq!(take_pending_interrupts(&interrupts), [false]);
        assert_eq!(raise_all_vectors(testbed, &interrupts), [true]);
    });
}
