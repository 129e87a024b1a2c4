"""What the lab needs from the machine it runs on: a cache folder, locks and a few programs."""

import fcntl
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

LAB = Path(__file__).resolve().parent
CHECKOUT = LAB.parent.parent
CACHE = Path(os.environ.get("OOMAWARE_LAB_CACHE", "/var/tmp/oomaware-lab")).resolve()
IN_CI = os.environ.get("CI", "").lower() in ("true", "1")


class LabError(Exception):
    """The lab could not be set up."""


class Unavailable(LabError):
    """The machine lacks something. The message completes "this test needs", with the remedy."""

    def __str__(self) -> str:
        return f"This needs {self.args[0]}."


def wait_until(predicate: Callable[[], T], timeout: float = 90, what: str = "") -> T:
    """Return the first true value of `predicate`, or fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s in vain for {what or predicate}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.2)
    return value


def call(*argv: str | Path, env: dict[str, str] | None = None) -> str:
    """Run a set-up command on the host and return its output."""
    done = subprocess.run(
        argv,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        umask=0o022,
    )
    if done.returncode:
        raise LabError(f"`{' '.join(map(str, argv))}` failed:\n{done.stdout[-4000:]}")
    return done.stdout


def cache_folder(name: str) -> Path:
    """A folder in the cache. Root runs what it finds there, so nobody else may own it."""
    CACHE.mkdir(parents=True, exist_ok=True)
    if CACHE.stat().st_uid != os.geteuid():
        raise LabError(f"{CACHE} belongs to another user; set OOMAWARE_LAB_CACHE.")
    (CACHE / name).mkdir(exist_ok=True)
    (CACHE / name).chmod(0o755)  # whatever the umask
    return CACHE / name


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Keep every other process on this machine out of the section called `name`."""
    with (cache_folder("locks") / name).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def built_once(name: str, build: Callable[[Path], None], within: str = "images") -> Path:
    """Return the cached folder `name`. It gets that name only once `build` has filled it."""
    target = cache_folder(within) / name
    with locked(name):
        if not target.exists():
            draft = target.with_name(f"{name}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            draft.chmod(0o755)
            build(draft)
            draft.rename(target)
    return target


def require_root() -> None:
    if os.geteuid() != 0:
        raise Unavailable("root on Debian, for a SLURM cluster (there, run make with sudo)")


def require_programs(packages: dict[str, str]) -> None:
    """Install what is missing of `packages`, a map from program to Debian package."""

    def missing() -> list[str]:
        return sorted({packages[program] for program in packages if not shutil.which(program)})

    if not missing():
        return
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        raise Unavailable(f"{' and '.join(missing())} (as root on Debian, make installs them)")
    with locked("apt"):
        if wanted := missing():
            apt = ("apt-get", "-qq", "-y", "-o", "DPkg::Lock::Timeout=300")
            subprocess.run([*apt, "update"], capture_output=True)  # one dead source is no obstacle
            quiet = {"DEBIAN_FRONTEND": "noninteractive"}
            call(*apt, "install", "--no-install-recommends", *wanted, env=quiet)
