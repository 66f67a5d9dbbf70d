"""The layers that all runtimes share, spelled in the graph's operations.

A method of :class:`Builder` works out the views: which values meet, and where the results go. The
arithmetic that differs between runtimes comes from the caller, as a ``Requantize``. Images are
NHWC. Each method returns its result, which may be a view of its input.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from systolica.compiler.ir.graph import Convolution, Elementwise, Graph, Pool, Requantize
from systolica.compiler.ir.tensor import Tensor
from systolica.compiler.ir.windows import Window, progressions
from systolica.isa.instructions import TABLE_ENTRIES, Function
from systolica.isa.program import Layer

COPY = Requantize()


def byte_values(dtype: DTypeLike) -> NDArray[np.int64]:
    """The values of an 8-bit type, in the order of a table's entries."""
    return np.arange(TABLE_ENTRIES, dtype=np.uint8).view(dtype).astype(np.int64)


def type_limits(dtype: DTypeLike) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    info = np.iinfo(np.dtype(dtype).name)
    return int(info.min), int(info.max)


def most_steps(dtype: DTypeLike, zero_point: int) -> int:
    """How far a value of an integer type can be from a zero point."""
    return max(abs(limit - zero_point) for limit in type_limits(dtype))


def by_output(by_input: NDArray[Any], groups: int, outputs: int) -> NDArray[Any]:
    """A convolution's value for each input channel, as ``[output, input of its group]``.

    With one group, that is a single row, which broadcasts.
    """
    grouped = by_input.reshape(groups, -1)
    return grouped if groups == 1 else grouped.repeat(outputs // groups, axis=0)


@dataclass
class Builder:
    """Appends operations to a graph, on behalf of the layer that was last begun."""

    graph: Graph = field(default_factory=Graph)
    layer: int = 0

    def begin(self, name: str, operator: str, macs: int = 0) -> int:
        """Start a layer of the source model, and return its index."""
        self.layer = len(self.graph.layers)
        self.graph.layers.append(Layer(name, operator, macs))
        return self.layer

    def count_macs(self, macs: int) -> None:
        """Set the layer's multiply-accumulates."""
        self.graph.layers[self.layer] = replace(self.graph.layers[self.layer], macs=macs)

    def new(self, dtype: DTypeLike, shape: Sequence[int]) -> Tensor:
        """A dense tensor, named after the layer."""
        return Tensor.new(self.graph.layers[self.layer].name, dtype, shape)

    def elementwise(self, source: Tensor, output: Tensor, **settings: Any) -> Tensor:
        """An ``Elementwise`` with ``settings``, whose operands are broadcast to ``output``."""
        if "second" in settings:
            settings["second"] = settings["second"].broadcast_to(output.shape)
        source = source.broadcast_to(output.shape)
        self.graph.operations.append(
            Elementwise(layer=self.layer, input=source, output=output, **settings)
        )
        return output

    def copy(self, source: Tensor) -> Tensor:
        """The values of ``source``, dense and in a storage of their own."""
        return self.elementwise(source, self.new(source.dtype, source.shape))

    def alone(self, source: Tensor) -> Tensor:
        """``source`` as a ``Port`` needs it: dense, all of its storage, and not a constant."""
        return source if source.is_whole and source.storage.data is None else self.copy(source)

    def reshape(self, source: Tensor, shape: Sequence[int]) -> Tensor:
        """``source`` in another shape, copied only if no view has it."""
        view = source.reshape(shape) or self.copy(source).reshape(shape)
        if view is None:
            raise ValueError(f"cannot reshape {source.shape} to {tuple(shape)}")
        return view

    def fill(self, output: Tensor, value: int) -> Tensor:
        """Set all of ``output`` to ``value``."""
        return self.elementwise(Tensor.constant("fill", np.array(value, output.dtype)), output)

    def pad(self, source: Tensor, widths: Sequence[Sequence[int]], value: int) -> Tensor:
        """``source`` with ``(before, after)`` times ``value`` around each axis."""
        if not np.any(widths):
            return source
        shape = [n + sum(width) for n, width in zip(source.shape, widths, strict=True)]
        inner = output = self.new(source.dtype, shape)
        for axis, (before, _) in enumerate(widths):
            lead = (slice(None),) * axis
            end = before + source.shape[axis]
            for border in (inner[(*lead, slice(before))], inner[(*lead, slice(end, None))]):
                if border.size:
                    self.fill(border, value)
            inner = inner[(*lead, slice(before, end))]
        self.elementwise(source, inner)
        return output

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """``parts`` one after another along ``axis``."""
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        axis = range(len(shape))[axis]
        ends = list(itertools.accumulate(part.shape[axis] for part in parts))
        shape[axis] = ends[-1]
        output = self.new(parts[0].dtype, shape)
        for part, end in zip(parts, ends, strict=True):
            place = output[(*(slice(None),) * axis, slice(end - part.shape[axis], end))]
            if place.shape != part.shape:
                raise ValueError(f"cannot concatenate {parts[0].shape} and {part.shape}")
            self.elementwise(part, place)
        return output

    def look_up(self, source: Tensor, table: NDArray[Any]) -> Tensor:
        """A function of 8-bit values. ``table`` has its results for ``byte_values(source.dtype)``.

        A function that only adds a constant and clamps needs no table, and the identity nothing.
        """
        values = byte_values(source.dtype)
        results = table.astype(np.int64)
        if table.dtype == source.dtype and np.array_equal(results, values):
            return source
        requantize = Requantize(limits=type_limits(source.dtype), table=table)
        low = int(results.min())
        high = int(results.max())
        offset = low - int(values[results == low].max())
        if np.array_equal(np.clip(values + offset, low, high), results):
            requantize = Requantize(zero_point=offset, limits=(low, high))
        output = source.like(self.graph.layers[self.layer].name, table.dtype)
        return self.elementwise(source, output, requantize=requantize)

    def convolve(
        self, source: Tensor, output: Tensor, weights: NDArray[Any] | Tensor, **settings: Any
    ) -> Tensor:
        """A ``Convolution`` with ``settings``."""
        self.graph.operations.append(
            Convolution(layer=self.layer, input=source, output=output, weights=weights, **settings)
        )
        return output

    def fully_connected(
        self, source: Tensor, weights: NDArray[Any] | Tensor, dtype: DTypeLike, **settings: Any
    ) -> Tensor:
        """Each row of ``source`` times ``weights[outputs, depth]``, as ``[rows, outputs]``."""
        outputs, depth = weights.shape
        rows = self.reshape(source, (1, 1, source.size // depth, depth))
        output = self.new(dtype, (*rows.shape[:3], outputs))
        return self.convolve(rows, output, weights[:, None, None], **settings)[0, 0]

    def convolve_transposed(
        self,
        source: Tensor,
        output: Tensor,
        weights: NDArray[Any],
        windows: Sequence[Window],
        **settings: Any,
    ) -> Tensor:
        """Scatter ``source`` through ``weights``, which lie as a ``Convolution``'s do.

        Input ``i`` and tap ``k`` meet in output ``i*stride + k*dilation - padding``. The outputs
        of one phase of the stride all use the same taps, so each phase is an ordinary convolution.
        """
        zero = np.full_like(weights[:, :1, :1], settings.get("weight_zero_point", 0))
        phases = [w.phases(n) for w, n in zip(windows, output.shape[1:3], strict=True)]
        for (rows, y_taps, y), (columns, x_taps, x) in itertools.product(*phases):
            self.convolve(
                source,
                output[:, rows, columns],
                weights[:, y_taps][:, :, x_taps] if y_taps and x_taps else zero,
                dilation=(y.dilation, x.dilation),
                padding=(y.padding, x.padding),
                **settings,
            )
        return output

    def pool(
        self,
        source: Tensor,
        output: Tensor,
        function: Function,
        windows: Sequence[Window],
        requantize: Callable[[int], Requantize] = lambda count: COPY,
        offset: int = 0,
    ) -> Tensor:
        """Pool over height and width, leaving out what lies beyond the edges.

        The output's shape sets the padding below and to the right. Windows that are clipped alike
        share an operation, and ``requantize`` is told how many values they hold. An empty window
        has the sum 0, and the type's least value for a maximum.
        """
        axes = zip(windows, source.shape[1:3], output.shape[1:3], strict=True)
        regions = [window.regions(size, count) for window, size, count in axes]
        batch, *steps, channel = source.strides
        strides = [step * window.stride for step, window in zip(steps, windows, strict=True)]
        tap_steps = [step * window.dilation for step, window in zip(steps, windows, strict=True)]
        for (rows, top, height), (columns, left, width) in itertools.product(*regions):
            place = output[:, rows, columns]
            if height and width:
                view = replace(
                    source[:, top:, left:],
                    shape=(*place.shape, height, width),
                    strides=(batch, *strides, channel, *tap_steps),
                )
            else:
                neutral = -offset if function == Function.SUM else type_limits(source.dtype)[0]
                view = Tensor.constant("empty", np.array(neutral, source.dtype))
                view = view.broadcast_to((*place.shape, 1, 1))
            self._pool(view, place, function, requantize(height * width), offset)
        return output

    def reduce(
        self,
        source: Tensor,
        axes: Sequence[int],
        function: Function,
        dtype: DTypeLike,
        requantize: Requantize = COPY,
        offset: int = 0,
    ) -> Tensor:
        """The sum or maximum of ``source + offset`` over ``axes``, which the result lacks."""
        rank = len(source.shape)
        reduced = sorted({range(rank)[axis] for axis in axes})
        kept = [axis for axis in range(rank) if axis not in reduced]
        shape = [source.shape[axis] for axis in kept]
        sizes = [source.shape[axis] for axis in reduced]
        view = source.transpose(kept + reduced)
        # A pool's window has two axes. Look for a way to merge the reduced ones without a copy.
        shapes = [
            (*shape, math.prod(sizes[:cut]), math.prod(sizes[cut:]))
            for cut in range(len(sizes) + 1)
        ]
        view = next(filter(None, map(view.reshape, shapes)), None) or self.reshape(view, shapes[0])
        output = self.new(dtype, shape)
        self._pool(view[None], output[None], function, requantize, offset)
        return output

    def _pool(
        self, view: Tensor, output: Tensor, function: Function, requantize: Requantize, offset: int
    ) -> None:
        self.graph.operations.append(
            Pool(
                layer=self.layer,
                input=view,
                output=output,
                function=function,
                offset=offset,
                requantize=requantize,
            )
        )

    def take(self, source: Tensor, indices: dict[int, NDArray[np.int64]]) -> Tensor:
        """``numpy.take`` with constant indices along each axis given: a nearest-neighbour resize.

        Axes whose values all repeat equally often share one copy. Any other takes a pass of its
        own, with a copy for each arithmetic progression among its indices.
        """
        repeats = [1] * len(source.shape)
        for axis, index in indices.items():
            size = source.shape[axis]
            if np.array_equal(index, np.arange(size).repeat(len(index) // size)):
                repeats[axis] = len(index) // size
                continue
            output = self.resized(source, axis, len(index), source.dtype)
            for _, place, part in self.runs(source, output, axis, [index]):
                self.elementwise(part, place)
            source = output
        if max(repeats) == 1:
            return source
        pairs = list(zip(source.shape, repeats, strict=True))
        output = self.new(source.dtype, [n for pair in pairs for n in pair])
        self.elementwise(source[(slice(None), None) * len(pairs)], output)
        return self.reshape(output, [math.prod(pair) for pair in pairs])

    def resized(self, source: Tensor, axis: int, size: int, dtype: DTypeLike) -> Tensor:
        """A new tensor with the shape of ``source``, but ``size`` along ``axis``."""
        return self.new(dtype, (*source.shape[:axis], size, *source.shape[axis + 1 :]))

    @staticmethod
    def runs(
        source: Tensor,
        output: Tensor,
        axis: int,
        indices: Sequence[NDArray[np.int64]],
        labels: NDArray[Any] | None = None,
    ) -> Iterator[Any]:
        """Cut ``output`` along ``axis`` into views that have one label and read evenly spaced.

        Yields the label, the part of ``output``, and for each index map the part of ``source``.
        """
        lead = (slice(None),) * axis
        for run in progressions(indices, labels):
            reads = [index[run] for index in indices]
            parts = []
            for read in reads:
                first = int(read[0])
                step = int(read[1]) - first if len(read) > 1 else 0
                part = source[(*lead, slice(first, None, step or 1))]
                parts.append(part[(*lead, slice(len(read) if step else 1))])
            yield (None if labels is None else labels[run][0], output[(*lead, run)], *parts)
