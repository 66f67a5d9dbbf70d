"""Arithmetic on two tensors or more, value by value."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from systolica.compiler.frontends.onnx_float import masks
from systolica.compiler.frontends.onnx_float.call import Call, UnsupportedError, operator
from systolica.compiler.frontends.onnx_float.operators.attention import spelled_softmax
from systolica.compiler.frontends.translation import one_number
from systolica.compiler.real.builder import RealBuilder
from systolica.compiler.real.composites import sloped_below_zero
from systolica.compiler.real.graph import Array, Constant, Node

BINARY = {
    "Add": RealBuilder.add,
    "Sum": RealBuilder.add,
    "Sub": RealBuilder.subtract,
    "Mul": RealBuilder.multiply,
    "Div": RealBuilder.divide,
    "Max": RealBuilder.maximum,
    "Min": RealBuilder.minimum,
}
COMPARISONS = {
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}


@operator(" ".join(BINARY), "arithmetic, with broadcasting")
def binary(call: Call) -> Node:
    if call.step.operator == "Div" and (softmax := spelled_softmax(call)):
        return softmax
    combine = BINARY[call.step.operator]
    return reduce(lambda a, b: combine(call.build, a, b), call.operands())


@operator("Mean", "arithmetic, with broadcasting")
def mean(call: Call) -> Node:
    operands = call.operands()
    return call.build.scale(reduce(call.build.add, operands), 1 / len(operands))


@operator("Neg", "a gain")
def negate(call: Call) -> Node:
    return call.build.scale(call.operand(0), -1)


@operator("Pow", "a function of one value", "the base or the exponent is one constant")
def power(call: Call) -> Node:
    return _with_a_number(call, np.power)


@operator("Mod", "a function of one value", "one operand is one constant")
def remainder(call: Call) -> Node:
    return _with_a_number(call, np.fmod if call.attribute("fmod", 0) else np.mod)


@operator("PRelu", "a function of one value, or with several slopes two clips and a sum")
def parametric_relu(call: Call) -> Node:
    if _number(call, 1) is not None:
        return _with_a_number(call, lambda x, slope: np.where(x > 0, x, x * slope))
    x, slopes = call.operands()
    return sloped_below_zero(call.build, x, slopes)


@operator(
    "Where",
    "a mask of a softmax, or products with flags from the host",
    "finite values; more than one flag",
)
def where(call: Call) -> Node:
    build = call.build
    flags = _flags(call)
    others = build.scale(flags, -1, 1)
    if not isinstance(flags, Constant) and _number(call, 1) == 0:
        # The usual way to zero some values. One product does it, with the opposite flags.
        others = _flags(call, inverted=True)
    terms = []
    for index, share in ((1, flags), (2, others)):
        branch = call.operand(index)
        if isinstance(share, Constant) and not share.values.any():
            continue
        if isinstance(branch, Constant) and not np.isfinite(branch.values).all():
            raise UnsupportedError("it selects an infinite value")
        terms.append(build.multiply(branch, share))
    return build.broadcast_to(reduce(build.add, terms), call.result_shape)


def _flags(call: Call, inverted: bool = False) -> Node:
    """The condition of a ``Where`` as ones and zeros."""
    trace = call.trace
    guard = masks.empty_rows(call, call.name(0))
    condition = guard or call.name(0)
    # ``Where(x > 0, x, ...)`` spells a function of one value, and needs no trip to the host.
    if comparison := trace.producer(condition, *COMPARISONS):
        x, bound = comparison.inputs
        if x in call.step.inputs and bound in trace.constants and trace.values[bound].size == 1:
            compare = COMPARISONS[comparison.operator]
            number = trace.values[bound].item()
            return call.build.function(
                call.tensors.node(x), lambda x: (compare(x, number) != inverted).astype(x.dtype)
            )
    # The samples may all set a switch one way. The other side's range would then be zero.
    # A guard against NaN has no such side: any sample that is of use passes through it.
    is_switch = condition not in trace.constants and math.prod(trace.shapes[condition]) == 1
    if is_switch and not guard:
        raise UnsupportedError("it switches between whole tensors")
    if inverted:
        condition = call.emit("Not", condition)
    return call.tensors.from_host(masks.without_repeats(call, masks.as_float(call, condition)))


def _number(call: Call, index: int) -> float | None:
    """An input's value, if it is a constant that is the same everywhere."""
    return one_number(call.constant(index)) if call.is_constant(index) else None


def _with_a_number(call: Call, function: Callable[..., Array]) -> Node:
    """``function`` of the two inputs, of which one must be a number."""
    first = _number(call, 0)
    second = _number(call, 1)
    if second is not None:
        result = call.build.function(call.operand(0), lambda x: function(x, second))
    elif first is not None:
        result = call.build.function(call.operand(1), lambda x: function(first, x))
    else:
        raise UnsupportedError("neither of its operands is one constant number")
    return call.build.broadcast_to(result, call.result_shape)
