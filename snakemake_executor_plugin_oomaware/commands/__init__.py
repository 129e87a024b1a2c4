"""The `oomaware` command.

Each command is a module whose `register(subparsers)` adds it with `terminal.add_command`.
All of them are imported at every start, so heavy libraries are imported where they are used.
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from keyword import iskeyword

from ..errors import UsageError
from . import terminal
from .terminal import Exit

# In the order that `--help` lists them. Each is a module here; a keyword's ends with `_`.
COMMANDS: tuple[str, ...] = (
    "plan",
    "submit",
    "cancel",
    "status",
    "report",
    "explain",
    "suggest",
    "forget",
    "import",
    "doctor",
    "partitions",
    "migrate",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # wildcards may be in any encoding
    try:
        code = _dispatch(argv)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (UsageError, OSError) as error:
        terminal.note(f"oomaware: error: {error}")
        return Exit.USAGE
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] != "snakemake":
            raise
        terminal.note("oomaware: error: this command needs Snakemake in the same environment.")
        return Exit.USAGE
    return int(code)


def _dispatch(argv: Sequence[str] | None) -> int:
    try:
        args = _parse_arguments(list(sys.argv[1:] if argv is None else argv))
    except SystemExit as stop:  # argparse has printed help, the version or a complaint
        return int(stop.code or 0)
    code: int = args.run(args)
    return code


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Parse the command line. Some commands pass options on to Snakemake or to sbatch."""
    parser = _parser()
    end = argv.index("--") if "--" in argv else len(argv)
    args, unknown = parser.parse_known_args(argv[:end])
    if "sbatch_options" in args:
        args.sbatch_options = unknown
    elif not args.snakemake_options:
        return parser.parse_args(argv)
    elif unknown:
        raise UsageError(f"Unknown here: {' '.join(unknown)}. Snakemake's options go after `--`.")
    args.snakemake = argv[end + 1 :]
    return args


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="oomaware",
        description="See what ran out in a Snakemake run, what it cost, and what to change.",
        epilog="example:\n  oomaware report\n  oomaware explain --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"oomaware {_installed_version()}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        import_module(f".{name}_" if iskeyword(name) else f".{name}", __name__).register(subparsers)
    return parser


def _installed_version() -> str:
    try:
        return metadata.version("snakemake-executor-plugin-oomaware")
    except metadata.PackageNotFoundError:
        return "(not installed)"
