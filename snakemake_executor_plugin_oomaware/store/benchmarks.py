"""Reading the files that a rule's `benchmark:` writes, as TSV or JSON Lines."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_LARGEST_FILE = 16 << 20
_LARGEST_NUMBER = 1e12
_UNMEASURED = (None, "NA", "-", "")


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
    rows = dict(_rows(path.read_text(encoding="utf-8-sig")))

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


def _rows(text: str) -> Iterator[tuple[int, Mapping[str, object]]]:
    header: list[str] = []
    for number, line in enumerate(text.split("\n"), start=1):
        cells = [cell.strip() for cell in line.split("\t")]
        if not any(cells) or cells == header:
            continue
        if cells[0].startswith("{") and not header:
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError):
                raise ValueError(f"line {number} is not valid JSON") from None
        elif not header:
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
