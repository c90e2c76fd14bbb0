# shellcheck shell=bash
# QEMU's NICs and then two of each of lanai's models, behind an IOMMU, for lanai's drivers on kernel VFIO.

virtio="virtio-net-pci,disable-legacy=on"
add_iommu
no_control_queue=ctrl_vq=off,ctrl_rx=off,ctrl_vlan=off,ctrl_rx_extra=off
no_control_queue+=,ctrl_mac_addr=off,ctrl_guest_offloads=off,guest_announce=off
add_linked_pair $virtio,iommu_platform=on,$no_control_queue shared
add_bridged_pair $virtio,iommu_platform=on,rss=on,hash=on
add_linked_pair $virtio
add_linked_pair igb
add_linked_pair e1000e
start_nic_pairs myri10g,ixgbe,igb,virtio-net --strict
boot_guest vfio intel_iommu=on
