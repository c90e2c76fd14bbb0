# shellcheck shell=bash
# need PROGRAM PACKAGE: installs the Debian package PACKAGE if PROGRAM is not on the PATH. If the installation fails or
# requires a password, prints the install command and exits with status 77 (skipped).
need() {
    command -v "$1" >/dev/null && return
    local root_prefix=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || root_prefix=(sudo -n "${root_prefix[@]}")
    # Suites run concurrently, and apt does not wait for its locks.
    root_prefix=(flock --close "${BASH_SOURCE[0]}" "${root_prefix[@]}")
    echo "installing $2, for $1" >&2
    if "${root_prefix[@]}" apt-get update -qq &&
        "${root_prefix[@]}" apt-get install -y -qq --no-install-recommends "$2" >/dev/null; then
        return
    fi
    echo "this suite needs $1: sudo apt-get install $2" >&2
    exit 77
}

# Unpacks the packages of the VM rig, which include Myricom's firmware, into target/vm. Suites can run concurrently.
fetch_packages() {
    local directory=${CARGO_TARGET_DIR:-target}/vm
    mkdir -p "$directory"
    flock "$directory" tests/vm/fetch.sh "$directory"
}

# run_ignored_tests TARGET ARGUMENTS...: runs the selected ignored tests of TARGET, and fails if there are none. The
# caller must have set pipefail.
run_ignored_tests() {
    cargo test --quiet --locked --workspace --test "$1" -- --ignored "${@:2}" |
        awk '{ print } / [1-9][0-9]* passed/ { has_passed = 1 } END { exit !has_passed }'
}

# Builds the programs, libraries and examples. Cargo resolves features from the selected targets, so this selects
# targets with the same features as `cargo test --workspace` to avoid a second compilation.
build_workspace() {
    cargo build --quiet --locked --workspace --lib --bins --examples
}
