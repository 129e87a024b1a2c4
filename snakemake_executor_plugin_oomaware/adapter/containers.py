"""Has the Snakemake in a job start containers with the holder of jobstep/container.py."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from ..jobstep import container

_prefix: ContextVar[str] = ContextVar("prefix", default="")  # a group's rules run on threads


def install() -> None:
    """Change only what `shell()` starts. Snakemake also asks containers about their software."""
    shell: Any = importlib.import_module("snakemake.shell")
    singularity = shell.singularity

    def shellcmd(image: Any, *args: Any, **options: Any) -> str:
        plain: str = singularity.shellcmd(image, *args, **options)
        held = container.with_holder(plain, str(image))
        return _prefix.get() + held if _prefix.get() and held != plain else plain

    shell.singularity = SimpleNamespace(**(vars(singularity) | {"shellcmd": shellcmd}))


@contextmanager
def held(job: Any, outputs: Sequence[str], logs: Sequence[str]) -> Iterator[None]:
    """Until these files are written, keep alive the containers that this thread starts."""
    if not job.container_img_url:
        yield
        return
    with container.holding(outputs, logs) as prefix:
        token = _prefix.set(prefix)
        try:
            yield
        finally:
            _prefix.reset(token)
