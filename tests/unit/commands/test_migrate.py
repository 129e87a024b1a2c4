import re
from pathlib import Path

import pytest
import yaml

from snakemake_executor_plugin_oomaware import commands
from snakemake_executor_plugin_oomaware.commands.profile_editor import migrate
from snakemake_executor_plugin_oomaware.errors import UsageError
from snakemake_executor_plugin_oomaware.site.resources import REQUESTING, read_request
from snakemake_executor_plugin_oomaware.site.sbatch_options import SbatchOptions

TEMPLATE = """\
# Größe 🐍: slurm-logdir and executor: slurm
executor: "{0}"  # slurm
jobs: 100

'{0}-logdir': logs/slurm
{0}-array-jobs: all
default-resources:
  slurm_partition: slurm
config:
  slurm-qos: mine
  executor: slurm"""
BEFORE, AFTER = TEMPLATE.format("slurm"), TEMPLATE.format("oomaware")


def migrated(text):
    return migrate(text, Path("config.yaml"))


@pytest.fixture
def profile(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(BEFORE)
    return path


def write(place):
    assert commands.main(["migrate", str(place), "--write"]) == 0


def test_without_write_it_shows_a_diff(profile, capsys):
    assert commands.main(["migrate", str(profile.parent)]) == 0
    assert "-slurm-array-jobs: all\n" in (out := capsys.readouterr().out)
    assert "+oomaware-array-jobs: all\n" in out
    assert [path.read_text() for path in profile.parent.iterdir()] == [BEFORE]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_the_names_change_and_only_once(profile, encoding, newline):
    before, after = (text.replace("\n", newline).encode(encoding) for text in (BEFORE, AFTER))
    profile.write_bytes(before)
    for _ in range(2):
        write(profile)
        files = {path.name: path.read_bytes() for path in profile.parent.iterdir()}
        assert files == {"config.yaml": after, "slurm.config.yaml.bak": before}


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_an_encoding_that_snakemake_cannot_read_is_refused(profile, capsys, encoding):
    profile.write_bytes("executor: slurm  # Größe".encode(encoding))
    assert commands.main(["migrate", str(profile), "--write"]) == 2
    assert "save it as plain text in UTF-8" in capsys.readouterr().err


def test_links_modes_and_earlier_backups_survive(profile, tmp_path):
    profile.chmod(0o640)
    link = tmp_path / "linked" / "config.yaml"
    link.parent.mkdir()
    link.symlink_to(profile)
    link.with_name("slurm.config.yaml.bak").write_text("earlier")
    write(link.parent)
    backup = link.with_name("slurm-2.config.yaml.bak")
    assert link.is_symlink()
    assert (profile.read_text(), backup.read_text()) == (AFTER, BEFORE)
    assert [path.stat().st_mode & 0o777 for path in (profile, backup)] == [0o640, 0o600]
    assert link.with_name("slurm.config.yaml.bak").read_text() == "earlier"


def test_it_picks_the_newest_file_that_this_snakemake_reads(profile):
    for name in ("config.v8+.yaml", "config.v99+.yaml"):
        profile.with_name(name).write_text(BEFORE)
    write(profile.parent)
    changed = [path for path in profile.parent.iterdir() if path.read_text() == AFTER]
    assert changed == [profile.with_name("config.v8+.yaml")]


def test_a_profile_is_found_by_name(tmp_path, monkeypatch):
    path = tmp_path / "snakemake" / "our-cluster" / "config.yaml"
    path.parent.mkdir(parents=True)
    path.write_text(BEFORE)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    write("our-cluster")
    assert path.read_text() == AFTER


@pytest.mark.parametrize(("name", "complaint"), [("gone", "no such file"), (".", "no config.yaml")])
def test_no_profile(tmp_path, capsys, name, complaint):
    assert commands.main(["migrate", str(tmp_path / name)]) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    "template",
    [
        "{executor: NAME, NAME-qos: a}",
        "--executor: NAME\n--NAME-qos: a\n",
        "executor: >-\n  NAME\n",
        "__use_yte__: true\n?if True:\n  executor: NAME\n  NAME-qos: a\n",
        "<<: {NAME-qos: a}\nexecutor: NAME\n",
    ],
)
def test_other_forms_of_yaml(template):
    assert migrated(template.replace("NAME", "slurm")).text == template.replace("NAME", "oomaware")


@pytest.mark.parametrize(
    ("before", "after", "note"),
    [
        ("slurm-jobstep-x:\n  - a\njobs: 1", "# slurm-jobstep-x:\n#   - a\njobs: 1", "internal"),
        ("slurm-qos: a\noomaware-qos: b", "# slurm-qos: a\noomaware-qos: b", "set already"),
        ("slurm-logdri: a", "slurm-logdri: a", "not a setting"),
        ("slurm-qos: a", "oomaware-qos: a", "--executor oomaware"),
        ("executor:\nslurm-qos: a", "executor:\noomaware-qos: a", "--executor oomaware"),
        ("executor: slurm", "executor: oomaware", "arrays are on from"),
        ("executor: slurm", "executor: oomaware", "retried by default"),
    ],
)
def test_what_needs_a_word(before, after, note):
    migration = migrated(before)
    assert migration.text == after
    assert note in " ".join(migration.notes)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("executor: &e slurm\nprofile-name: *e", "can't be edited safely"),
        ("{slurm-jobstep-x: 1, jobs: 2}", "can't be edited safely"),
        ("executor: kubernetes", "only `slurm`"),
        ("cluster: slurm-submit.py", "not a plain sbatch line"),
        ("cluster: [sbatch, -p, a]", "not a plain sbatch line"),
        ("cluster: qsub -pe smp {threads}", "not a plain sbatch line"),
        ("cluster: sbatch -p $(pick {rule})", "runs other commands"),
        ("cluster: sbatch -o `date -d yesterday +%F`/%j", "runs other commands"),
        ("cluster: sbatch wrapper.sh", "'wrapper.sh' is not an option"),
        ("cluster: sbatch -J 'open", "closing quotation"),
        ("executor:\N{NO-BREAK SPACE}slurm\njobs: 1", "no-break space"),
        ("", "not a profile"),
    ],
)
def test_what_is_refused(text, complaint):
    with pytest.raises(UsageError, match=complaint):
        migrated(text)


@pytest.mark.parametrize("executor", ["slurm", "oomaware"])
def test_settings_that_the_executor_does_not_need_are_removed(profile, executor):
    unneeded = ("status-attempts: 3", "disable-memory-fudge: true", "pass-command-as-script: false")
    lines = [f"executor: {executor}", *(f"{executor}-{each}" for each in unneeded), "jobs: 4"]
    profile.write_text("\n".join(lines))
    write(profile)
    assert yaml.safe_load(profile.read_text()) == {"executor": "oomaware", "jobs": 4}


GENERIC = """\
executor: cluster-generic
cluster-generic-submit-cmd:
  mkdir -p logs/{rule} &&
  sbatch
    --partition={resources.partition}
    --qos={resources.qos}
    --cpus-per-task={threads}
    --mem={resources.mem_gb}G
    --job-name=smk-{rule}-{wildcards}
    --output=logs/{rule}/{rule}-%j.out
    --parsable
cluster-generic-status-cmd: status.sh
jobs: 5  # no more
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_cluster_generic_profile_is_converted_once(profile, capsys, newline):
    profile.write_bytes(GENERIC.replace("\n", newline).encode())
    write(profile)
    text = profile.read_bytes().decode()
    assert yaml.safe_load(text) == {
        "executor": "oomaware",
        "oomaware-jobname": "smk-{rule}-{wildcards}",
        "oomaware-logdir": "logs/{rule}",
        "oomaware-keep-successful-logs": True,
        "oomaware-sbatch-options": ["partition={resources.partition}", "mem={resources.mem_gb}G"],
        "jobs": 5,
    }
    assert text.count("\n") == text.count(newline)
    assert text.endswith(f"jobs: 5  # no more{newline}")
    write(profile)
    assert "needs no change" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("sbatch", None),
        ("/usr/bin/sbatch --mem {resources.mem_mb} -t {resources.runtime} -c {threads}", None),
        ("sbatch -pshort -A 'my lab'", ["partition=short", "account=my lab"]),
        ("|\n  mkdir -p x\n  sbatch -p a \\\n    -t 5\n", ["partition=a", "time=5"]),
        (">\n  sbatch -p a \\\n  -t 5\n", ["partition=a", "time=5"]),
        ("sbatch -p a | awk '{{print $4}}'", ["partition=a"]),
        ("sbatch -N 1 -n 1 --ntasks-per-node=1", None),
        ("sbatch -N 1 -n {threads}", ["nodes=1", "ntasks={threads}", "cpus-per-task=1"]),
        ("sbatch -w n1 -L matlab -v", ["nodelist=n1", "licenses=matlab"]),
        ("sbatch -N 2 -n 8", ["nodes=2", "ntasks=8", "cpus-per-task=1"]),
        ("sbatch --exclusive {resources.more}", ["exclusive", "{resources.more}"]),
        ("sbatch --mail-user=${{USER}}@x --export=ALL", ["mail-user=${USER}@x"]),
    ],
)
def test_forms_of_the_sbatch_line(command, options, monkeypatch):
    monkeypatch.setenv("USER", "me")
    migration = migrated(f"cluster: {command}")
    settings = yaml.safe_load(migration.text)
    assert (settings["executor"], settings.get("oomaware-sbatch-options")) == ("oomaware", options)
    assert migration.problems == ()


@pytest.mark.parametrize(
    ("line", "nodes", "tasks", "per_node", "cpus"),
    [
        ("-n 3", None, 3, None, 1),
        ("-n {threads}", None, 4, None, 1),
        ("-N 1 --ntasks={resources.ranks}", 1, 3, None, 1),
        ("--ntasks={resources.ranks} -c {threads}", None, 3, None, 4),
        ("-n {resources.ranks} --gres=gpu:2", None, 3, None, 1),
        ("-n {resources.one} --gres=gpu:2", None, 1, None, 1),
        ("--ntasks-per-node={resources.ranks}", None, None, 3, 1),
        ("-N 2 --ntasks-per-node=1 -c 2", 2, None, 1, 2),
        ("-N 2 --tasks-per-node=3", 2, None, None, 1),
        ("--nodes=2", 2, None, None, None),
        ("--nodes=2 -c {threads}", 2, None, None, 4),
        ("{resources.more}", 2, 6, None, 4),
    ],
)
def test_a_job_asks_for_the_tasks_that_the_old_line_asked_for(line, nodes, tasks, per_node, cpus):
    migration = migrated(f"cluster: sbatch {line}")
    options = SbatchOptions.parse(yaml.safe_load(migration.text)["oomaware-sbatch-options"])
    written = {"_cores": 4, "ranks": 3, "one": 1, "more": "-N2 -n6"}

    request = read_request(options.apply(written, "a"), "a")

    assert (request.nodes, request.tasks, request.tasks_per_node) == (nodes, tasks, per_node)
    assert (request.cpus_per_task, request.tasks_per_gpu, migration.problems) == (cpus, None, ())
    assert request.mpi == (tasks != 1)


@pytest.mark.parametrize(
    ("line", "folder", "kept"),
    [("", None, True), ("-o /dev/null", None, None), ("-o /dev/null -e err/%j", "err", True)],
)
def test_logs_that_sbatch_kept_are_still_kept(line, folder, kept):
    settings = yaml.safe_load(migrated(f"cluster: sbatch {line}").text)
    assert settings.get("oomaware-logdir") == folder
    assert settings.get("oomaware-keep-successful-logs") == kept


@pytest.mark.parametrize(
    ("pattern", "folder"),
    [
        ("logs/{rule}/%j.out", "logs/{rule}"),
        ("logs/{name}/{rule}-{wildcards}-%j.out", "logs/{rule}/{wildcards}"),
        ("logs/{rule}-{wildcards}-%j.out", "logs"),
        ("{wildcards.sample}/logs/{rule}.out", "{wildcards.sample}/logs/{rule}"),
        ('logs/`date +"%d-%m-%y"`/{rule}/%j.out', "logs/{date:%d-%m-%y}/{rule}"),
        ("\"logs/$(date '+%Y/%m')/%j.out\"", "logs/{date:%Y/%m}"),
        ("logs/$(date -I)/%j.out", "logs/{date}"),
        ("logs/%j-$(date +%F).out", "logs/{date}"),
        ("/scratch/%u/%x/%j.out -J smk-{rule}", "/scratch/${USER}/smk-{rule}"),
        ("${{HOME}}/{rule}/{jobid}/{wildcards.s}.out", "${HOME}/{rule}/{wildcards.s}"),
        ("{params.logs}/{rule}/%j.out", None),
        ("{rule}-%j.out", None),
        ("./{rule}-%j.out", None),
    ],
)
def test_the_old_log_pattern_is_carried_over(profile, monkeypatch, pattern, folder):
    monkeypatch.setenv("USER", "me")
    profile.write_text(f"cluster: mkdir -p $(date +%F) && sbatch -o {pattern}")
    write(profile)
    assert yaml.safe_load(profile.read_text()).get("oomaware-logdir") == folder


def test_a_folder_that_was_made_for_something_else_than_logs_is_named():
    notes = migrated("cluster: mkdir -p -m 770 ./logs/ tmp/{rule} && sbatch -o logs/%j").notes
    assert [note for note in notes if "no longer made" in note] == [
        "tmp/{rule} is no longer made before each job."
    ]


def new_requests(text):
    notes = " ".join(note for note in migrated(text).notes if "did not reach sbatch" in note)
    return set(re.findall(r"\w+", notes))


@pytest.mark.parametrize(
    ("line", "named", "not_named"),
    [
        ("", REQUESTING, ()),
        ("-t {resources.runtime} --gpus={resources.gpu}", ["gres"], ["runtime", "gpu"]),
        ("-t 90 --gres=gpu:{resources.gpu}", ["gpu_model"], ["runtime", "gpu", "gres"]),
        ("--mem={resources.mem_mb}", ["mem_mb_per_cpu", "runtime", "gpu"], ["mem_mb"]),
        ("--mem={resources.gb}G", ["runtime"], ["mem_mb", "mem_mb_per_cpu"]),
        ("-c {threads} -n 1 -N 1", ["cpus_per_task", "tasks", "nodes"], ()),
        ("--comment={resources.runtime} {resources.slurm_extra}", ["runtime"], ["slurm_extra"]),
        ("-t {params.time}", ["runtime"], ()),
    ],
)
def test_resources_that_the_command_ignored_are_named(line, named, not_named):
    found = new_requests(f"cluster: sbatch {line}")
    assert found >= set(named)
    assert found.isdisjoint(not_named)


def test_such_a_resource_in_the_profile_is_shown_with_its_value():
    text = "default-resources: [mem=4G]\nset-resources:\n  a: {gpu: 2}\ncluster: sbatch"
    notes = " ".join(migrated(text).notes)
    assert "The profile's mem=4G did not reach" in notes
    assert "The profile's gpu=2 did not reach" in notes
    assert "Jobs now ask for their threads" in notes


def test_only_snakemake_7s_slurm_support_ignored_resources():
    assert new_requests("slurm: true") & {"gpu", "runtime"} == {"gpu"}
    assert not new_requests("executor: slurm")


def test_snakemake_7s_own_slurm_support():
    text = migrated("slurm: true\nreason: true\nslurm-qos: a\n").text
    assert yaml.safe_load(text) == {"executor": "oomaware", "oomaware-qos": "a"}


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("cluster: sbatch --mem={cluster.mem}", "--mem={cluster.mem} is left out"),
        ("cluster: sbatch -n {cluster.n}", "--ntasks={cluster.n} is left out"),
        ("cluster: sbatch --ntasks-per-node={params.n}", "--ntasks-per-node={params.n} is left"),
        ("cluster: sbatch --export=NONE", "--export=NONE is left out"),
        ("cluster: sbatch --mem=0", "--mem=0 is left out"),
        ("cluster: sbatch --nodes=1-4", "--nodes=1-4 is left out: write a number"),
        ("executor: oomaware\noomaware-partition-config: config.yaml", "no entries under the key"),
        ("executor: oomaware\noomaware-partition-config: /gone.yaml", "No such file"),
        ("default-resources: [runtime='1:00:00']", "Snakemake misreads '1:00:00'"),
        ("cluster: sbatch -t {resources.t}\ndefault-resources: {t: 8:00:00}", "t: YAML reads 8:00"),
        ("default-resources: {runtime: 1:30:00}", "5400 minutes. Write 90m"),
        ("default-resources: [runtime=2-00]", "2-00 as a subtraction. Write 48h"),
        ("cluster: sbatch -t {resources.t}\nset-resources: {a: {t: 1-12}}", "Write 36h"),
        ("oomaware-sbatch-options: {mem: 4G}", "unless it is a list"),
        ("cluster: module load slurm && sbatch", "`module load slurm` is no longer run"),
        ("cluster: sbatch\ncluster-config: cluster.yaml", "move its values"),
        ("executor: cluster-generic\ncluster-generic-submit-cmd:", "no submit command"),
        ("executor: cluster-generic", "no submit command"),
        ("executor: oomaware\nimmediate-submit: true", "Snakemake must keep running"),
        ("executor: oomaware\nkubernetes-namespace: x", "refuses the key `kubernetes-namespace`"),
        ("executor: oomaware\nslurm-logdri: x", "refuses the key `slurm-logdri`"),
        ("executor: oomaware\nlatency-wait: soon", "invalid int value: 'soon'"),
        ("executor: oomaware\noomaware-growth: 0", "Bad --oomaware-growth"),
        ("default-resources: [slurm_extra='-t 5']", "slurm_extra: it can't set --time"),
        ("set-resources: {a: {slurm_extra: --mem=4G}}", "slurm_extra: it can't set --mem"),
        ("set-resources: ['a:slurm_extra=-J x']", "slurm_extra: it can't set --job-name"),
    ],
)
def test_what_is_left_to_do_is_listed(profile, capsys, text, left):
    profile.write_text(text)
    assert commands.main(["migrate", str(profile)]) == 1
    said = capsys.readouterr().err
    assert left in said.partition("Not converted")[2]
    assert "needs no change" not in said
