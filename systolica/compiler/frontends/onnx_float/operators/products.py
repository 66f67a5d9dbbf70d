"""Matrix products. One with a constant operand is a fully connected layer."""

import math

import numpy as np

from systolica.compiler.frontends.onnx_float.call import Call, UnsupportedError, operator
from systolica.compiler.ir.equations import implied_result, spelled, unnamed_axes
from systolica.compiler.real.graph import Node

IMPULSES = 1024
"""How many rows of an identity matrix ONNX Runtime is given at once."""


@operator("MatMul", "a matrix product")
def matmul(call: Call) -> Node:
    return _product(call, call.operand(0), call.operand(1))


@operator("Gemm", "a matrix product")
def gemm(call: Call) -> Node:
    build = call.build
    beta = call.attribute("beta", 1.0)
    product = _scaled_product(call)
    if not (call.has(2) and beta):
        return product
    return build.add(product, build.scale(call.operand(2), beta))


@operator("com.microsoft.FusedMatMul", "a matrix product", "no transposed batch axes")
def fused_matmul(call: Call) -> Node:
    call.require("transBatchA", 0)
    call.require("transBatchB", 0)
    return _scaled_product(call)


@operator("com.microsoft.MatMulNBits", "a fully connected layer", "constant weights")
def block_matmul(call: Call) -> Node:
    """The weights are packed in blocks. The product with an identity matrix unpacks them."""
    call.ignore("K", "N", "bits", "block_size")
    for index in range(1, 5):
        call.constant(index)
    depth = call.shape(0)[-1]
    dtype = call.trace.dtypes[call.name(0)]
    no_bias = {5: np.zeros(call.shape(5), dtype)} if call.has(5) else {}
    rows = [
        call.ask({0: np.eye(min(IMPULSES, depth - first), depth, first, dtype), **no_bias})
        for first in range(0, depth, IMPULSES)
    ]
    product = call.build.fully_connected(call.operand(0), np.concatenate(rows).T)
    return call.build.add(product, call.operand(5)) if call.has(5) else product


@operator("Einsum", "views, sums and a matrix product", "one or two operands; no diagonals")
def einsum(call: Call) -> Node:
    """For "bik,bjk->bij", ``b`` is the batch, ``i`` the rows, ``j`` the columns, and ``k`` is
    summed. Each of the four can be any number of letters, which a reshape joins."""
    build = call.build
    operands = call.operands()
    terms, result = _letters(call.attribute("equation"), operands)
    if len(terms) > 2 or any(len(set(term)) < len(term) for term in terms):
        raise UnsupportedError("it has more than two operands, or takes a diagonal")
    # An axis of length 1 only broadcasts, so it is left out.
    lengths = [
        {letter: n for letter, n in zip(term, x.shape, strict=True) if n > 1}
        for term, x in zip(terms, operands, strict=True)
    ]
    sizes = lengths[0] | lengths[-1]

    def arranged(side: int, *groups: list[str]) -> Node:
        """An operand with one axis for each group of letters, summed over its other letters."""
        own = list(lengths[side])
        kept = [letter for group in groups for letter in group]
        summed = [axis for axis, letter in enumerate(own) if letter not in kept]
        x = build.sum(build.reshape(operands[side], list(lengths[side].values())), summed)
        x = build.transpose(x, [*map(own.index, kept), *summed])
        return build.reshape(x, [math.prod(map(sizes.__getitem__, group)) for group in groups])

    wanted = [letter for letter in result if letter in sizes]
    if len(operands) == 1:
        return build.reshape(arranged(0, *([letter] for letter in wanted)), call.result_shape)
    left, right = lengths
    batch = [letter for letter in wanted if letter in left and letter in right]
    rows = [letter for letter in wanted if letter not in right]
    columns = [letter for letter in wanted if letter not in left]
    inner = [letter for letter in left if letter in right and letter not in wanted]
    a = arranged(0, batch, rows, inner)
    b = arranged(1, batch, inner, columns)
    product = build.matmul(a, b) if inner else build.multiply(a, b)
    order = batch + rows + columns
    product = build.reshape(product, [sizes[letter] for letter in order])
    product = build.transpose(product, [order.index(letter) for letter in wanted])
    return build.reshape(product, call.result_shape)


def _letters(equation: str, operands: list[Node]) -> tuple[list[list[str]], list[str]]:
    """A name for each axis of each operand, and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    unnamed = [unnamed_axes(term, len(x.shape)) for term, x in zip(terms, operands, strict=True)]
    result = right if arrow else implied_result(terms)
    return list(map(spelled, terms, unnamed)), spelled(result, max(unnamed))


def _scaled_product(call: Call) -> Node:
    operands = []
    for index, flag in enumerate(("transA", "transB")):
        x = call.operand(index)
        is_transposed = call.attribute(flag, 0) and len(x.shape) > 1
        operands.append(call.build.move_axis(x, -1, -2) if is_transposed else x)
    return call.build.scale(_product(call, *operands), call.attribute("alpha", 1.0))


def _product(call: Call, a: Node, b: Node) -> Node:
    """``a @ b``, where a vector on the left is a row and one on the right is a column."""
    build = call.build
    a = build.index(a, None) if len(a.shape) == 1 else a
    b = build.index(b, np.s_[:, None]) if len(b.shape) == 1 else b
    return build.reshape(build.matmul(a, b), call.result_shape)
