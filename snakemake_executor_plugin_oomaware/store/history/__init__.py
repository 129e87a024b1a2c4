"""Every ended attempt, kept as JSON Lines. docs/formats.md describes the format."""

from .files import files_by_run, read_files, read_records, run_ids
from .forgetting import forget
from .recall import read_remembered
from .store import History

__all__ = [
    "History",
    "files_by_run",
    "forget",
    "read_files",
    "read_records",
    "read_remembered",
    "run_ids",
]
