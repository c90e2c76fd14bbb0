#!/bin/bash
# Checks that Linux's ping and TCP reach the smoltcp example through the switch's TAP port, in an isolated network
# namespace.
set -euo pipefail

bin=${CARGO_TARGET_DIR:-target}/debug

if [[ ${1:-} != inside ]]; then
    # shellcheck source=tests/need.sh
    . tests/need.sh
    need ip iproute2
    need ping iputils-ping
    need python3 python3
    if ! unshare --map-root-user --net ip tuntap add probe mode tap; then
        echo "the TAP suite needs user namespaces and /dev/net/tun" >&2
        exit 77
    fi
    build_workspace
    exec timeout --foreground 150 unshare --map-root-user --net "$0" inside
fi

LANAI_DIR=$(mktemp -d)
export LANAI_DIR
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$LANAI_DIR"' EXIT

"$bin/lanai" sim --tap tap0 &
until [[ -S $LANAI_DIR/nic1.sock ]]; do kill -0 $! && sleep 0.05; done
ip address add 10.0.0.1/24 dev tap0
ip link set tap0 up
"$bin/examples/tcp_echo" nic0 10.0.0.2/24 &
ping -q -c 1 -w 30 10.0.0.2 >/dev/null || ping -q -c 1 -w 30 10.0.0.2

for size in 16 17 18 1472; do
    ping -q -A -c 20 -w 30 -s $size 10.0.0.2 | grep -F ' 0% packet loss'
done
echo "ok      ping"

python3 - <<'END'
import os
import socket
from concurrent.futures import ThreadPoolExecutor


def check_echo(size):
    sent = os.urandom(size)
    with socket.create_connection(("10.0.0.2", 7), timeout=60) as peer, ThreadPoolExecutor() as pool:
        echoed = pool.submit(peer.makefile("rb").read)
        peer.sendall(sent)
        peer.shutdown(socket.SHUT_WR)
        assert echoed.result() == sent, f"the echo of {size} bytes differs from the data sent"


with ThreadPoolExecutor() as pool:
    list(pool.map(check_echo, [1, 1461, 1_000_003, 16 << 20]))
END
echo "ok      four concurrent TCP connections"

# The last TCP counter is InCsumErrors. The emulated NIC computed these checksums.
awk '/^Tcp: [0-9]/ { exit $NF != 0 }' /proc/net/snmp
echo "ok      no TCP checksum errors"

error_message=$("$bin/lanai" sim --dir "$LANAI_DIR/second" --tap tap0 2>&1) && exit 1
[[ $error_message == *"tap0 is in use"* ]]
echo "ok      a TAP device that is in use is rejected"
