#!/bin/bash
# keeper.sh STATE COMMAND...
#
# Runs COMMAND as process 1 of new namespaces, inside the new cgroups that STATE/cgroups lists,
# then removes those and STATE. COMMAND ends when its standard input closes, and the kernel ends
# the rest of the namespace with it. So all is cleaned up however the caller dies.
state=$1
shift
umask 022
mapfile -t cgroups <"$state/cgroups"

(
    for cgroup in "${cgroups[@]}"; do
        mkdir "$cgroup" && echo $BASHPID >"$cgroup/cgroup.procs" || exit
    done
    exec unshare --mount --pid --net --uts --ipc --cgroup --kill-child "$@"
)

for cgroup in "${cgroups[@]}"; do
    for _ in {1..100}; do # the kernel takes a moment to let go of a dead process's cgroup
        [[ -d $cgroup ]] || break
        find "$cgroup" -depth -type d -delete || sleep 0.1
    done
done
rm -rf --one-file-system "$state"
