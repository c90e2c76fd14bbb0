#!/bin/bash
# The C tests of libvipl and of the libfabric provider, and the fuzz targets, under valgrind's memcheck. Any invalid
# access or use of an uninitialized value fails the suite, and so does a definite leak in a C test.
set -euo pipefail
# shellcheck source=tests/need.sh
. tests/need.sh

if [[ ${1:-} != inside ]]; then
    need valgrind valgrind
    [[ -e /usr/include/rdma/fabric.h ]] || need "libfabric's headers" libfabric-dev
    # libfabric passes node names to the resolver, so the tests get a network namespace with no route.
    if ! unshare --map-root-user --net true; then
        echo "the memcheck suite needs user namespaces" >&2
        exit 77
    fi
    build_workspace
    runner="['valgrind', '--quiet', '--error-exitcode=99', '--fair-sched=yes']"
    LANAI_FUZZ_RUNS=8 cargo test --quiet --locked --workspace --test stack \
        --config "target.'cfg(unix)'.runner = $runner" -- fuzz::
    exec unshare --map-root-user --net bash "$0" inside
fi

build_directory=$(realpath "${CARGO_TARGET_DIR:-target}/debug")
root=$PWD scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir provider-path
ln -s "$build_directory/liblanai_fi.so" provider-path
export FI_PROVIDER=lanai FI_PROVIDER_PATH=$scratch/provider-path
unset FI_LANAI_DEVICE LANAI_DEVICE LANAI_TRANSPORT

# Without fair scheduling, a thread that polls starves the progress thread.
memcheck=(valgrind --quiet --error-exitcode=99 --fair-sched=yes --leak-check=full --show-leak-kinds=definite
    --errors-for-leak-kinds=definite --read-inline-info=no)

# run_checked PROGRAM [ARGUMENT]: runs a test under memcheck, with a new firmware process.
run_checked() {
    LANAI_DIR=$(mktemp -d -p "$scratch")
    export LANAI_DIR
    "$build_directory/lanai" sim --nodes 4 >/dev/null 2>&1 &
    local firmware_pid=$!
    until [[ -S $LANAI_DIR/nic3.sock ]]; do kill -0 $firmware_pid && sleep 0.02 || exit 1; done
    if ! FIRMWARE_PID=$firmware_pid timeout 300 "${memcheck[@]}" "$@" >log 2>&1; then
        cat log
        echo "FAILED  $*"
        exit 1
    fi
    kill $firmware_pid 2>/dev/null || true
    wait $firmware_pid 2>/dev/null || true
    echo "ok      $* ${LANAI_TRANSPORT:+(software transport)}"
}

for name in behaviour portability; do
    cc -g -pthread -I"$root/userlib/vipl/include" "$root/userlib/vipl/tests/c/$name.c" \
        "$build_directory/libvipl.so" -o $name
    # A forked child loses the stacks of the other threads, so memcheck reports the memory that they point to as leaked.
    for test_case in $("./$name" | grep -v forked_child); do run_checked "./$name" "$test_case"; done
done
LANAI_TRANSPORT=host run_checked ./behaviour transfers_deliver_data_and_status

for name in provider discovery completions; do
    cc -g -pthread "$root/tests/mpi/$name.c" -lfabric -o $name
done
run_checked ./provider quick
run_checked ./discovery
run_checked ./completions
LANAI_TRANSPORT=host run_checked ./completions
