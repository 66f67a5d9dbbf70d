"""Keeps numpy's matrix products to one thread.

The products here are small, so more threads mostly wait for each other, and spin meanwhile. They
also split a sum in other places, so that its last bits would depend on the number of cores.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_libraries = cache(ThreadpoolController)


@contextmanager
def one_thread() -> Iterator[None]:
    """For a block, or as a decorator for a function."""
    with _libraries().limit(limits=1, user_api="blas"):
        yield
