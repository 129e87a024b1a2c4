"""sbatch options that the user wrote, as in `slurm_extra`. They are never given to a shell."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence

OWNED = {
    "--job-name": "jobs are found by name; use --oomaware-jobname",
    "--output": "use --oomaware-logdir",
    "--error": "use --oomaware-logdir",
    "--open-mode": "a requeued job must keep its log",
    "--mem": "use the resource mem_mb, which can grow",
    "--mem-per-cpu": "use the resource mem_mb_per_cpu, which can grow",
    "--time": "use the resource runtime, which can grow",
    "--partition": "use the resource slurm_partition, whose limits are checked",
    "--array": "use --oomaware-array-jobs",
    "--export": "the job needs Snakemake's environment",
    "--wrap": "the job must run our script",
    "--wait": "sbatch must return at once",
    "--quiet": "sbatch must name the job",
    "--test-only": "sbatch must submit the job",
}
_SHORT = (
    "a:array A:account b:begin B:extra-node-info c:cpus-per-task C:constraint d:dependency D:chdir "
    "e:error F:nodefile G:gpus H:hold i:input J:job-name k:no-kill L:licenses m:distribution "
    "M:clusters n:ntasks N:nodes o:output O:overcommit p:partition q:qos Q:quiet s:oversubscribe "
    "S:core-spec t:time v:verbose w:nodelist W:wait x:exclude"
)
_LONG = {f"-{each[0]}": f"--{each[2:]}" for each in _SHORT.split()} | {"--cluster": "--clusters"}
_VALUE_IS_OPTIONAL = {"--nice", "--exclusive", "--propagate", "--no-kill", "--oom-kill-step"}


def split_extra(text: str) -> tuple[str, ...]:
    """Return sbatch arguments, or raise ValueError."""
    words = _split(text)
    if len(words) == 1 and text.strip()[0] in "'\"":  # a layer that a profile left over
        words = _split(words[0])
    for flag, value, spelled in parse_options(words):
        if flag in _VALUE_IS_OPTIONAL and len(spelled) > 1:
            raise ValueError(f"sbatch would take {value!r} for a script; write '{flag}={value}'")
        owned = which_of(OWNED, flag)
        if owned and (owned, value) != ("--open-mode", "append"):
            raise ValueError(f"it can't set {owned}: {OWNED[owned]}")
    return tuple(words)


def take(words: Sequence[str], wanted: str) -> tuple[str | None, tuple[str, ...]]:
    """The value of a long option, however it is spelled, and the words without it."""
    options = list(parse_options(words))
    values = [value for flag, value, _ in options if flag == wanted]
    rest = tuple(word for flag, _, spelled in options if flag != wanted for word in spelled)
    return (values[-1] if values else None), rest


def signal_batch_step(words: Sequence[str]) -> tuple[str, ...]:
    """Aim `--signal` at the batch step, for a job that has no other step to receive it."""
    value, rest = take(words, "--signal")
    if not value:
        return tuple(words)
    where, _, what = value.rpartition(":")
    return (*rest, f"--signal={'R' if 'R' in where.upper() else ''}B:{what}")


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        example = "--nice=5 --comment='two words'"
        raise ValueError(f"{str(error).lower()}; write for example {example}") from error


def parse_options(words: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Each option's long name, its value and the words that spell it."""
    waiting = list(words)
    while waiting:
        spelled = [waiting.pop(0)]
        match = re.fullmatch(r"(--\w[\w-]*|-[A-Za-z])=?(.*)", spelled[0], re.DOTALL)
        if not match:
            raise ValueError(f"{spelled[0]!r} is not an option; write for example '--nice=5'")
        flag, value = match.groups()
        if spelled[0] == flag and waiting and not re.match(r"--?[A-Za-z]", waiting[0]):
            value = waiting.pop(0)
            spelled.append(value)
        yield _LONG.get(flag, flag), value, spelled


def which_of(options: Collection[str], flag: str) -> str | None:
    """The one that the flag means. sbatch accepts any unambiguous start of a long option."""
    return next((each for each in sorted(options) if len(flag) > 3 and each.startswith(flag)), None)
