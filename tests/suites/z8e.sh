#!/bin/bash
# Runs Myricom's firmware, from Debian's package firmware-myricom, on the z8e model. Each argument selects a part; the
# default is all of them.
#   selftest      `lanai selftest` on each image
#   tables        the Ethernet, offload, fault and software-transport tests on the eth and rss_ethp images
#   differential  the comparison of the behavioural Myri-10G model with the firmware
#   linux         Linux's myri10ge driver in a guest
set -euo pipefail
# shellcheck source=tests/need.sh
. tests/need.sh

target=${CARGO_TARGET_DIR:-target}
fetch_packages
LANAI_TEST_IMAGES=$(realpath "$target/vm/guest/usr/lib/firmware")
export LANAI_TEST_IMAGES
images=("$LANAI_TEST_IMAGES"/myri10ge_{eth,ethp,rss_eth,rss_ethp}_z8e.dat)

run_selftest() {
    local image lanai=$target/debug/lanai
    for image in "${images[@]}"; do
        echo "selftest on ${image##*/}"
        "$lanai" exec --strict --nodes 2 --model z8e --firmware "$image" -- "$lanai" selftest nic0 --peer nic1
    done
}

run_tables() {
    local image
    for image in "$LANAI_TEST_IMAGES"/myri10ge_{eth,rss_ethp}_z8e.dat; do
        # The emulator does not know the firmware's rings, and only the rss images have several queues.
        local -a skipped=(--skip queues_show_)
        [[ $image == *_rss_* ]] || skipped+=(--skip multiqueue_)
        echo "tests on ${image##*/}"
        LANAI_TEST_FIRMWARE=$image run_ignored_tests stack ::z8e:: "${skipped[@]}"
    done
}

run_differential() { run_ignored_tests differential; }

run_linux() { Z8E_IMAGE=${images[0]} bash tests/suites/vm.sh myri10ge; }

build_workspace
(($#)) || set -- selftest tables differential linux
for part; do
    "run_$part"
done
