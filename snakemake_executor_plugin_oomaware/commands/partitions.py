"""`oomaware partitions`: write a partition file from the cluster's own limits."""

import argparse
from pathlib import Path

from ..errors import UsageError
from ..model.cluster import Cluster
from ..model.text import one_line
from . import terminal
from .terminal import Exit, Subparsers, add_command, overwrite


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "partitions",
        run,
        summary="write a partition file from the cluster's limits",
        description="List each partition's limits as YAML. Given that file with "
        "--oomaware-partition-config, the executor picks a partition for each attempt.",
        example="oomaware partitions -o partitions.yaml\noomaware partitions north,south",
    )
    parser.add_argument(
        "clusters",
        metavar="CLUSTERS",
        nargs="?",
        default="",
        help="a comma list; default: this one",
    )
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="default: stdout")


def run(args: argparse.Namespace) -> int:
    from ..site.partition_file import listing

    clusters: list[str | None] = args.clusters.replace(",", " ").split() or [None]
    sites = {cluster: ask_slurm(cluster) for cluster in clusters}
    partitions = [partition for site in sites.values() for partition in site.partitions.values()]
    if closed := [partition.name for partition in partitions if not partition.public]:
        terminal.note(f"Left out, as hidden, closed or for root only: {', '.join(closed)}.")
    if len(closed) == len(partitions):
        terminal.note("SLURM lists no partition that is open to you.")
        return Exit.NO
    if args.output:
        write_partition_file(args.output, listing(sites).encode())
    else:
        print(listing(sites), end="")
    terminal.note("Jobs may go to any partition in the file: remove those you don't want to use.")
    return Exit.OK


def write_partition_file(path: Path, data: bytes) -> None:
    """Write the file, and back up an earlier one that differs."""
    try:
        if path.is_file() and path.read_bytes() not in (data, b""):
            kept = f" The earlier file is in {overwrite(path, data, label='old')}."
        else:
            path.write_bytes(data)
            kept = ""
    except OSError as error:
        raise UsageError(f"Can't write {path}: {error.strerror}.") from error
    terminal.note(f"Wrote {path}.{kept}")


def ask_slurm(cluster: str | None = None) -> Cluster:
    from ..slurm.client import CommandError, Commands
    from ..slurm.survey import survey

    try:
        return survey(Commands(), cluster)
    except CommandError as error:
        raise UsageError(f"can't ask SLURM about the cluster: {one_line(error)}") from None
