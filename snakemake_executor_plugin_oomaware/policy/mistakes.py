"""Resources that are valid, and yet unlikely to do what their author meant."""

from collections.abc import Iterator

from ..model.job import Resources

MISTAKEN = {
    **dict.fromkeys(["mem_gb", "mem_gib", "memory", "mem_per_node", "slurm_mem"], "mem_mb"),
    **dict.fromkeys(["mem_per_cpu", "mem_gb_per_cpu"], "mem_mb_per_cpu"),
    **dict.fromkeys(["time", "time_min", "walltime", "runtime_min", "slurm_time"], "runtime"),
    **dict.fromkeys(["partition", "queue"], "slurm_partition"),
    **dict.fromkeys(["cpus", "ncpus"], "cpus_per_task"),
    **dict.fromkeys(["gpus", "nvidia_gpu"], "gpu"),
    **dict.fromkeys(["node", "slurm_nodes"], "nodes"),
    "account": "slurm_account",
    "slurm_qos": "qos",
    "ntasks": "tasks",
    "slurm_gres": "gres",
    "slurm_constraint": "constraint",
    "gpu_manufacturer": "gpu_model",
    "slurm_requeue": "slurm_extra",
    "oom_max_mem": "oom_max_mem_mb",
    "oom_pattern": "oom_patterns",
    "oom_exit_code": "oom_exit_codes",
}
_SNAKEMAKES_DEFAULT_MB = 1000
_MB_PER_MIB = 1.048576


def mistakes(resources: Resources, rule: str) -> Iterator[str]:
    """A warning for each likely mistake. One about a name omits the rule, so it is said once."""
    for name, meant in {**MISTAKEN, **_unconverted(resources)}.items():
        if name in resources:
            yield f"The resource {name} is not passed to SLURM. Use {meant} for that."
    mem_mb = resources.get("mem_mb")
    if resources.get("mem_mb_per_cpu") and mem_mb and mem_mb != _SNAKEMAKES_DEFAULT_MB:
        yield (
            f"Rule {rule} has both mem_mb and mem_mb_per_cpu. mem_mb_per_cpu counts, and "
            "mem_mb only once it has grown past that with `attempt`."
        )


def _unconverted(resources: Resources) -> dict[str, str]:
    """`mem_mib`, or a `mem` without a unit, from which Snakemake 9.9 has derived no `mem_mb`."""
    mem, mem_mb, mem_mib = (resources.get(name) for name in ("mem", "mem_mb", "mem_mib"))
    if isinstance(mem, int) and mem != mem_mb:
        return {"mem": "mem_mb"}
    if mem is None and isinstance(mem_mib, int):
        in_step = isinstance(mem_mb, int) and abs(mem_mib * _MB_PER_MIB - mem_mb) < 2
        return {} if in_step else {"mem_mib": "mem_mb"}
    return {}
