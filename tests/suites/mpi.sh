#!/bin/bash
# Runs unmodified libfabric and MPI programs on the provider as `userlib/install` installs it, in a private network
# namespace. The NICs' counters must show the traffic of each run.
set -euo pipefail
# shellcheck source=tests/need.sh
. tests/need.sh

root=$PWD
cache=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}/mpi")

if [[ ${1:-} != inside ]]; then
    need ip iproute2
    need pgrep procps
    need pkg-config pkgconf
    need mpirun openmpi-bin
    need fi_info libfabric-bin
    need NPopenmpi netpipe-openmpi
    need hpcc hpcc
    need bindgen bindgen
    need clang clang
    [[ -e /usr/include/rdma/fabric.h ]] || need "libfabric's headers" libfabric-dev
    /usr/bin/python3 -c 'import mpi4py' 2>/dev/null || need mpi4py python3-mpi4py
    if ! unshare --map-root-user --net ip tuntap add probe mode tap; then
        echo "the MPI suite needs user namespaces and /dev/net/tun" >&2
        exit 77
    fi
    build_workspace
    BUILT=${CARGO_TARGET_DIR:-target}/debug userlib/install "$cache/prefix"
    # bindgen reads the installed headers, so this fails if the bindings are edited or libfabric's ABI differs.
    userlib/ofi/generate-bindings | diff --unified userlib/ofi/src/sys.rs -
    echo "ok      the checked-in bindings match libfabric's headers"
    if [[ ! -e $cache/libfabric2/lib/libfabric.so.1 ]] && command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$cache/libfabric2" --channel conda-forge 'libfabric=2' >/dev/null
    fi
    exec timeout 600 unshare --map-root-user --net "$0" inside
fi

scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir tmp
export PATH=$cache/prefix/bin:$PATH TMPDIR=$scratch/tmp
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_oob_tcp_if_include=lo
ip link set lo up
checks=(/usr/bin/python3 -m mpi4py "$root/tests/mpi/checks.py")

fail_suite() {
    cat log
    echo "FAILED  $1"
    exit 1
}

# expect_traffic NAME BYTES ARGUMENT...: asserts that `lanai exec ARGUMENT...` succeeds, and that the NICs send at
# least BYTES.
expect_traffic() {
    lanai exec --strict --counters "${@:3}" >log 2>&1 || fail_suite "$1"
    local sent_bytes
    sent_bytes=$(awk '$2 == "sent-bytes" { print $3 }' log)
    ((${sent_bytes:-0} >= $2)) || fail_suite "$1: the NICs sent ${sent_bytes:-0} bytes; expected at least $2"
    echo "ok      $1 (${sent_bytes:-0} bytes sent by the NICs)"
}

# expect_output PATTERN [FILE]: asserts that FILE, by default the last run's output, matches PATTERN.
expect_output() {
    grep -q -e "$1" "${2:-log}" || fail_suite "${2:-the output} does not contain \"$1\""
}

# shellcheck disable=SC2046 # The flags are several words.
cc "$root/userlib/vipl/examples/pingpong.c" -o vipl \
    $(PKG_CONFIG_PATH=$cache/prefix/lib/pkgconfig pkg-config --cflags --libs vipl)
expect_traffic "the VIPL example, built with pkg-config" 400000 -- ./vipl 4096 100

cat >pingpong <<'END'
fi_pingpong -e rdm -m tagged -c -I 5 -S "$1" &
until ss -Hltn | grep -q 47592; do kill -0 $! && sleep 0.05 || exit 1; done
FI_LANAI_DEVICE=nic1 fi_pingpong -e rdm -m tagged -c -I 5 -S "$1" 127.0.0.1 && wait $!
END
for name in provider discovery completions capacity processes; do
    cc -Wall -Wextra -Werror -pthread "$root/tests/mpi/$name.c" -lfabric -o $name
done

run_libfabric_programs() {
    expect_traffic "fi_info" 0 -- sh -c 'fi_info --version && fi_info'
    expect_output "libfabric: $1"
    expect_output 'provider: lanai'
    expect_traffic "fi_pingpong" 10000000 -- sh pingpong 1000000
    expect_traffic "scatter/gather, FI_CLAIM, RMA, error entries and blocking reads" 800000 -- ./provider
    expect_traffic "the list of NICs, source addresses and hints" 1 --nodes 4 -- ./discovery
    expect_traffic "completion levels, cancellation, signals and closing" 3000000 -- ./completions
    expect_traffic "mpi4py" 4000000 \
        -- mpirun -np 3 "${checks[@]}" ring order unexpected_messages cancel_and_truncate collectives one_sided
}
run_libfabric_programs ''

FI_LOG_LEVEL=info lanai exec -- fi_info --caps FI_ATOMIC >log 2>&1 && fail_suite "fi_info succeeded with FI_ATOMIC"
expect_output 'cannot satisfy the hints: info->caps'
echo "ok      an unsupported hint is logged"

lanai exec -- fi_info --env >log 2>&1 || fail_suite "fi_info --env"
expect_output FI_LANAI_PEER_TIMEOUT
echo "ok      the parameters are listed"

printf 'first-node = 40\nnodes = 4\n' >offset.toml
expect_traffic "source addresses on a machine whose first node is 40" 1 offset.toml -- ./discovery
LANAI_TRANSPORT=host expect_traffic "completion levels with the software transport" 3000000 -- ./completions
expect_traffic "queues that grow, and transfers above 1 GiB" 2000000000 -- ./capacity
expect_traffic "a forked peer and a killed one" 600000 -- ./processes
LANAI_TRANSPORT=host expect_traffic "a stopped peer" 600000 -- ./processes
printf '[[link]]\nloss = "30%%"\n' >heavy-loss.toml
expect_traffic "writers that exit on their completion" 1 heavy-loss.toml -- ./processes lossy

expect_traffic "more nonblocking sends than the transmit queue's size" 130000000 \
    -- mpirun -np 2 "${checks[@]}" many_isends
expect_traffic "mpi4py on three threads" 6000000 -- mpirun -np 2 "${checks[@]}" threads
LANAI_TRANSPORT=host expect_traffic "mpi4py with the software transport" 4000000 \
    -- mpirun -np 3 "${checks[@]}" ring order unexpected_messages collectives
expect_traffic "NetPIPE's integrity mode" 10000000 -- mpirun -np 2 NPopenmpi -i -n 3 -u 2097152
expect_output 'Integrity check passed'
grep -qi 'failed' log && fail_suite "NetPIPE's integrity mode"

sed 's/^1000 \( *Ns\)/400 \1/' /usr/share/doc/hpcc/examples/_hpccinf.txt >hpccinf.txt
expect_traffic "HPC Challenge on four ranks" 10000000 -- mpirun -np 4 hpcc
expect_output '^Success=1' hpccoutf.txt
expect_output '^MPIRandomAccess_Errors=0' hpccoutf.txt

printf '[[link]]\nloss = "2%%"\ncorruption = "1%%"\nreordering = "2%%"\n' >lossy.toml
expect_traffic "a lossy link" 2000000 lossy.toml -- mpirun -np 2 "${checks[@]}" ring order collectives
expect_output 'lanai: lost [1-9]'
expect_traffic "a wide-area link" 1 "$root/docs/clusters/two-sites.toml" -- mpirun -np 4 "${checks[@]}" wan_latency

lanai exec -- mpirun -np 3 "${checks[@]}" ring killed_rank >log 2>&1 && fail_suite "a job with a killed rank succeeded"
expect_output 'signal 9'
[[ -z $(ls -A tmp) ]] || fail_suite "temporary files remain: $(ls -A tmp)"
for name in python3 mpirun lanai; do
    pgrep --ns $$ --nslist net --exact $name && fail_suite "$name is still running"
done
echo "ok      a killed rank ends the job, and no file or process remains"

# A second machine: a network namespace with its own firmware process, whose switch is bridged to ours.
unshare --net sleep 600 &
remote_pid=$!
until [[ $(readlink /proc/$remote_pid/ns/net) != $(readlink /proc/$$/ns/net) ]]; do sleep 0.05; done
ip link add wire type veth peer wire netns $remote_pid
cat >machine <<'END'
echo "first-node = $2" >"$1.toml"
ip tuntap add lanai0 mode tap
ip link add switch type bridge
for link in lanai0 wire; do ip link set $link master switch up; done
ip link set switch up
exec lanai sim "$1.toml" --dir "$1" --tap lanai0 2>/dev/null
END
sh -e machine local 0 &
nsenter --target $remote_pid --net sh -e machine remote 2 &
until [[ -S local/nic1.sock && -S remote/nic1.sock ]]; do kill -0 $! && sleep 0.05; done
mpirun --oversubscribe -np 4 lanai exec --device local/nic0.sock,remote/nic0.sock,remote/nic1.sock,local/nic1.sock \
    -- "${checks[@]}" ring order collectives one_sided >log 2>&1 || fail_suite "two machines"
link_bytes=$(awk '$1 == "wire:" { print ($2 < $10 ? $2 : $10) }' /proc/net/dev)
((link_bytes > 4000000)) || fail_suite "two machines: the link carried $link_bytes bytes; expected more than 4000000"
echo "ok      two machines joined by TAP ($link_bytes bytes in each direction)"

if [[ ! -e $cache/libfabric2/lib/libfabric.so.1 ]]; then
    echo "the rest of this suite needs micromamba, to get libfabric 2" >&2
    exit 77
fi
echo "With conda-forge's libfabric 2:"
LD_LIBRARY_PATH=$cache/libfabric2/lib run_libfabric_programs 2
