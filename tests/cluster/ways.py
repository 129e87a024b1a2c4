"""The ways in which a `shell:` job can run, side by side in one workflow."""

from tests.cluster.gates import QUICK
from tests.cluster.workloads import attempts

WAYS = ("ordinary", "direct", "packed", "packed_direct")
FLAGS = ("--oomaware-direct", "--oomaware-pack=10m", *QUICK)
# For a rule with the wildcard `way`.
RESOURCES = (
    "runtime=4, mem_mb=400, "
    "oom_direct=lambda wildcards: int('direct' in wildcards.way), "
    "oom_pack=lambda wildcards: int('packed' in wildcards.way)"
)


def assert_each_ran_its_way(project):
    limits = {job.id: job.runtime for job in project.jobs()}
    records = [record for record in attempts(project) if "way" in record["wildcards"]]
    assert records
    for record in records:
        way = record["wildcards"]["way"]
        assert (record["launch"] == "direct") == ("direct" in way), record
        assert (limits[record["slurm_id"]] == 10) == ("packed" in way), record
