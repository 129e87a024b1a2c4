"""A run's journal: which of its attempts are out, so that another process can show or adopt them.

It gets a line before each attempt goes to sbatch, one when its id is known and one at its end.
Only its owner can read it. A shared copy has just what `oomaware status` shows of each attempt.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..jobstep.spool import SHARED, Spool, Warn, owner_only
from ..model.attempts import Identity, Sizing
from ..model.job import Request

UNKNOWN_JOB = Identity("(unknown)")
LONGEST_TEXT = 16 << 20  # bytes, of one file or one line of a journal
_LARGEST_NUMBER = 1e11  # no size or time comes near it

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class JournalEntry:
    """What a later run needs to know of one attempt."""

    token: str
    job: Identity
    attempt: int
    request: Request
    asked_mb: int | None = None
    reason: str = ""
    sizing: Sizing | None = None  # None in entries of 0.1.0
    launch: str = "snakemake"
    launch_reason: str = ""
    # By output file, or by name for a job without any: a digest of the job's definition.
    definitions: Mapping[str, str] = field(default_factory=dict)
    newest_input: float = 0.0
    outputs: tuple[str, ...] = ()
    rule_logs: tuple[str, ...] = ()
    ignore_oom: bool = False
    log_dir: str = ""
    shared_log_dir: str = ""  # for the log of its pack, or of its rule's arrays if it may join one
    staged_log: str = ""
    name: str = ""
    task: int | None = None  # its index, if it went out in a job array
    pack: str = ""  # its allocation's token, if that is not its own
    submitted: float = 0.0
    slurm_id: str = ""
    cluster: str | None = None
    cancelled: bool = False  # by its own run, which did not wait for it to be gone

    @property
    def log(self) -> str:
        return f"{self.log_dir}/{self.slurm_id}.log" if self.slurm_id and self.log_dir else ""

    @property
    def allocation_token(self) -> str:
        """The token of the Ticket that its SLURM job claims first."""
        return self.pack or self.token

    @property
    def allocation_log_dir(self) -> str:
        """The folder of SLURM's own log: the rule's, if the attempt has a log apart from that."""
        apart = self.allocation_token != self.token
        return (self.shared_log_dir or os.path.dirname(self.log_dir)) if apart else self.log_dir

    def without_secrets(self) -> "JournalEntry":
        """Its name and size. Digests of commands and the options for sbatch are left out."""
        size = Request(node_mem_mb=self.request.node_mem_mb, runtime=self.request.runtime)
        bare = JournalEntry(self.token, self.job, self.attempt, size, submitted=self.submitted)
        return replace(bare, slurm_id=self.slurm_id, cancelled=self.cancelled)


class _Line(msgspec.Struct):
    open: JournalEntry | None = None
    id: tuple[str, str, str | None] | None = None  # the token, SLURM's id and the cluster
    close: str = ""


class Journal:
    """One run's journal and spool. They are kept only while the run may have jobs out."""

    def __init__(self, folder: Path, warn: Warn = lambda _: None) -> None:
        self.run_id = folder.name
        self.spool = Spool(str(folder / "spool"), warn)
        self.path = folder / "spool" / "journal.jsonl"
        self._warn = warn
        self._damaged = False
        self._open: dict[str, JournalEntry] = {}  # as last read or written

    def create(self) -> None:
        for folder in (self.path.parent.parent, self.path.parent):
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)  # no one else may plant a Ticket
        self.spool.create()
        shared_copy(self.path).touch(SHARED)
        self._write([{"open": entry} for entry in self._open.values()])

    def for_onlookers(self) -> "Journal":
        """The journal as far as this user may read it: another user gets its shared copy."""
        if os.access(self.path, os.R_OK):
            return self
        copy = Journal(self.path.parent.parent)  # what it can't read is unknown, and no fault
        copy.path = shared_copy(self.path)
        return copy

    def keep_whole(self) -> None:
        """If the spool was deleted, make it again, with every entry that is open."""
        if os.path.exists(self.path):
            return
        with suppress(OSError):
            self.create()
        self._warn(
            f"{self.spool.folder} was deleted, and is made again. Jobs that were pending have lost "
            "their Tickets, and will fail without running."
        )

    def claims(self) -> dict[str, str]:
        """The SLURM job that has claimed each token's Ticket."""
        names = (path.name.split(".") for path in self.path.parent.glob("running/*.*.ticket"))
        return {name[0]: name[1] for name in names if _is_token(name[0])}

    def finished(self) -> set[str]:
        """The tokens of attempts that have written a Verdict and can't be run again."""
        return {token for token, _ in self.spool.verdicts()} - self.claims().keys()

    def opened(self, entries: Iterable[JournalEntry]) -> None:
        """Add the entries, or replace earlier ones with the same tokens."""
        new = {entry.token: entry for entry in entries}
        self._append([{"open": entry} for entry in new.values()])
        self._open |= new

    def identified(self, entries: Collection[JournalEntry]) -> None:
        self._append([{"id": [e.token, e.slurm_id, e.cluster]} for e in entries])
        self._open |= {entry.token: entry for entry in entries}

    def closed(self, token: str) -> None:
        self._append([{"close": token}])
        self._open.pop(token, None)

    def open_entries(self) -> list[JournalEntry]:
        """The attempts that are not over. A Ticket without a readable entry gets a placeholder."""
        entries: dict[str, JournalEntry] = {}
        claims, closed = self.claims(), set()
        for line in self._lines():
            try:
                closed.add(_replay(decode_json(line, _Line), entries))
            except ValueError as error:
                self._complain(str(error))
        if self._damaged or not self.path.exists():
            tickets = dict.fromkeys(filter(_is_token, self.spool.unclaimed()), "") | claims
            for token in sorted(tickets.keys() - entries.keys() - closed):
                entries[token] = JournalEntry(
                    token, UNKNOWN_JOB, 1, Request(), slurm_id=tickets[token]
                )
        self._open = entries
        return list(entries.values())

    def emptied_packs(self) -> list[JournalEntry]:
        """A closed entry of each pack that has not started, and whose attempts have all left."""
        emptied = self.spool.unclaimed() - {entry.allocation_token for entry in self.open_entries()}
        entries: dict[str, JournalEntry] = {}
        for line in self._lines():
            with suppress(ValueError):
                if not (event := decode_json(line, _Line)).close:
                    _replay(event, entries)
        return list({each.pack: each for each in entries.values() if each.pack in emptied}.values())

    def remove_if_done(self) -> None:
        if not self.open_entries() and os.access(self.path.parent / "running", os.R_OK):
            shutil.rmtree(self.spool.folder, ignore_errors=True)

    def _lines(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                yield from filter(bytes.strip, iter(partial(file.readline, LONGEST_TEXT + 1), b""))
        except FileNotFoundError:
            return
        except OSError as error:
            self._complain(error.strerror or str(error))

    def _complain(self, problem: str) -> None:
        if not self._damaged:
            self._damaged = True
            self._warn(f"{self.path} can't be read whole ({problem}). Going on with the rest.")

    def _append(self, events: list[dict[str, Any]]) -> None:
        self.keep_whole()
        self._write(events)

    def _write(self, events: list[dict[str, Any]]) -> None:
        try:
            with open(self.path, "a", encoding="utf-8", opener=owner_only) as file:
                file.write(_as_lines(events, asdict))
        except OSError as error:
            self._warn(
                f"Can't write {self.path} ({error.strerror}). The run goes on, but if it is "
                "killed, the next one may not find its jobs."
            )
        # A copy that began in the middle of a run would pass for the whole.
        with suppress(OSError), open(shared_copy(self.path), "a", opener=_if_it_exists) as file:
            file.write(_as_lines(events, lambda entry: asdict(entry.without_secrets())))


def shared_copy(path: Path) -> Path:
    """Where a private file has its copy without secrets, which follows the umask."""
    return path.with_suffix(f".shared{path.suffix}")


def _if_it_exists(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_CREAT)


def _as_lines(events: list[dict[str, Any]], fields: Callable[[JournalEntry], object]) -> str:
    """Each starts with a line end, which cuts off a line that a crash left torn."""
    return "".join(f"\n{json.dumps(event, default=fields)}" for event in events)


def decode_json(text: bytes, kind: type[_T]) -> _T:
    """Stored JSON as a `kind`, or ValueError. Only `json` parses file names of any bytes."""
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"it is larger than {LONGEST_TEXT >> 20} MB")
    try:
        stored = json.loads(
            text,
            object_hook=_with_total_memory,
            parse_float=_number,
            parse_int=_number,
            parse_constant=_number,
        )
        return msgspec.convert(stored, kind)
    except (RecursionError, msgspec.ValidationError) as error:
        raise ValueError(str(error)) from None


def _with_total_memory(fields: dict[str, Any]) -> dict[str, Any]:
    """Give an entry's request its `node_mem_mb`, if it has `mem_mb` in the unit of `mem_per`.

    That is how 0.1.0 and 0.2.0 stored it, in journals and in ledgers.
    """
    request = fields.get("request")
    if isinstance(request, dict) and request.get("mem_mb"):
        units = msgspec.convert(request, Request).mem_units
        request["node_mem_mb"] = msgspec.convert(request["mem_mb"], int) * units
    return fields


def _number(text: str) -> float:
    if not abs(float(text)) < _LARGEST_NUMBER:
        raise ValueError(f"{text:.20} is out of range")
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def _replay(line: _Line, entries: dict[str, JournalEntry]) -> str:
    """Apply one line. Return the token that it closes, if it does."""
    if entry := line.open:
        if not (_is_token(entry.token) and _is_token(entry.allocation_token)):
            raise ValueError("a token is not a plain word")
        entries[entry.token] = entry
    if line.id and line.id[0] in entries:
        token, slurm_id, cluster = line.id
        entries[token] = replace(entries[token], slurm_id=slurm_id, cluster=cluster)
    entries.pop(line.close, None)
    return line.close


def _is_token(text: str) -> bool:
    """Whether it is a plain word. Spool files are named after tokens, so none may be a path."""
    return bool(re.fullmatch(r"\w+", text))
