"""Keeping Python's garbage collector out of work that builds many objects and drops none."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused(*, collect_afterwards: bool = False) -> Iterator[None]:
    """Hold back its passes, which double a netlist's time and add a tenth to an estimate's."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
            if collect_afterwards:
                gc.collect()
