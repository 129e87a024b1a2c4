"""Reading the files that a rule's `benchmark:` writes, as TSV or JSON Lines."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_LARGEST_FILE = 16 << 20
_LARGEST_NUMBER = 1e12
_UNMEASURED = (None, "NA", "-", "")

_Row = tuple[int, Mapping[str, object]]  # a line's number, and its values by column


@dataclass(frozen=True, slots=True)
class Benchmark:
    """One job. Its repeats ran in a row, so their times add up and the highest peak counts."""

    wall_s: float
    peak_mb: float | None  # of the rule's command alone
    cpu_s: float | None
    threads: int | None  # only with --benchmark-extended
    written: float


def read_benchmark(path: Path) -> Benchmark:
    """Raises OSError, or ValueError with the cause."""
    stat = path.stat()
    if stat.st_size > _LARGEST_FILE:
        raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MB")
    text = path.read_text(encoding="utf-8-sig")
    rows = dict(_json_rows(text) if text.lstrip().startswith("{") else _tsv_rows(text))

    def column(name: str) -> list[float]:
        numbers = (_number(row.get(name), name, line) for line, row in rows.items())
        return [number for number in numbers if number is not None]

    seconds = column("s")
    if not rows or len(seconds) < len(rows):
        raise ValueError("it lacks a running time in the column s")
    return Benchmark(
        wall_s=sum(seconds),
        peak_mb=max(column("max_rss"), default=0) or None,
        cpu_s=sum(column("cpu_time")) or None,
        threads=int(max(column("threads"), default=0)) or None,
        written=stat.st_mtime,
    )


def _json_rows(text: str) -> Iterator[_Row]:
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            yield number, {**json.loads(line)}
        except (ValueError, TypeError, RecursionError):
            raise ValueError(f"line {number} is not valid JSON") from None


def _tsv_rows(text: str) -> Iterator[_Row]:
    csv.field_size_limit(_LARGEST_FILE)  # --benchmark-extended lists all inputs in one cell
    reader = csv.reader(io.StringIO(text), csv.excel_tab, strict=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not valid TSV: {error}") from None
    header: list[str] = []
    for number, cells in rows:
        if not any(cells) or cells == header:
            continue
        if not header:
            header = cells
            if not {"s", "max_rss"} <= set(header):
                raise ValueError(f"line {number} is not a tab-separated header with s and max_rss")
        elif len(cells) != len(header):
            raise ValueError(f"line {number} has {len(cells)} columns, not {len(header)}")
        else:
            yield number, dict(zip(header, cells, strict=True))


def _number(value: object, column: str, line: int) -> float | None:
    if value in _UNMEASURED:
        return None
    with suppress(ValueError):
        if 0 <= (number := float(str(value))) < _LARGEST_NUMBER:
            return number
    raise ValueError(f"line {line} has {str(value)[:40]!r} for {column}, which is no amount")
