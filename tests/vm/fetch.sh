#!/bin/bash
# fetch.sh DIR: unpacks QEMU, a kernel and the guest's programs from Debian packages into DIR, without installing them.
# apt uses a private state directory and the host's Debian mirror (or DEBIAN_MIRROR). QEMU is from backports, because
# vfio-user-pci needs version 10.1 or later.
set -euo pipefail

mkdir -p "$1"
dir=$(realpath "$1")
stamp=$(sha256sum <"$0")
[[ -f $dir/stamp && $(<"$dir/stamp") == "$stamp" ]] && exit

skip_suite() {
    echo "$1" >&2
    exit 77
}

[[ $(uname -m) == x86_64 ]] || skip_suite "the VM rig needs an x86-64 host"
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
[[ -f $keyring ]] || skip_suite "the VM rig needs apt and the package debian-archive-keyring"
# shellcheck disable=SC2016 # apt expands the field
mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$' || true)}
[[ $mirror ]] || skip_suite "no Debian mirror is configured for apt: set DEBIAN_MIRROR"

rm -rf "${dir:?}"/{stamp,apt,qemu,kernel,valgrind,guest}
mkdir -p "$dir"/apt/{lists/partial,cache,none}
touch "$dir/apt/status"
for suite in trixie trixie-backports; do
    echo "deb [signed-by=$keyring] $mirror $suite main non-free-firmware"
done >"$dir/apt/sources.list"
apt=(-qq -o Dir::State::Lists="$dir/apt/lists" -o Dir::State::Status="$dir/apt/status"
    -o Dir::Cache="$dir/apt/cache" -o Dir::Etc::SourceList="$dir/apt/sources.list"
    -o Dir::Etc::SourceParts="$dir/apt/none" -o Debug::NoLocking=true -o Acquire::Languages=none
    -o Acquire::Retries=3 -o APT::Sandbox::User="$(id -un)")
apt-get "${apt[@]}" update --error-on=any

# unpack_packages SUBDIRECTORY APT-ARGUMENTS...: downloads packages and extracts them into DIR/SUBDIRECTORY.
unpack_packages() {
    local debs=$dir/apt/$1 root=$dir/$1
    shift
    mkdir -p "$debs/partial"
    (cd "$debs" && apt-get "${apt[@]}" -o Dir::Cache::Archives="$debs" "$@" >/dev/null)
    for deb in "$debs"/*.deb; do dpkg-deb -x "$deb" "$root"; done
}

with_dependencies=(install --yes --download-only --no-install-recommends)
image=$(apt-cache "${apt[@]:1}" depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
unpack_packages qemu "${with_dependencies[@]}" -t trixie-backports qemu-system-x86
unpack_packages kernel download "$image"
unpack_packages valgrind download valgrind
unpack_packages guest "${with_dependencies[@]}" busybox-static firmware-myricom ethtool iproute2 iperf3 libgcc-s1 \
    psmisc util-linux

rm -r "$dir/apt"
echo "$stamp" >"$dir/stamp"
