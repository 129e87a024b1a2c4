"""Every ended attempt, kept as JSON Lines. docs/history.md describes the format."""

from .files import read_records, run_ids
from .forgetting import forget
from .recall import read_remembered
from .store import History

__all__ = ["History", "forget", "read_records", "read_remembered", "run_ids"]
