#!/bin/bash
# Tests the emulator with Linux's myri10ge driver, and lanai's drivers with QEMU's NICs and Linux's VFIO.
# Each argument selects the scenario tests/vm/host/NAME.sh. The default is all but `unshared`.
set -euo pipefail
# shellcheck source=tests/vm/rig.sh
. tests/vm/rig.sh

build_workspace
build_guest debug "$target/debug/examples/vfio_probe"
if (($# == 0)); then
    for script in tests/vm/host/*.sh; do
        [[ $script == */unshared.sh ]] || set -- "$@" "${script##*/}"
    done
fi
for scenario; do
    # shellcheck source=/dev/null
    . "tests/vm/host/${scenario%.sh}.sh"
done
((failure_count == 0))
