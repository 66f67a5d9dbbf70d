"""What it saves to leave more of the buffer to weights, and less to resident tensors.

Weights are read again and again in two cases, unless the ring of constants can hold them all. In a
chain, each stripe uses them. And a convolution whose input is spilled takes that input piece by
piece, and each piece uses them.

Take a chain with 150 KB of weights, in 18 stripes. The rings always have 64 KB, and need 264 KB to
hold those weights. The 200 KB more save 17 × 150 KB of traffic. ``place.py`` weighs that against
what a tensor would save in the same room.

A layer whose weights can never be held gains nothing from that ring. Its operands get most of the
room instead: the larger the pieces of its input, the fewer times it reads its weights.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from systolica.compiler.ir.graph import Convolution, Operation, layers_of
from systolica.compiler.ir.kernel import Kernel
from systolica.compiler.ir.tensor import Storage, Tensor
from systolica.compiler.schedule.staging import (
    STAGED_AT_ONCE,
    least_staging,
    parameter_bytes,
    room_to_hold,
)
from systolica.isa.config import Config


class Hold(NamedTuple):
    """A request for room, with which the weights of a round are read once."""

    room: Storage
    """Stands for the bytes that the rings need beyond their least."""
    life: range
    saving: int


def rounds_of(kernels: Sequence[Kernel]) -> list[range]:
    """Runs of kernels after which every layer that has begun is over: a layer, or a chain."""
    last_of_layer = {layers_of(kernel.head): index for index, kernel in enumerate(kernels)}
    rounds = []
    start = stop = 0
    for index, kernel in enumerate(kernels):
        stop = max(stop, last_of_layer[layers_of(kernel.head)] + 1)
        if stop == index + 1:
            rounds.append(range(start, stop))
            start = stop
    return rounds


def holds(
    kernels: Sequence[Kernel], rounds: list[range], residents: Container[Storage], config: Config
) -> list[Hold]:
    """One for each round that would read its weights more than once."""
    found = []
    for life in rounds if config.buffer_weights else []:
        read = 0
        distinct = {}
        for kernel in kernels[life.start : life.stop]:
            op = kernel.head
            if isinstance(op, Convolution) and not isinstance(op.weights, Tensor):
                size = constant_bytes(kernel)
                distinct[op.weights.tobytes()] = size
                read += size * (1 if op.input.storage in residents else _pieces(op, config))
        held = sum(distinct.values())
        more = room_to_hold(held, config) - least_staging(config)
        if more > 0 and read > held:
            found.append(Hold(Storage("weights", more), life, read - held))
    return found


def constant_bytes(kernel: Kernel) -> int:
    """Of the constant weights and the parameters of a convolution's kernel."""
    op = kernel.convolution
    weights = 0 if isinstance(op.weights, Tensor) else op.weights.nbytes
    return weights + sum(parameter_bytes(each.requantize, op.channels) for each in kernel.chain)


def price_of_spilled_input(op: Convolution, config: Config) -> int:
    """The bytes of weights that are read again, because they are too many to be held."""
    if isinstance(op.weights, Tensor):
        return 0
    can_hold = room_to_hold(op.weights.nbytes, config) <= config.buffer_bytes // 2
    if config.buffer_weights and can_hold:
        return 0
    return op.weights.nbytes * (_pieces(op, config) - 1)


def streams_weights_again(op: Operation, residents: Container[Storage], config: Config) -> bool:
    """Whether ``op`` takes its input in pieces, and has far too many weights to hold."""
    if not isinstance(op, Convolution) or isinstance(op.weights, Tensor):
        return False
    in_pieces = op.input.storage not in residents and _pieces(op, config) > 1
    return in_pieces and op.weights.nbytes > config.buffer_bytes // 2


def _pieces(op: Convolution, config: Config) -> int:
    """About how many pieces a spilled input comes in."""
    return 1 + op.input.distinct_bytes * STAGED_AT_ONCE // least_staging(config)
