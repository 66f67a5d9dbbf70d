"""The files of a checkpoint: its settings in JSON, and its weights in safetensors."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import ml_dtypes  # noqa: F401  It teaches numpy bfloat16, in which most checkpoints come.
import numpy as np
from safetensors import SafetensorError, safe_open

from systolica.compiler.real.graph import FLOAT, Array
from systolica.errors import Error
from systolica.isa.program_file import MAX_MEMORY_BYTES

Value = TypeVar("Value")
FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
BODY = re.compile(r"^(model|transformer)\.")
"""Checkpoints differ in whether the names of their blocks' tensors start so."""
BUFFERS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$")
"""Older checkpoints store these, which follow from the settings."""
LARGEST_COUNT = 10**15
LARGEST_NUMBER = 1e30
"""Of a real entry, or of its reciprocal. Arithmetic on any within this stays finite."""


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        found = json.loads(path.read_bytes())
    except OSError as error:
        raise Error(f"cannot read {path.name}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{path.name}: {error}") from None
    if not isinstance(found, dict):
        raise Error(f"{path.name} must hold a JSON object")
    return found


class Settings:
    """The entries of ``config.json``, or of an object within it."""

    def __init__(self, source: Path | dict[str, Any]) -> None:
        self.entries = read_json(source) if isinstance(source, Path) else source

    def get(self, name: str, kind: type[Value], default: Value | None = None) -> Value:
        """The entry ``name``. It may be null or missing only if it has a ``default``."""
        value = self.entries.get(name)
        if value is None and default is None:
            raise Error(f"config.json lacks {name}")
        value = default if value is None else value
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise Error(f"config.json: {name} must be of the type {kind.__name__}, got {value!r}")
        return cast(Value, value)

    def count(self, name: str, default: int | None = None, most: int = LARGEST_COUNT) -> int:
        """An entry that is a whole number from 1 to ``most``."""
        return int(self._within(name, self.get(name, int, default), 1, most))

    def number(self, name: str, default: float | None = None) -> float:
        """An entry that is a real number above 0."""
        value = self.get(name, float, default)
        return float(self._within(name, value, 1 / LARGEST_NUMBER, LARGEST_NUMBER))

    @staticmethod
    def _within(name: str, value: float, least: float, most: float) -> float:
        if not value > 0:
            raise Error(f"config.json: {name} must be above 0, got {value}")
        if not least <= value <= most:
            raise Error(f"config.json: {name} must be from {least:g} to {most:g}, got {value}")
        return value


def weight_files(folder: Path) -> list[Path]:
    """The one file of weights, or the shards that an index names."""
    index = folder / "model.safetensors.index.json"
    single = folder / "model.safetensors"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise Error(
            f"it has no {single.name}. Weights in pytorch_model.bin are a pickle, which can run "
            "code, so they are never read: save the model as safetensors"
        )
    shards = Settings(index).entries.get("weight_map")
    if not isinstance(shards, dict):
        raise Error(f"{index.name} lacks its weight_map")
    return [folder / name for name in sorted({Path(str(name)).name for name in shards.values()})]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise Error(f"{path.name}: {error}") from None


class Weights:
    """A checkpoint's tensors by name, without ``model.`` or ``transformer.`` in front."""

    def __init__(self, folder: Path) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._unused: set[str] | None = None
        for path in weight_files(folder):
            with _opened(path) as file:
                for stored in [name for name in file.keys() if not BUFFERS.search(name)]:
                    header = file.get_slice(stored)
                    if header.get_dtype() not in FLOAT_TYPES:
                        raise Error(f"the tensor {stored!r} is {header.get_dtype()}, not a float")
                    self._places[BODY.sub("", stored)] = path, stored
                    self._shapes[BODY.sub("", stored)] = tuple(header.get_shape())
        count = sum(map(math.prod, self._shapes.values()))
        if count > MAX_MEMORY_BYTES:
            raise Error(f"it has {count:,} weights, and the limit is {MAX_MEMORY_BYTES:,}")

    def __contains__(self, name: str) -> bool:
        return name in self._places

    @contextmanager
    def only_checking(self) -> Iterator[None]:
        """Within, :meth:`get` reads nothing and gives zeros. It must be asked for every tensor."""
        self._unused = set(self._places)
        yield
        if self._unused:
            raise Error(f"the tensor {min(self._unused)!r} is no part of this architecture")
        self._unused = None

    def get(self, name: str, *shape: int) -> Array:
        """The tensor ``name`` in float32, which must have ``shape``."""
        if name not in self._places:
            raise Error(f"the tensor {name!r} is missing")
        if self._shapes[name] != shape:
            found = list(self._shapes[name])
            raise Error(f"the tensor {name!r} is {found}, and config.json makes it {list(shape)}")
        if self._unused is not None:
            self._unused.discard(name)
            return np.zeros(shape, FLOAT)
        path, stored = self._places[name]
        with _opened(path) as file:
            values: Array = file.get_tensor(stored).astype(FLOAT, copy=False)
        if not np.isfinite(values).all():
            raise Error(f"the tensor {name!r} holds NaN or infinity")
        return values
