# shellcheck shell=bash
# A host with every configuration error that lanai diagnoses, and NICs to bring up once they are fixed.

start_firmware --strict
interrupt_remapping=off add_iommu
add_linked_pair igb
add_emulated_nic nic0
add_emulated_nic nic1
add_linked_pair virtio-net-pci,disable-legacy=on,iommu_platform=on shared
# QEMU's default virtio-net, a NIC that lanai has no driver for, and a function with several MSI vectors.
devices+=(-device "virtio-net-pci,romfile=" -device "e1000e,romfile=" -device "nec-usb-xhci,msi=on,msix=off")
# One IOMMU group: a bridge that is bound to shpchp, a NIC, and a non-NIC function.
devices+=(-device "pcie-pci-bridge,id=bridge"
    -device "virtio-net-pci,bus=bridge,addr=1,disable-legacy=on,iommu_platform=on,romfile="
    -device "virtio-rng-pci,bus=bridge,addr=2")
# With ACPI hotplug off, the kernel drives the bridge's standard hotplug controller (SHPC).
devices+=(-global ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off)
# SeaBIOS assigns no address space to SR-IOV virtual functions.
boot_guest bring-up intel_iommu=on pci=realloc
