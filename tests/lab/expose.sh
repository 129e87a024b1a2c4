#!/bin/bash
# expose.sh FROM TO PATH...
#
# Shows each FROM/PATH at TO/PATH, read-only. The folders above a mount point are made here,
# open to all, so the modes of the host's folders don't matter.
set -eu
from=$1 to=$2
shift 2

[[ ! -d $to/root ]] || chmod 755 "$to/root"
for path in "$@"; do
    mkdir -p "$to${path%/*}/"
    if [[ -d $from$path ]]; then mkdir -p "$to$path"; else touch "$to$path"; fi
    mount --bind -o ro "$from$path" "$to$path"
done
