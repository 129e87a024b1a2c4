"""Load a workflow as a run would, for the commands that only look at it.

Snakemake's own command line does the work, so that profiles and every option mean what they
mean in a run. It is stopped when the DAG is built, before it locks, deploys or starts anything.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from typing import Any, NoReturn, TypeVar
from unittest.mock import patch

from snakemake import cli
from snakemake.api import DAGApi
from snakemake.dag import DAG
from snakemake.workflow import Workflow

from ..errors import UsageError

_T = TypeVar("_T")
_NOT_A_RUN = "After `--`, give the options of a run, and no other action such as --unlock."


class _DagBuilt(BaseException):
    """Ends `Workflow.execute` early."""


class _Leave(BaseException):
    """Carries an error of ours past Snakemake's error handling."""


def inspect_workflow(argv: Sequence[str], look: Callable[[Any], _T]) -> _T:
    """Call `look` with the workflow that `snakemake ARGV` would run, in its working directory.

    Meanwhile all that is printed goes to stderr. Snakemake prints its own errors.
    """
    execute, build, output_settings = Workflow.execute, DAG.init, cli.OutputSettings
    results: list[_T] = []

    async def build_and_stop(dag: Any, *args: Any, **kwargs: Any) -> None:
        await build(dag, *args, **kwargs)
        await dag.update_checkpoint_dependencies()
        await dag.postprocess(update_needrun=False)
        raise _DagBuilt

    def look_instead(workflow: Any, *args: Any, **kwargs: Any) -> None:
        with suppress(_DagBuilt):
            execute(workflow, *args, **kwargs)
        try:
            results.append(look(workflow))
        except (UsageError, OSError) as error:
            raise _Leave(error) from None

    def without_log_file(**settings: Any) -> Any:
        return output_settings(**settings | {"dryrun": True})

    actions = {name for name in vars(DAGApi) if not name.startswith("_")}
    refusals: dict[str, Any] = dict.fromkeys(actions - {"execute_workflow"}, _refuse)
    try:
        with (
            redirect_stdout(sys.stderr),
            patch.object(cli, "OutputSettings", without_log_file),
            patch.object(Workflow, "execute", look_instead),
            patch.multiple(DAG, init=build_and_stop, sanitize_local_storage_copies=_keep_files),
            patch.multiple(DAGApi, **refusals),
        ):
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
    args.executor, args.jobs = "oomaware", args.jobs or sys.maxsize
    args.dryrun = args.touch = False
    args.nolock, args.logger = True, []
    return args, parser


async def _keep_files(dag: Any) -> None:
    """A run removes local copies of outputs in storage. Another run may be using them."""


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Leave(UsageError(_NOT_A_RUN))
