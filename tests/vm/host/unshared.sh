# shellcheck shell=bash
# Two emulated NICs in a guest with QEMU's default memory, so that all DMA uses vfio-user messages.

start_firmware --strict
use_unshared_memory
add_emulated_nic nic0
add_emulated_nic nic1
boot_guest unshared
