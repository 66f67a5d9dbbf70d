"""The choices of precision in a graph: of stored tensors, of weights and of functions."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from systolica.compiler.lower.fixed.functions import (
    Gate,
    Interpolation,
    Method,
    Nested,
    Span,
    Table,
    flat_beyond,
)
from systolica.compiler.lower.fixed.grid import TINY, Grid, Need
from systolica.compiler.lower.fixed.plan import Plan
from systolica.compiler.lower.fixed.uses import Reading, Unit, Uses
from systolica.compiler.quantize import cycles
from systolica.compiler.quantize.attention import AttentionChoices, SoftmaxChoices
from systolica.compiler.quantize.gradients import Gradients, Values, effect, total
from systolica.compiler.quantize.grids import Candidate, WeightReader, best_grid
from systolica.compiler.quantize.importance import Importance
from systolica.compiler.quantize.ranges import HEADROOM, Observed, Range
from systolica.compiler.quantize.sites import Loss, Option, Site
from systolica.compiler.real.attention import Attention, Softmax
from systolica.compiler.real.graph import Array, Node, Output
from systolica.compiler.real.pointwise import Function
from systolica.compiler.real.products import Convolution
from systolica.compiler.real.reductions import Norm

Trial = Callable[[Values, Gradients, float], None]
"""Adds the errors that one probe shows, times a share, to some losses."""
WIDE_DEPTHWISE = 1.5
"""What a depthwise layer with a 16-bit input takes more, as a multiple of its 8-bit cycles."""
RESCALING = 4
"""What a scale for each channel adds to a layer norm, in cycles a vector."""
EARLY = 1 / 256
STEEP = 1 / 32
"""A curve starts steeply if it goes this share of its way in the ``EARLY`` share of its range."""


class Choices:
    """All sites of a graph. Their errors are known once every probe is measured."""

    def __init__(
        self,
        uses: Uses,
        seen: Observed,
        importance: Importance,
        judged: Sequence[Node],
        narrow: Collection[Node],
    ) -> None:
        self.sites: list[Site] = []
        self.weight_readers: dict[Node, tuple[WeightReader, ...]] = {}
        """Of each stored tensor, the convolutions that absorb its scales."""
        self._narrow = narrow
        self._uses = uses
        self._ranges = seen.ranges
        self._importance = importance
        self._trials: list[Trial] = []
        for node in uses.nodes:
            if isinstance(node, Function):
                self._function(node)
            if isinstance(node, Softmax):
                spread = seen.ranges[node].spread if node in judged else 1
                exponentials = SoftmaxChoices(node, spread)
                self.sites += exponentials.sites
                self._trials.append(exponentials.measure)
            if isinstance(node, Attention):
                values = node.inputs[2]
                grids = [self._best(values, (Unit.LANES,), Need.NOTHING, n).grid for n in (8, 16)]
                inner = AttentionChoices(node, seen.ranges, *grids)
                self.sites += inner.sites
                self._trials.append(inner.measure)
            if uses.is_stored(node):
                self._storage(node)

    def measure(self, values: Values, gradients: Gradients, share: float) -> None:
        """Try every option on one probe."""
        for trial in self._trials:
            trial(values, gradients, share)

    def _best(
        self,
        node: Node,
        units: tuple[Unit, ...],
        need: Need,
        bits: int,
        readers: tuple[WeightReader, ...] = (),
    ) -> Candidate:
        importance = self._channel_importance(node, units)
        return best_grid(node, self._ranges[node], importance, need, bits, readers)

    def _channel_importance(self, node: Node, units: tuple[Unit, ...]) -> Array:
        found = np.zeros(node.channels)
        for unit in units:
            found += self._importance.channels.get((node, unit), 0)
        return found

    def _storage(self, node: Node) -> None:
        """A site for each unit that reads ``node``.

        Units that take the same width share one copy. So there is one 8-bit grid for all that may
        take it, and the array's 16-bit grid also serves the lanes.
        """
        readings = {u: [r for r in self._uses.readings[node] if r.unit == u] for u in Unit}
        units = tuple(unit for unit in Unit if readings[unit])
        open_units = tuple(u for u in units if not any(each.wide for each in readings[u]))
        readers = self.weight_readers[node] = tuple(
            WeightReader(
                each.reader,
                each.channels,
                self._importance.weights[each.reader],
                each.reader in self._narrow,
            )
            for each in readings[Unit.ARRAY]
            if isinstance(each.reader, Convolution) and each.reader in self._importance.weights
        )
        narrow = self._best(node, open_units, self._uses.need(node, open_units), 8, readers)
        for unit in units:
            served = units if unit == Unit.ARRAY else (unit,)
            own_readers = readers if unit == Unit.ARRAY else ()
            wide = self._best(node, served, self._uses.need(node, served), 16, own_readers)
            rounding = Loss(narrow.clipping / max(len(open_units), 1))
            options = [(wide, Loss(wide.rounding + wide.clipping))]
            if unit in open_units:
                options.insert(0, (narrow, rounding))
                self._trials.append(partial(_try_grid, node, unit, narrow.grid, rounding))
            layers = [r.reader.layer for r in readings[unit] if isinstance(r.reader, Node)]
            if unit == Unit.ARRAY:
                make = partial(_array_options, narrow=self._narrow)
            else:
                make = partial(_lane_options, units=len(units))
            made = make(node, readings[unit], options)
            if np.ndim(wide.grid.scale) and any(_centres(r.reader) for r in readings[unit]):
                plain = self._best(node, served, Need.ONE_SCALE, 16)
                made = _norm_options(node, plain, wide)
            self.sites.append(Site(tuple(layers) or (node.layer,), made))

    def _function(self, node: Function) -> None:
        source = node.inputs[0]
        arguments, results = self._ranges[source], self._ranges[node]
        with np.errstate(all="ignore"):
            below_zero, at_zero = node.curve(np.array([-TINY, 0]))
        # A log, a root or an inverse ends at zero, so no headroom may reach past it.
        ends_at_zero = arguments.low.min() >= 0 and not np.isfinite([below_zero, at_zero]).all()
        least = float(arguments.low.min()) / HEADROOM if ends_at_zero else -np.inf
        narrow = Span(node.curve, _ends(arguments, 0, least), _ends(results, 0.25))
        wide_arguments = _ends(arguments, (HEADROOM - 1) / 2, least)
        wide = Span(node.curve, wide_arguments, _ends(results, HEADROOM - 1))
        methods: list[tuple[Method, int, float]] = [(Table(narrow), 8, 0)]
        needed = arguments.within(*flat_beyond(wide))
        for bits in (8, 16) if at_zero == 0 and not ends_at_zero else ():
            importance = self._channel_importance(source, (Unit.LANES,))
            argument = best_grid(source, needed, importance, Need.ZERO_POINT, bits)
            if (gate := Gate(wide, argument.grid)).is_possible:
                methods.append((gate, 8, argument.clipping))
        methods.append((Interpolation(wide), 16, 0))
        if ends_at_zero or _starts_steeply(node, arguments):
            above_zero = _ends(arguments, (HEADROOM - 1) / 2, float(arguments.low.min()) / HEADROOM)
            methods.append((Nested(replace(wide, arguments=above_zero)), 16, 0))
        options = []
        for method, bits, clipping in methods:
            loss = Loss(clipping)
            self._trials.append(partial(_try_method, node, method, loss))
            extra = cycles.lanes(node, method.lane_cycles)
            options.append(Option(method.name, bits, extra, (loss,), partial(_use, node, method)))
        self.sites.append(Site((node.layer,), options))


def _starts_steeply(node: Function, arguments: Range) -> bool:
    """Whether a curve of positive values does much of its moving at once, like ``log(x + ε)``."""
    low = float(arguments.low.min())
    high = float(arguments.high.max())
    with np.errstate(all="ignore"):
        first, early, last = node.curve(np.array([low, low + (high - low) * EARLY, high]))
        return bool(low >= 0 and abs(early - first) > STEEP * abs(last - first))


def _ends(seen: Range, margin: float, least: float = -np.inf) -> tuple[float, float]:
    """A tensor's range, with room for the next sample and then ``margin`` of it on either side."""
    low = float(2 * seen.low.min() - seen.next_low.min())
    high = float(2 * seen.high.max() - seen.next_high.max())
    room = margin * max(high - low, seen.reach * 1e-3, TINY)
    return max(low - room, least), high + room


def _use(node: Node, method: Method, plan: Plan) -> None:
    plan.methods[node] = method


def _store(node: Node, unit: Unit, grid: Grid, wide_weights: list[Node], plan: Plan) -> None:
    grids = plan.grids.setdefault(node, {})
    grids[unit] = grid
    if grid.bits == 16 and unit == Unit.ARRAY:
        grids.update(dict.fromkeys(grids, grid))
    plan.weight_bits.update(dict.fromkeys(wide_weights, 16))


def _lane_options(
    node: Node, readings: list[Reading], grids: list[tuple[Candidate, Loss]], units: int
) -> list[Option]:
    # 16 bits take a cycle more to write and to read, and two to copy for the array.
    extra = cycles.lanes(node, 1 + len(readings) + 2 * (units - 1)) if len(grids) > 1 else 0
    return [
        Option(
            f"{candidate.grid.bits}-bit input",
            candidate.grid.bits,
            extra * (candidate.grid.bits == 16),
            (loss,),
            partial(_store, node, Unit.LANES, candidate.grid, []),
        )
        for candidate, loss in grids
    ]


def _centres(reader: Node | Output) -> bool:
    return isinstance(reader, Norm) and reader.centred


def _norm_options(node: Node, plain: Candidate, by_channel: Candidate) -> list[Option]:
    """A mean sums over the channels, so it needs a copy of values whose scales differ.

    Beside a loud channel, one scale leaves the others few bits. So a pin of 16 asks for the copy.
    """
    offers = [
        ("16-bit input", 8, 0, plain),
        ("a scale for each channel", 16, RESCALING * cycles.vectors(node), by_channel),
    ]
    return [
        Option(
            name, bits, extra, (Loss(each.error),), partial(_store, node, Unit.LANES, each.grid, [])
        )
        for name, bits, extra, each in offers
    ]


def _array_options(
    node: Node,
    readings: list[Reading],
    grids: list[tuple[Candidate, Loss]],
    narrow: Collection[Node],
) -> list[Option]:
    readers = [each.reader for each in readings if isinstance(each.reader, Node)]
    layers: list[Node] = [
        reader for reader in readers if isinstance(reader, Convolution) and reader not in narrow
    ]
    options = []
    for wide_weights in (False, True)[: 1 + bool(layers)]:
        for candidate, loss in grids:
            planes = candidate.grid.bits // 8
            extra = sum(
                _more_planes(each, planes, 1 + (wide_weights and each not in narrow))
                for each in readers
            )
            options.append(
                Option(
                    f"{8 * planes}-bit input{', 16-bit weights' * wide_weights}",
                    8 * planes,
                    extra + cycles.lanes(node, planes - 1),
                    (loss,) if wide_weights else (loss, Loss(candidate.weights)),
                    partial(_store, node, Unit.ARRAY, candidate.grid, layers * wide_weights),
                    wide_operands=planes > 1 or wide_weights,
                )
            )
    return options


def _more_planes(reader: Node, input_planes: int, weight_planes: int) -> float:
    """The cycles that 16-bit operands add to ``reader``."""
    extra = cycles.array(reader, input_planes, weight_planes) - cycles.array(reader)
    if isinstance(reader, Convolution) and cycles.is_depthwise(reader):
        return WIDE_DEPTHWISE * extra
    return extra


def _try_grid(
    node: Node, unit: Unit, grid: Grid, loss: Loss, values: Values, at: Gradients, share: float
) -> None:
    if unit in at.get(node, {}):
        exact: Array = values[node].astype(np.float32, copy=False)
        loss.value += share * effect(at[node][unit], grid.rounded(exact) - exact)


def _try_method(
    node: Node, method: Method, loss: Loss, values: Values, at: Gradients, share: float
) -> None:
    if node in at:
        error = method.approximate(values[node.inputs[0]]) - values[node]
        loss.value += share * effect(total(at[node]), error)
