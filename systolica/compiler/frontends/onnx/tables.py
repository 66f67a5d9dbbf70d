"""Functions of one value, from their results for every value that a tensor's type has.

From 8 bits to 8 bits, the activation unit has a table. Nothing on chip holds the 65,536 entries of
a function of 16 bits, so that is a clamped straight line, or else interpolated.
"""

import math

import numpy as np

from systolica.compiler.frontends.onnx.registry import Call, UnsupportedError
from systolica.compiler.frontends.onnx.values import Array, all_values, stored
from systolica.compiler.ir.builder import Builder, type_limits
from systolica.compiler.ir.graph import Requantize
from systolica.compiler.ir.tensor import Tensor
from systolica.compiler.lower.fixed.arithmetic import MULTIPLIER_BITS, Fixed, convert, write
from systolica.compiler.lower.fixed.functions import Interpolation, Span
from systolica.compiler.lower.fixed.grid import Grid
from systolica.isa.arithmetic import Integers, round_shift
from systolica.isa.instructions import TABLE_ENTRIES, Rounding

LOOSEST = 2**-9
"""An interpolated function may be off by this share of its range, and two steps for rounding."""


def look_up(call: Call, source: Tensor, table: Array) -> Tensor:
    """A function of ``source``. ``table`` has its results for ``all_values(source.dtype)``."""
    builder = call.builder
    table = stored(table)
    if source.is_8_bit and table.itemsize == 1:
        return builder.look_up(source, table)
    values = all_values(source.dtype)
    if table.dtype == source.dtype and np.array_equal(table, values):
        return source
    output = source.like(builder.graph.layers[builder.layer].name, table.dtype)
    order = np.argsort(values)
    arguments = values[order]
    results = table[order].astype(np.int64)

    centre, line = _line(arguments, results)
    distance = np.abs(_finished(arguments - centre, line) - results).max()
    if distance > 1 and source.is_8_bit:
        return _wide_table(builder, source, table, output)
    if distance > 1:
        return _interpolated(call, source, arguments, table[order])
    if distance:
        call.note_wide()
    return builder.elementwise(source, output, offset=-centre, requantize=line)


def _interpolated(call: Call, source: Tensor, arguments: Integers, results: Array) -> Tensor:
    """The function as straight pieces, if those follow it closely for every argument."""
    builder = call.builder
    exact = results.astype(np.float64)
    ends = float(arguments[0]), float(arguments[-1])
    # The outer pieces reach past the ends, so the function goes on there without a kink.
    longer = np.pad(exact, len(exact) // 2, "reflect", reflect_type="odd")
    places = np.arange(len(longer)) + ends[0] - len(exact) // 2
    span = Span(lambda x: np.asarray(np.interp(x, places, longer)), ends, (-np.inf, np.inf))
    pieces = Interpolation(span)
    distance = np.abs(pieces.approximate(arguments.astype(np.float32)) - exact).max()
    if distance > 2 + LOOSEST * np.ptp(exact):
        raise UnsupportedError("256 straight pieces cannot follow this function of 16-bit values")
    call.note_wide()
    call.note(f"it is interpolated, and up to about {math.ceil(distance)} steps from the file")
    # The lanes take the axis that is innermost in memory as their channels.
    axes = sorted(range(len(source.shape)), key=lambda axis: -abs(source.strides[axis]))
    steps = Fixed(source.transpose(axes), Grid(source.dtype, 1))
    curve = pieces.emit(builder, convert(builder, steps))
    output = write(convert(builder, curve), Grid(results.dtype, 1)).tensor
    return output.transpose(np.argsort(axes).tolist())


def _line(arguments: Integers, results: Integers) -> tuple[int, Requantize]:
    """The clamped straight line that is nearest to ``results``, and the argument that it is about.

    That covers a change of scale, ReLU, a clip, and arithmetic with a single constant.
    """
    limits = int(results.min()), int(results.max())
    unclamped = (limits[0] < results) & (results < limits[1])
    if unclamped.sum() < 2:
        return 0, Requantize(limits=limits)
    centre = int(arguments[unclamped].mean())
    slope, height = np.polyfit(arguments[unclamped] - centre, results[unclamped], 1)
    shift = MULTIPLIER_BITS - max(math.frexp(slope)[1], 0)
    whole = math.floor(height)
    return centre, Requantize(
        multiplier=round(slope * 2**shift),
        shift=shift,
        constant=round((height - whole) * 2**shift),
        zero_point=whole,
        limits=limits,
    )


def _finished(values: Integers, requantize: Requantize) -> Integers:
    """What the activation unit makes of ``values``."""
    assert requantize.limits
    products = values * requantize.multiplier + requantize.constant
    steps = round_shift(products, requantize.shift, Rounding.HALF_UP)
    return np.asarray((steps + requantize.zero_point).clip(*requantize.limits))


def _wide_table(builder: Builder, index: Tensor, table: Array, output: Tensor) -> Tensor:
    """A table of 256 integers of several bytes, as a table for each byte."""
    entries = table.view(np.uint8).reshape(TABLE_ENTRIES, -1)
    for place, column in enumerate(entries.T):
        lookup = Requantize(limits=type_limits(index.dtype), table=np.ascontiguousarray(column))
        builder.elementwise(index, output.parts(np.uint8)[..., place], requantize=lookup)
    return output
