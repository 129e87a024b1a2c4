"""`play` runs a Snakefile, with a stand-in where the executor's session would be."""

import textwrap
from pathlib import Path

import pytest
from snakemake import cli

from snakemake_executor_plugin_oomaware.adapter import session
from tests.unit.adapter.stand_in import Run, fail


@pytest.fixture
def play(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def play(snakefile, *args, act=fail, redo=(), if_incomplete=(), keep_going=True):
        Path("Snakefile").write_text(textwrap.dedent(snakefile))
        run = Run(act, (redo, if_incomplete))
        monkeypatch.setattr(session, "Session", run)
        fixed = ["--executor=oomaware", "--jobs=9", "--scheduler=greedy", "--latency-wait=0"]
        parser, parsed = cli.parse_args([*args, *fixed, *["--keep-going"] * keep_going])
        parsed.max_jobs_per_timespan = None
        run.succeeded = cli.args_to_api(parsed, parser)
        return run

    return play
