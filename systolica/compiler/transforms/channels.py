"""Which values of a storage are one *channel*, for every view that the graph takes of it.

A storage is a run of pixels, each with the same channels. Say two layers write 24 and 8 channels of
a concatenation. Their views both step 32 values from pixel to pixel, so the storage has 32.
A reader that flattens it meets those 32 again and again. Taking a channel out of every pixel leaves
each such view a view, with fewer values and shorter steps.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from systolica.compiler.ir.tensor import Storage, Tensor
from systolica.isa.config import ceil_div

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Access:
    """A view, and the axis along which its operation tells channels apart."""

    view: Tensor
    axis: int

    @property
    def count(self) -> int:
        """The positions along that axis."""
        return self.view.shape[self.axis]

    @property
    def is_run(self) -> bool:
        """Whether they are neighbours in memory. If not, all are of one channel."""
        return self.view.strides[self.axis] == self.view.dtype.itemsize

    @property
    def repeats(self) -> bool:
        """Whether they all show the same value."""
        return self.count > 1 and self.view.strides[self.axis] == 0

    @property
    def pixel_axes(self) -> list[int]:
        """The axes that step from a channel to the same channel."""
        axes = range(len(self.view.shape))
        return [axis for axis in axes if not (self.is_run and axis == axes[self.axis])]


class Channels:
    """The channels of one storage, and what is known of each."""

    def __init__(self, storage: Storage, accesses: Iterable[Access], *, fixed: bool) -> None:
        """A ``fixed`` storage stays as it is. It counts as one channel, which is needed."""
        accesses = list(accesses)
        self._storage = storage
        self._dtypes = {access.view.dtype for access in accesses}
        self.fixed = fixed or len(self._dtypes) != 1 or not storage.size
        self.count = 1
        if not self.fixed:
            steps = [
                access.view.strides[axis]
                for access in accesses
                for axis in access.pixel_axes
                if access.view.shape[axis] > 1
            ]
            self.count = math.gcd(storage.size, *steps) // accesses[0].view.dtype.itemsize
        self.needed: Flags = np.full(self.count, self.fixed)
        self.varies: Flags = np.full(self.count, self.fixed)
        self.low = np.full(self.count, np.iinfo(np.int64).max)
        self.high = np.full(self.count, np.iinfo(np.int64).min)
        """Of the constants that are written to each channel."""
        self._smaller: Storage | None = None
        if storage.data is not None and not self.fixed:
            self.low = self._pixels().min(axis=0).astype(np.int64)
            self.high = self._pixels().max(axis=0).astype(np.int64)

    def at(self, access: Access) -> NDArray[np.intp]:
        """The channel at each position of ``access``."""
        return np.tile(self._one_round(access), ceil_div(access.count, self.count))[: access.count]

    def _one_round(self, access: Access) -> NDArray[np.intp]:
        """The same until they repeat. A flat view may pass the channels a million times."""
        first = access.view.offset // access.view.dtype.itemsize
        return (first + np.arange(min(access.count, self.count)) * access.is_run) % self.count

    def constants(self, access: Access) -> tuple[Flags, NDArray[np.int64]]:
        """For each position of ``access``, whether it is constant, and its value or else 0."""
        known = ~self.varies & (self.low == self.high)
        return known[self.at(access)], np.where(known, self.low, 0)[self.at(access)]

    def write(self, access: Access, known: Flags, values: NDArray[np.int64]) -> None:
        """Note what an operation writes. A channel is constant only if all its writers agree."""
        channels = self.at(access)
        self.varies[channels[~known]] = True
        np.minimum.at(self.low, channels, values)
        np.maximum.at(self.high, channels, values)

    def vary(self, access: Access) -> None:
        """Note that an operation writes no constant."""
        self.varies[self._one_round(access)] = True

    def pruned(self, access: Access, count: int) -> Tensor:
        """The view of ``access``, with ``count`` positions, once only needed channels are left."""
        view = access.view
        shape = list(view.shape)
        shape[access.axis] = count
        if self.needed.all():
            return replace(view, shape=tuple(shape))
        size = view.dtype.itemsize
        pitch = self.count * size
        new_pitch = int(self.needed.sum()) * size
        strides = list(view.strides)
        for axis in access.pixel_axes:
            strides[axis] = strides[axis] // pitch * new_pitch
        pixel, within = divmod(view.offset, pitch)
        offset = pixel * new_pitch + int(self.needed[: within // size].sum()) * size
        if self._smaller is None:
            old = self._storage
            data = old.data and self._pixels()[:, self.needed].tobytes()
            self._smaller = Storage(old.name, old.size // pitch * new_pitch, data)
        return Tensor(self._smaller, view.dtype, tuple(shape), tuple(strides), offset)

    def _pixels(self) -> NDArray[np.integer]:
        (dtype,) = self._dtypes
        return np.frombuffer(self._storage.data or b"", dtype).reshape(-1, self.count)
