# shellcheck shell=dash
# Brings NICs up as an unprivileged user, on a host whose IOMMU does not remap interrupts.
# shellcheck source=tests/vm/guest/diagnosis.sh
. /rig/diagnosis.sh

# shellcheck disable=SC2046 # one word for each address
{
    set -- $(find_functions 8086 10c9)
    igb0=$1 igb1=$2
    set -- $(find_functions 14c1 0008)
    myri0=$1 myri1=$2
    set -- $(find_functions 1af4 1041)
    multifunction0=$1 multifunction1=$2 bridged_virtio=$3
}
default_virtio=$(find_functions 1af4 1000)
e1000e=$(find_functions 8086 10d3)
xhci=$(find_functions 1033 0194)
type1_parameters=/sys/module/vfio_iommu_type1/parameters

# Link-local addresses would make every interface that is up count as in use.
echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
modprobe igb

test_bind_by_interface_name() {
    local interface
    interface=$(get_interface "$igb1")
    assert_output "^$igb1 is bound to vfio-pci" lanai bind "$interface"
    assert_output "^$igb1 is bound to igb" lanai unbind "$interface"
    assert_failure 'nor the network interface of a PCI function' lanai bind lo
}

test_bind_with_virtual_function() {
    local interface virtual_function
    modprobe igbvf
    ip link set "$(get_interface "$igb1")" up
    echo 1 >"/sys/bus/pci/devices/$igb1/sriov_numvfs"
    virtual_function=$(find_functions 8086 10ca)
    interface=$(get_interface "$virtual_function")
    ip link set "$interface" up
    ip address add 10.0.0.1/24 dev "$interface"
    assert_failure "virtual function $virtual_function, which is $interface.*10.0.0.1.*--force" lanai bind "$igb1"
    [ "$(get_driver "$virtual_function")" = igbvf ]
    lanai bind --force "$virtual_function"
    assert_failure "virtual function $virtual_function, which is bound to vfio-pci" lanai bind "$igb1"
    exec 3<"$(get_group_file "$virtual_function")"
    assert_failure "another process is using $virtual_function" lanai bind --force "$igb1"
    exec 3<&-
    assert_output "^$igb1 is bound to vfio-pci" lanai bind --force "$igb1"
    lanai unbind "$igb1"
}

# sudo does not search the directory that `cargo install` uses.
test_fix_for_unbound_nic() {
    ip link set "$(get_interface "$igb0")" up
    ip address add 10.0.1.1/24 dev "$(get_interface "$igb0")"
    mkdir '/tmp/my bin'
    mv /bin/lanai '/tmp/my bin'
    trap "mv '/tmp/my bin/lanai' /bin" EXIT
    lanai="'/tmp/my bin/lanai'"
    apply_suggested_fix 'not bound to vfio-pci but to igb' "$igb0"
    grep 'up with the address 10.0.1.1' /tmp/output
    [ "$(get_driver "$igb0")" = vfio-pci ]
}

test_fix_for_missing_type1() {
    rmmod vfio_iommu_type1
    apply_suggested_fix 'vfio_iommu_type1 is not loaded' "$igb0"
    rmmod vfio_iommu_type1
    lanai bind "$igb0"
    [ -d $type1_parameters ]
}

test_fix_for_interrupt_remapping() {
    apply_suggested_fix 'does not remap interrupts' "$igb0"
    assert_doctor_and_open_pass "$igb0"
}

test_fix_for_group_file_owner() {
    chown root "$(get_group_file "$igb0")"
    apply_suggested_fix 'may not open /dev/vfio/[0-9]+' "$igb0"
    assert_doctor_and_open_pass "$igb0"
}

test_fix_for_memlock_limit() {
    shell_setup='ulimit -l 1024'
    assert_doctor_and_open_fail 'memlock limit is 1024 KiB' "$igb0"
    shell_setup="$shell_setup; $fix"
    assert_doctor_and_open_pass "$igb0"
}

test_fix_for_dma_entry_limit() {
    echo 2 >$type1_parameters/dma_entry_limit
    apply_suggested_fix "has 2 DMA mappings, which is VFIO's dma_entry_limit" "$igb0"
    assert_doctor_and_open_pass "$igb0"
}

test_fix_for_busy_group() {
    sleep 600 3<"$(get_group_file "$igb0")" &
    local holder_pid=$!
    # shellcheck disable=SC2064 # Expand the process id now.
    trap "kill $holder_pid; wait" EXIT
    wait_until 10 assert_failure 'another process' lanai doctor "$igb0"
    assert_doctor_and_open_fail "another process is using $igb0" "$igb0"
    assert_output "$holder_pid" run_in_user_shell "$fix"
}

test_missing_device_files() {
    mount -t tmpfs empty /dev/vfio
    trap 'umount /dev/vfio' EXIT
    assert_doctor_and_open_fail 'missing .*: /dev/vfio/vfio, /dev/vfio/[0-9]+' "$igb0"
    grep -E -- '--device /dev/vfio/vfio --device /dev/vfio/[0-9]+' /tmp/output
}

# run_quick_start NIC PEER: runs the first code block of docs/hardware.md, with Linux's default memlock limit.
run_quick_start() {
    lanai unbind "$igb0"
    sed "s/03:00\.0/@card/; s/03:00\.1/@peer/; s/@card/$1/; s/@peer/$2/" /rig/quick-start-commands >/tmp/commands
    assert_output '^passed +rdma' run_as_tester 'ulimit -l 8192; sh -e /tmp/commands'
    if grep -E '^(skipped|failed|problem)' /tmp/output; then return 1; fi
}

test_quick_start_with_hugepages() {
    assert_output '^note +hugepages' run_as_tester lanai doctor
    run_in_user_shell "$(extract_fix '^note +hugepages')"
    run_quick_start "$myri0" "$myri1"
    grep -E '^ok +hugepages' /tmp/output
}

test_fix_for_nonviable_group() {
    lanai bind --user tester "$bridged_virtio"
    apply_suggested_fix 'not viable: shpchp holds .*, virtio-pci holds' "$bridged_virtio"
    assert_doctor_and_open_pass "$bridged_virtio"
    # doctor must not report the other group members that the fix bound to vfio-pci.
    lanai doctor
}

test_unsupported_nics() {
    lanai bind --user tester "$default_virtio" "$e1000e"
    assert_doctor_and_open_fail 'bypasses the IOMMU.*iommu_platform=on' "$default_virtio"
    assert_doctor_and_open_fail 'no driver for card 8086:10d3' "$e1000e"
    assert_failure "^problem +$default_virtio" lanai doctor
    grep -E "^problem +$e1000e" /tmp/output
}

# Without interrupt remapping, x86 gives a function one MSI vector.
test_vector_shortage() {
    lanai bind "$xhci"
    vfio_probe enable-msi "$xhci" 1
    assert_failure 'enable 4 Msi vectors .* can allocate only 1' vfio_probe enable-msi "$xhci" 4
}

test_removal() {
    lanai bind "$igb0" "$igb1" "$myri0" "$myri1"
    for address in "$igb0" "$myri0" "$bridged_virtio"; do vfio_probe remove-idle "$address"; done
    for address in "$igb1" "$myri1"; do vfio_probe remove-waiting "$address"; done
}

test_sibling_removal() {
    lanai bind "$multifunction0" "$multifunction1"
    vfio_probe remove-sibling "$multifunction0" "$multifunction1"
}

test_no_dma_fault() { ! dmesg | grep 'DMAR.*fault reason'; }

check "bind and unbind accept an interface name" test_bind_by_interface_name
check "bind refuses to destroy an SR-IOV virtual function that is in use" test_bind_with_virtual_function
check "suggested fix works: an unbound NIC whose interface is in use" test_fix_for_unbound_nic
check "suggested fix works: no vfio_iommu_type1" test_fix_for_missing_type1
check "suggested fix works: no interrupt remapping" test_fix_for_interrupt_remapping
check "suggested fix works: no access to the group file" test_fix_for_group_file_owner
check "suggested fix works: the memlock limit" test_fix_for_memlock_limit
check "suggested fix works: dma_entry_limit" test_fix_for_dma_entry_limit
check "suggested fix works: another process has opened the NIC" test_fix_for_busy_group
check "doctor and open report the same error without /dev/vfio" test_missing_device_files
check "the manual's quick start works on igb, with 8 MiB of memlock" run_quick_start "$igb0" "$igb1"
check "the manual's quick start works on the Myri-10G, with hugepages" test_quick_start_with_hugepages
check "suggested fix works: a group with a bridge and a non-NIC function" test_fix_for_nonviable_group
check "doctor and open report the same error for default virtio-net and an unsupported NIC" test_unsupported_nics
check "a shortage of MSI vectors is an error" test_vector_shortage
check "removing an open NIC releases it and returns Error::Gone" test_removal
check "a NIC keeps working when another function of its group is removed" test_sibling_removal
check "the kernel logged no DMA fault" test_no_dma_fault
check "lanai's driver caused no violation in strict mode" host assert_no_violations
