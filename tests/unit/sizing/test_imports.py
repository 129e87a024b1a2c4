"""`oomaware import`, with real Snakefiles and a stand-in for sacct."""

import json
from pathlib import Path

import pytest
import yaml

from snakemake_executor_plugin_oomaware.commands import main
from snakemake_executor_plugin_oomaware.sizing.imports import read_benchmark
from snakemake_executor_plugin_oomaware.slurm.client import CommandError, Commands
from snakemake_executor_plugin_oomaware.store.history import read_records
from tests.unit.made_up_history import attempt, store

SNAKEFILE = """
rule all:
    input: "m/a_1/x", "m/a/1_x", "m/b_2/y", "s/a"
rule map:
    input: "reads"
    output: "m/{sample}/{lane}"
    benchmark: repeat("b/map/{sample}.{lane}.tsv", 2)
    shell: "true"
rule map_wildcards_too:
    output: "s/{sample}"
    benchmark: "b/{sample}.jsonl"
    shell: "true"
"""
# The header is that of Snakemake 9.27.2.
HEADER = "s\th:m:s\tmax_rss\tmax_vms\tmax_uss\tmax_pss\tio_in\tio_out\tmean_load\tcpu_time\n"


def tsv(*rows):
    return HEADER + "".join(
        f"{s}\t0:00:02\t{rss}\t1\t1\t{rss}\t-\t-\t0\t{cpu}\n" for s, rss, cpu in rows
    )


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return Path(name)


def stored(folder=".snakemake/oomaware/history"):
    return list(read_records(Path(folder)))


@pytest.fixture(autouse=True)
def workflow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("Snakefile", SNAKEFILE)
    write("reads", "x" * (1 << 20))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (tsv((2.5, 300.5, 1), (2, 400, 2)), (4.5, 400, 3, None)),
        (tsv((2, "NA", "NA"), (1, 70, "-")), (3, 70, None, None)),
        (tsv((0.1, 0, 0)), (0.1, None, None, None)),
        ("\ufeff" + tsv((2, 300, 1)).replace("\n", "\r\n\r\n"), (2, 300, 1, None)),
        ('{"s": 2, "max_rss": "NA"}\n{"s": 3, "max_rss": 9.5, "threads": 4}', (5, 9.5, None, 4)),
        ('"s"\t"max_rss"\t"params"\n"2"\t300\t"a\tb"\n', (2, 300, None, None)),
        pytest.param(
            "s\tmax_rss\tinput_size_mb\n2\t300\t{" + '"it\'s": 1, ' * 20_000 + "}\n",
            (2, 300, None, None),
            id="many inputs",
        ),
        ('{"s": 2, "max_rss": null}\n', (2, None, None, None)),
        ('{"s": 2, "max_rss": 1700, "max_pss": 220}', (2, 220, None, None)),
        ('{"s": 2, "max_rss": 1700, "max_pss": 0, "mean_load": 150}', (2, 1700, 3, None)),
    ],
)
def test_repeats_add_up_and_what_was_not_measured_stays_unknown(text, expected):
    read = read_benchmark(write("one", text))
    assert (read.wall_s, read.peak_mb, read.cpu_s, read.threads) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lacks a running time"),
        (tsv((2, 1, 1), ("NA", 1, 1)), "lacks a running time"),
        (tsv((2, 1, 1)).replace("max_rss", "max rss"), "header with s and max_rss"),
        (tsv((2, "1,5", 1)), "line 2 has '1,5' for max_pss"),
        (tsv((2, "nan", 1)), "line 2 has 'nan'"),
        (tsv((-2, 1, 1)), "line 2 has '-2' for s"),
        (HEADER + "2\t0:00:02\t3", "line 2 has 3 columns, not 10"),
        (tsv((2, 1, 1)).replace("\t", ","), "line 1 is not a tab-separated header"),
        ('{"s": 2}\n{"s": ', "line 2 is not valid JSON"),
        ('{"s": 2}\n[2]', "line 2 is not valid JSON"),
        ('s\tmax_rss\n2\t"300\n3\t400\n', "is not valid TSV"),
        ('{"s": [2]}', "for s"),
    ],
)
def test_a_damaged_benchmark_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        read_benchmark(write("one", text))


def test_an_import_into_a_workdir_is_found_from_where_it_was_typed(capsys):
    write("Snakefile", 'workdir: "analysis"\nrule one:\n    benchmark: "b.tsv"\n    shell: "true"')
    write("analysis/b.tsv", tsv((2, 300, 1)))
    here = Path.cwd()
    assert main(["import", "benchmarks"]) == 0
    capsys.readouterr()
    assert main(["report", "--all", "--json", "-d", str(here)]) == 0
    assert [each["peak_mb"] for each in json.loads(capsys.readouterr().out)["attempts"]] == [300]


def test_benchmarks_are_imported_once_into_the_history_that_a_run_would_use(capsys):
    write("profiles/default/config.yaml", "oomaware-history-dir: shared\n")
    write("b/map/a_1.x.tsv", tsv((2, 300, 1), (2, 400, 1)))
    write("b/map/gone.z.tsv", tsv((9, 900, 1)))
    write("b/map/b_2.y.tsv", "junk")
    write("b/a.jsonl", '{"s": 1, "max_rss": 50}')
    assert main(["import", "benchmarks"]) == 0
    assert "b/map/b_2.y.tsv is skipped: line 1" in capsys.readouterr().err
    assert {(str(r.job), r.job.input_mb, r.peak_mb, r.imported) for r in stored("shared")} == {
        ("map (sample=a_1, lane=x)", 1, 400, "benchmarks"),
        ("map (sample=gone, lane=z)", None, 900, "benchmarks"),
        ("map_wildcards_too (sample=a)", None, 50, "benchmarks"),
    }

    write("b/a.jsonl", '{"s": 2, "max_rss": 60}')
    Path("b/map/a_1.x.tsv").touch()
    assert main(["import", "benchmarks", "--", "--jobs", "3"]) == 0
    assert "2 already known" in capsys.readouterr().out
    assert main(["report", "--all", "--json"]) == 0
    attempts = json.loads(capsys.readouterr().out)["attempts"]
    assert [each["imported"] for each in attempts] == ["benchmarks"] * 4


def test_suggest_knows_the_form_of_an_imported_rule(capsys):
    rules = {
        "plain": ("mem_mb=8000", "true"),
        "per_cpu": ("mem_mb_per_cpu=2000", "true"),
    }
    snakefile = f"rule all:\n  input: {list(rules)}\n"
    for name, (memory, command) in rules.items():
        snakefile += f"rule {name}:\n  output: '{name}'\n  benchmark: '{name}.tsv'\n  threads: 2\n"
        snakefile += f"  resources: {memory}\n  shell: '{command}'\n"
        write(f"{name}.tsv", tsv((2, 400, 1)))
    write("Snakefile", snakefile)
    assert main(["import", "benchmarks", "--", "--cores", "2"]) == 0
    capsys.readouterr()
    assert main(["suggest"]) == 0
    assert yaml.safe_load(capsys.readouterr().out) == {
        "set-resources": {"plain": {"mem_mb": 500}, "per_cpu": {"mem_mb_per_cpu": 250}}
    }


@pytest.mark.parametrize(
    ("long_job", "peaks"),
    [
        pytest.param((3600, 25, 0.4), [None, None, 900], id="only a container's client was seen"),
        pytest.param((3600, 25, 3500), [25, 20, 900], id="small and busy"),
        pytest.param((3600, 700, 0.4), [700, 20, 900], id="large and idle"),
    ],
)
def test_a_rule_whose_work_the_sampler_missed_has_no_small_peaks(long_job, peaks):
    for name, row in {"a": long_job, "b": (5, 20, 0.3), "c": (60, 900, 50)}.items():
        write(f"b/map/{name}.x.tsv", tsv(row))
    assert main(["import", "benchmarks"]) == 0
    assert [r.peak_mb for r in sorted(stored(), key=lambda r: str(r.job))] == peaks


def test_the_benchmark_of_our_own_job_adds_nothing(tmp_path):
    store(tmp_path, [attempt("map_wildcards_too", project=str(tmp_path))])
    write("b/a.jsonl", '{"s": 1, "max_rss": 50}')
    assert main(["import", "benchmarks"]) == 0
    assert len(stored()) == 1


def test_with_nothing_to_import_no_run_is_recorded(capsys):
    assert main(["import", "benchmarks"]) == 1
    assert "Nothing to import" in capsys.readouterr().err
    assert not Path(".snakemake/oomaware").exists()


def job(slurm_id, comment, state="COMPLETED", step="", rss="409600K", folder="", stored=True):
    """Rows shaped like those of sacct 24.11 for a job of the `slurm` executor."""
    times = ["00:01:40", "01:20.318", *(f"2026-03-01T10:0{n}:00" for n in (0, 1, 3)), "small", "n1"]
    line = f"sbatch --export=ALL --comment {comment} -p small --wrap=a|b\nc"
    tres, mine = "cpu=2,mem=700M,node=1", [folder or str(Path.cwd()), comment * stored, line]
    rows = [
        [slurm_id, state, tres, "", "1", "", "01:00:00", *times, *mine],
        [f"{slurm_id}.batch", state, tres, "1", "1", "1024K", "", *times, "", "", ""],
        [f"{slurm_id}.0", step or state, tres, "1", "1", rss, "", *times, "", "", "srun"],
    ]
    return "".join("\x1f".join(row) + "\n" for row in rows)


def test_past_jobs_are_told_apart_by_comment_and_folder(tmp_path, monkeypatch, capsys):
    store(tmp_path, [attempt("map", slurm_id="11")])
    answer = [
        "Welcome to the cluster\n",
        job("1", "rule_map_wildcards_b_2_y", stored=False),
        job("2", "rule_map_wildcards_a_1_x", "FAILED", "OUT_OF_MEMORY"),
        job("3", "rule_map_wildcards_too_wildcards_new", "TIMEOUT", rss="2048K"),
        job("4_2", "rule_map_wildcards_b_2_y"),
        job("5", "rule_map_wildcards_b_2_y", folder="/other/project"),
        job("6", "rule_map_wildcards_b_2_y", "CANCELLED by 7"),
        job("7", "rule_unknown"),
        job("8", "rule_map_wildcards_b_2_y", "RUNNING").replace("2026-03-01T10:03:00", "Unknown"),
        job("9", "rule_map").replace("--comment ", "--open-mode=append --comment="),
        job("11", "rule_map_wildcards_b_2_y"),
    ]
    monkeypatch.setattr(Commands, "run", lambda *args, **kwargs: "".join(answer))
    assert main(["import", "sacct"]) == 0
    assert "1 job that ran in /other/project" in capsys.readouterr().err
    records = [record for record in stored() if record.imported == "sacct"]
    assert [(r.slurm_id, str(r.job), r.outcome, r.peak_mb) for r in records] == [
        ("1", "map (sample=b_2, lane=y)", "success", 400),
        ("2", "map (wildcards=a_1_x)", "oom", 400),
        ("3", "map_wildcards_too (sample=new)", "timeout", None),
        ("4_2", "map (array_task=4_2)", "success", 400),
    ]
    first = records[0]
    assert (first.mem_mb, first.runtime, first.cpus) == (700, 60, 2)
    assert (first.wall_s, first.cpu_s, first.queue_s) == (100, 80, 60)

    assert main(["import", "sacct", "--from", "/other/project"]) == 0
    assert [(r.slurm_id, r.project) for r in stored() if r.slurm_id == "5"] == [
        ("5", "/other/project")
    ]
    assert len(stored()) == 6


def test_a_site_without_accounting_gets_sacct_s_words_and_another_way(monkeypatch, capsys):
    def refuse(*args, **kwargs):
        raise CommandError("sacct", "Slurm accounting storage is disabled")

    monkeypatch.setattr(Commands, "run", refuse)
    assert main(["import", "sacct"]) == 2
    err = capsys.readouterr().err
    assert "storage is disabled" in err and "import benchmarks" in err
