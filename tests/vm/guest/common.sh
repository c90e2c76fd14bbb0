# shellcheck shell=dash
# Functions shared by the guest scripts.

# Use iproute2's `ip` instead of the BusyBox applet.
ip() { /usr/bin/ip "$@"; }

# check NAME COMMAND...: runs one test case. The case stops at its first failing command, and its trace is printed.
check() {
    local name="$1" start
    read -r start _ </proc/uptime
    shift
    # The shell ignores -e inside an `if` condition, so the status is tested separately.
    (
        set -ex
        "$@"
    ) >/tmp/trace 2>&1
    # shellcheck disable=SC2181
    if [ $? = 0 ]; then
        echo "ok      $name ($(awk -v start="$start" '{ printf "%.1f s", $1 - start }' /proc/uptime))"
    else
        echo "FAILED  $name"
        tail -n 25 /tmp/trace | sed 's/^/        /'
        dmesg | tail -n 8 | sed 's/^/        /'
    fi
}

# host FUNCTION ARGUMENTS...: calls on_FUNCTION on the host, and fails if that call fails.
host() {
    local reply
    echo "host $*" >/dev/ttyS1
    read -r reply </dev/ttyS1
    [ "$reply" = ok ]
}

# wait_until SECONDS COMMAND...: retries COMMAND until it succeeds, and fails after SECONDS.
wait_until() {
    local deadline=$(($(date +%s) + $1))
    shift
    until "$@"; do
        [ "$(date +%s)" -le "$deadline" ] || return 1
        sleep 0.1
    done
}

# assert_output PATTERN COMMAND...: asserts that COMMAND succeeds and its output (/tmp/output) matches PATTERN.
assert_output() {
    local pattern="$1"
    shift
    "$@" >/tmp/output 2>&1 || { cat /tmp/output && return 1; }
    cat /tmp/output
    grep -Eq -- "$pattern" /tmp/output
}

# assert_failure PATTERN COMMAND...: asserts that COMMAND fails and its output (/tmp/output) matches PATTERN.
assert_failure() {
    local pattern="$1"
    shift
    if "$@" >/tmp/output 2>&1; then cat /tmp/output && return 1; fi
    cat /tmp/output
    grep -Eq -- "$pattern" /tmp/output
}

# find_functions VENDOR DEVICE: prints the addresses of the PCI functions with these IDs.
find_functions() {
    grep -il "PCI_ID=$1:$2" /sys/bus/pci/devices/*/uevent | cut -d/ -f6
}

get_driver() { basename "$(readlink "/sys/bus/pci/devices/$1/driver")"; }

get_group_file() { echo "/dev/vfio/$(basename "$(readlink "/sys/bus/pci/devices/$1/iommu_group")")"; }

run_as_tester() { su tester -c "$*"; }

get_interface() { find "/sys/bus/pci/devices/$1/" -path '*/net/*' -prune | sed 's|.*/||'; }

# Runs a command in the remote interface's network namespace. With both interfaces in one namespace, the kernel would
# deliver their traffic over loopback.
run_remote() { /usr/bin/ip netns exec remote "$@"; }

# connect_interfaces VENDOR DEVICE [N [SKIPPED]]: configures two NICs with these IDs, after the first SKIPPED ones, as
# `leftN` (10.0.N.1) and, in the remote namespace, `rightN` (10.0.N.2).
connect_interfaces() {
    local left="left${3:-}" right="right${3:-}" net="10.0.${3:-0}"
    # shellcheck disable=SC2046 # one word for each address
    set -- $(find_functions "$1" "$2" | tail -n "+$((${4:-0} + 1))")
    [ -e /run/netns/remote ] || ip netns add remote
    # All emulated NICs are on one switch, so each must answer ARP only for its own address.
    echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
    run_remote sysctl -q -w net.ipv4.conf.all.arp_ignore=1
    ip -batch - <<END
link set $(get_interface "$1") name $left
link set $(get_interface "$2") name $right netns remote
address add $net.1/24 dev $left
link set $left mtu 1500 up
END
    ip -netns remote -batch - <<END
address add $net.2/24 dev $right
link set $right mtu 1500 up
END
    wait_until 20 is_reachable "$net.2"
}

is_listening() { assert_output ":$1 " run_remote netstat -ltn; }

is_reachable() { ping -q -c 1 -W 1 "$1"; }

# assert_no_ping_loss ADDRESS OPTIONS...: asserts that 20 pings to ADDRESS are all answered.
assert_no_ping_loss() { assert_output ' 0% packet loss' ping -q -A -c 20 -w 20 "$@"; }

# transfer_over_tcp ADDRESS: sends /tmp/random to ADDRESS, and compares the MD5 sums of the sent and received data.
transfer_over_tcp() {
    run_remote sh -c 'nc -l -p 5000 </dev/null | md5sum >/tmp/received-checksum' &
    wait_until 10 is_listening 5000
    timeout 60 nc "$1" 5000 -e cat /tmp/random
    wait $!
    [ "$(cat /tmp/received-checksum)" = "$(md5sum </tmp/random)" ]
    assert_output '^Tcp: .* 0$' run_remote cat /proc/net/snmp # the last column is InCsumErrors
}

is_in_kernel_log() { dmesg | grep -- "$1"; }

# assert_no_kernel_warnings [IGNORED_PATTERN]: asserts that the kernel log has no message of warning level or higher,
# except those matching IGNORED_PATTERN. Clock warnings only indicate a loaded host, and are ignored too.
assert_no_kernel_warnings() {
    dmesg -r -c | grep -E '^<[0-4]>' | grep -Ev "clocksource|hrtimer|TSC|sched_clock${1:+|$1}" >/tmp/warnings || true
    cat /tmp/warnings
    [ ! -s /tmp/warnings ]
}
