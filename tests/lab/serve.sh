#!/bin/bash
# Process 1 inside a machine. Each line of standard input names a folder that holds a `command`
# to run; its results go to the same folder. The machine ends with the input.
export PATH=/usr/sbin:/usr/bin

mount --mkdir -t tmpfs tmpfs /dev/shm
mount --mkdir -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts
hostname login
ip link set lo up
ip address add 127.0.0.2/8 dev lo # getaddrinfo doubts that IPv4 exists if it sees only 127.0.0.1

while read -r folder; do
    {
        setsid bash "$folder/command" <"$folder/stdin" >"$folder/stdout" 2>"$folder/stderr"
        echo $? >"$folder/status"
    } 2>/dev/null &
done

# A frozen process cannot die.
[[ ! -d /sys/fs/cgroup/freezer ]] || find /sys/fs/cgroup/freezer -mindepth 2 -name freezer.state \
    -exec sh -c 'echo THAWED >"$0"' {} \;
