#!/bin/bash
# Process 1 of the guest, once the initramfs has mounted the disk and $SHARE.
set -eu
export PATH=/usr/sbin:/usr/bin

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
ln -s /proc/self/fd /dev/fd
for stream in 0:stdin 1:stdout 2:stderr; do ln -s "fd/${stream%:*}" "/dev/${stream#*:}"; done

# What systemd would have prepared for slurmd.
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir /sys/fs/cgroup/system.slice
echo +cpuset +cpu +memory | tee /sys/fs/cgroup/{.,system.slice}/cgroup.subtree_control

mount --mkdir -t 9p -o ro,trans=virtio,cache=loose,msize=512000 view /host
mapfile -t paths <"$SHARE/paths"
bash "$SHARE/expose.sh" /host "" "${paths[@]}"

touch "$SHARE/listening"
exec bash "$SHARE/serve.sh"
