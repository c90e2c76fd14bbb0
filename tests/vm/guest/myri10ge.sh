# shellcheck shell=dash
# Tests Linux's myri10ge driver on two emulated NICs.
# shellcheck source=tests/vm/guest/common.sh
. /rig/common.sh

# load_driver MODULE-OPTIONS...: reloads the driver, and configures its two interfaces.
load_driver() {
    if [ -e /sys/module/myri10ge ]; then rmmod myri10ge; fi
    modprobe myri10ge "$@"
    connect_interfaces 14c1 0008
}

set_mtu() {
    ip link set left mtu "$1"
    run_remote ip link set right mtu "$1"
    wait_until 20 is_reachable 10.0.0.2
}

get_packet_count() { cat "/sys/class/net/$1/statistics/$2_packets"; }

# With TSO, the receiver counts more frames than were passed to the sender's driver. The ratio depends on timing.
transfer_with_tso() {
    local initial_sent initial_received
    assert_output '^tcp-segmentation-offload: on' ethtool --show-features left
    initial_sent=$(get_packet_count left tx)
    initial_received=$(run_remote cat /sys/class/net/right/statistics/rx_packets)
    transfer_over_tcp "$1"
    [ $(($(run_remote cat /sys/class/net/right/statistics/rx_packets) - initial_received)) \
        -gt $(($(get_packet_count left tx) - initial_sent + 200)) ]
}

check_traffic() {
    assert_no_ping_loss 10.0.0.2 -s 1472
    transfer_with_tso 10.0.0.2
}

test_firmware_file() {
    load_driver
    dmesg | grep 'MSI IRQ .* fw myri10ge_eth_z8e.dat'
    assert_output '^firmware-version: 1\.4\.5' ethtool --driver left
    assert_output 'Link detected: yes' ethtool left
}

test_jumbo_frames() {
    set_mtu 9000
    for size in 1473 4054 4055 8972; do assert_no_ping_loss 10.0.0.2 -s "$size"; done
    transfer_over_tcp 10.0.0.2
    set_mtu 1500
}

test_tso_over_ipv6() {
    ip address add fd00::1/64 dev left nodad
    run_remote ip address add fd00::2/64 dev right nodad
    transfer_with_tso fd00::2
}

test_vlan() {
    modprobe 8021q
    ip link add link left name left.7 up type vlan id 7
    ip address add 10.0.7.1/24 dev left.7
    ip -netns remote link add link right name right.7 up type vlan id 7
    ip -netns remote address add 10.0.7.2/24 dev right.7
    assert_no_ping_loss 10.0.7.2 -s 1472
    transfer_with_tso 10.0.7.2
    ip link delete left.7
    ip -netns remote link delete right.7
}

get_filtered_count() { run_remote ethtool --statistics right | awk '/dropped_multicast_filtered/ { print $2 }'; }

test_multicast() {
    local initial_count
    run_remote sysctl -q -w net.ipv4.icmp_echo_ignore_broadcasts=0
    ip route add 239.0.0.0/8 dev left
    ip -netns remote address add 239.1.2.3/32 dev right autojoin
    assert_output 'from 10.0.0.2' ping -c 1 -W 10 239.1.2.3
    ip -netns remote address delete 239.1.2.3/32 dev right
    initial_count=$(get_filtered_count)
    assert_failure '100% packet loss' ping -c 1 -W 1 239.1.2.3
    # The NIC writes its counters to the host with the next interrupt.
    is_reachable 10.0.0.2
    [ "$(get_filtered_count)" -gt "$initial_count" ]
}

test_interface_restart() {
    for _ in 1 2 3; do
        ip link set left down
        ip link set left up
        wait_until 20 is_reachable 10.0.0.2
    done
    check_traffic
}

test_intx() {
    load_driver myri10ge_msi=0
    dmesg | grep 'xPIC IRQ'
    check_traffic
    grep -E 'fasteoi.*left' /proc/interrupts
}

test_slices() {
    load_driver myri10ge_max_slices=4
    dmesg | grep '4 MSI-X IRQs.* fw myri10ge_rss_eth_z8e.dat'
    check_traffic
    run_remote iperf3 --server --one-off --daemon
    wait_until 10 is_listening 5201
    iperf3 --client 10.0.0.2 --parallel 8 --cport 6000 --length 16K --bytes 2M
    # Eight consecutive ports spread over all four slices.
    run_remote ethtool --statistics right | awk '/rx_big_cnt/ && $2 > 0 { busy++ } END { exit busy != 4 }'
}

# The NIC reverts to its EEPROM firmware only after a PCI reset.
test_without_firmware_file() {
    rmmod myri10ge
    mv /lib/firmware /lib/hidden
    for address in $(find_functions 14c1 0008); do echo 1 >"/sys/bus/pci/devices/$address/reset"; done
    load_driver
    mv /lib/hidden /lib/firmware
    dmesg | grep 'Successfully adopted running firmware'
    check_traffic
}

test_lanai_driver_on_host() {
    host start_echo
    wait_until 20 is_reachable 10.0.0.3
    assert_no_ping_loss 10.0.0.3 -s 1472
    [ "$(timeout 60 nc 10.0.0.3 7 </tmp/random | md5sum)" = "$(md5sum </tmp/random)" ]
}

test_link_loss() {
    host fault nic0 link-down
    wait_until 20 assert_output 'Link detected: no' ethtool left
    host fault nic0 link-up
    wait_until 20 assert_output 'Link detected: yes' ethtool left
    wait_until 20 is_reachable 10.0.0.2
}

# test_watchdog_recovery FAULT MESSAGE: injects FAULT, and asserts that the watchdog logs MESSAGE and resets the NIC
# once.
test_watchdog_recovery() {
    load_driver
    host fault nic0 "$1"
    # The watchdog detects a hung queue only while a send is pending.
    is_reachable 10.0.0.2 || true
    wait_until 40 is_in_kernel_log "$2"
    wait_until 40 is_reachable 10.0.0.2
    assert_output 'watchdog_resets: 1$' ethtool --statistics left
    check_traffic
    dmesg -c
}

head -c 3000000 /dev/urandom >/tmp/random
check "myri10ge loads Myricom's firmware file, with MSI" test_firmware_file
check "ping and TCP with TSO at MTU 1500" check_traffic
check "ping and TCP at MTU 9000" test_jumbo_frames
check "TSO over IPv6" test_tso_over_ipv6
check "VLAN" test_vlan
check "multicast" test_multicast
check "interface down and up" test_interface_restart
check "link down and link up" test_link_loss
check "ping and TCP with lanai's driver on the host" test_lanai_driver_on_host
check "module reload, with four slices and MSI-X" test_slices
check "no warning in the kernel's log" assert_no_kernel_warnings
check "myri10ge adopts the running firmware when the firmware file is missing" test_without_firmware_file
check "no warning except for the missing file" assert_no_kernel_warnings 'firmware|via hotplug'
check "the watchdog recovers from a parity-error reboot" test_watchdog_recovery reboot 'rebooted'
check "the watchdog recovers from a stuck send queue" test_watchdog_recovery stuck-send 'device timeout'
# INTx is tested last: after an INTx, QEMU traps the entire BAR, and a firmware load then takes many seconds.
check "INTx" test_intx
check "no warning with INTx" assert_no_kernel_warnings
check "myri10ge caused no violation in strict mode" host assert_no_violations
