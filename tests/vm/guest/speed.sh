# shellcheck shell=dash
# Measures TCP throughput and ping time between two NICs of each model, under Linux's drivers. Each round measures every
# model, and each result is the median over the rounds.
# shellcheck source=tests/vm/guest/common.sh
. /rig/common.sh

compute_median() { sort -n | awk '{ value[NR] = $1 } END { print value[int((NR + 1) / 2)] }'; }

set_up_links() {
    modprobe -a myri10ge e1000e igb
    connect_interfaces 14c1 0008 1
    connect_interfaces 8086 10c9 2
    connect_interfaces 8086 10c9 3 2
    connect_interfaces 8086 10d3 4
    connect_interfaces 14c1 0008 5 2
    run_remote iperf3 --server --daemon
    wait_until 10 is_listening 5201
}

# measure_link MODEL ADDRESS
measure_link() {
    assert_output receiver iperf3 --client "$2" --time 1 --repeating-payload --format m
    awk '/receiver/ { print $7 }' /tmp/output >>"/tmp/$1.tcp"
    assert_output ' 0% packet loss' ping -A -c 200 -w 20 "$2"
    sed -n 's/.*time=\(.*\) ms/\1/p' /tmp/output | compute_median >>"/tmp/$1.ping"
}

run_rounds() {
    for _ in $(seq "${rounds:?}"); do
        measure_link lanai-myri10g 10.0.1.2
        measure_link lanai-igb 10.0.2.2
        measure_link lanai-z8e 10.0.5.2
        measure_link qemu-igb 10.0.3.2
        measure_link qemu-e1000e 10.0.4.2
    done
}

check "set up five pairs of NICs" set_up_links
check "$rounds rounds" run_rounds
for model in lanai-myri10g lanai-igb lanai-z8e qemu-igb qemu-e1000e; do
    echo "figure $model tcp $(compute_median <"/tmp/$model.tcp") Mbit/s, of $(xargs <"/tmp/$model.tcp")"
    echo "figure $model ping $(compute_median <"/tmp/$model.ping") ms, of $(xargs <"/tmp/$model.ping")"
done
