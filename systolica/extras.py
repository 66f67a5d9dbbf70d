"""Optional dependencies, and what to say when one is missing."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from systolica.errors import Error


def _requirements(extra: str) -> list[str]:
    from importlib.metadata import requires

    parts = [requirement.partition(";") for requirement in requires("systolica") or []]
    return [package for package, _, marker in parts if f'extra == "{extra}"' in marker]


def is_installed(extra: str) -> bool:
    """Whether this environment has all of an extra's packages."""
    from importlib.metadata import distributions

    names = (re.split(r"[^\w.-]", requirement)[0] for requirement in _requirements(extra))
    return all(any(distributions(name=name)) for name in names)


def install_command(extra: str) -> str:
    """The command that adds an extra's packages to this environment, however it got Systolica."""
    installer = [sys.executable, "-m", "pip", "install"]
    if not find_spec("pip"):  # As in the environments that uv makes.
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*installer, *_requirements(extra)])


@contextmanager
def needs(extra: str, purpose: str) -> Iterator[None]:
    """Blame a module that is missing within the block on ``extra``."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Error(
            f"{purpose} needs the {extra!r} extra ({error}). Install it with:\n"
            f"  {install_command(extra)}"
        ) from None
