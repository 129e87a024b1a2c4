"""The one Snakemake inside a job. It runs exactly the Ticket's jobs, once, with their grant.

Snakemake's flags can't say that: a rule's `retries:` beats `--retries 0`, `--set-resources` can't
tell two members of one rule apart, and `--target-jobs` splits wildcards at commas and strips
their quotes. So this module starts Snakemake itself, and overrides those few things.
"""

import gc
import os
import subprocess
import sys
from typing import Any

from ..jobstep import allocation
from ..jobstep.relay import Relay
from ..jobstep.spool import Ticket, add_note, read_ticket
from .grants import scaled, with_grant


def main(ticket_path: str, notes: str, member: str | None = None) -> int:
    """With `member`, run only that target: a group gives `run:` and `shadow:` their own process."""
    ticket = read_ticket(ticket_path)
    if ticket is None:
        print("oomaware: this attempt has been withdrawn", file=sys.stderr)
        return 1
    if member is not None:
        return 0 if _run(ticket, ticket_path, notes, int(member)) else 1
    relay = Relay(notes)
    relay.start()
    succeeded = _run(ticket, ticket_path, notes, None)
    relay.finish(succeeded=succeeded)
    return 0 if succeeded else 1


def _run(ticket: Ticket, ticket_path: str, notes: str, member: int | None) -> bool:
    gc.disable()  # imports leave next to no garbage, and looking for it is an eighth of the start
    _skip_idle_plugins()
    from snakemake import cli
    from snakemake.exceptions import print_exception
    from snakemake_interface_executor_plugins.utils import TargetSpec

    launch = ticket.launch
    argv, targets = launch["argv"], launch["targets"]
    _forbid_retries()
    _show_grants(ticket)
    _note_exit_codes(notes)
    _spawn_members_alike(ticket, [ticket_path, notes])
    if member is not None:
        argv = [*argv, "--mode=subprocess", "--force-use-threads", "--quiet", "progress", "rules"]
        targets = [targets[member]]
    try:
        parser, args = cli.parse_args(argv)
        gc.freeze()
        gc.enable()
        args.target_jobs = [TargetSpec(each["rule"], each["wildcards"]) for each in targets]
        args.allowed_rules = {each["rule"] for each in targets}
        if member is None:
            args.wait_for_files = set(launch["wait_for"])
            args.unneeded_temp_files = set(launch["unneeded_temp"])
        args.scheduler = "greedy"  # there is next to nothing to choose, so start no solver
        args.max_jobs_per_timespan = None  # its timer would hold the job for another second
        return bool(cli.args_to_api(args, parser))
    except Exception as error:
        print_exception(error)
        return False


def _skip_idle_plugins() -> None:
    """A job neither submits nor reports, and the plugins for that bring numpy, PIL or pandas.

    Snakemake's built-in executors stay. It looks for the others as soon as it is imported.
    """
    from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry
    from snakemake_interface_report_plugins.registry import ReportPluginRegistry

    ExecutorPluginRegistry.module_prefix = "no such package"  # type: ignore[assignment]
    ReportPluginRegistry.collect_plugins = lambda registry: setattr(registry, "plugins", {})


def _forbid_retries() -> None:
    from snakemake.rules import Rule

    Rule.restart_times = property(lambda _: 0, lambda _, __: None)


def _show_grants(ticket: Ticket) -> None:
    from snakemake.rules import Rule

    pulse = allocation.describe(os.environ, ticket)
    granted_mb, node_mb = pulse.request_mb, pulse.mem_mb
    grants = {
        _key(each["rule"], each["wildcards"]): scaled(
            each["grant"], granted_mb or 1, ticket.mem_mb or 1
        )
        for each in ticket.launch["targets"]
    }
    as_written = Rule.expand_resources

    def expand_resources(rule: Any, wildcards: Any, *args: Any, **kwargs: Any) -> Any:
        resources = as_written(rule, wildcards, *args, **kwargs)
        grant = grants.get(_key(rule.name, wildcards))
        own = resources.get("mem_mb")  # a member's may have been unknown at submission
        if grant and "mem_mb" not in grant and node_mb and isinstance(own, int) and own > node_mb:
            grant = {**grant, "mem_mb": node_mb}
        return with_grant(resources, grant) if grant else resources

    Rule.expand_resources = expand_resources


def _note_exit_codes(notes: str) -> None:
    """Snakemake exits with 1 whatever the rule's command exited with."""
    from snakemake.executors import local

    run_rule = local.run_wrapper

    def run_and_note(*args: Any) -> None:
        try:
            run_rule(*args)
        except Exception as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, subprocess.CalledProcessError):
                cause = cause.__context__
            if isinstance(cause, subprocess.CalledProcessError):
                code = cause.returncode
                add_note(notes, rule_exit_code=128 - code if code < 0 else code)
            raise

    local.run_wrapper = run_and_note


def _spawn_members_alike(ticket: Ticket, arguments: list[str]) -> None:
    from snakemake.exceptions import SpawnedJobError
    from snakemake.executors import local

    keys = [_key(each["rule"], each["wildcards"]) for each in ticket.launch["targets"]]

    def spawn_job(_: Any, job: Any) -> None:
        member = keys.index(_key(job.rule.name, job.wildcards_dict))
        command = [sys.executable, "-m", __spec__.name, *arguments, str(member)]
        if subprocess.call(command, cwd=ticket.workdir):
            raise SpawnedJobError

    local.Executor.spawn_job = spawn_job


def _key(rule: str, wildcards: Any) -> tuple[str, frozenset[tuple[str, str]]]:
    return rule, frozenset(wildcards.items())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
