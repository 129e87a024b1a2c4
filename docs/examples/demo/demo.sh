#!/bin/bash
# What `make demo` runs on a private cluster. It also works on any SLURM cluster that has
# bowtie2, samtools and Debian's bowtie2-examples.
set -eu

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

show snakemake --workflow-profile profile
show cat results/long.coverage.txt
show oomaware report
