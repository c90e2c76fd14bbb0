#!/bin/bash
# Tests the LANai processor, loader and disassembler against clang and LLVM, and runs the example firmware.
set -euo pipefail

# shellcheck source=tests/need.sh
. tests/need.sh
need clang clang
need llvm-mc llvm
if [[ $(clang --print-targets) != *lanai* ]]; then
    echo "this suite needs a clang with the lanai target, such as Debian's" >&2
    exit 77
fi

run_ignored_tests llvm
run_ignored_tests cli example_firmware::
