"""Which jobs can run without a Snakemake of their own (`--oomaware-direct`), and why not."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# Flags that the runner implements, or that mean nothing inside a job. Any other, also one that a
# later Snakemake brings, needs Snakemake.
_OUTPUT_FLAGS = {
    *("directory", "ensure", "protected", "touch"),
    *("access_pattern", "local", "multiext", "path_modified", "report", "temp"),
}
_INPUT_FLAGS = {
    *_OUTPUT_FLAGS,  # an input that is `rules.NAME.output` keeps them
    *("ancient", "before_update", "checkpoint_target", "from_queue", "unpack", "update"),
}
_FLAG_NAMES = {"storage_object": "storage", "sourcecache_entry": "workflow.source_path"}
_SHARED = frozenset(
    ["input-output", "persistence", "software-deployment", "source-cache", "sources"]
)
_UNDECIDED = "<TBD>"  # how Snakemake writes a value that it has put off until the job runs
_SHORTEST_SECRET = 4  # a shorter value is found in any command by chance


@dataclass(frozen=True, slots=True)
class JobTraits:
    """What bears on the choice. The defaults are those of a plain `shell:` job."""

    wanted: bool = True  # False with `oom_direct=0`
    action: str = "shell"  # the directive that says what to run, or "group"
    directives: tuple[str, ...] = ()  # those in effect of benchmark, cache and shadow
    input_flags: frozenset[str] = frozenset()
    output_flags: frozenset[str] = frozenset()  # with those of its logs
    shared: frozenset[str] = _SHARED  # `--shared-fs-usage`
    has_record_files: bool = True  # Snakemake keeps its metadata in files, not in a database
    node_resources: tuple[str, ...] = ()  # those that it uses and that only its node can work out
    source_caches: tuple[str, ...] = ()
    secrets: Mapping[str, str] = field(default_factory=dict)  # environment variables
    lost_variables: tuple[str, ...] = ()  # the Snakefile sets them, and sbatch won't pass them on
    # Known once the command has been worked out:
    command: str = ""
    error: str = ""
    needs_script: bool = False  # it is too long for an argument, and wrapped in a special way


def obstacle(job: JobTraits) -> str:
    """Why the job needs Snakemake inside it; "" if it can run directly."""
    if not job.wanted:
        return "its rule has oom_direct=0"
    if job.action == "group":
        return "it is a group job"
    if job.action != "shell":
        return f"its rule has `{job.action}:`, not `shell:`"
    if job.directives:
        return f"its rule has `{job.directives[0]}:`"
    if flags := (job.input_flags - _INPUT_FLAGS) | (job.output_flags - _OUTPUT_FLAGS):
        return f"one of its files uses {_FLAG_NAMES.get(min(flags), min(flags))}()"
    if unshared := _SHARED - job.shared:
        return f"--shared-fs-usage leaves out {min(unshared)}"
    if not job.has_record_files:
        return "only Snakemake can write to the database of --persistence-backend"
    if job.node_resources:
        return f"its resource {job.node_resources[0]} is worked out on the node"
    if job.lost_variables:
        return f"the Snakefile sets ${job.lost_variables[0]}, which a job does not inherit"
    if job.error:
        return f"its command could not be worked out on the submit host ({job.error})"
    if _UNDECIDED in job.command:
        return "its params depend on a value that only the node knows, such as tmpdir"
    if any(folder in job.command for folder in job.source_caches):
        return "its command names a file from workflow.source_path()"
    if names := [name for name, value in job.secrets.items() if _holds(job.command, value)]:
        return f"its command holds the value of ${min(names)}, which must not be written to disk"
    if job.needs_script:
        return "its command is very long, and runs in a container or under shell_exec"
    return ""


def _holds(command: str, value: str) -> bool:
    """Quoting for a shell changes a value at its apostrophes, and only there."""
    longest = max(value.split("'"), key=len)
    return len(value) >= _SHORTEST_SECRET and longest in command
