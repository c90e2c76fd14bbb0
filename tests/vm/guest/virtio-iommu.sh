# shellcheck shell=dash
# virtio-iommu's driver is a module, so a function gets its IOMMU group only when a driver probes it.
# shellcheck source=tests/vm/guest/diagnosis.sh
. /rig/diagnosis.sh

# shellcheck disable=SC2046 # one word for each address
set -- $(find_functions 8086 10c9)
igb0=$1 igb1=$2
untranslated=$(find_functions 8086 10d3)

test_no_iommu() {
    assert_failure 'is not behind an IOMMU' lanai bind "$igb0"
    assert_doctor_and_open_fail "$igb0 is not behind an IOMMU" "$igb0"
}

test_bind_without_group() {
    modprobe virtio-iommu
    [ ! -e "/sys/bus/pci/devices/$igb0/iommu_group" ]
    assert_output '^ok +iommu' lanai doctor
    apply_suggested_fix 'not bound to vfio-pci' "$igb0"
    lanai bind --dry-run --user tester "$igb1" | sh -e
    apply_suggested_fix 'does not remap interrupts' "$igb0"
    assert_doctor_and_open_pass "$igb0"
    assert_output '^passed +send' run_as_tester lanai selftest "$igb0" --peer "$igb1" --only interrupts,send
}

test_bind_untranslated_function() {
    modprobe e1000e
    assert_failure "$untranslated is not behind an IOMMU" lanai bind "$untranslated"
    [ "$(get_driver "$untranslated")" = e1000e ]
}

check "bind, doctor and open report a missing IOMMU driver" test_no_iommu
check "bind accepts a NIC that has no IOMMU group yet" test_bind_without_group
check "bind restores the driver of a NIC that bypasses the IOMMU" test_bind_untranslated_function
