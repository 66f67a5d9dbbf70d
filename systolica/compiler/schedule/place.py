"""Decide which tensors stay in the Unified Buffer, and give every tensor an address.

A storage is *live* from the first kernel that uses it to the last. Two that are never live together
may share their addresses. Those in the buffer are *resident*. A storage that does not fit is
*spilled*: it lives in host memory, and its parts pass through a ring (``staging.py``).

Where not all fit, those stay that save the most bytes for each kernel of their life. Suppose that A
has 300 KB, and is written by kernel 0 and read by kernel 20, and that B has 200 KB and goes from
kernel 5 to kernel 6. A saves 600 KB in 21 kernels and B saves 400 KB in two, so B comes first.
Room to hold weights (``holding.py``) competes with them on the same terms.

Outputs, and anything that is live across a call of the host, are always in host memory. An input or
a constant is there too, and gets a copy on chip if its bytes are read more than once.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from systolica.compiler.ir.graph import Convolution, HostCall, Softmax
from systolica.compiler.ir.kernel import Kernel, is_copy
from systolica.compiler.ir.printer import Printer
from systolica.compiler.ir.tensor import Storage
from systolica.compiler.schedule.allocate import allocate
from systolica.compiler.schedule.holding import (
    Hold,
    holds,
    price_of_spilled_input,
    rounds_of,
    streams_weights_again,
)
from systolica.compiler.schedule.staging import (
    ALIGNMENT,
    Room,
    largest_copy,
    least_staging,
    softmax_staging,
)
from systolica.isa.config import Config, round_up

Lives = dict[Storage, range]
"""The kernels during which each storage is live."""


@dataclass(frozen=True)
class Placement:
    """Where each storage that is not constant lies."""

    buffer: dict[Storage, int]
    host: dict[Storage, int]
    """From the start of the tensors' part of host memory."""
    host_size: int
    copies: list[Storage]
    """The constants and inputs that are resident, and have to be loaded."""
    rooms: list[Room]
    """What is left to each kernel."""

    def describe(self, printer: Printer) -> str:
        """A line for each storage, and one for each kernel at which the rings move."""
        lines = []
        for memory, addresses in ("host memory", self.host), ("the buffer", self.buffer):
            for storage, address in addresses.items():
                where = f"{storage.size} bytes at {address} in {memory}"
                lines.append(f"{printer.storage(storage)} {storage.name!r}: {where}")
        for index, room in enumerate(self.rooms):
            if index == 0 or room.operands != self.rooms[index - 1].operands:
                lines.append(
                    f"from kernel {index} on, the rings start at {room.floor} and {room.top}"
                )
        return "".join(f"{line}\n" for line in lines)


def place(kernels: Sequence[Kernel], ports: Sequence[Storage], config: Config) -> Placement:
    """Keep on chip what saves the most traffic. The host sees ``ports`` before and after a run."""
    lives = lives_of(kernels)
    written = {tensor.storage for kernel in kernels for tensor in kernel.writes}
    needs = [softmax_staging(k.head) if isinstance(k.head, Softmax) else 0 for k in kernels]
    capacity = config.buffer_bytes - max(least_staging(config), *needs, 0)

    savings = _savings(kernels, written, config)
    barred = bound_to_the_host(kernels, lives, config) | (written & set(ports))
    candidates = {
        storage: life
        for storage, life in lives.items()
        if storage not in barred
        and savings[storage] > 0
        and (storage in written or storage.size <= largest_copy(config))
    }
    _make_room_to_overlap(kernels, candidates, config)

    rounds = rounds_of(kernels)
    buffer, ceilings = _share_the_buffer(kernels, rounds, candidates, savings, capacity, config)

    spilled = {s: life for s, life in lives.items() if s not in buffer and s.data is None}
    host = _host_addresses(spilled, ports, config)
    host_size = max((address + storage.size for storage, address in host.items()), default=0)
    copies = [storage for storage in buffer if storage not in written]
    floors = _floors(rounds, buffer, lives, ceilings)
    rooms = [Room.above(*pair, config, buffer) for pair in zip(floors, needs, strict=True)]
    for index, *others in rounds:
        if not others and streams_weights_again(kernels[index].head, buffer, config):
            rooms[index] = rooms[index].widened()
    return Placement(buffer, host, round_up(host_size, config.host_bus_bytes), copies, rooms)


def lives_of(kernels: Sequence[Kernel]) -> Lives:
    """The life of each storage that ``kernels`` read or write."""
    lives: Lives = {}
    for index, kernel in enumerate(kernels):
        for view in kernel.reads + kernel.writes:
            first = lives[view.storage].start if view.storage in lives else index
            lives[view.storage] = range(first, index + 1)
    return lives


def bound_to_the_host(kernels: Sequence[Kernel], lives: Lives, config: Config) -> set[Storage]:
    """The storages that outlast a call of the host, or whose steps no instruction could span."""
    heads = [kernel.head for kernel in kernels]
    calls = [index for index, op in enumerate(heads) if isinstance(op, HostCall)]
    convolutions = [op for op in heads if isinstance(op, Convolution)]
    found = {op.input.storage for op in convolutions if _longest_step(op) >= config.buffer_bytes}
    for storage, life in lives.items():
        if bisect_left(calls, life.start) < bisect_left(calls, life.stop):
            found.add(storage)
    return found


def spill_traffic(kernel: Kernel, config: Config) -> Counter[Storage]:
    """The bytes that ``kernel`` moves for each of its storages, if that is in host memory."""
    traffic: Counter[Storage] = Counter()
    for view in kernel.reads + kernel.writes:
        traffic[view.storage] += view.distinct_bytes
    op = kernel.head
    if isinstance(op, Convolution):
        traffic[op.input.storage] += price_of_spilled_input(op, config)
    return traffic


def _savings(kernels: Sequence[Kernel], written: set[Storage], config: Config) -> Counter[Storage]:
    """The bytes that each storage need not move if it is resident."""
    savings: Counter[Storage] = Counter()
    for kernel in kernels:
        traffic = spill_traffic(kernel, config)
        # A transfer copies a run of bytes from host memory as well as the lanes would on chip.
        source = kernel.reads[0] if is_copy(kernel.head) else None
        if source and source.is_dense and source.storage not in written:
            del traffic[source.storage]
        savings.update(traffic)
    for storage in savings.keys() - written:
        savings[storage] -= storage.size  # It has to be loaded once.
    return savings


def _make_room_to_overlap(kernels: Sequence[Kernel], lives: Lives, config: Config) -> None:
    """Start some ``lives`` early. Two kernels can overlap only if neither reuses the other's space.

    So a small result of vector work is live during the kernel before it. And a convolution's small
    result is live during the vector work before it, unless it has to wait for that work anyway.
    """
    first_vector = 0
    awaited: set[Storage] = set()
    for index, kernel in enumerate(kernels):
        start = max(index - 1, 0)
        if isinstance(kernel.head, Convolution):
            waits = any(view.storage in awaited for view in kernel.reads)
            start = index if waits else first_vector
            first_vector = index + 1
            awaited.clear()
        else:
            awaited.update(view.storage for view in kernel.writes)
        for storage in (view.storage for view in kernel.writes):
            if storage in lives and storage.size <= least_staging(config):
                lives[storage] = range(min(start, lives[storage].start), lives[storage].stop)


def _share_the_buffer(
    kernels: Sequence[Kernel],
    rounds: list[range],
    candidates: Lives,
    savings: Counter[Storage],
    capacity: int,
    config: Config,
) -> tuple[dict[Storage, int], NDArray[np.int64]]:
    """The resident tensors' addresses, and the ceilings above which weights have their room."""
    # What a hold saves depends on which tensors stay.
    rivals = holds(kernels, rounds, _worthiest(candidates, savings, capacity), config)
    savings = savings + Counter({hold.room: hold.saving for hold in rivals})
    chosen = _worthiest(candidates | {hold.room: hold.life for hold in rivals}, savings, capacity)
    granted = [hold for hold in rivals if chosen.pop(hold.room, None)]
    ceilings = _ceilings(granted, len(kernels), capacity)
    buffer = _buffer_addresses(chosen, savings, ceilings)

    # Under a lower ceiling, gaps may leave tensors without a place that would have saved more.
    lost = np.zeros(len(kernels), np.int64)
    for storage in chosen.keys() - buffer.keys():
        lost[chosen[storage].start] += savings[storage]
    paying = [hold for hold in granted if hold.saving > lost[hold.life].sum()]
    if paying != granted:
        ceilings = _ceilings(paying, len(kernels), capacity)
        buffer = _buffer_addresses(chosen, savings, ceilings)
    return buffer, ceilings


def _worthiest(lives: Lives, savings: Counter[Storage], capacity: int) -> Lives:
    """Storages, from the worthiest on, for as long as those that are live together fit."""
    taken = np.zeros(max((life.stop for life in lives.values()), default=0), np.int64)
    chosen = set()
    for storage in sorted(lives, key=lambda storage: -savings[storage] / len(lives[storage])):
        during = taken[lives[storage].start : lives[storage].stop]
        if during.max() + storage.size <= capacity:
            during += storage.size
            chosen.add(storage)
    return {storage: life for storage, life in lives.items() if storage in chosen}


def _ceilings(granted: list[Hold], kernel_count: int, capacity: int) -> NDArray[np.int64]:
    """For each kernel, the address that resident tensors must stay below."""
    ceilings = np.full(kernel_count, capacity)
    for hold in granted:
        ceilings[hold.life] -= hold.room.size
    return ceilings


def _buffer_addresses(
    lives: Lives, savings: Counter[Storage], ceilings: NDArray[np.int64]
) -> dict[Storage, int]:
    """Addresses below each kernel's ceiling. Gaps between storages can leave some without."""
    limits = {s: int(ceilings[life.start : life.stop].min()) for s, life in lives.items()}
    orders: list[Callable[[Storage], int]] = [
        lambda storage: storage.size,
        lambda storage: storage.size * len(lives[storage]),
        lambda storage: -lives[storage].start,
    ]
    tries = []
    for rank in orders:
        tries.append(allocate(lives, ALIGNMENT, limits, rank))
        if len(tries[-1]) == len(lives):
            break
    return max(tries, key=lambda addresses: sum(savings[storage] for storage in addresses))


def _host_addresses(spilled: Lives, ports: Sequence[Storage], config: Config) -> dict[Storage, int]:
    """Ports are live throughout, so they share with nothing and simply come first."""
    host = {}
    base = 0
    for storage in dict.fromkeys(storage for storage in ports if storage.data is None):
        host[storage] = base
        base += round_up(storage.size, config.host_bus_bytes)
    others = {storage: life for storage, life in spilled.items() if storage not in host}
    addresses = allocate(others, config.host_bus_bytes, None)
    return host | {storage: base + address for storage, address in addresses.items()}


def _floors(
    rounds: list[range], buffer: dict[Storage, int], lives: Lives, ceilings: NDArray[np.int64]
) -> list[int]:
    """Where each kernel's rings start."""
    floors = np.zeros_like(ceilings)
    wishes = np.zeros_like(ceilings)
    # They keep clear of the neighbours' tensors too, or their transfers could not overlap those.
    for storage, address in buffer.items():
        life = lives[storage]
        end = round_up(address + storage.size, ALIGNMENT)
        during = floors[life.start : life.stop]
        near = wishes[max(life.start - 1, 0) : life.stop + 1]
        np.maximum(during, end, out=during)
        np.maximum(near, end, out=near)
    floors = np.maximum(floors, np.minimum(wishes, ceilings))

    # They stand still during a round, so that its weights stay in place.
    for each in rounds:
        floors[each.start : each.stop] = floors[each.start : each.stop].max()
    return list(map(int, floors))


def _longest_step(op: Convolution) -> int:
    """The most bytes that a step or the padding would span, were the input resident."""
    pixel = op.input.shape[-1] * op.input.dtype.itemsize
    return max(
        max(op.stride[axis], op.padding[axis], op.dilation[axis] * op.weights.shape[1 + axis])
        * (op.input.strides[1 + axis] if op.input.shape[1 + axis] > 1 else pixel)
        for axis in range(2)
    )
