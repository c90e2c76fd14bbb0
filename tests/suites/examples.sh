#!/bin/bash
# Runs the example programs that the manual refers to, and those of the last release.
set -euo pipefail
# shellcheck source=tests/need.sh
. tests/need.sh

bin=${CARGO_TARGET_DIR:-target}/debug
build_workspace

# tests/suites/tap.sh runs tcp_echo. assert_output adds the others.
tested_programs=(tcp_echo)

# assert_output TEXT COMMAND...: runs COMMAND with a firmware process, and fails unless it succeeds and prints TEXT.
assert_output() {
    tested_programs+=("${2##*/}")
    timeout 120 "$bin/lanai" exec --strict --nodes 2 -- "${@:2}" | grep --fixed-strings -- "$1"
}

assert_output 'got "hello"' "$bin/examples/hello" nic0 nic1
assert_output '16384 frames' "$bin/examples/bursts" nic0 nic1
assert_output 'written by RDMA' "$bin/examples/rdma"
assert_output 'as control' "$bin/examples/qos"
assert_output 'frames arrived intact' "$bin/examples/minimal_driver"

# A custom model is served with the options of `lanai sim`, and the tools name its registers.
socket_directory=$(mktemp --directory)
timeout 60 "$bin/examples/own_card" --nodes 3 --strict --dir "$socket_directory" &
server=$!
# shellcheck disable=SC2016 # the inner shell expands $0
timeout 20 sh -c 'until [ -S "$0/control.sock" ]; do sleep 0.1; done' "$socket_directory"
LANAI_DIR=$socket_directory "$bin/lanai" regs nic2 --list RECEIVED | grep RECEIVED_LEN
kill "$server"
wait "$server"
rmdir "$socket_directory"

# Broadcasts from nic2 circulate between nic0 and nic1, so the forwarder must send many more than it was given.
tested_programs+=(tokio_forward)
# shellcheck disable=SC2016 # the inner shell expands them
timeout 120 "$bin/lanai" exec --strict --nodes 3 -- sh -c \
    '"$0/examples/tokio_forward" nic0 nic1 2 | { read -r _ && "$0/lanai" send nic2 --count 1 && cat; }' "$bin" |
    grep -E '^nic1: received [0-9]{2,} frames, sent [0-9]{2,}'

# The minimal driver must compile with only the crates in its page's [dependencies] block.
extern_flags=()
for crate in $(grep --only-matching --perl-regexp '^lanai-\w+(?= = )' docs/myri10g.md | tr - _); do
    extern_flags+=(--extern "$crate=$bin/lib$crate.rlib")
done
rustc --edition 2024 --emit metadata --out-dir "$bin/examples" -L "dependency=$bin/deps" "${extern_flags[@]}" \
    tests/examples/minimal_driver.rs

# The examples of the last release. Its tcp_echo needs a TAP interface, so it is only compiled.
assert_output 'got "hello"' "$bin/examples/released_hello" nic0 nic1
assert_output '16384 frames' "$bin/examples/released_bursts" nic0 nic1
assert_output 'written from afar' "$bin/examples/released_rdma"
assert_output 'as control' "$bin/examples/released_qos"
cc -I userlib/vipl/include tools/tests/released/examples/pingpong.c "$(realpath "$bin/libvipl.so")" \
    -o "$bin/examples/released_pingpong"
assert_output '4096 B stream' "$bin/examples/released_pingpong" 4096 100

# Each example that the manual runs with Cargo must be in `tested_programs`.
# shellcheck disable=SC2013 # each match is one word
for name in $(grep --no-filename --only-matching --perl-regexp -- '--example \K\w+' README.md docs/*.md); do
    if [[ " ${tested_programs[*]} " != *" $name "* ]]; then
        echo "no suite runs the manual's example $name" >&2
        exit 1
    fi
done
