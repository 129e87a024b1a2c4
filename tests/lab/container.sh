#!/bin/bash
# container.sh STATE IMAGE PATH...
#
# Process 1 of a container: a throw-away layer over IMAGE, in which STATE/share (writable) and
# each PATH (read-only) appear where they are on the host.
set -eu
state=$1 image=$2 root=$1/root
shift 2

read -r host_pid _ </proc/self/stat
echo "$host_pid" >"$state/pid"

mkdir "$state"/{root,upper,work}
mount -t overlay overlay "$root" \
    -o "lowerdir=$image,upperdir=$state/upper,workdir=$state/work,volatile"
mount -t proc proc "$root/proc"
mount -t sysfs -o ro sysfs "$root/sys"
mount -t tmpfs -o mode=755 tmpfs "$root/sys/fs/cgroup"
for controllers in $LAB_HIERARCHIES; do
    mount --mkdir -t cgroup -o "$controllers" cgroup "$root/sys/fs/cgroup/$controllers"
    [[ $controllers != *,cpuacct ]] || ln -s "$controllers" "$root/sys/fs/cgroup/cpuacct"
done

bash "${0%/*}/expose.sh" "" "$root" "$@"
mount --mkdir --bind "$state/share" "$root$state/share"

# Under chroot, the kernel would give Apptainer no user namespace.
cd "$root"
pivot_root . .
/usr/bin/umount --lazy .
cd /
exec /bin/bash "$state/share/serve.sh"
