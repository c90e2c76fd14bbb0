# shellcheck shell=bash
# Two NICs behind virtio-iommu, and one on a bus that bypasses it.

devices+=(-device virtio-iommu-pci)
add_linked_pair igb
devices+=(-device "pxb-pcie,id=bypass,bus_nr=128,bus=pcie.0,bypass_iommu=on"
    -device "pcie-root-port,id=bypass-port,bus=bypass,chassis=128" -device "e1000e,bus=bypass-port,romfile=")
boot_guest virtio-iommu
