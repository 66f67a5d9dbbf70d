"""Turn a task's passes into ``read_weights`` and ``matrix_multiply`` instructions.

The mapping gives each pass's tiles and the operands of its mode. This module adds what all mappings
share: it brings the input to the buffer, and states the walk over it in bytes.

Padding takes no space. The instruction walks a rectangle that may reach past the real pixels, and
data setup puts zeros there. A 3×3 filter with padding 1, over a dense 4×4 image of 16 channels,
walks lines and pixels -1 to 4. That is ``pad_top=64`` and ``pad_left=16``, with the real lines
ending at ``y_limit=193``, just past the last one's start, and each line at ``x_limit=64``.
"""

from collections.abc import Iterator
from typing import NamedTuple

from systolica.compiler import cost
from systolica.compiler.codegen import zero_tiles
from systolica.compiler.codegen.activate import Operands
from systolica.compiler.codegen.emitter import Emitter
from systolica.compiler.codegen.planes import split_planes
from systolica.compiler.codegen.weights import ConstantWeights, Reads, computed_weights
from systolica.compiler.ir.tensor import Tensor
from systolica.compiler.mappings.mapping import Pass
from systolica.compiler.mappings.planes import planes_lie_apart
from systolica.compiler.schedule.task_plan import TaskPlan
from systolica.isa import instructions as isa
from systolica.isa.config import ceil_div


class Box(NamedTuple):
    """A task's part of the output."""

    image: range
    lines: range
    pixels: range
    channels: range


class _Input(NamedTuple):
    """Pixels of the input that lie in the buffer."""

    fetched_for: Pass
    area: list[range]
    """Its lines and pixels in the whole input."""
    planes: list[Tensor]
    """One image, or two if the lanes have split it."""


class Multiplier:
    """Emits the array's side of a convolution's tasks."""

    def __init__(self, out: Emitter, plan: TaskPlan) -> None:
        self.out = out
        self.mapping = plan.mapping
        self.op = plan.mapping.op
        self._staged = plan.staged
        self._apart = planes_lie_apart(self.op, out.config)
        self._constant_weights = ConstantWeights(out, plan)

    def add(self, box: Box, passes: list[Pass], row: int | None = None) -> int:
        """Add ``passes`` to the sums that start at accumulator ``row``, and return that row.

        Without a ``row`` the task is new: it takes rows, and its first pass overwrites them.
        """
        groups = ceil_div(len(box.channels), self.out.config.cols)
        block = groups * len(box.lines) * len(box.pixels)
        is_new = row is None
        if row is None:
            row = self.out.take_rows(block * self.mapping.planes)
        # The planes of a pixel's sums take turns in the rows, or else each has a block of rows.
        pixel_rows = 1 if self._apart else self.mapping.planes
        rows_written = self.op.input_planes if self.mapping.reads_wide_input else 1
        plane_step = block if self._apart else rows_written

        source = None
        for index, part in enumerate(passes):
            fetched = self.mapping.fetched(part)
            if source is None or source.fetched_for != fetched:
                source = self._fetch(fetched, box)
            # With several groups, each one's rows follow the last's, and no line can be left out.
            may_skip = index > 0 and groups == 1
            lines = self.mapping.useful_lines(part, box.lines) if may_skip else box.lines
            if not lines:
                continue
            first = row + (lines.start - box.lines.start) * len(box.pixels) * pixel_rows
            walks = self._walks(part, box._replace(lines=lines), source)
            reads = self._weight_reads(part, box.channels)
            # Not `itertools.product`, which would fetch a plane before the last has been used.
            pairs = ((read, walk) for read in reads for walk in walks)
            for plane, (read, walk) in enumerate(pairs):
                whole = isa.MatrixMultiply(
                    accumulator=first + plane * plane_step,
                    accumulate=int(index > 0 or not is_new),
                    skip=pixel_rows - rows_written,
                    groups=groups,
                    **walk,
                )
                self._emit(whole, read, len(box.channels))
        return row

    def _emit(self, whole: isa.MatrixMultiply, reads: Reads, channels: int) -> None:
        """Emit ``whole`` for as many output ``channels``, without the tiles that ``reads`` omit."""
        config = self.out.config
        done = 0
        parts = zero_tiles.split(whole, reads.ranges, config)
        for operands, i in zip(reads.operands, parts, strict=True):
            self.out.emit(isa.ReadWeights(**operands))
            self.out.emit(i)
            done += i.groups * i.kernel_height * i.kernel_width * i.depth
        # These count the terms of the groups' sums. Each pair of planes has its share of a product.
        left_out = whole.groups * whole.kernel_height * whole.kernel_width * whole.depth - done
        products = left_out * min(channels, config.cols) * cost.vectors(whole)
        self.out.layer_savings.skipped_macs += products // self.op.planes

    def _weight_reads(self, part: Pass, outputs: range) -> Iterator[Reads]:
        """The reads of each plane of a pass's weights."""
        if isinstance(self.op.weights, Tensor):
            tiles = self.mapping.tile_count(part) * ceil_div(len(outputs), self.out.config.cols)
            for read in computed_weights(self.out, self.op.weights, part, outputs):
                yield Reads([read | {"zero_point": self.op.weight_zero_point}], [range(tiles)])
        else:
            for plane in range(self.op.weight_planes):
                yield self._constant_weights.reads(part, outputs, plane)

    def _reach(self, part: Pass, box: Box) -> list[range]:
        """The input's lines and pixels that a pass walks for ``box``, with those of the padding."""
        op = self.op
        found = []
        for axis, (taps, outputs) in enumerate([(part.y, box.lines), (part.x, box.pixels)]):
            start = outputs.start * op.stride[axis] - op.padding[axis] + taps.first
            found.append(range(start, start + taps.extent(len(outputs), op.stride[axis])))
        return found

    def _fetch(self, part: Pass, box: Box) -> _Input:
        """Bring the real pixels that a pass reads for ``box`` to the buffer."""
        self.out.begin(self._staged)
        whole = self.op.input
        area = list(map(_overlap, self._reach(part, box), map(range, whole.shape[1:3])))
        if not all(area):
            return _Input(part, area, [])
        image = as_image(self.out.fetch(whole.box((box.image, *area, part.channels))))
        planes = split_planes(self.out, image) if self.mapping.splits_input else [image]
        return _Input(part, area, planes)

    def _walks(self, part: Pass, box: Box, source: _Input) -> list[Operands]:
        """The operands of a ``matrix_multiply`` for each image of ``source``."""
        loops = {
            "zero_point": self.op.input_zero_point,
            "height": len(box.lines),
            "width": len(box.pixels),
            "depth": part.depth,
            "kernel_height": part.y.number,
            "kernel_width": part.positions_across,
            **self.mapping.operands(part),
        }
        reach = self._reach(part, box)
        real = list(map(_overlap, reach, source.area))
        if not all(real):
            # With no steps and one byte of padding on top, every line is padding.
            images = self.op.input_planes if self.mapping.splits_input else 1
            return [loops | {"pad_top": 1}] * images
        in_source = [
            range(axis.start - fetched.start, axis.stop - fetched.start)
            for axis, fetched in zip(real, source.area, strict=True)
        ]
        padding = [axis.start - walked.start for axis, walked in zip(real, reach, strict=True)]
        views = (plane.box(in_source)[..., part.skipped :] for plane in source.planes)
        return [loops | self._steps(view, part, box, padding) for view in views]

    def _steps(self, image: Tensor, part: Pass, box: Box, padding: list[int]) -> Operands:
        """The walk over ``image`` in bytes, with ``padding`` lines and pixels before it."""
        height, width, channels = image.shape
        pixel_bytes = channels * image.type.size
        line = image.strides[0] if height > 1 else 1
        pixel = image.strides[1] if width > 1 else pixel_bytes
        lines_walked = len(box.lines) + part.y.window - 1
        pixels_walked = len(box.pixels) + part.x.window - 1
        # A loop of one turn gets the step 0, since its own step might not fit the operand.
        return {
            "source": image.offset,
            "unsigned": int(not image.type.signed),
            "y_step": self.op.stride[0] * line if lines_walked > 1 else 0,
            "x_step": self.op.stride[1] * pixel if pixels_walked > 1 else 0,
            "kernel_y_step": part.y.step * line if part.y.number > 1 else 0,
            "kernel_x_step": part.x.step * pixel if part.positions_across > 1 else 0,
            "pad_top": padding[0] * line,
            "pad_left": padding[1] * pixel,
            "y_limit": (height - 1) * line + 1,
            "x_limit": (width - 1) * pixel + pixel_bytes,
        }


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def as_image(view: Tensor) -> Tensor:
    """A view of one image, without the batch's axis."""
    return view.without_outer(1)
