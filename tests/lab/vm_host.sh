#!/bin/bash
# vm_host.sh STATE IMAGE PATH...
#
# Runs qemu until standard input closes. The guest has no network device, forgets what it writes
# to its disk, and gets STATE/share (writable) and each PATH (read-only) over 9p.
set -eu
state=$1 image=$2
shift 2

mkdir "$state/view"
bash "${0%/*}/expose.sh" "" "$state/view" "$@"
printf '%s\n' "$@" >"$state/share/paths"
cp "${0%/*}"/{expose,vm_guest}.sh "$state/share"

# NumPy, which Snakemake imports, needs more instructions than qemu's default CPU has.
export TMPDIR=$state
exec 3<&0
exec qemu-system-x86_64 -accel tcg -cpu Nehalem -m 2048 \
    -nodefaults -nic none -display none -no-reboot -serial stdio \
    -kernel "$image/vmlinuz" -initrd "$image/initramfs" \
    -append "console=ttyS0 quiet panic=-1 mitigations=off SHARE=$state/share" \
    -drive "file=$image/disk,format=raw,if=virtio,snapshot=on" \
    -virtfs "local,path=$state/share,mount_tag=share,security_model=passthrough" \
    -virtfs "local,path=$state/view,mount_tag=view,security_model=none,readonly=on,multidevs=remap" \
    < <(cat <&3; while kill $$; do sleep 0.2; done)
