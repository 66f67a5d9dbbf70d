"""Tensors as strided views of storage, so that slices, transposes and reshapes cost nothing.

A dense int8 tensor of shape ``(4, 6)`` has the strides ``(6, 1)``. Its transpose is the same
storage with the shape ``(6, 4)`` and the strides ``(1, 6)``. Its last two columns have the shape
``(4, 2)``, the strides ``(6, 1)`` and the offset 4. A stride of 0 repeats values, which is how
views broadcast.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike, NDArray

from systolica.isa.footprint import Axis, nest
from systolica.isa.instructions import Type


@dataclass(eq=False)
class Storage:
    """Bytes that the scheduler will place, in the Unified Buffer or in host memory."""

    name: str
    size: int
    data: bytes | None = None
    """The contents, if they are constant."""


@dataclass(frozen=True)
class Tensor:
    """A view of a storage, as a numpy array is of its base. Offset and strides are in bytes."""

    storage: Storage
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def new(cls, name: str, dtype: DTypeLike, shape: Sequence[int]) -> "Tensor":
        """A dense tensor in a storage of its own."""
        kind = np.dtype(dtype)
        dims = tuple(map(int, shape))
        storage = Storage(name, math.prod(dims) * kind.itemsize)
        return cls(storage, kind, dims, dense_strides(dims, kind.itemsize))

    @classmethod
    def constant(cls, name: str, values: NDArray[Any]) -> "Tensor":
        """A dense tensor that holds ``values``."""
        tensor = cls.new(name, values.dtype, values.shape)
        tensor.storage.data = values.tobytes()
        return tensor

    def like(self, name: str, dtype: DTypeLike) -> "Tensor":
        """A new tensor of this shape, with its axes in the same order in memory."""
        order = self.order
        dense = Tensor.new(name, dtype, [self.shape[axis] for axis in order])
        return dense.transpose([order.index(axis) for axis in range(len(order))])

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def start(self) -> int:
        """Its lowest byte in the storage. That is its offset, unless a stride is negative."""
        if min(self.strides, default=0) >= 0:
            return self.offset
        axes = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((n - 1) * min(step, 0) for n, step in axes)

    @property
    def stop(self) -> int:
        """One past its highest byte in the storage."""
        axes = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((n - 1) * max(step, 0) for n, step in axes) + self.dtype.itemsize

    @property
    def loops(self) -> tuple[Axis, ...]:
        """The fewest loops that visit its bytes, as counts and steps from the innermost.

        Two columns of a dense 4×6 int16 matrix are ``((4, 1), (4, 12))``: 4 bytes, in 4 rows.
        """
        return _loops(self.shape, self.strides, self.dtype.itemsize)

    @property
    def distinct_bytes(self) -> int:
        """The bytes that its loops visit. Repeats and overlapping windows count once."""
        return math.prod(count for count, _ in self.loops)

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @property
    def type(self) -> Type:
        """The element type. The machine has none for int64, nor for the host's floats."""
        return Type.of(self.dtype)

    @property
    def is_8_bit(self) -> bool:
        """Whether it is int8 or uint8, as the index of a table has to be."""
        return self.dtype in (Type.INT8.dtype, Type.UINT8.dtype)

    @property
    def is_dense(self) -> bool:
        """Whether the values lie one after another, in row-major order."""
        expected = dense_strides(self.shape, self.dtype.itemsize)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, expected, strict=True)
        )

    @property
    def is_whole(self) -> bool:
        """Whether it is dense, and all of its storage."""
        return self.is_dense and self.size * self.dtype.itemsize == self.storage.size

    @property
    def has_whole_pixels(self) -> bool:
        """Whether the last axis is contiguous, and its runs lie apart at rising addresses."""
        axes = [(n, stride) for n, stride in zip(self.shape, self.strides, strict=True) if n > 1]
        contiguous = self.shape[-1:] in ((), (1,)) or self.strides[-1] == self.dtype.itemsize
        distinct = math.prod(count for count, _ in nest(axes)) == self.size
        return contiguous and distinct and all(stride > 0 for _, stride in axes)

    def is_same_as(self, other: "Tensor") -> bool:
        """Whether both have the same values at the same indices. Axes of one index have no say."""
        if replace(self, strides=other.strides) != other:
            return False
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(n == 1 or ours == theirs for n, ours, theirs in axes)

    def __getitem__(self, index: Any) -> "Tensor":
        """Basic numpy indexing: integers, slices, ``None`` and ``...``."""
        parts = index if isinstance(index, tuple) else (index,)
        # With an ellipsis numpy gives a view even of a single value, and reads no memory.
        return self._view(lambda array: array[parts if ... in parts else (*parts, ...)])

    def box(self, ranges: Sequence[range]) -> "Tensor":
        """The view of a range of each leading axis: quicker than indexing, and unchecked."""
        shape = (*map(len, ranges), *self.shape[len(ranges) :])
        skipped = sum(r.start * stride for r, stride in zip(ranges, self.strides, strict=False))
        return Tensor(self.storage, self.dtype, shape, self.strides, self.offset + skipped)

    def without_outer(self, axes: int) -> "Tensor":
        """The view at index 0 of its first ``axes``: quicker than indexing."""
        return Tensor(self.storage, self.dtype, self.shape[axes:], self.strides[axes:], self.offset)

    def parts(self, dtype: DTypeLike) -> "Tensor":
        """The view with one more axis, along each value's parts of ``dtype``, from the lowest."""
        kind = np.dtype(dtype)
        shape = (*self.shape, self.dtype.itemsize // kind.itemsize)
        return replace(self, dtype=kind, shape=shape, strides=(*self.strides, kind.itemsize))

    def transpose(self, axes: Sequence[int]) -> "Tensor":
        """The view with its axes in the order ``axes``."""
        return self._view(lambda array: array.transpose(axes))

    def broadcast_to(self, shape: Sequence[int]) -> "Tensor":
        """The view that repeats the values to fill ``shape``."""
        return self._view(lambda array: np.broadcast_to(array, tuple(shape)))

    def reshape(self, shape: Sequence[int]) -> "Tensor | None":
        """The view of another shape, or None if that takes a copy."""
        try:
            return self._view(lambda array: array.reshape(tuple(shape), copy=False))
        except ValueError:
            return None

    def _view(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> "Tensor":
        """Let numpy work out a view, on a stand-in array that is never read."""
        before, address = _stand_in(self.dtype, self.shape, self.strides)
        after = change(before)
        offset = self.offset + after.ctypes.data - address
        return Tensor(self.storage, self.dtype, after.shape, after.strides, offset)


@lru_cache(maxsize=4096)
def _stand_in(
    dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[NDArray[Any], int]:
    """An array that has no memory beyond its first value, and the address of that."""
    array = as_strided(np.empty(1, dtype), shape, strides)
    return array, array.ctypes.data


@lru_cache(maxsize=4096)
def _loops(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[Axis, ...]:
    return tuple(nest([*zip(shape, strides, strict=True), (itemsize, 1)]))


def planes_of(values: Tensor | NDArray[Any]) -> int:
    """Into how many bytes the array splits each of ``values`` to multiply it."""
    return len(Type.of(values.dtype).planes)


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """The strides of a row-major array."""
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))
