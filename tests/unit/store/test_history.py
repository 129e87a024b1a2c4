"""Writing, reading and forgetting history, on real files."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from pathlib import Path

import pytest

from snakemake_executor_plugin_oomaware.model.attempts import AttemptRecord, Cause, Identity
from snakemake_executor_plugin_oomaware.sizing.evidence import MEMORY
from snakemake_executor_plugin_oomaware.sizing.learning import Learner
from snakemake_executor_plugin_oomaware.store.history import (
    VERSIONS_PER_RULE,
    History,
    encode_record,
    forget,
    read_records,
    recall,
    run_ids,
)

SAMPLE = Path(__file__).parents[2] / "data" / "history-v1"
OLD, NEW = "20261201-090000-9f3a1c", "20261208-090000-07be52"


def lessons(folder):
    learner = Learner()
    for record, typical in recall(folder):
        learner.observe(record, typical=typical)
    return learner


def kill(rule="align", sample="a", run_id=OLD, code=""):
    job = Identity(rule, {"sample": str(sample)}, code)
    return AttemptRecord(run_id, job, 1, Cause.OOM, asked_mb=500, mem_mb=500)


def success(*args, **kwargs):
    return replace(kill(*args, **kwargs), outcome=Cause.SUCCESS, peak_mb=200.0)


def write(folder, *records, writer=OLD):
    history = History(folder, writer, pytest.fail)
    for record in records:
        history.append(record)
    return folder / f"{writer}.jsonl"


def is_raised(folder, record):
    learner = lessons(folder)
    return learner.about(record.job, MEMORY).first(500, lower=False) is not None


def test_the_stored_sample_opens_whole():
    records = list(read_records(SAMPLE))
    lines = [line for path in SAMPLE.glob("*.jsonl") for line in path.read_bytes().splitlines()]
    assert len(records) == len(lines) == 11
    assert run_ids(SAMPLE) == [OLD, NEW]
    assert {record.outcome for record in records} == set(Cause)
    assert records[0] == AttemptRecord(
        run_id=OLD,
        job=Identity("align", {"sample": "a"}, "5d41402abc4b", 1520.5),
        attempt=1,
        outcome=Cause.OOM,
        evidence="the kernel killed 1 process",
        asked_mb=4000,
        mem_mb=4000,
        runtime=120,
        cpus=4,
        peak_mb=3998.0,
        cpu_s=1130.5,
        wall_s=301.5,
        queue_s=12.0,
        submitted=1796115600.0,
        ended=1796115913.5,
        slurm_id="812",
        node="node07",
        partition="batch",
        log=".snakemake/slurm_logs/align/812.log",
        outputs=("align/a.out",),
        curve=((0.0, 110.0), (150.0, 2900.5), (301.0, 3998.0)),
    )


def test_the_stored_sample_teaches_all_but_what_its_mark_covers():
    kills = {r.job.rule: r.job for r in read_records(SAMPLE) if r.outcome is Cause.OOM}
    learner = lessons(SAMPLE)
    assert 6100 < learner.about(kills["align"], MEMORY).first(4000, lower=False).size <= 8000
    assert learner.about(kills["index+sort"], MEMORY).first(1000, lower=False) is None


def test_a_line_is_flat_json_with_every_field(tmp_path):
    line = json.loads(write(tmp_path, kill()).read_text())
    names = {field.name for field in fields(AttemptRecord) + fields(Identity)}
    assert line.keys() == names - {"job"} | {"v"}


def test_records_come_back_as_written(tmp_path):
    odd = kill('a "run_id" rule', 'line\nbreak, "run_id" \udcff é')
    records = [odd, *read_records(SAMPLE, OLD)]
    write(tmp_path / "not" / "yet", *records)
    assert list(read_records(tmp_path / "not" / "yet")) == records
    assert is_raised(tmp_path / "not" / "yet", odd)


def test_a_record_belongs_to_its_own_run_whoever_writes_it(tmp_path):
    first, left_behind, later = kill(sample=1), kill(sample=2), kill(run_id=NEW)
    own_file = write(tmp_path, first)
    write(tmp_path, later, left_behind, writer=NEW)
    assert own_file.read_bytes() == encode_record(first)
    assert run_ids(tmp_path) == [OLD, NEW]
    assert list(read_records(tmp_path, OLD)) == [first, left_behind]
    assert list(read_records(tmp_path, NEW)) == [later]


def test_runs_and_threads_write_at_once(tmp_path):
    histories = {run: History(tmp_path, run, pytest.fail) for run in (OLD, NEW)}
    records = [kill(sample=n, run_id=run) for n in range(100) for run in histories]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda record: histories[record.run_id].append(record), records))
    assert sorted(map(encode_record, read_records(tmp_path))) == sorted(map(encode_record, records))


def altered(**changes):
    return json.dumps(json.loads(encode_record(kill(sample="bad"))) | changes).encode()


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(encode_record(kill(sample="bad"))[:120], id="torn"),
        pytest.param(b"\xff\xfe\x00" * 100, id="binary"),
        pytest.param(b"\x00" * 5_000_000, id="hole"),
        pytest.param(b"[" * 100_000, id="deep"),
        pytest.param(b"[]\n3\nnull\n{}\n", id="other-json"),
        pytest.param(altered(v=2), id="later-version"),
        pytest.param(altered(outcome="melted"), id="unknown-outcome"),
        pytest.param(altered(mem_mb="lots"), id="text-for-number"),
        pytest.param(altered(peak_mb=float("nan")), id="nan"),
        pytest.param(altered(wildcards=[1]), id="list-for-mapping"),
        pytest.param(altered(rule=None), id="no-rule"),
    ],
)
def test_damage_costs_only_its_own_line(tmp_path, damage):
    before, after = kill("before"), kill("after")
    with write(tmp_path, before).open("ab") as file:
        file.write(damage)
    assert list(read_records(tmp_path)) == [before]
    write(tmp_path, after)
    assert list(read_records(tmp_path)) == [before, after]
    assert is_raised(tmp_path, before) and is_raised(tmp_path, after)


def test_random_damage_never_stops_reading_or_sizing(tmp_path):
    rng, intact = random.Random(0), (SAMPLE / f"{OLD}.jsonl").read_bytes()
    for _ in range(100):
        data = bytearray(intact)
        for _ in range(4):
            data[rng.randrange(len(data))] = rng.choice(b'-0e9."{[,\n\x00\xff')
        (tmp_path / f"{OLD}.jsonl").write_bytes(data)
        records = list(read_records(tmp_path))
        assert len(records) >= 1  # each of four bytes spoils at most two of nine lines
        learner = lessons(tmp_path)
        advice = [learner.about(record.job, MEMORY).first(4000, lower=True) for record in records]
        assert all(each.size > 0 for each in advice if each)


def test_unknown_fields_and_another_order_are_read(tmp_path):
    data = json.loads(encode_record(kill())) | {"gpu_peak_mb": 12}
    (tmp_path / f"{OLD}.jsonl").write_text(json.dumps(data, sort_keys=True))
    assert list(read_records(tmp_path)) == [kill()]
    assert is_raised(tmp_path, kill())


def test_strays_in_the_folder_are_ignored(tmp_path):
    write(tmp_path, kill())
    (tmp_path / "folder.jsonl").mkdir()
    (tmp_path / "gone.jsonl").symlink_to("nowhere")
    (tmp_path / "broken.forget").write_text('{"rule": "align", "bel')
    assert run_ids(tmp_path) == [OLD]
    assert is_raised(tmp_path, kill())


def test_a_folder_that_cannot_be_made_gives_one_warning(tmp_path):
    (tmp_path / "file").touch()
    folder, warnings = tmp_path / "file" / "history", []
    history = History(folder, OLD, warnings.append)
    history.append(kill())
    history.append(kill())
    assert lessons(tmp_path / "history").about(kill().job, MEMORY).first(500, lower=True) is None
    assert len(warnings) == 1 and str(folder) in warnings[0]
    assert (run_ids(folder), list(read_records(folder)), forget(folder, None)) == ([], [], 0)


def test_writing_resumes_after_a_full_disk(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    warnings = []
    history = History(tmp_path, OLD, warnings.append)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        history.append(kill(sample="lost"))
    history.append(kill())
    assert list(read_records(tmp_path)) == [kill()]
    assert len(warnings) == 1 and "No space left" in warnings[0]


def test_forget_covers_a_rule_and_its_groups_only(tmp_path):
    records = [kill(rule) for rule in ("align", "align+sort", "realign", "sort")]
    write(tmp_path, *records)
    assert forget(tmp_path, "align") == 2
    assert [is_raised(tmp_path, record) for record in records] == [False, False, True, True]
    assert forget(tmp_path, "align") == 0
    assert forget(tmp_path, None) == 2
    assert not any(is_raised(tmp_path, record) for record in records)
    assert list(read_records(tmp_path)) == records


def test_what_a_running_writer_adds_after_forget_counts(tmp_path):
    history = History(tmp_path, OLD, pytest.fail)
    history.append(kill(sample="before"))
    assert forget(tmp_path, "align") == 1
    history.append(kill(sample="after"))
    write(tmp_path, kill(sample="later", run_id=NEW), writer=NEW)
    samples = [record.job.wildcards["sample"] for record, _ in recall(tmp_path)]
    assert samples == ["after", "later"]


def test_a_busy_rule_crowds_out_neither_a_rare_rule_nor_its_own_kills(tmp_path):
    old, busy = [success("rare"), kill()], [success(sample=n) for n in range(100)]
    write(tmp_path, *old, *busy)
    assert [record for record, _ in recall(tmp_path, budget=10)] == old + busy[-8:]


def test_old_kills_without_their_time_s_successes_speak_only_for_themselves(tmp_path):
    kills = [kill(sample=f"big{n}") for n in range(10)]
    write(tmp_path, *kills, *(success(sample=n) for n in range(300)))
    learner = Learner()
    for record, typical in recall(tmp_path, budget=20):
        learner.observe(record, typical=typical)
    assert learner.about(kills[0].job, MEMORY).first(500, lower=False).size == 1000
    assert learner.about(kill(sample="new").job, MEMORY).first(500, lower=False) is None


def test_only_a_rule_s_latest_versions_are_read(tmp_path):
    records = [kill(code=str(n)) for n in range(VERSIONS_PER_RULE + 5)]
    write(tmp_path, *records)
    assert [record for record, _ in recall(tmp_path)] == records[5:]
    assert [record for record, _ in recall(tmp_path, budget=3)] == records[-3:]
