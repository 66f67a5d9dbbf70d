"""Writing users' files: whole or not at all, and never over a file that is being read.

A file is first written under its own name in a scratch folder beside its destination. Only when
all of it has reached the disk does a rename put it in place. So after a full disk, an error or
Ctrl-C, the old file is still there.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from systolica.errors import Error


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of ``path`` only if the block ends well.

    Missing folders are made. An ``OSError`` within the block becomes an ``Error`` that names
    ``path``, so the block should do little but write. To replace several files together, nest
    the blocks: none is replaced until all are written.
    """
    try:
        require_writable(path)
        if _is_stream(path):
            yield path
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".systolica-", dir=target.parent) as folder:
            draft = Path(folder, path.name)
            yield draft
            # Some file systems report a full disk only when asked to flush.
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            with suppress(OSError):  # It may be new, or on a file system without permissions.
                shutil.copymode(target, draft)
            draft.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


def write(path: Path, content: str | bytes) -> None:
    """Replace ``path`` with ``content``, whole or not at all. Text becomes UTF-8."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    with writing(path) as draft:
        draft.write_bytes(data)


def require_writable(path: Path) -> None:
    """Refuse a path at which no file can be written, before the work that would fill it."""
    if path.is_dir():
        raise Error(f"cannot write {path}: it is a folder")
    if _is_stream(path):
        return
    folder = next(parent for parent in _resolved(path).parents if parent.exists())
    if not folder.is_dir():
        raise Error(f"cannot write {path}: {folder} is not a folder")
    if not os.access(folder, os.W_OK):
        raise Error(f"cannot write {path}: {folder} is read-only")


def require_distinct(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse an output that is also an input or another output, by any name or link.

    None stands for an option that was not given.
    """
    taken = {_identity(path): f"the input {path}" for path in inputs if path}
    for path in outputs:
        if path is None or _is_stream(path):
            continue
        identity = _identity(path)
        if identity in taken:
            raise Error(f"cannot write {path}: it would overwrite {taken[identity]}")
        taken[identity] = f"the output {path}"


def _identity(path: Path) -> tuple[int, int] | Path:
    """What all the names of one file share: its inode, or its full path if it is yet to be made."""
    if not path.exists():
        return _resolved(path)
    status = path.stat()
    return status.st_dev, status.st_ino


def _resolved(path: Path) -> Path:
    try:
        return path.resolve()
    except RuntimeError:
        raise Error(f"{path}: its symbolic links form a loop") from None


def _is_stream(path: Path) -> bool:
    """Whether ``path`` is a device or a pipe, which is written to but must not be replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()
