"""Play stories on a throw-away cluster, and print those that end differently than locally.

python -m tests.stories 300                        # seeds 0 to 299
python -m tests.stories --seeds 7 12 --tell        # only print these
python -m tests.stories 50 --checkout ../release   # test the commit that is checked out there
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tests.lab import SITES, Cluster, venvs
from tests.lab.host import LAB, call
from tests.stories import workflow
from tests.stories.comparison import fault
from tests.stories.story import Story, make_up


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m tests.stories",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("count", nargs="?", type=int, help="play this many stories")
    which.add_argument("--seeds", nargs="+", type=int, help="play these")
    parser.add_argument("--tell", action="store_true", help="print the stories, and play none")
    parser.add_argument("--checkout", type=Path, help="test the executor of this git checkout")
    parser.add_argument("--site", choices=SITES, default="trixie")
    parser.add_argument("--cached-fs", type=float, default=30, help="seconds; 0 is a local disk")
    parser.add_argument("--workers", type=int, default=3, help="stories at a time")
    return parser


def environment_of(checkout: Path) -> str:
    """Name a Python environment with the locked Snakemake and the checkout's commit."""
    commit = call("git", "-C", checkout, "rev-parse", "HEAD").strip()
    plugin = f"git+{checkout.resolve().as_uri()}@{commit}"
    venvs.REQUIREMENTS["checkout"] = ("snakemake", plugin, f"--constraint={venvs.LOCK}")
    return "checkout"


def main() -> int:
    options = parser().parse_args()
    stories = [make_up(seed) for seed in options.seeds or range(options.count)]
    if options.tell:
        for story in stories:
            print(
                f"===== Seed {story.seed}",
                workflow.files(story.rules)["Snakefile"],
                story,
                sep="\n",
            )
        return 0
    environment = environment_of(options.checkout) if options.checkout else "locked"
    # Jobs that wait at their gates must leave room for all others.
    site = replace(SITES[options.site], cpus=16 * options.workers, mem_mb=16000 * options.workers)
    site = replace(site, cached_fs=options.cached_fs)
    with Cluster(site, environment, {"PYTHONPATH": str(LAB / "startup")}) as cluster:

        def passes(story: Story) -> bool:
            report = fault(cluster, story)
            print(report or f"Seed {story.seed} ends the same.", flush=True)
            return not report

        with ThreadPoolExecutor(options.workers) as pool:
            failed = [
                s.seed for s, ok in zip(stories, pool.map(passes, stories), strict=True) if not ok
            ]
    print(f"{len(failed)} of {len(stories)} stories differ:", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
