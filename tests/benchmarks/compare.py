"""`make bench`: this executor beside the `slurm` executor, on one real cluster.

    python -m tests.benchmarks.compare [--repeats N] [MEASURE...]

Run it as root on an otherwise idle machine. It prints one Markdown row for each figure.
"""

import argparse
import os
import platform

from tests.benchmarks import along_the_dag, footprint, races, short_jobs
from tests.lab import Cluster, Site

SITE = Site(slurm_conf=("MaxJobCount=50000",))
MEASURES = {
    "races": races.against_the_incumbent,
    "caches": races.cost_of_caches,
    "allocation": races.where_the_allocation_goes,
    "reaction": races.kill_to_sbatch,
    "calls": races.commands_for_sixty_jobs,
    "waiting": footprint.while_waiting,
    "companion": footprint.companion,
    "loading": footprint.loading,
    "in-job-start": footprint.start_inside_a_job,
    "packed": short_jobs.packed,
    "heavy-snakefile": short_jobs.heavy_snakefile,
    "rules-in-a-row": along_the_dag.against_bare_sbatch,
    "rules-in-a-row-slurm": along_the_dag.against_the_incumbent,
    "pack-queue": along_the_dag.with_a_queue,
    "pack-waste": along_the_dag.waste,
    "pack-idle-cluster": along_the_dag.on_an_idle_cluster,
    "pack-caches": along_the_dag.with_caches,
    "pack-scale": short_jobs.scale,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    args = parser.parse_args()
    if unknown := set(args.measures) - MEASURES.keys():
        parser.error(f"no such measure: {', '.join(unknown)}")
    with Cluster(SITE) as cluster:
        slurm = cluster.run("sinfo", "--version").stdout.strip()
        print(f"{slurm}, {os.cpu_count()} cores, {platform.machine()}\n\n| Measure | |\n|---|---|")
        for name in args.measures or MEASURES:
            for measure, figure in MEASURES[name](cluster, args.repeats):
                print(f"| {measure} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
