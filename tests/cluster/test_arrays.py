"""Alike jobs share an sbatch call and nothing else."""

import pytest

from tests.cluster import workloads
from tests.cluster.gates import QUICK, SUBMITTED, await_runs, gated, id_of, open_gate, outs
from tests.cluster.workloads import attempts, lines

ARRAYS = "--oomaware-array-jobs=all"  # also on releases where they are off by default


def array_sizes(project):
    """The number of jobs in each call of sbatch. An array has one task more, its spare."""
    spans = (
        next((word for word in call if word.startswith("--array=")), "%1")
        for call in project.calls("sbatch")
    )
    return [int(span.rpartition("%")[2]) for span in spans]


def test_seven_jobs_at_j4_with_one_larger_retry_run_eight_times(project):
    workloads.install(project)
    project.snakefile("""
        rule work:
            output: "out/{n}"
            resources: mem_mb=300
            retries: 1
            params: need=lambda wildcards: "400 3" if wildcards.n == "2" else "1"
            shell:
                "echo {wildcards.n} >> runs; echo I am {wildcards.n}.; "
                "python hog.py {params.need}; echo {wildcards.n} > {output}"
    """)
    project.log_calls()

    project.snakemake(*outs(*"1234567"), "-j4", "--oomaware-keep-successful-logs")

    assert sorted(lines(project)) == list("12234567")
    assert [lines(project, path) for path in outs(*"1234567")] == [[n] for n in "1234567"]
    assert array_sizes(project)[0] == 4
    assert len(project.jobs()) == 8 + sum(size > 1 for size in array_sizes(project))
    assert {job.raw["Comment"] for job in project.jobs() if "_" in job.id} == {"rule_work"}
    records = attempts(project)
    assert [(r["outcome"], r["mem_mb"]) for r in records if r["wildcards"]["n"] == "2"] == [
        ("oom", 300),
        ("success", 600),
    ]
    for record in records:
        n = record["wildcards"]["n"]
        assert record["log"].endswith(f"/rule_work/{n}/{record['slurm_id']}.log")
        assert [x for x in lines(project, record["log"]) if x[:4] == "I am"] == [f"I am {n}."]
    assert not list(project.path.glob(".snakemake/slurm_logs/rule_work/.*"))


@pytest.mark.core
def test_a_task_can_be_cancelled_alone_whether_pending_or_running(project):
    gated(project)
    project.wrap("sbatch", 'exec "$REAL" "$@" --array=0-4%2')
    run = project.start(*outs(*"abcd"), "--keep-going", "--retries=1", ARRAYS, *QUICK)
    await_runs(project, 2)
    running, pending = lines(project)[0], min(set("abcd") - set(lines(project)))

    project.run("scancel", id_of(run, pending))
    project.run("scancel", id_of(run, running))
    run.wait_for_output("A cancelled job is not submitted again", count=2)
    open_gate(project)

    run.wait(ok=False)
    assert {each["wildcards"]["name"]: each["outcome"] for each in attempts(project)} == {
        name: "cancelled" if name in (running, pending) else "success" for name in "abcd"
    }
    assert pending not in lines(project)


# Each task waits for all three. Then `a` cancels itself and `b` requeues itself, once.
SELF_ABSORBED = """
    echo $1 >>runs
    { env; srun env; } | grep ^SLURM_ARRAY >>seen
    scontrol -o show job $SLURM_JOB_ID | wc -l >>matches
    until [ $(wc -l <matches) -ge 3 ]; do sleep 0.2; done
    case $1 in
        a) scancel $SLURM_JOB_ID; sleep 600;;
        b) if mkdir saved; then scontrol requeue $SLURM_JOB_ID; exit 1; fi;;
        c) until [ $(wc -l <runs) -ge 4 ]; do sleep 0.2; done;;
    esac
"""


@pytest.mark.core
@pytest.mark.parametrize("how", [[], ["--oomaware-direct", "--oomaware-no-srun"]])
def test_a_rule_sees_no_array_and_its_job_id_is_its_own(project, how):
    project.write("work.sh", SELF_ABSORBED)
    project.snakefile("""
        rule work:
            output: touch("out/{name}")
            shell: "sh work.sh {wildcards.name}"
    """)
    run = project.start(*outs(*"abc"), "--keep-going", "--retries=0", *how, *QUICK)

    run.wait(ok=False)

    assert project.read("seen") == ""
    assert lines(project, "matches") == ["1"] * 4
    assert sorted((each["wildcards"]["name"], each["outcome"]) for each in attempts(project)) == [
        ("a", "cancelled"),
        ("b", "preempted"),
        ("b", "success"),
        ("c", "success"),
    ]
    spares = [job.raw for job in project.settled_jobs() if job.id.endswith("_3")]
    arrays_by_default = project.cluster.site.suite != "bookworm"
    assert [spare["JobId"] == spare["ArrayJobId"] for spare in spares] == [True] * arrays_by_default


def test_a_rule_that_requeues_itself_and_exits_with_0_at_once_is_not_done(project):
    project.snakefile("""
        rule work:
            output: "out/{name}"
            shell:
                "echo half >{output}; "
                "if mkdir saved.{wildcards.name}; then scontrol requeue $SLURM_JOB_ID; exit 0; fi; "
                "echo whole >{output}"
    """)

    project.snakemake(*outs(*"abcd"), "--retries=0", "--oomaware-direct", "--oomaware-no-srun")

    assert [project.read(path) for path in outs(*"abcd")] == ["whole\n"] * 4


@pytest.mark.core
def test_a_task_that_gets_the_arrays_id_stands_aside_and_is_submitted_again(project):
    gated(project)
    open_gate(project)
    project.wrap("sbatch", '[[ $* == *--array* ]] && set -- "$@" --array=0-2; exec "$REAL" "$@"')

    project.snakemake(*outs(*"abc"), "--retries=0", ARRAYS, *QUICK)

    assert sorted(lines(project)) == list("abc")
    assert sorted(each["slurm_id"].partition("_")[2] for each in attempts(project)) == [
        "",
        "0",
        "1",
    ]
    assert not list(project.path.glob(".snakemake/slurm_logs/rule_work/.*"))


@pytest.mark.parametrize(
    ("conf", "flags", "calls"),
    [
        ("MaxArraySize=4", [], [3, 1, 1]),
        ("MaxArraySize=0", [], [1] * 5),
        (None, ["--oomaware-array-jobs=none"], [1] * 5),
        (None, ["--set-resources", "work:slurm_extra='--hold --mail-type=END'"], [1] * 5),
    ],
)
def test_arrays_are_split_to_fit_the_site(project, conf, flags, calls):
    if conf:
        project.cluster.reconfigure(slurm_conf=(conf,))
    gated(project)
    project.log_calls()
    run = project.start(*outs(*(f"held{n}" for n in range(5))), *flags)

    run.wait_for_output(SUBMITTED, count=5)

    assert array_sizes(project) == calls
    assert len(project.jobs()) == 5 + sum(size > 1 for size in calls)


def test_a_site_that_refuses_arrays_in_its_own_words_gets_single_jobs(project):
    gated(project)
    project.wrap(
        "sbatch", '[[ $* == *--array* ]] && { echo "Not here" >&2; exit 1; }; exec "$REAL" "$@"'
    )
    project.log_calls()
    run = project.start(*outs("held1", "held2", "held3"))

    run.wait_for_output(SUBMITTED, count=3)

    assert array_sizes(project) == [3, 1, 1, 1]
