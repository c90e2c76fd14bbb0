# shellcheck shell=dash
# Counts the instructions per packet of lanai's driver on each NIC model, through kernel VFIO.
# shellcheck source=tests/vm/guest/common.sh
. /rig/common.sh

# count_instructions MODEL VENDOR DEVICE
count_instructions() {
    local model="$1" direction
    # shellcheck disable=SC2046 # two addresses
    set -- $(find_functions "$2" "$3")
    lanai bind "$@"
    for direction in send receive; do
        assert_output 'Collected' valgrind.bin --tool=callgrind --callgrind-out-file=/tmp/profile \
            --toggle-collect="bursts::${direction}_burst" bursts "$@"
        awk -v name="$model $direction" '/ frames$/ { frames = $1 } /Collected/ { total = $4 }
            END { printf "figure %s %.1f instructions/packet\n", name, total / frames }' /tmp/output >/dev/ttyS1
    done
}

check "instructions on the Myri-10G" count_instructions Myri-10G 14c1 0008
check "instructions on virtio-net" count_instructions virtio-net 1af4 1041
check "instructions on igb" count_instructions igb 8086 10c9
