#!/bin/bash
# Runs Debian's dpdk-testpmd and a deliberately wrong driver under `lanai exec --vfio --strict`, as `userlib/install`
# installs it, and as a user who is not root.
# Usage: tests/suites/dpdk.sh [MODEL]...
set -euo pipefail
# shellcheck source=tests/need.sh
. tests/need.sh

if [[ $(uname -m) != x86_64 ]]; then
    echo "the DPDK suite needs x86-64, where the preload library emulates instructions" >&2
    exit 77
fi
# This package depends on all of DPDK's drivers.
need dpdk-testpmd dpdk-dev
need /usr/bin/python3 python3
need gdb gdb
need setpriv util-linux
(($#)) || set -- ixgbe igb virtio-net virtio-net-split

build_workspace
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
BUILT=${CARGO_TARGET_DIR:-target}/debug userlib/install "$scratch" >/dev/null
cc -O2 -Wall -Wextra -Werror -I tools/tests/vfio tests/dpdk/wrong_driver.c -o "$scratch/bin/wrong_driver"
cp tests/dpdk/*.py "$scratch"
cd "$scratch"

user_prefix=()
if ((EUID == 0)); then
    chown --recursive 65534:65534 .
    user_prefix=(setpriv --reuid 65534 --regid 65534 --clear-groups)
fi

# run_vfio ARGUMENT...: runs `lanai exec --vfio --strict ARGUMENT...`.
run_vfio() {
    "${user_prefix[@]}" env PATH="$scratch/bin:$PATH" HOME="$scratch" TMPDIR="$scratch" XDG_RUNTIME_DIR="$scratch" \
        timeout 300 lanai exec --vfio --strict "$@"
}

# expect_output NAME STATUS PATTERN ARGUMENT...: asserts that `run_vfio ARGUMENT...` exits with STATUS, and prints a
# line that matches PATTERN.
expect_output() {
    local status=0
    run_vfio "${@:4}" </dev/null >log 2>&1 || status=$?
    if ((status != $2)) || ! grep --quiet --extended-regexp -- "$3" log; then
        cat log
        echo "FAILED  $1: the exit status is $status; expected $2 and a line that matches $3"
        exit 1
    fi
    echo "ok      $1"
}

for model in "$@"; do
    run_vfio --model "$model" --nodes 4 -- /usr/bin/python3 -B checks.py "$model"
done

expect_output "a correct C driver" 0 "slot 2: sent" --model ixgbe -- wrong_driver none
for mistake in unmapped-buffer:unmapped-dma missing-context:missing-context unfinished-request:half-written-request; do
    expect_output "a C driver with the mistake ${mistake%:*}" 1 \
        "the last was nic0.0: ${mistake#*:}: send queue 0, slot 2: .*\(.*0x.*\)" --model ixgbe -- wrong_driver "${mistake%:*}"
done

expect_output "gdb passes register accesses to the library" 0 "slot 2: sent" --model ixgbe -- \
    gdb --batch -ex 'handle SIGSEGV nostop noprint pass' -ex 'set breakpoint pending on' \
    -ex 'break lanai_forward_sigsegv' -ex run --args wrong_driver none
