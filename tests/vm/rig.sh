# shellcheck shell=bash
# Host-side library of the VM rig, for scripts that run from the repository root. Fetches the packages, and defines
# functions that start a firmware process, add QEMU devices and boot a guest.

target=${CARGO_TARGET_DIR:-target}
vm_directory=$target/vm
# shellcheck source=tests/need.sh
. tests/need.sh
need ip iproute2
if ! unshare --map-root-user --net ip link add probe type bridge; then
    echo "the VM rig needs user namespaces and bridges" >&2
    exit 77
fi
fetch_packages || exit

scratch=$(mktemp -d)
export LANAI_DIR=$scratch/nics
failure_count=0
devices=()
port_count=0
firmware_pid=
share_memory=on
cpu_count=1

clean_up() {
    # shellcheck disable=SC2046 # one word for each process
    kill $(jobs -p) 2>/dev/null || true
    wait
    rm -rf "$scratch"
}
trap clean_up EXIT

report_failure() {
    echo "FAILED  $1"
    failure_count=$((failure_count + 1))
}

# build_guest PROFILE_DIRECTORY PROGRAM...: builds an initramfs that contains each PROGRAM and the `lanai` binary from
# target/PROFILE_DIRECTORY.
build_guest() {
    lanai=$target/$1/lanai
    tests/vm/initramfs.sh "$vm_directory" "$lanai" "${@:2}" >"$scratch/initramfs"
}

# start_firmware ARGUMENTS...: runs `lanai sim` until the guest has powered off.
start_firmware() {
    "$lanai" sim "$@" >"$scratch/firmware.log" 2>&1 &
    firmware_pid=$!
    for _ in {1..200}; do
        [[ -S $LANAI_DIR/nic1.sock ]] && return
        sleep 0.1
    done
    cat "$scratch/firmware.log"
    return 1
}

on_fault() { "$lanai" fault "$@" >>"$scratch/fault.log" 2>&1; }

# The firmware logs each violation as a warning, and also the first access to each register that it does not model.
on_assert_no_violations() { ! grep WARN "$scratch/firmware.log" | grep -v 'is not modelled$'; }

# Makes the next guest use QEMU's default private memory, which a vfio-user server cannot map.
use_unshared_memory() { share_memory=off; }

# Puts all devices behind an IOMMU with 39 address bits, as on desktop processors. Interrupt remapping is enabled unless
# $interrupt_remapping is `off`. QEMU requires the IOMMU to be the first device.
add_iommu() {
    devices=(-device "intel-iommu,intremap=${interrupt_remapping:-on},caching-mode=on,aw-bits=39" "${devices[@]}")
}

# Adds a PCIe root port and stores its id in $port. A NIC without a root port reports no PCIe link.
add_root_port() {
    port=port$((++port_count))
    devices+=(-device "pcie-root-port,id=$port,chassis=$port_count")
}

# start_nic_pairs MODELS ARGUMENTS...: starts the firmware with two NICs of each model in the comma-separated list MODELS,
# and attaches them all in that order.
start_nic_pairs() {
    local model nic_count=0
    for model in ${1//,/ }; do
        printf '[[nic]]\nnode = %s\nmodel = "%s"\n' "$nic_count" "$model" $((nic_count + 1)) "$model"
        add_emulated_nic "nic$((nic_count++))"
        add_emulated_nic "nic$((nic_count++))"
    done >"$scratch/nics.toml"
    sed -i "1i nodes = $nic_count" "$scratch/nics.toml"
    start_firmware "$scratch/nics.toml" "${@:2}"
}

# add_emulated_nic NIC: attaches a NIC of the firmware process over vfio-user.
add_emulated_nic() {
    add_root_port
    devices+=(-device "{\"driver\": \"vfio-user-pci\", \"bus\": \"$port\",
        \"socket\": {\"type\": \"unix\", \"path\": \"$LANAI_DIR/$1.sock\"}}")
}

# add_linked_pair MODEL [shared]: adds two QEMU NICs that are connected only to each other. With `shared`, they are two
# functions of one device, and therefore in one IOMMU group.
add_linked_pair() {
    local end link=link$port_count
    local -a slots=(addr=0.0 addr=0.0)
    [[ ${2:-} ]] && slots=("addr=0.0,multifunction=on" addr=0.1)
    for end in 0 1; do
        [[ $end == 1 && ${2:-} ]] || add_root_port
        local local_socket="local.type=unix,local.path=$scratch/$link.$end"
        local remote_socket="remote.type=unix,remote.path=$scratch/$link.$((1 - end))"
        devices+=(-netdev "dgram,id=$link.$end,$local_socket,$remote_socket"
            -device "$1,netdev=$link.$end,bus=$port,${slots[end]},romfile=")
    done
}

# add_bridged_pair MODEL: adds two QEMU NICs that are connected by TAP devices on a bridge. virtio-net offers its
# offloads only with a TAP backend.
add_bridged_pair() {
    local tap
    for tap in tap0 tap1; do
        add_root_port
        devices+=(-netdev "tap,id=$tap,ifname=$tap,script=no,downscript=no"
            -device "$1,netdev=$tap,bus=$port,romfile=")
    done
}

# Runs QEMU in a new network namespace that contains only the bridge and its TAP devices.
run_qemu() {
    local root=$vm_directory/qemu/usr libraries=$vm_directory/qemu/usr/lib/x86_64-linux-gnu
    {
        echo "link add bridge0 type bridge mcast_snooping 0"
        printf 'tuntap add tap%s mode tap\nlink set tap%s master bridge0 mtu 9000\n' 0 0 1 1
        printf 'link set %s addrgenmode none\nlink set %s up\n' {bridge0,tap0,tap1}{,}
    } >"$scratch/network"
    # shellcheck disable=SC2016 # the inner shell expands them
    QEMU_MODULE_DIR=$libraries/qemu exec timeout --foreground "${GUEST_SECONDS:-600}" \
        unshare --map-root-user --net sh -c 'ip -batch "$0" && exec "$@"' "$scratch/network" \
        "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$root/bin/qemu-system-x86_64" \
        -L "$root/share/qemu" -L "$root/share/seabios" "$@"
}

# boot_guest SCRIPT KERNEL-ARGUMENTS...: boots a guest with the devices added so far, runs guest/SCRIPT.sh in it, and
# prints the results. `host NAME` in the guest calls on_NAME on the host.
boot_guest() {
    local script=$1 line finished='' initial_failure_count=$failure_count from_guest to_guest qemu_pid
    local -a request machine=(-M q35)
    shift
    mkfifo "$scratch/$script".{in,out}
    # The firmware process can map the guest's memory only if that is a shared file.
    [[ $share_memory == off ]] ||
        machine=(-M "q35,memory-backend=ram" -object "memory-backend-memfd,id=ram,size=512M,share=on")
    run_qemu "${machine[@]}" -m 512M -smp "$cpu_count" \
        -accel tcg -cpu Westmere -nodefaults -nic none -display none -no-reboot \
        -serial "file:$scratch/console.log" -serial stdio \
        -kernel "$vm_directory"/kernel/boot/vmlinuz-* -initrd "$scratch/initramfs" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check script=$script $*" \
        "${devices[@]}" <"$scratch/$script.in" >"$scratch/$script.out" 2>"$scratch/qemu.log" &
    qemu_pid=$!
    exec {to_guest}>"$scratch/$script.in" {from_guest}<"$scratch/$script.out"
    while IFS= read -r line <&"$from_guest"; do
        case $line in
        host\ *)
            read -ra request <<<"${line#host }"
            if "on_${request[0]}" "${request[@]:1}"; then line=ok; else line=failed; fi
            echo "$line" >&"$to_guest"
            ;;
        FAILED*) report_failure "${line#FAILED  }" ;;
        finished) finished=yes ;;
        *) echo "$line" ;;
        esac
    done
    exec {to_guest}>&- {from_guest}<&-
    wait "$qemu_pid" || finished=''
    [[ $finished ]] || report_failure "the guest did not finish $script"
    if [[ $firmware_pid ]]; then
        kill "$firmware_pid" || true
        wait "$firmware_pid" || report_failure "the firmware process exited with a nonzero status"
    fi
    ((failure_count == initial_failure_count)) || tail -n 30 "$scratch"/*.log
    rm -f "$scratch"/{link*,"$script".*,*.log}
    devices=() port_count=0 firmware_pid='' share_memory=on cpu_count=1
}
