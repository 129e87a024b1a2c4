"""A throw-away Debian machine that runs commands and shares one folder with the host."""

import itertools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tests.lab.host import LAB, LabError, cache_folder
from tests.lab.process import Process


class Machine:
    """Lives for as long as this process holds the pipe to it; keeper.sh cleans up after that."""

    patience = 180.0  # seconds that a command may take by default

    def __init__(self) -> None:
        self.state = Path(tempfile.mkdtemp(prefix="lab-", dir=cache_folder("running")))
        self.share = self.state / "share"  # has the same path inside
        self._numbers = itertools.count(1)
        (self.share / "commands").mkdir(parents=True)
        self.share.chmod(0o755)
        shutil.copy(LAB / "serve.sh", self.share)

    @property
    def running(self) -> bool:
        return self._keeper.poll() is None

    def spawn(self, argv: Sequence[str], *, stdin: str = "", title: str = "") -> Process:
        """Start `argv` inside, as root."""
        folder = self.share / "commands" / str(next(self._numbers))
        folder.mkdir(mode=0o700)
        (folder / "stdin").write_text(stdin)
        # A shell starts background commands with SIGINT ignored, which Python would inherit.
        command = shlex.join(["exec", "env", "--default-signal", *argv])
        (folder / "command").write_text(f"echo $$ >{shlex.quote(f'{folder}/pid')}\n{command}\n")
        assert self._keeper.stdin
        with suppress(BrokenPipeError):  # the process will report that its machine is down
            self._keeper.stdin.write(f"{folder}\n".encode())
        return Process(self, folder, title or shlex.join(argv))

    def stop(self) -> None:
        assert self._keeper.stdin
        self._keeper.stdin.close()
        self._keeper.wait()
        self._console.close()

    def _boot(
        self, argv: Sequence[str | Path], cgroups: Sequence[Path] = (), env: Mapping[str, str] = {}
    ) -> None:
        (self.state / "cgroups").write_text("".join(f"{path}\n" for path in cgroups))
        self._console = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._keeper = subprocess.Popen(
            ["bash", LAB / "keeper.sh", self.state, *argv],
            stdin=subprocess.PIPE,
            stdout=self._console,
            stderr=self._console,
            bufsize=0,
            cwd="/",
            env={"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", **env},
            start_new_session=True,  # out of Ctrl-C's reach
        )
        try:
            self._handshake()
        except (AssertionError, OSError) as error:
            self._console.seek(0)
            console = self._console.read()
            self.stop()
            raise LabError(f"The test cluster's machine did not boot:\n{console}") from error

    def _handshake(self) -> None:
        self.spawn(["true"]).wait(ok=True)
