import re
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snakemake_executor_plugin_oomaware.slurm.sbatch import signal_batch_step, split_extra, take
from snakemake_executor_plugin_oomaware.slurm.words import split_words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("--nice=5 --exclusive", ("--nice=5", "--exclusive")),
        ("'--mail-type=NONE --nice=5'", ("--mail-type=NONE", "--nice=5")),
        ("'--gres=gpu:1' '--nice=5'", ("--gres=gpu:1", "--nice=5")),
        ("--comment 'a b' -G1", ("--comment", "a b", "-G1")),
        ("--mail-user=$(id -un);`id`", ("--mail-user=$(id -un);`id`",)),
        ("--export=ALL --export all", ("--export=ALL", "--export", "all")),
        ("--time-min=5 --mem-bind=local", ("--time-min=5", "--mem-bind=local")),
        ("--wait-all-nodes=1 --open-mode=append", ("--wait-all-nodes=1", "--open-mode=append")),
        ("--comment='--mem=5'", ("--comment=--mem=5",)),
        ("''", ()),
    ],
)
def test_it_is_split_as_by_a_shell(text, words):
    assert split_extra(text) == words


ENVIRON = {"A": "one", "TWO": " -x  'n 1' $A", "EMPTY": ""}
VARIABLES = ["$A", "${A}", "$TWO", "$EMPTY", "$UNSET", "${EMPTY:-a $A}", "${EMPTY-a}", "${UNSET-b}"]
PIECES = st.sampled_from([*VARIABLES, "x", "=", " ", "\\$A", "\\ ", "\\\\", '\\"', "\\\n", "a~"])
TEXTS = st.lists(PIECES, max_size=3).map("".join)


@given(st.lists(TEXTS | TEXTS.map("'{}'".format) | TEXTS.map('"{}"'.format)).map("".join))
def test_words_are_those_that_sh_makes(text):
    script = f"printf '%s\\0' first {text}"
    printed = subprocess.check_output(["/bin/sh", "-c", script], env=ENVIRON, text=True)

    assert split_words(text, ENVIRON) == printed.split("\0")[1:-1]


def test_the_users_variables_and_home_are_expanded(monkeypatch):
    for name, value in {"HOME": "/home/me", "LAB": "a;b", "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)

    words = split_extra("--comment=$LAB$SLURM_JOB_ID -F ~/nodes --wckey=~")

    assert words == ("--comment=a;b", "-F", "/home/me/nodes", "--wckey=~")


def test_a_variable_cannot_bring_a_refused_option(monkeypatch):
    monkeypatch.setenv("MORE", "--nice=5 --mem=4G")
    with pytest.raises(ValueError, match="can't set --mem"):
        split_extra("$MORE")


@given(st.text())
def test_any_quoted_value_arrives_unchanged(value):
    assert split_extra(f"--comment={shlex.quote(value)}") == (f"--comment={value}",)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("--mem=4G", "mem_mb"),
        ("--nice=5 --mem-per-cpu 1G", "mem_mb_per_cpu"),
        ("-t5", "runtime"),
        ("--part=big", "slurm_partition"),
        ("'-J name'", "use --oomaware-jobname"),
        ("--open-mode=truncate", "keep its log"),
        ("--export=NONE", "all of Snakemake's environment"),
        ("--comment=${LAB%x}", "${LAB%x} needs a shell"),
        ("--nice 5", "'--nice=5'"),
        ("nice=5", "'--nice=5'"),
        ("--comment='open", "no closing quotation; write for example"),
    ],
)
def test_a_refusal_names_the_remedy(text, remedy):
    with pytest.raises(ValueError, match=re.escape(remedy)):
        split_extra(text)


@pytest.mark.parametrize("text", ["-q a", "-qa", "--qos a", "--qos=b --qos=a"])
def test_an_option_is_taken_however_it_is_spelled(text):
    assert take(["--hold", *text.split(), "-G", "1"], "--qos") == ("a", ("--hold", "-G", "1"))


@pytest.mark.parametrize(
    ("given_", "aimed"), [("USR1@60", "B:USR1@60"), ("B:10", "B:10"), ("R:TERM", "RB:TERM")]
)
def test_a_signal_is_aimed_at_the_batch_step(given_, aimed):
    assert signal_batch_step(["--signal", given_, "--hold"]) == ("--hold", f"--signal={aimed}")
