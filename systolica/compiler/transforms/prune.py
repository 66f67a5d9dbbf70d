"""Fold away the channels that are constant or unread. No output changes by a bit.

Training with pruning, or with strong weight decay, leaves channels whose weights are all zero. Such
a channel is the same in every pixel: its bias, requantised. A layer that reads it can add that
constant times its weights to its own bias, and then reads it no longer. A channel that nothing
reads need not be computed, which may leave unread the channels that it came from.

The pass has three steps.

1. Forwards, find the constant channels. They stay constant through pools, adds, tables, copies and
   depthwise filters. Padding is the exception: at the border, a filter meets the zero point in
   place of the constant. So a layer that pads can fold a constant only if it is the zero point.
2. From the outputs, find the channels that are needed. A dense convolution needs the inputs for
   which a needed output has a weight, unless it can fold them. Any other operation works channel by
   channel, and so *ties* its inputs to its outputs: they stay or go together.
3. Take the other channels out of the storages, the weights and the parameters.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from systolica.compiler.ir.builder import by_output
from systolica.compiler.ir.graph import (
    Convolution,
    Elementwise,
    Graph,
    Operation,
    Pool,
    Requantize,
    operands,
    results,
)
from systolica.compiler.ir.kernel import Kernel
from systolica.compiler.ir.tensor import Storage
from systolica.compiler.transforms.channels import Access, Channels, Flags
from systolica.isa.arithmetic import wrap
from systolica.isa.config import Config, round_up
from systolica.isa.instructions import CURVES, Function
from systolica.isa.instructions.common import ACCUMULATOR_BITS, FACTOR_BITS

Integers = NDArray[np.int64]
Prunable = Convolution | Elementwise | Pool


def prune(kernels: list[Kernel], graph: Graph, config: Config) -> list[Kernel]:
    """The kernels, not yet fused, without those channels. The graph's layers count what went."""
    operations = [kernel.head for kernel in kernels]
    if not any(map(_has_empty_channels, operations)):
        return kernels
    pruner = _Pruner(operations, graph.port_storages)
    pruner.find_constants()
    pruner.find_needed(min(config.rows, config.cols))
    pruned = {op: pruner.pruned(op) for op in operations}
    _count_folded_work(pruned, graph)
    return [Kernel(op) for op in pruned.values() if op]


def _has_empty_channels(op: Operation) -> bool:
    """Whether some output or input of a convolution has only zeros for weights."""
    if not (isinstance(op, Convolution) and isinstance(op.weights, np.ndarray)):
        return False
    used = _used(op)
    return not (used.any(axis=0).all() and used.any(axis=1).all())


def _used(op: Convolution) -> Flags:
    """``[output, input of its group]``: whether some tap has a weight."""
    return np.asarray((np.asarray(op.weights) != op.weight_zero_point).any(axis=(1, 2)))


def _accesses(op: Operation) -> dict[str, Access]:
    """The views of ``op`` by their fields' names. There are none if it has to stay as it is."""
    if isinstance(op, Convolution) and not isinstance(op.weights, np.ndarray):
        return {}
    if not (isinstance(op, Prunable) and op.output.shape and op.output.size):
        return {}
    found = {"input": Access(op.input, -3 if isinstance(op, Pool) else -1)}
    if isinstance(op, Elementwise) and op.second is not None:
        found["second"] = Access(op.second, -1)
    return found | {"output": Access(op.output, -1)}


def _pads(op: Convolution) -> bool:
    """Whether some tap lies outside the image."""
    for axis in range(2):
        last_start = (op.output.shape[1 + axis] - 1) * op.stride[axis] - op.padding[axis]
        last_tap = last_start + (op.weights.shape[1 + axis] - 1) * op.dilation[axis]
        if op.padding[axis] > 0 or last_tap >= op.input.shape[1 + axis]:
            return True
    return False


class _Pruner:
    def __init__(self, operations: list[Operation], ports: list[Storage]) -> None:
        self._accesses: dict[Prunable, dict[str, Access]] = {}
        by_storage: defaultdict[Storage, list[Access]] = defaultdict(list)
        fixed = set(ports)
        for op in operations:
            if isinstance(op, Prunable) and (accesses := _accesses(op)):
                self._accesses[op] = accesses
                for access in accesses.values():
                    by_storage[access.view.storage].append(access)
            else:
                fixed.update(view.storage for view in operands(op) + results(op))
        self._channels = {
            storage: Channels(storage, accesses, fixed=storage in fixed)
            for storage, accesses in by_storage.items()
        }
        self._reads: dict[Convolution, Flags] = {}
        """``[output, input of its group]``: whether it has a weight that cannot be folded."""
        self._folded: dict[Convolution, Integers] = {}
        """Of each input that can be folded, its distance from the zero point. Of others, 0."""

    def _of(self, access: Access) -> Channels:
        return self._channels[access.view.storage]

    def _needed(self, access: Access) -> Flags:
        return self._of(access).needed[self._of(access).at(access)]

    def _need(self, access: Access, positions: Flags) -> None:
        self._of(access).needed[self._of(access).at(access)[positions]] = True

    def find_constants(self) -> None:
        """Step 1."""
        for op, accesses in self._accesses.items():
            *inputs, output = accesses.values()
            if not isinstance(op, Convolution) and self._of(inputs[0]).varies.all():
                self._of(output).vary(output)
                continue
            flags, values = zip(*(self._of(each).constants(each) for each in inputs), strict=True)
            known = np.all(flags, axis=0)
            added: Integers | int = 0
            if isinstance(op, Convolution):
                known, sums = self._constant_sums(op, known, values[0])
            else:
                sums = values[0] + op.offset
            if isinstance(op, Pool) and op.function == Function.SUM:
                sums *= op.input.shape[-2] * op.input.shape[-1]
            if isinstance(op, Elementwise):
                known &= op.function not in CURVES
                if op.function == Function.MULTIPLY:
                    sums = wrap(sums, FACTOR_BITS) * wrap(values[1] + op.second_offset, FACTOR_BITS)
                if op.function == Function.ADD:
                    second = wrap(values[1] + op.second_offset, ACCUMULATOR_BITS)
                    added = second * op.second_multiplier
            biased = sums + (0 if op.requantize.bias is None else op.requantize.bias)
            # Sums past 32 bits wrap or widen, by the operation. Those are left to the machine.
            known &= (biased == wrap(biased, ACCUMULATOR_BITS)) & (op.output.dtype != np.int64)
            if known.any():
                sums = op.requantize.apply(sums, op.output, added).astype(np.int64)
            self._of(output).write(output, known, sums)

    def _constant_sums(
        self, op: Convolution, known: Flags, values: Integers
    ) -> tuple[Flags, Integers]:
        """Which outputs read only inputs that can be folded, and the sum of those for each."""
        distances = values - op.input_zero_point
        # Bare sums stay bare, since an add can then take them straight from the accumulators.
        if _pads(op) or (op.groups == 1 and op.requantize.bias is None):
            known = known & (distances == 0)
        self._folded[op] = distances * known
        self._reads[op] = _used(op) & ~by_output(known, op.groups, op.channels)
        return np.asarray(~self._reads[op].any(axis=1)), _sums(op, self._folded[op])

    def find_needed(self, tile: int) -> None:
        """Step 2. A storage keeps all its channels unless fewer take fewer times ``tile``."""
        open_ops = list(self._accesses)
        count = -1
        while count != (count := sum(int(each.needed.sum()) for each in self._channels.values())):
            for op in [*reversed(open_ops), *open_ops]:
                self._spread_need(op)
            for each in self._channels.values():
                if round_up(int(each.needed.sum()), tile) >= each.count:
                    each.needed[:] = True
            open_ops = [op for op in open_ops if not self._needs_all(op)]

    def _needs_all(self, op: Prunable) -> bool:
        return all(self._of(access).needed.all() for access in self._accesses[op].values())

    def _spread_need(self, op: Prunable) -> None:
        if self._needs_all(op):
            return
        accesses = self._accesses[op]
        if isinstance(op, Convolution) and op.groups == 1:
            outputs = self._needed(accesses["output"])
            inputs = self._reads[op][outputs].any(axis=0) | self._needed(accesses["input"])
            inputs[0] |= outputs.any() and not inputs.any()  # A sum has at least one term.
            self._need(accesses["input"], inputs)
            return
        # A value that repeats along the channels has the same view however many there are.
        groups = op.groups if isinstance(op, Convolution) else op.output.shape[-1]
        tied = [access for access in accesses.values() if not access.repeats]
        needed = np.any([self._needed(each).reshape(groups, -1).any(axis=1) for each in tied], 0)
        for access in accesses.values():
            self._need(access, needed.repeat(access.count // groups))

    def pruned(self, op: Operation) -> Operation | None:
        """Step 3, for one operation. It is None if none of its channels is needed."""
        if not isinstance(op, Prunable) or op not in self._accesses or self._needs_all(op):
            return op
        accesses = self._accesses[op]
        outputs = self._needed(accesses["output"])
        if not outputs.any():
            return None
        inputs = outputs
        requantize = op.requantize
        changes: dict[str, Any] = {}
        if isinstance(op, Convolution):
            changes["weights"] = np.asarray(op.weights)[outputs]
            inputs = outputs.reshape(op.groups, -1).any(axis=1).repeat(op.weights.shape[-1])
            if op.groups == 1:
                inputs = self._needed(accesses["input"])
                changes["weights"] = changes["weights"].compress(inputs, axis=-1)
                requantize = _with_more_bias(requantize, _sums(op, self._folded[op] * ~inputs))
        for name, access in accesses.items():
            count = int(np.sum(outputs if name == "output" else inputs))
            changes[name] = self._of(access).pruned(access, count)
        for name in ("bias", "multiplier", "shift"):
            if np.ndim(values := getattr(requantize, name)):
                requantize = replace(requantize, **{name: values[outputs]})
        return replace(op, requantize=requantize, **changes)


def _sums(op: Convolution, distances: Integers) -> Integers:
    """Each output's sum, if every pixel of each input lies so far from the zero point."""
    if not distances.any():
        return np.zeros(op.channels, np.int64)
    weights = np.asarray(op.weights, np.int64) - op.weight_zero_point
    return np.asarray(
        (weights.sum(axis=(1, 2)) * by_output(distances, op.groups, op.channels)).sum(axis=1)
    )


def _with_more_bias(requantize: Requantize, more: Integers) -> Requantize:
    """An int32 bias wraps as the sums do. That of an exact sum must not."""
    if requantize.bias is None:
        return requantize
    bias = requantize.bias + more
    return replace(requantize, bias=bias if requantize.exact else bias.astype(np.int32))


def _count_folded_work(pruned: dict[Operation, Operation | None], graph: Graph) -> None:
    """Move each layer's share of multiply-accumulates that went to its ``folded_macs``."""
    products = np.zeros((2, len(graph.layers)), np.int64)
    channels = [0, 0]
    for pair in pruned.items():
        for when, op in enumerate(pair):
            if isinstance(op, Convolution):
                products[when, op.layer] += op.output.size * (op.weights.size // op.channels)
                channels[when] += op.channels
    total = sum(layer.macs for layer in graph.layers)
    for index, (before, after) in enumerate(products.T.tolist()):
        layer = graph.layers[index]
        folded = layer.macs * (before - after) // max(before, 1)
        graph.layers[index] = replace(layer, macs=layer.macs - folded, folded_macs=folded)
    if folded := sum(layer.folded_macs for layer in graph.layers):
        graph.notes.append(
            f"{channels[0] - channels[1]:,} of {channels[0]:,} channels are constant or unread. "
            f"They were folded away with {folded:,} of the {total:,} multiply-accumulates, "
            "which count neither as MACs nor in utilisation"
        )
