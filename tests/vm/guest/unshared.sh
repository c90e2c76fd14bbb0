# shellcheck shell=dash
# Tests Linux's myri10ge driver on two emulated NICs that cannot map the guest's memory.
# shellcheck source=tests/vm/guest/common.sh
. /rig/common.sh

load_driver() {
    if [ -e /sys/module/myri10ge ]; then rmmod myri10ge; fi
    modprobe myri10ge "$@"
    connect_interfaces 14c1 0008
}

# check_traffic MODULE-OPTIONS...
check_traffic() {
    load_driver "$@"
    assert_no_ping_loss 10.0.0.2 -s 1472
    transfer_over_tcp 10.0.0.2
}

head -c 1000000 /dev/urandom >/tmp/random
check "ping and TCP with unshared memory and MSI" check_traffic
check "ping and TCP with unshared memory and MSI-X" check_traffic myri10ge_max_slices=2
check "ping and TCP with unshared memory and INTx" check_traffic myri10ge_msi=0
check "myri10ge caused no violation with unshared memory" host assert_no_violations
