# shellcheck shell=dash
# Tests lanai's drivers on kernel VFIO, behind the guest's IOMMU.
# shellcheck source=tests/vm/guest/common.sh
. /rig/common.sh

# shellcheck disable=SC2046 # one word for each address
{
    set -- $(find_functions 1af4 1041)
    multifunction0=$1 multifunction1=$2 bridged0=$3 bridged1=$4 untranslated=$5 model_virtio0=$7 model_virtio1=$8
    set -- $(find_functions 8086 10c9)
    igb0=$1 igb1=$2 model_igb0=$3 model_igb1=$4
    set -- $(find_functions 8086 10fb)
    model_ixgbe0=$1 model_ixgbe1=$2
    set -- $(find_functions 14c1 0008)
    myri0=$1 myri1=$2
}
e1000e=$(find_functions 8086 10d3 | head -n 1)

# assert_skipped_stages STAGES: asserts that the selftest in /tmp/output skipped exactly the space-separated STAGES.
assert_skipped_stages() { [ "$(awk '$1 == "skipped" { print $2 }' /tmp/output | xargs)" = "$1" ]; }

# assert_selftest_passes DEVICE PEER OPTIONS...: asserts that every selftest stage runs and passes.
assert_selftest_passes() {
    local device="$1" peer="$2"
    shift 2
    assert_output '^passed +multicast' lanai selftest "$device" --peer "$peer" "$@"
    assert_skipped_stages ''
}

test_list_and_info() {
    modprobe igb
    assert_output "^$igb0 +8086:10c9 +Intel 82576 +igb +[0-9]+ +eth0 +not bound" lanai list
    grep -E "^$e1000e +8086:10d3 .* unsupported" /tmp/output
    assert_output '^model +not supported' lanai info "$e1000e"
    grep -E '^BAR0 +128 KiB of 32-bit memory at 0x' /tmp/output
    grep -E '^capability 0x[0-9a-f]+ +MSI-X: off, vectors 5' /tmp/output
    grep -E "^link +$(cut -d' ' -f1 "/sys/bus/pci/devices/$e1000e/current_link_speed") GT/s x1" /tmp/output
    grep -E '^errors +none' /tmp/output
    assert_output '^hidden' run_as_tester lanai info "$e1000e"
    assert_output '^BAR0 +16 MiB of 64-bit memory at .*prefetchable' lanai info "$myri0"
}

test_bind_rejects_interface_in_use() {
    echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6
    echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
    modprobe 8021q
    ip link set eth0 up
    ip link add link eth0 name vlan7 up type vlan id 7
    ip address add 10.0.7.1/24 dev vlan7
    assert_failure 'eth0 under vlan7.*10.0.7.1.*--force' lanai bind "$igb1" "$igb0"
    [ "$(get_driver "$igb1")" = igb ]
    ip address add 10.0.0.1/24 dev eth0
    assert_failure 'is eth0, which is up with the address 10.0.0.1' lanai bind "$igb0"
    ip netns add remote
    ip link set eth1 netns remote
    assert_failure 'another network namespace' lanai bind "$igb1"
    assert_failure 'run this as root' run_as_tester lanai bind "$e1000e"
}

test_bind_and_unbind() {
    assert_output "echo '$igb0' > /sys/bus/pci/drivers/vfio-pci/bind" lanai bind --force --dry-run "$igb0"
    [ "$(get_driver "$igb0")" = igb ]
    assert_failure 'no-such-user' lanai bind --force --user no-such-user "$igb0"
    [ "$(get_driver "$igb0")" = igb ]
    lanai bind --force "$igb0" "$e1000e"
    [ "$(get_driver "$igb0")" = vfio-pci ]
    assert_output "$igb0 is bound to igb" lanai unbind "$igb0" "$e1000e"
    grep "$e1000e is bound to no driver" /tmp/output
    # Setting the interface down powers off the PHY, which lanai's driver must power on again.
    ip link set eth0 up
    ip link set eth0 down
}

test_host_setup_errors() {
    assert_failure "not bound to vfio-pci but to igb.*lanai bind $igb0" lanai selftest "$igb0"
    lanai bind --force "$e1000e" "$igb0" "$igb1" "$untranslated"
    assert_failure 'no driver for card 8086:10d3' lanai selftest "$e1000e"
    assert_failure 'bypasses the IOMMU.*iommu_platform=on' lanai selftest "$untranslated"
    lanai bind "$multifunction0"
    assert_failure "not viable: virtio-pci holds $multifunction1.*lanai bind $multifunction1" \
        lanai selftest "$multifunction0"
    assert_failure "fix: .*lanai bind $multifunction1" lanai doctor
    lanai bind "$multifunction1"
    assert_failure 'may not open /dev/vfio/[0-9]+.*chown' run_as_tester lanai selftest "$igb0"
    assert_failure 'fix: .*chown' run_as_tester lanai doctor "$igb0"
    lanai bind --user tester "$igb0" "$igb1"
    assert_failure 'memlock limit is 1024 KiB.*prlimit' run_as_tester "ulimit -l 1024; lanai selftest $igb0"
    assert_failure '^problem +memlock' run_as_tester "ulimit -l 1024; lanai doctor $igb0"
    assert_output "^ok +$igb0" run_as_tester lanai doctor "$igb0"
    exec 3<"$(get_group_file "$igb0")"
    assert_failure 'another process is using' lanai selftest "$igb0"
    assert_failure 'another process is using' lanai unbind "$igb0"
}

test_igb_without_root() {
    ulimit -l 65536
    assert_output '^passed +multicast' run_as_tester lanai selftest "$igb0" --peer "$igb1" --mtu 9000
    grep 'the device verified 20' /tmp/output
    grep '32 with a correct hash' /tmp/output
    assert_skipped_stages ''
}

test_virtio_with_offload() {
    lanai bind "$bridged0" "$bridged1"
    assert_output '^passed +ports' lanai selftest "$bridged0" --peer "$bridged1" --mtu 4000
    assert_skipped_stages queues
    grep 'with checksum offload' /tmp/output
}

test_virtio_in_one_group() {
    assert_output '^passed +ports' lanai selftest "$multifunction0" --peer "$multifunction1"
    grep 'without checksum offload' /tmp/output
    grep -E '^skipped +checksums .*no checksum offload' /tmp/output
    grep -E '^skipped +multicast .*no multicast filter' /tmp/output
    assert_skipped_stages 'checksums multicast segmentation queues'
    assert_output '^skipped +send .*requires --peer' lanai selftest "$multifunction0"
    grep '^passed *interrupts' /tmp/output
}

test_top_on_vfio_device() {
    assert_failure "no program .* drives $igb0" lanai top "$igb0"
    lanai bench eth-rate --devices "$igb0" "$igb1" --seconds 600 &
    local bench_pid=$!
    # shellcheck disable=SC2064 # Expand the process id now.
    trap "kill $bench_pid; wait" EXIT
    wait_until 30 grep -q "@lanai/$igb1/0" /proc/net/unix
    assert_output '^queue 0 +up +0 +0 +[1-9]' lanai top "$igb1" --count 1 --interval 10ms
    assert_failure 'only its own user and root' run_as_tester lanai top "$igb0"
}

# htlb_buddy_alloc_success counts the hugepages that the kernel allocated on demand.
test_igb_on_hugepages() {
    echo 32 >/proc/sys/vm/nr_overcommit_hugepages
    assert_selftest_passes "$igb1" "$igb0" --only send,multicast
    grep '^htlb_buddy_alloc_success [1-9]' /proc/vmstat
    grep '^HugePages_Total: *0$' /proc/meminfo
}

test_myri10g() {
    lanai regs "$myri0"
    lanai bind "$myri0" "$myri1"
    lanai regs "$myri0"
    lanai regs "$myri0" --read 0
    assert_selftest_passes "$myri0" "$myri1"
}

# test_model DEVICE PEER
test_model() {
    lanai bind "$1" "$2"
    assert_selftest_passes "$1" "$2" --mtu 576
    grep '32 with a correct hash' /tmp/output
}

# The two NICs are in different IOMMU groups, which both map the buffers.
test_forward() {
    assert_output '^frames +[1-9]' lanai forward "$model_ixgbe0" "$model_igb0" --tx-first 32 --count 2000 --seconds 20
}

check "list and info describe any function" test_list_and_info
check "bind rejects an interface that is in use" test_bind_rejects_interface_in_use
check "bind has a dry run, and unbind restores the driver" test_bind_and_unbind
check "each host setup error reports its cause and its fix" test_host_setup_errors
check "selftest on igb, with jumbo frames and without root" test_igb_without_root
check "selftest on virtio-net, with checksum offload" test_virtio_with_offload
check "selftest on two virtio-net functions in one IOMMU group" test_virtio_in_one_group
check "top shows the counters that a driver publishes" test_top_on_vfio_device
check "selftest on igb, on hugepages" test_igb_on_hugepages
check "selftest on the Myri-10G" test_myri10g
check "selftest on lanai's 82599" test_model "$model_ixgbe0" "$model_ixgbe1"
check "selftest on lanai's 82576" test_model "$model_igb0" "$model_igb1"
check "selftest on lanai's virtio-net" test_model "$model_virtio0" "$model_virtio1"
check "forward between two models" test_forward
check "the kernel logged no DMA fault" assert_no_kernel_warnings 'RLIMIT_MEMLOCK'
check "lanai's driver caused no violation in strict mode" host assert_no_violations
