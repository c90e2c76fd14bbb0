# shellcheck shell=bash disable=SC2034 # rig.sh uses the variable
# Two emulated NICs of each model in the comma-separated list MODELS, for Linux's drivers.

models=${MODELS:-ixgbe,igb,virtio-net}
start_nic_pairs "$models" --strict
# ixgbe uses at most one queue for each processor.
cpu_count=2
boot_guest linux-drivers "models=$models"
