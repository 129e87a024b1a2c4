"""What all commands share: help, exit codes, colour, pipes and light imports."""

import subprocess
import sys

import pytest

from snakemake_executor_plugin_oomaware import commands
from snakemake_executor_plugin_oomaware.commands import main, terminal
from snakemake_executor_plugin_oomaware.store import history
from tests.unit.made_up_history import attempt, night_of, store

READERS = [["status"], ["report"], ["report", "--json"], ["explain", "x"], ["suggest"], ["forget"]]


@pytest.mark.parametrize("command", commands.COMMANDS)
def test_help_has_an_example(command, capsys):
    assert main([command, "--help"]) == 0
    assert f"oomaware {command}" in capsys.readouterr().out.partition("example:")[2]


def test_version_and_a_missing_command(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith("oomaware ")
    assert main([]) == 2


@pytest.mark.parametrize("command", READERS, ids=" ".join)
def test_without_history_a_command_says_what_to_run(command, tmp_path, capsys):
    assert main([*command, "-d", str(tmp_path)]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert "No history" in err and "snakemake --executor oomaware" in err
    assert list(tmp_path.iterdir()) == []


def test_a_mistake_is_one_line_on_stderr(tmp_path, capsys):
    assert main(["report", "-d", str(tmp_path / "typo")]) == 2
    assert capsys.readouterr() == ("", f"oomaware: error: {tmp_path}/typo is not a directory.\n")


def test_ctrl_c_is_quiet(tmp_path, monkeypatch, capsys):
    def interrupt(folder):
        raise KeyboardInterrupt

    monkeypatch.setattr(history, "files_by_run", interrupt)
    assert main(["report", "-d", str(tmp_path)]) == 130
    assert capsys.readouterr() == ("", "")


def test_a_closed_pipe_is_quiet(tmp_path):
    store(tmp_path, night_of(1000))
    command = [sys.executable, "-m", commands.__name__, "report", "--csv", "-d", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"rule,")
        process.stdout.close()
        assert process.stderr.read() == b""
        assert process.wait() == 141


@pytest.mark.parametrize(
    ("tty", "no_color", "expected"),
    [(True, "", "\x1b[31mx\x1b[0m\n"), (True, "1", "x\n"), (False, "", "x\n")],
)
def test_colour_needs_a_terminal_that_wants_it(tty, no_color, expected, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: tty)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    terminal.say(terminal.Styled("x", "red"))
    assert capsys.readouterr().out == expected


def test_control_characters_are_spelled_out(capsys):
    terminal.table(["name"], [["é\x1b[2J\r\n\x9b\u202e"]])
    assert capsys.readouterr().out.splitlines()[2] == r"é\x1b[2J\r\n\x9b\u202e"


def test_json_and_the_efficiency_file_load_no_heavy_library(tmp_path):
    store(tmp_path, [attempt()])
    script = f"""
import sys, {commands.__name__} as cli, snakemake_executor_plugin_oomaware.reports.export
assert cli.main(["report", "--json"]) == 0
print(sorted({{"jinja2", "matplotlib", "numpy", "tabulate"}} & set(sys.modules)))
"""
    out = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert out.splitlines()[-1] == "[]"


def test_a_command_that_needs_snakemake_says_so():
    script = (
        f"import sys, {commands.__name__} as cli; sys.modules['snakemake'] = None; "
        "sys.exit(cli.main(['submit']))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, "needs Snakemake" in result.stderr) == (2, True)
