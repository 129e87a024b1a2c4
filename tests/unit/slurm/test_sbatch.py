"""sbatch's replies and refusals."""

import pytest

from snakemake_executor_plugin_oomaware.model.job import Request
from snakemake_executor_plugin_oomaware.slurm.sbatch import (
    Accepted,
    Submission,
    Trouble,
    arguments,
    classify,
    parse_reply,
)
from tests.unit.captured import captured, each_version

FAILED = "sbatch: error: Batch job submission failed: "
BANNER = "Connection refused? Report the error to the help desk, room 12\n"


@each_version
@pytest.mark.parametrize("banner", ["", BANNER])
def test_captured_refusals(version, banner):
    calls = (call.partition("\n") for call in captured(version, "sbatch").split("$ sbatch ")[1:])
    said = {flag: stderr for flag, _, stderr in calls if FAILED in stderr}
    passing = {
        "--mem=100": Trouble.TOO_MANY,
        "--mem=200": Trouble.TRANSIENT,
        "--array=0-5000": Trouble.BAD_ARRAY,
    }

    refusals = {flag: classify(banner + stderr + banner) for flag, stderr in said.items()}

    assert len(said) >= 8
    assert {flag: refusal.trouble for flag, refusal in refusals.items()} == {
        **dict.fromkeys(said, Trouble.PERMANENT),
        **passing,
    }
    assert refusals["--partition=nope"].words == (
        "invalid partition specified: nope; "
        "Batch job submission failed: Invalid partition name specified"
    )


@pytest.mark.parametrize(
    ("text", "trouble"),
    [
        ("Slurm backup controller in standby mode", Trouble.TRANSIENT),
        ("Resource temporarily unavailable", Trouble.TRANSIENT),
        ("Unable to create job record, try again", Trouble.TRANSIENT),
        ("MaxJobCount limit reached", Trouble.TRANSIENT),
        ("Requested nodes are busy", Trouble.TRANSIENT),
        ("Rate limit exceeded, please retry momentarily", Trouble.TRANSIENT),
        ("Required partition not available (inactive or drain)", Trouble.TRANSIENT),
        ("Socket timed out on send/recv operation", Trouble.UNCERTAIN),
        ("Zero Bytes were transmitted or received", Trouble.UNCERTAIN),
        ("Unable to contact slurm controller (receive failure)", Trouble.UNCERTAIN),
        ("Unable to contact slurm controller (send failure)", Trouble.UNCERTAIN),
        ("Unspecified error", Trouble.UNKNOWN),
        ("Access/permission denied", Trouble.UNKNOWN),
        ("I/O error writing script/environment to file", Trouble.UNKNOWN),
        ("Requested partition configuration not available now", Trouble.UNKNOWN),
        ("Memory required by task is not available", Trouble.PERMANENT),
        ("Invalid generic resource (gres) specification", Trouble.PERMANENT),
    ],
)
def test_refusals_read_from_source_count_whatever_sbatch_met_before(text, trouble):
    earlier = "sbatch: error: Slurm temporarily unable to accept job: Connection refused\n"

    assert classify(earlier + FAILED + text).trouble is trouble


@pytest.mark.parametrize(
    ("reason", "trouble"),
    [
        ("MaxSubmitJobsPerAccount", Trouble.TOO_MANY),
        ("AssocGrpSubmitJobsLimit", Trouble.TOO_MANY),
        ("AssocMaxMemPerJob", Trouble.PERMANENT),
        ("QOSMaxCpuPerUserLimit", Trouble.PERMANENT),
        ("QOSMinGRES", Trouble.PERMANENT),
        ("AssocGrpCPUMinutesLimit", Trouble.UNKNOWN),
        ("", Trouble.UNKNOWN),
    ],
)
@pytest.mark.parametrize("last", [FAILED, "allocation failure: "])
def test_policy_reasons_read_from_source(reason, trouble, last):
    policy = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"

    assert classify(f"sbatch: error: {reason}\n{last}{policy}").trouble is trouble


def test_other_gres_with_gpu_in_its_name_leaves_the_gpus():
    request = Request(gpus=1, gres="gpumem:20G")

    assert {"--gpus=1", "--gres=gpumem:20G"} <= {*arguments(Submission("n", request, "a", ""), "/")}


def test_a_wrappers_own_refusal_is_quoted_whole():
    refusal = classify("Your project has no hours left.\nAsk for more.")

    assert refusal.trouble is Trouble.UNKNOWN
    assert refusal.words == "Your project has no hours left.; Ask for more."


@pytest.mark.parametrize(
    ("stdout", "accepted"),
    [
        ("12\n", Accepted("12")),
        ("12;north-1\n", Accepted("12", "north-1")),
        ("Used 90 of 100 hours\n12\r\nCall 555\n", Accepted("12")),
        ("Submitted batch job 12 on cluster north\n", Accepted("12", "north")),
    ],
)
def test_replies(stdout, accepted):
    assert parse_reply(stdout) == accepted


@pytest.mark.parametrize("stdout", ["", "Welcome\n", "2026\n12\n"])
def test_a_reply_without_exactly_one_id_is_not_guessed_at(stdout):
    assert parse_reply(stdout).trouble is Trouble.UNCERTAIN
