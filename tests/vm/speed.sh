#!/bin/bash
# Runs benchmarks in guests. Run from the repository root. Each argument selects a benchmark; the default is both.
#   tcp           TCP throughput and ping time under Linux's drivers: lanai's emulated NICs and QEMU's
#   instructions  the instructions per packet of lanai's driver on each NIC model
set -euo pipefail
# shellcheck source=tests/vm/rig.sh
. tests/vm/rig.sh

measure_tcp() {
    start_nic_pairs myri10g,igb,z8e --firmware "$vm_directory/guest/usr/lib/firmware/myri10ge_eth_z8e.dat"
    add_linked_pair igb
    add_linked_pair e1000e
    boot_guest speed "rounds=${ROUNDS:-5}"
}

measure_instructions() {
    start_nic_pairs myri10g
    add_linked_pair igb
    add_iommu
    add_linked_pair virtio-net-pci,disable-legacy=on,iommu_platform=on
    boot_guest instructions intel_iommu=on
}

cargo build --quiet --release --workspace --bin lanai --example bursts
build_guest release "$target/release/examples/bursts" "$vm_directory/valgrind/usr/bin/valgrind.bin"
(($#)) || set -- tcp instructions
for measurement; do
    "measure_$measurement"
done
((failure_count == 0))
