"""`oomaware migrate`: convert a profile of the `slurm` or `cluster-generic` executor."""

import argparse
import difflib
import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from ..errors import UsageError
from ..model.text import one_line
from . import terminal
from .terminal import Exit, Style, Styled, Subparsers, add_command, overwrite

_PROFILE_FILE = re.compile(r"(?:config|profile)(?:\.v(\d+)\+)?\.yaml")
_DIFF_STYLES: dict[str, Style] = {"+": "green", "-": "red", "@": "dim"}


def register(subparsers: Subparsers) -> None:
    parser = add_command(
        subparsers,
        "migrate",
        run,
        summary="convert a slurm, cluster-generic or Snakemake 7 profile",
        description="Show the changes that turn a profile of the slurm or cluster-generic "
        "executor, or of Snakemake 7, into one for oomaware. Comments, order and line ends are "
        "kept; the Snakefile needs no change. Exits with 1 if something is left for you to do.",
        example="oomaware migrate profiles/slurm\noomaware migrate profiles/slurm --write",
    )
    parser.add_argument("profile", metavar="PROFILE", help="a folder, a file or a profile's name")
    parser.add_argument("--write", action="store_true", help="apply them, and leave a backup")


def run(args: argparse.Namespace) -> int:
    from ..site.partition_file import invalid
    from .profile_editor import migrate

    path = _locate(args.profile)
    try:
        text = path.read_bytes().decode()  # as Snakemake does, but with its own line ends
    except UnicodeError as error:
        raise invalid(error, path) from None
    migration = migrate(text, path)
    _show_diff(path, text, migration.text)
    for note in migration.notes:
        terminal.note(note)
    if problems := [*migration.problems, *_refusals(migration.text, path.parent)]:
        terminal.note("Not converted, and left for you to do:")
        for problem in problems:
            terminal.note(f"  - {problem}")
    if migration.text == text:
        complete = not problems and not migration.notes
        terminal.note(f"{path} needs no change." if complete else "Nothing was written.")
    elif args.write:
        # Some versions of Snakemake take any file that starts with `config.yaml` for the profile.
        backup = overwrite(path, migration.text.encode(), label="slurm")
        terminal.note(f"Wrote {path}. The original is in {backup}.")
    else:
        terminal.note("Nothing was written. Add --write to apply this.")
    return Exit.NO if problems else Exit.OK


def _refusals(text: str, folder: Path) -> Iterator[str]:
    """What would stop a run with this profile before its first job."""
    from ..adapter.loading import read_profile
    from ..engine.config import read_config

    try:
        settings, unknown = read_profile(text)
        for key in unknown:
            yield f"Snakemake refuses the key `{key}`. Remove it, or install the plugin it is for."
        file = settings.partition_config
        if file and not file.is_absolute() and not (folder / file).exists():
            settings.partition_config = None  # it may be in the folder of a workflow
        read_config(settings, {}, folder)
    except (ValueError, UsageError) as error:
        yield f"Snakemake will not run with this profile: {one_line(error)}"


def _locate(profile: str) -> Path:
    """The file that `snakemake --profile` would read."""
    user = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)[0]
    places = [Path(profile), Path(user, "snakemake", profile), Path(system, "snakemake", profile)]
    for place in places:
        if place.is_file():
            return place
        if place.is_dir():
            return _file_in(place)
    raise UsageError(f"{profile}: no such file, folder or profile")


def _file_in(folder: Path) -> Path:
    matches = filter(None, map(_PROFILE_FILE.fullmatch, os.listdir(folder)))
    needs = {match[0]: int(match[1] or 0) for match in matches}
    major = int(metadata.version("snakemake").partition(".")[0])
    usable = [name for name in needs if needs[name] <= major]
    if not usable:
        raise UsageError(f"{folder}: holds no config.yaml or config.v8+.yaml; name the file itself")
    chosen = max(usable, key=needs.__getitem__)
    if others := sorted(set(needs) - {chosen}):
        terminal.note(f"Snakemake reads {chosen} here, so {' and '.join(others)} will stay as is.")
    return folder / chosen


def _show_diff(path: Path, before: str, after: str) -> None:
    old, new = before.splitlines(), after.splitlines()
    for line in difflib.unified_diff(old, new, str(path), str(path), lineterm=""):
        style = _DIFF_STYLES.get(line[0])
        terminal.say(Styled(line, style) if style else line)
