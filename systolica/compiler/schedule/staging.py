"""The room that work has on chip: in the two rings, and in the accumulators.

Resident tensors fill the Unified Buffer from the bottom. The space above them is shared by two
rings (``codegen/ring.py``)::

    | resident tensors | ring of operands | ring of constants |
    0                floor               top            buffer_bytes

Scratch results, and the parts of tensors that live in host memory, are *staged* in the ring of
operands. Some must be there together, such as all those of one ``activate``. If each such set takes
at most a quarter of the ring, the next sets can arrive while this one is in use.

Weights and parameters have the other ring, so that passing operands do not push them out. The
operands get half of the space, up to an eighth of the buffer. All the rest lets constants come
early. If the space is too small for two rings, parameters are staged as operands are, and no
weights are held. ``holding.py`` says when a layer gets other shares.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from systolica.compiler.ir.graph import Requantize, Softmax
from systolica.compiler.ir.kernel import Kernel
from systolica.compiler.ir.tensor import Storage, Tensor
from systolica.isa.config import KIB, Config, round_up
from systolica.isa.instructions import TABLE_ENTRIES, Type

STAGED_AT_ONCE = 4
"""The ring holds this many sets of operands, so that transfers run ahead of compute and behind."""
LEAST_RING = 4 * KIB
"""No buffer is smaller."""
ALIGNMENT = 16
"""Places in the buffer are multiples of this. An aligned vector takes one bank, another two."""


@dataclass(frozen=True)
class Room:
    """The Unified Buffer as one kernel finds it."""

    config: Config
    residents: Container[Storage]
    floor: int
    top: int
    for_long_tasks: bool = False
    """Whether the operands have more than their share, because each task reads its weights anew."""

    @classmethod
    def above(cls, floor: int, least: int, config: Config, residents: Container[Storage]) -> Self:
        """The room above ``floor``, with at least ``least`` bytes for operands."""
        free = config.buffer_bytes - floor
        share = min(free // 2, least_staging(config))
        top = floor + round_up(max(share, least, LEAST_RING, 2 * config.peak_macs), ALIGNMENT)
        if config.buffer_bytes - top < LEAST_RING:
            top = config.buffer_bytes
        return cls(config, residents, floor, top)

    def widened(self) -> Self:
        """The room with three quarters for the operands, if that is more than they usually get."""
        share = (self.config.buffer_bytes - self.floor) * 3 // 4
        room = self.above(self.floor, share, self.config, self.residents)
        return replace(room, for_long_tasks=room.capacity > least_staging(self.config))

    @property
    def operands(self) -> range:
        """The addresses of the ring of operands."""
        return range(self.floor, self.top)

    @property
    def constants(self) -> range:
        """The addresses of the ring of constants, which may have none."""
        return range(self.top, self.config.buffer_bytes)

    @property
    def largest_constant(self) -> int:
        """Bytes that one constant may take of its ring, if the next is to arrive meanwhile."""
        return len(self.constants) // 3

    @property
    def held_bytes(self) -> int:
        """Bytes of weights that can be used in turn again and again, and all stay in the ring."""
        return len(self.constants) * 3 // 4

    @property
    def capacity(self) -> int:
        """Bytes in the ring of operands."""
        return self.top - self.floor

    @property
    def budget(self) -> int:
        """Bytes that a set of operands may take without holding up the next sets."""
        return self.capacity // STAGED_AT_ONCE

    def is_resident(self, view: Tensor) -> bool:
        """Whether ``view`` lives in the buffer."""
        return view.storage in self.residents

    def staged_bytes(self, view: Tensor) -> int:
        """What ``view`` takes of the ring."""
        return 0 if self.is_resident(view) else round_up(view.distinct_bytes, ALIGNMENT)


def least_staging(config: Config) -> int:
    """Bytes that resident tensors always leave to the rings."""
    return max(config.buffer_bytes // 8, LEAST_RING)


def room_to_hold(constant_bytes: int, config: Config) -> int:
    """Bytes that resident tensors must leave, for the ring of constants to hold so many."""
    ring = constant_bytes * 4 // 3
    return ring + min(ring, least_staging(config))


def largest_copy(config: Config) -> int:
    """The most bytes in a constant or an input that stays on chip."""
    return config.buffer_bytes // 2


def softmax_staging(op: Softmax) -> int:
    """Bytes for a softmax's tables, a row and its result."""
    return op.terms.nbytes + op.numerators.nbytes + 2 * round_up(op.input.shape[-1], ALIGNMENT)


def parameter_bytes(requantize: Requantize, channels: int) -> int:
    """The most that the biases, multipliers, shifts and table of ``channels`` take of the ring."""
    each = 0
    if requantize.bias is not None:
        each += requantize.bias.itemsize
    if requantize.scales_per_channel:
        each += Type.INT32.size + Type.UINT8.size
    total = each * channels + ALIGNMENT if each else 0
    if requantize.table is not None:
        total += TABLE_ENTRIES
    return total


def least_drain_bytes(kernel: Kernel, config: Config) -> int:
    """What a convolution's kernel takes of the ring to finish one group of one pixel."""
    channels = min(kernel.convolution.channels, config.cols)
    views = [op.output for op in kernel.chain] + kernel.side_inputs
    values = sum(channels * view.dtype.itemsize + ALIGNMENT for view in views)
    return values + sum(parameter_bytes(op.requantize, channels) for op in kernel.chain)


def tasks_in_flight(rows: ArrayLike, config: Config) -> NDArray[np.int64]:
    """How many tasks of ``rows`` accumulator rows the accumulators hold at once.

    The count is rounded down to a power of two, and each task gets an aligned slot. So 1,024 rows
    hold four tasks of 200, at rows 0, 256, 512 and 768. Slots of different sizes then nest, and a
    layer's first task never lands on the last task of the layer before.
    """
    fitting = np.maximum(config.accumulator_rows // np.asarray(rows), 1)
    count: NDArray[np.int64] = 1 << np.log2(fitting).astype(np.int64)
    return count
