# shellcheck shell=dash
# Tests Linux's drivers on two emulated NICs of each model in $models. The NICs of model number N, counted from 0, are
# the host's nic(2N) and nic(2N+1), and the guest's leftN and rightN.
# shellcheck source=tests/vm/guest/common.sh
. /rig/common.sh

# select_model MODEL N: sets the variables that the test cases use.
select_model() {
    model=$1 index=$2 left=left$2 right=right$2 peer=10.0.$2.2 nic=nic$((2 * $2))
    case $1 in
    ixgbe) module=ixgbe vendor=8086 device=10fb ;;
    igb) module=igb vendor=8086 device=10c9 ;;
    virtio-net*) module=virtio_net vendor=1af4 device=1041 ;;
    esac
}

# for_each_model COMMAND...
for_each_model() {
    local name next_index=0
    for name in $(echo "${models:?}" | tr , ' '); do
        select_model "$name" "$next_index"
        next_index=$((next_index + 1))
        "$@"
    done
}

check_model() { check "$model: $1" "$2"; }

# check_each_model NAME FUNCTION
check_each_model() { for_each_model check_model "$@"; }

# Prints the numbers of packets that IPv4 and IPv6 have passed down.
count_ip_sends() { awk '/^Ip: [0-9]/ { print $11 } /^Ip6OutRequests/ { print $2 }' /proc/net/snmp /proc/net/snmp6 | xargs; }

get_received_count() { run_remote cat "/sys/class/net/$right/statistics/rx_packets"; }

# With TSO, the receiver counts more frames than the sender's IP layer has passed down. On a slow link, TCP puts only
# two segments in a packet.
transfer_with_tso() {
    local initial_sent initial_received
    initial_sent=$(count_ip_sends) initial_received=$(get_received_count)
    transfer_over_tcp "$1"
    # shellcheck disable=SC2046,SC2086 # two numbers each
    set -- $initial_sent $(count_ip_sends)
    [ $((4 * ($(get_received_count) - initial_received))) -gt $((5 * ($3 + $4 - $1 - $2))) ]
}

check_traffic() {
    wait_until 20 is_reachable "$peer"
    assert_no_ping_loss "$peer" -s 1472
    transfer_with_tso "$peer"
}

test_load() {
    modprobe "$module"
    connect_interfaces "$vendor" "$device" "$index"
    assert_output '^tcp-segmentation-offload: on' ethtool --show-features "$left"
    check_traffic
}

test_reload() {
    rmmod "$module"
    test_load
}

test_vlan_and_ipv6() {
    ip -batch - <<END
link add link $left name $left.7 up type vlan id 7
address add fd00:$index::1/64 dev $left.7 nodad
END
    ip -netns remote -batch - <<END
link add link $right name $right.7 up type vlan id 7
address add fd00:$index::2/64 dev $right.7 nodad
END
    wait_until 20 is_reachable "fd00:$index::2"
    assert_no_ping_loss "fd00:$index::2" -s 1452
    transfer_with_tso "fd00:$index::2"
}

# Prints the number of the remote interface's receive queues that have had traffic.
count_busy_queues() {
    if [ "$module" = virtio_net ]; then
        name=$(basename "$(run_remote readlink "/sys/class/net/$right/device")")
        awk -v name="$name-input" 'index($NF, name) == 1 && $2 + $3 > 4' /proc/interrupts | wc -l
    else
        run_remote ethtool --statistics "$right" | awk '/rx_queue_[0-9]+_packets/ && $2 > 50' | wc -l
    fi
}

test_queues() {
    run_remote ethtool --show-channels "$right" | tail -n 1 | grep '^Combined:.2$'
    iperf3 --client "$peer" --parallel 16 --cport "$((6000 + 100 * index))" --length 16K --bytes 2M
    [ "$(count_busy_queues)" = 2 ]
}

test_restart_with_jumbo_frames() {
    ip -batch - <<END
link set $left down
link set $left mtu 9000 up
END
    run_remote ip link set "$right" mtu 9000
    wait_until 20 is_reachable "$peer"
    for size in 3031 8972; do assert_no_ping_loss "$peer" -s "$size"; done
    transfer_over_tcp "$peer"
}

has_carrier() { [ "$(cat "/sys/class/net/$left/carrier")" = "$1" ]; }

test_link_loss() {
    host fault "$nic" link-down
    wait_until 20 has_carrier 0
    host fault "$nic" link-up
    wait_until 20 has_carrier 1
    wait_until 20 is_reachable "$peer"
}

# A watchdog detects a hung queue only while sends are pending. Those of all models run concurrently.
stop_send_queue() {
    host fault "$nic" stuck-send
    ping -q -i 0.002 -c 400 -W 1 -s 8000 "$peer" >/dev/null 2>&1 &
}

test_watchdog_recovery() {
    if [ "$module" = virtio_net ]; then
        # This driver only reports the timeout.
        wait_until 60 is_in_kernel_log "$left: TX timeout"
        test_reload
        return
    fi
    if [ "$module" = igb ]; then
        # Each report of the hang stops the queue again, which restarts the kernel's transmit timeout. The driver's own
        # watchdog resets the NIC when the link is lost with sends pending.
        wait_until 60 is_in_kernel_log 'igb .* Detected Tx Unit Hang'
        host fault "$nic" link-down
    fi
    wait_until 60 is_in_kernel_log "$left: Reset adapter"
    host fault "$nic" link-up
    check_traffic
}

assert_no_backtrace() { [ -z "$(is_in_kernel_log 'WARNING:\|BUG:\|Call Trace')" ]; }

head -c 1000000 /dev/urandom >/tmp/random
modprobe 8021q
ip netns add remote
run_remote iperf3 --server --daemon

check_each_model "ping and TCP with TSO" test_load
check_each_model "TSO over IPv6 on a VLAN" test_vlan_and_ipv6
check_each_model "several queues" test_queues
check_each_model "link down and link up" test_link_loss
check_each_model "interface down and up, and MTU 9000" test_restart_with_jumbo_frames
check_each_model "module reload" test_reload
check "no warning in the kernel's log" assert_no_kernel_warnings
for_each_model stop_send_queue
check_each_model "recovery from a stuck send queue" test_watchdog_recovery
check "no kernel backtrace during the recovery" assert_no_backtrace
check "the drivers caused no violation in strict mode" host assert_no_violations
