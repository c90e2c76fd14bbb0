#!/bin/bash
# Measures dpdk-testpmd in io mode on an emulated NIC, on memif and on vhost-user, in alternating rounds with 512 frames
# in flight. The measured testpmd has processor 0. The emulator, or a testpmd that returns each frame, has processor 1.
# Usage, after `cargo build --release`: [MODEL=ixgbe] [ROUNDS=5] tests/dpdk/speed.sh [SIZE]...
set -euo pipefail
# shellcheck source=tests/need.sh
. tests/need.sh
need dpdk-testpmd dpdk-dev

lanai=${CARGO_TARGET_DIR:-target}/release/lanai
model=${MODEL:-ixgbe}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export XDG_RUNTIME_DIR=$scratch
eal=(--no-huge -m 256 --no-shconf --no-telemetry)
options=(--total-num-mbufs 8192 --rxd 1024 --txd 1024 --no-flush-rx --no-lsc-interrupt --disable-link-check)

wait_for_output() {
    for _ in {1..600}; do
        grep -qs -- "$2" "$1" && return
        sleep 0.05
    done
    cat "$1" >&2
    return 1
}

# measure_rate NAME BURSTS_PER_PORT START_PEER COMMAND...: runs the testpmd COMMAND, calls START_PEER when that is ready,
# and records the received Mpps of all ports.
measure_rate() {
    local log=$scratch/measured.log
    rm -f "$log"
    # shellcheck disable=SC2094 # the commands depend on the output so far
    {
        wait_for_output "$log" 'testpmd>'
        "$3"
        echo "start tx_first $2"
        for seconds in 0.3 1; do sleep $seconds && echo 'show port stats all'; done
        printf 'stop\nquit\n'
        # shellcheck disable=SC2046 # one word for each process
        kill -INT $(jobs -p) 2>/dev/null || true
        wait
    } | "${@:4}" -- -i "${options[@]}" --txpkts "$size" >"$log" 2>&1
    awk -v name="$1" -v size="$size" '/Rx-pps/ { rate[count++] = $2 }
        END { for (i = count / 2; i < count; i++) sum += rate[i]; print name, size, sum / 1e6 }' "$log" >>"$scratch/rates"
}

start_peer() {
    rm -f "$scratch/peer.log"
    timeout -s KILL 20 stdbuf -oL dpdk-testpmd --lcores 0@1,1@1 "${eal[@]}" --no-pci --file-prefix peer \
        --vdev "$peer_device" -- "${options[@]}" --stats-period 1 >"$scratch/peer.log" 2>&1 &
    wait_for_output "$scratch/peer.log" 'forwarding packets'
    sleep 0.2
}

(($#)) || set -- 64 1500
testpmd=(dpdk-testpmd --lcores '0@0,1@0' "${eal[@]}")
for _ in $(seq "${ROUNDS:-5}"); do
    for size; do
        measure_rate "$model" 8 true taskset -c 1 "$lanai" exec --vfio --model "$model" -- "${testpmd[@]}"
        memif=socket=$scratch/memif,socket-abstract=no
        rm -f "$scratch"/{memif,vhost}
        peer_device=net_memif0,role=client,$memif
        measure_rate memif 16 start_peer "${testpmd[@]}" --no-pci --vdev "net_memif0,role=server,$memif"
        peer_device=net_virtio_user0,path=$scratch/vhost,packed_vq=1,in_order=1,queue_size=1024
        measure_rate vhost-user 16 start_peer "${testpmd[@]}" --no-pci --vdev "net_vhost0,iface=$scratch/vhost"
    done
done
sort -k2,2n -k1,1 -k3,3g "$scratch/rates" | awk '
    function print_median() { if (count) printf "%s B: %.2f Mpps, of%s\n", key, rate[int((count + 1) / 2)], rates }
    $1 " " $2 != key { print_median(); key = $1 " " $2; count = 0; rates = "" }
    { rate[++count] = $3; rates = rates sprintf(" %.2f", $3) }
    END { print_median() }'
