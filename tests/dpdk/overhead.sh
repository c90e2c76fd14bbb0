#!/bin/bash
# Measures a trapped register access against a bare SIGSEGV, and the time from `lanai exec` to testpmd's prompt with
# two started 82599 ports, in alternating rounds. The program has processor 0, and the emulator has processor 1.
# Usage, after `cargo build --release`: [ROUNDS=5] tests/dpdk/overhead.sh
set -euo pipefail
# shellcheck source=tests/need.sh
. tests/need.sh
need dpdk-testpmd dpdk-dev

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export XDG_RUNTIME_DIR=$scratch LC_ALL=C
cc -O2 -Wall -Wextra -Werror -I tools/tests/vfio tests/dpdk/trap_cost.c -o "$scratch/trap_cost"
launcher=(taskset -c 1 "${CARGO_TARGET_DIR:-target}/release/lanai" exec --vfio --model ixgbe -- taskset -c 0)

measure_start_seconds() {
    local start=$EPOCHREALTIME
    # testpmd prints its prompt without buffering, and then exits at the end of its input.
    "${launcher[@]}" dpdk-testpmd --lcores 0@0,1@0 --no-huge -m 256 --no-shconf --no-telemetry -- \
        --interactive --total-num-mbufs 8192 </dev/null 2>&1 | {
        local prompt_time=
        while IFS= read -r -d '>' text; do
            [[ $text != *testpmd ]] || : "${prompt_time:=$EPOCHREALTIME}"
        done
        awk -v start="$start" -v end="${prompt_time:?testpmd did not start}" 'BEGIN { printf "%.2f\n", end - start }'
    }
}

for _ in $(seq "${ROUNDS:-5}"); do
    taskset -c 0 "$scratch/trap_cost" bare >>"$scratch/bare fault (us)"
    for access in read write; do
        "${launcher[@]}" "$scratch/trap_cost" $access >>"$scratch/trapped $access (us)"
    done
    measure_start_seconds >>"$scratch/testpmd start (s)"
done
for file in "$scratch"/*\); do
    mapfile -t values < <(sort -g "$file")
    echo "${file##*/}: ${values[${#values[@]} / 2]}, of ${values[*]}"
done
