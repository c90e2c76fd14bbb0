#!/bin/bash
# initramfs.sh DIR PROGRAM...: writes an initramfs to standard output. It contains the packages that fetch.sh unpacked
# in DIR, the scripts in guest/, and each PROGRAM.
set -euo pipefail

dir=$(realpath "$1")
shift
packages=$dir/guest
busybox=$packages/usr/bin/busybox
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"

mkdir -p "$root"/{dev,etc,proc,run,sys,tmp,usr/{bin,lib/x86_64-linux-gnu}}
ln -s usr/bin usr/lib usr/lib64 "$root"
ln -s usr/bin "$root/sbin"
cp -a "$packages/usr/lib64" "$root/usr"
cp -r "$packages/usr/lib/firmware" "$root/usr/lib"
cp -r "$(dirname "$0")/guest" "$root/rig"
ln -s rig/init "$root/init"
ln -s /rig/sudo "$root/usr/bin"
# shellcheck disable=SC2016 # literal backticks
sed -n '/^```sh$/,/^```$/ { /^```$/q; /^```/!p }' "$(dirname "$0")/../../docs/hardware.md" \
    >"$root/rig/quick-start-commands"
printf '%s\n' root:x:0:0::/:/bin/sh tester:x:1000:1000::/tmp:/bin/sh >"$root/etc/passwd"

libraries=$packages/usr/lib/x86_64-linux-gnu
loader=$libraries/ld-linux-x86-64.so.2
# libc loads libgcc_s with dlopen, so the loader's dependency list omits it.
cp "$loader" "$libraries/libgcc_s.so.1" "$root/usr/lib/x86_64-linux-gnu"
cp "$busybox" "$root/usr/bin"
for program in "$packages"/usr/{bin/{fuser,ip,iperf3,prlimit,setpriv},sbin/ethtool} "$@"; do
    # Unpacking is slow under emulation, so strip each program and copy only the libraries that it needs.
    strip --strip-debug -o "$root/usr/bin/${program##*/}" "$program"
    "$loader" --library-path "$libraries" --list "$program" | awk '$1 ~ /^lib/ { print $3 }' |
        xargs cp -L -t "$root/usr/lib/x86_64-linux-gnu"
done
chmod u+s "$root/usr/bin/setpriv" # for guest/sudo
if [[ -f $root/usr/bin/valgrind.bin ]]; then
    install -D -t "$root/usr/libexec/valgrind" \
        "$dir"/valgrind/usr/libexec/valgrind/{callgrind-amd64-linux,vgpreload_core-amd64-linux.so,default.supp}
fi

modules=$(echo "$dir"/kernel/usr/lib/modules/*)
version=${modules##*/}
mkdir -p "$root/usr/lib/modules/$version"
add_module() {
    local packed dependency unpacked=$root/usr/lib/modules/$version/$1.ko
    [[ -f $unpacked ]] && return
    packed=$(find "$modules" -name "${1//[-_]/[-_]}.ko.xz")
    "$busybox" xzcat "$packed" >"$unpacked"
    for dependency in $(tr '\0' '\n' <"$unpacked" | LC_ALL=C sed -n 's/^depends=//p' | tr , ' '); do
        add_module "$dependency"
    done
}
for module in myri10ge 8021q e1000e igb igbvf ixgbe virtio_net virtio-iommu vfio-pci vfio_iommu_type1; do
    add_module "$module"
done
"$busybox" depmod -b "$root" "$version"

(cd "$root" && find . | "$busybox" cpio -o -H newc -R 0:0 2>/dev/null)
