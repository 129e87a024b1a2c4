"""Load a workflow as a run would, for the commands that only look at it.

Snakemake's own command line does the work, so that profiles and every option mean what they
mean in a run. It is stopped when the DAG is built.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any, NoReturn, TypeVar

from snakemake import cli

from ..errors import UsageError
from . import compat

_T = TypeVar("_T")
_NOT_A_RUN = "After `--`, give the options of a run, and no other action such as --unlock."


class _Leave(BaseException):
    """Carries an error of ours past Snakemake's error handling."""


def inspect_workflow(argv: Sequence[str], look: Callable[[Any], _T]) -> _T:
    """Call `look` with the workflow that `snakemake ARGV` would run, in its working directory.

    Meanwhile all that is printed goes to stderr. Snakemake prints its own errors.
    """
    compat.RUNNING.require()
    compat.LOOKING.require()
    results: list[_T] = []

    def keep_result(workflow: Any) -> None:
        try:
            results.append(look(workflow))
        except (UsageError, OSError) as error:
            raise _Leave(error) from None

    try:
        with redirect_stdout(sys.stderr), compat.stopping_at_dag(keep_result, _refuse):
            no_error = cli.args_to_api(*_parse(argv))
    except _Leave as leave:
        raise leave.args[0] from None
    except SystemExit as stop:  # argparse, or the Snakefile itself
        said = stop.code if isinstance(stop.code, str) else "see its message above"
        raise UsageError(f"Snakemake stopped before it had built the DAG: {said}.") from None
    except Exception as error:
        raise UsageError(f"Snakemake can't use these options: {error}") from error
    if not results:
        raise UsageError(
            _NOT_A_RUN if no_error else "Snakemake can't load the workflow; see above."
        )
    return results[0]


def _parse(argv: Sequence[str]) -> tuple[Any, Any]:
    """As for a real run: a dry run would cap threads and ignore groups."""
    parser, args = cli.parse_args(list(argv))
    compat.patch(args, executor="oomaware", jobs=args.jobs or sys.maxsize)
    compat.patch(args, dryrun=False, touch=False, nolock=True)
    if hasattr(args, "logger"):  # plugins for that came with Snakemake 9
        compat.patch(args, logger=[])
    return args, parser


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Leave(UsageError(_NOT_A_RUN))
