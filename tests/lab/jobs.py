"""SLURM's own record of jobs, read without accounting and without the code under test."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime

from tests.lab.cluster import Cluster
from tests.lab.config import OTHER_CONF

NO_VAL = str(2**32 - 2)
ENDED = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"),
    *("NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "DEADLINE"),
}
MEGABYTES = {"": 1, "M": 1, "G": 1024, "T": 1024**2}
COMPLETION_LOG_NAMES = {"Name": "JobName", "Tres": "TRES", "ProcCnt": "NumCPUs"}


@dataclass(frozen=True)
class Job:
    id: str  # "12", or "12_3" for an array task
    cluster: str  # "lab" or "other"
    name: str
    state: str
    mem_mb: int | None  # of the whole job
    runtime: int | None  # the time limit, in minutes
    partition: str
    cpus: int
    nodes: tuple[str, ...]  # empty while pending
    start: datetime | None
    end: datetime | None  # None until it has ended
    raw: dict[str, str] = field(repr=False)  # as `scontrol show job` names them

    @property
    def ended(self) -> bool:
        return self.state in ENDED


def all_jobs(cluster: Cluster) -> list[Job]:
    """Every job, oldest first. Those of a second cluster follow those of the first."""
    jobs = _jobs_of(cluster, "lab", "jobs.log")
    return (
        jobs + _jobs_of(cluster, "other", "other-jobs.log") if cluster.site.two_clusters else jobs
    )


def addressing(name: str) -> dict[str, str]:
    """The environment in which SLURM's commands ask the cluster `name`, without slurmdbd."""
    return {"SLURM_CONF": OTHER_CONF} if name == "other" else {}


def _jobs_of(cluster: Cluster, name: str, completion_log: str) -> list[Job]:
    """Jobs that slurmctld has forgotten come from its completion log."""
    env = {"SLURM_BITSTR_LEN": "0", **addressing(name)}
    shown = cluster.admin("scontrol", "-o", "show", "job", env=env).stdout
    log = cluster.logs / completion_log
    logged = log.read_text(errors="replace") if log.exists() else ""
    records = [
        {COMPLETION_LOG_NAMES.get(key, key): value for key, value in record.items()}
        for record in _records(logged)
    ]
    records += _records(shown)
    for record in records:
        # SLURM 26.05 forgets the number of an array's last task when that is cancelled, and
        # logs it as a plain job. In the executor's arrays, that number is the throttle.
        if record.get("ArrayTaskId") == NO_VAL:
            record["ArrayTaskId"] = record.get("ArrayTaskThrottle", "")
    arrays = {record.get("ArrayJobId") for record in records}
    records = [each for each in records if "ArrayJobId" in each or each["JobId"] not in arrays]
    newest = {job.id: job for record in records for job in _jobs(name, record)}
    return sorted(newest.values(), key=lambda job: [int(part) for part in job.id.split("_")])


def _records(text: str) -> Iterator[dict[str, str]]:
    for record in re.findall(r"^JobId=.*\n(?:(?!JobId=).*\n)*", text, re.MULTILINE):
        _, *parts = re.split(r"(?:^| )([A-Z][\w:/]*)=", record)
        yield {key: value.strip() for key, value in zip(parts[::2], parts[1::2], strict=True)}


def _jobs(cluster: str, raw: dict[str, str]) -> Iterator[Job]:
    """One job, or one for each task of a pending array."""
    ids = [f"{raw['ArrayJobId']}_{task}" for task in _numbers(raw.get("ArrayTaskId", ""))]
    node_list = raw.get("NodeList", "")
    nodes = tuple(f"{node_list[0]}{number}" for number in _numbers(node_list))
    for job_id in ids or [raw["JobId"]]:
        yield Job(
            id=job_id,
            cluster=cluster,
            name=raw["JobName"],
            state=raw["JobState"],
            mem_mb=_memory(raw),
            runtime=_minutes(raw["TimeLimit"]),
            partition=raw["Partition"],
            cpus=int(raw["NumCPUs"].partition("-")[0]),
            nodes=nodes,
            start=_time(raw["StartTime"]) if nodes else None,
            end=_time(raw["EndTime"]) if raw["JobState"] in ENDED else None,
            raw=raw,
        )


def _numbers(ranges: str) -> Iterator[int]:
    """The numbers in "1,4-8:2%3" or "n[1-2]"."""
    for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", ranges.partition("%")[0]):
        yield from range(int(first), int(last or first) + 1, int(step or 1))


def _memory(raw: dict[str, str]) -> int | None:
    for key in ("AllocTRES", "TRES", "ReqTRES"):
        if match := re.search(r"\bmem=([\d.]+)([MGT]?)", raw.get(key, "")):
            return round(float(match[1]) * MEGABYTES[match[2]])
    return None


def _minutes(limit: str) -> int | None:
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", limit):
        return (int(match[1] or 0) * 24 + int(match[2])) * 60 + int(match[3])
    return int(limit) if limit.isdigit() else None


def _time(text: str) -> datetime | None:
    return datetime.fromisoformat(f"{text}Z") if text[:1].isdigit() else None
