#!/bin/bash
# Checks that the firmware process delivers interrupts to a driver in a mount namespace whose /proc is empty.
set -euo pipefail

if ! unshare --map-root-user --mount mount -t tmpfs none /proc; then
    echo "this suite needs user and mount namespaces" >&2
    exit 77
fi
# shellcheck source=tests/need.sh
. tests/need.sh
build_workspace
LANAI_DIR=$(mktemp -d)
export LANAI_DIR lanai=${CARGO_TARGET_DIR:-target}/debug/lanai
trap 'rm -rf "$LANAI_DIR"' EXIT

unshare --map-root-user --mount bash -euo pipefail <<'END'
mount -t tmpfs none /proc
"$lanai" sim &
trap 'kill $!; wait' EXIT
for _ in {1..200}; do
    [[ -S $LANAI_DIR/control.sock ]] && break
    sleep 0.1
done
"$lanai" selftest nic0 --peer nic1 --only interrupts
END
