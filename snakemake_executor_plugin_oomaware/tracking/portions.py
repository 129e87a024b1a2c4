"""How many alike attempts to offer sbatch at once, as learned from its answers."""

from collections.abc import Hashable

from ..slurm.sbatch import Trouble


class Portions:
    """A `kind` stands for attempts that could share an array."""

    def __init__(self) -> None:
        self._room: int | None = None  # our estimate, once a submit limit has been in the way
        self._largest_array: int | None = None  # where the site allows less than it says
        self._on_trial: set[Hashable] = set()  # refused as an array, for no reason that we know

    @property
    def rationed(self) -> bool:
        return self._room is not None

    def size(self, kind: Hashable, limit: int) -> int:
        if kind in self._on_trial:
            return 1
        limits = (limit, self._room, self._largest_array)
        return max(1, min(each for each in limits if each is not None))

    def accepted(self, kind: Hashable, size: int) -> None:
        if self._room is not None:
            self._room = max(self._room, 2 * size)
        if kind in self._on_trial:  # the job is fine, so it was the array that was not
            self._on_trial.remove(kind)
            self._largest_array = 1

    def shrink(self, kind: Hashable, size: int, trouble: Trouble) -> bool:
        """Learn from a refusal. True if a smaller portion is worth trying at once."""
        if trouble is Trouble.TRANSIENT:
            return False
        if trouble is Trouble.TOO_MANY:
            self._room = max(1, size // 2)
        elif size == 1:
            self._on_trial.discard(kind)
        elif trouble is Trouble.BAD_ARRAY:
            self._largest_array = size // 2
        else:
            self._on_trial.add(kind)
        return size > 1
