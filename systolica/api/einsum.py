"""``Device.einsum``: numpy's notation, checked against two arrays and turned into a graph."""

import re
from collections import Counter
from typing import Any

from numpy.typing import ArrayLike, NDArray

from systolica.api.operators import finish, integers, limit
from systolica.compiler.ir.builder import Builder
from systolica.compiler.ir.equations import ELLIPSIS, Indices, implied_result, spelled, unnamed_axes
from systolica.compiler.ir.graph import Graph, Port
from systolica.compiler.ir.tensor import Tensor
from systolica.compiler.lower import contraction
from systolica.errors import Error

TERM = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
RANKS = range(33)


def einsum(equation: str, a: ArrayLike, b: ArrayLike) -> tuple[Graph, list[NDArray[Any]]]:
    """The graph of an equation, and the arrays to run it on."""
    arrays = {
        name: integers(values, name, f"of up to {RANKS[-1]} axes", RANKS)
        for name, values in {"a": a, "b": b}.items()
    }
    inputs, output = _parse(equation, arrays)
    sizes = _sizes(inputs, arrays)
    limit([sizes[index] for index in output], 4)
    builder = Builder()
    builder.begin("einsum", "einsum")
    operands = [Tensor.new(name, array.dtype, array.shape) for name, array in arrays.items()]
    builder.graph.inputs += map(Port, arrays, operands)
    result = contraction.einsum(builder, operands, inputs, output)
    return finish(builder, builder.alone(result)), list(arrays.values())


def _parse(equation: str, arrays: dict[str, NDArray[Any]]) -> tuple[list[Indices], Indices]:
    """The indices of the operands and of the result. Each axis of an ellipsis gets its own."""
    form = f"{TERM},{TERM}(?:->{TERM})?"
    if not (isinstance(equation, str) and (match := re.fullmatch(form, "".join(equation.split())))):
        raise Error(f"the equation must have two operands, as 'ij,jk->ik' has; got {equation!r}")
    *terms, result = match.groups()

    inputs = []
    widest = 0
    for term, (name, array) in zip(terms, arrays.items(), strict=True):
        spare = unnamed_axes(term, array.ndim)
        if spare < 0 or (spare and ELLIPSIS not in term):
            raise Error(f"{term!r} does not fit {name}, which has {array.ndim} axes")
        inputs.append(spelled(term, spare))
        widest = max(widest, spare)
    if result is None:
        result = implied_result(terms)
    if widest and ELLIPSIS not in result:
        raise Error(f"the result {result!r} needs '...' for the axes that the operands leave open")
    for index, count in Counter(result.replace(ELLIPSIS, "")).items():
        if count > 1 or index not in "".join(terms):
            problem = "comes twice" if count > 1 else "is in neither operand"
            raise Error(f"the result's index {index!r} {problem}")
    return inputs, spelled(result, widest)


def _sizes(inputs: list[Indices], arrays: dict[str, NDArray[Any]]) -> dict[str, int]:
    """The length of each index. From one operand to the other, length 1 broadcasts."""
    sizes: dict[str, int] = {}
    for indices, (name, array) in zip(inputs, arrays.items(), strict=True):
        own: dict[str, int] = {}
        for index, size in zip(indices, array.shape, strict=True):
            if own.setdefault(index, size) != size:
                raise Error(f"index {index!r} has the lengths {own[index]} and {size} in {name}")
            if size > 1 and sizes.get(index, 1) not in (1, size):
                raise Error(f"index {index!r} has the length {sizes[index]} in a, and {size} in b")
            sizes[index] = max(size, sizes.get(index, 1))
    return sizes
