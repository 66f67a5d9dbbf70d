"""Running other programs, so that none of them outlives this one, however it ends."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE

from systolica import forks
from systolica.errors import Error

SHOWN_LINES = 20
"""How much of a failed program's output its error holds."""


def run(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
    stdin: str = "",
    *,
    name: str | None = None,
) -> str:
    """Run ``command`` in ``folder``, and return what it prints.

    A failure raises :class:`Error` with the end of the output, under ``name`` or else under the
    program's own. The command and all that it starts end when this call or this process does.
    """
    with (
        guarded_group() as group,
        subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            encoding="utf-8",
            errors="replace",
            process_group=group,
        ) as process,
    ):
        assert process.stdin
        forks.keep_private(process.stdin)
        try:
            output, errors = process.communicate(stdin)
        finally:
            os.killpg(group, signal.SIGKILL)
    if process.returncode:
        tail = "\n".join((errors or output).splitlines()[-SHOWN_LINES:])
        cause = tail or f"it ended with status {process.returncode}"
        raise Error(f"{name or Path(command[0]).name} failed:\n{cause}")
    return output


def run_module(
    module: str,
    arguments: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
    stdin: str = "",
    *,
    name: str,
) -> str:
    """As :func:`run`, for ``python -m module`` in a Python that imports what this one would."""
    module_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    environment = {**(environment or os.environ), "PYTHONPATH": module_path}
    command = [sys.executable, "-P", "-m", module, *arguments]
    return run(command, environment, folder, stdin, name=name)


@contextmanager
def guarded_group() -> Iterator[int]:
    """A new process group, which is killed as soon as this process is gone.

    After SIGKILL a process runs no code, so another must do it. The group's first member is a
    shell that reads from a pipe to which nothing is ever written. When this process ends, the
    system closes the pipe, the read returns, and the shell kills its group.
    """
    guard = ["/bin/sh", "-c", "read line; kill -s KILL 0"]
    with subprocess.Popen(guard, stdin=PIPE, stdout=DEVNULL, process_group=0) as shell:
        assert shell.stdin
        forks.keep_private(shell.stdin)
        yield shell.pid
