"""Functions of one 8-bit tensor that have no lowering of their own, as tables that LiteRT fills.

Converters spell an activation in several operators, often by way of floats. Softsign, for example:

    x ─► DEQUANTIZE ─┬─► ABS ─► ADD 1 ─► DIV ─► QUANTIZE ─► y
                     └────────────────────┘

Each value of ``y`` depends only on the value of ``x`` in the same place, which is one of 256. So
LiteRT can run this *chain* once on all 256, at compile time, and the machine looks the results up.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from systolica.compiler.frontends.tflite import runtime
from systolica.compiler.frontends.tflite.model import Model, Node, Value
from systolica.compiler.frontends.tflite.registry import BYTE_TYPES, OPERATORS, Context
from systolica.compiler.frontends.tflite.writing import cut
from systolica.compiler.ir.builder import byte_values
from systolica.compiler.ir.tensor import Tensor
from systolica.errors import Error

POINTWISE = set(
    """
    ABS ADD CAST CEIL COS DEQUANTIZE DIV ELU EQUAL EXP FLOOR GELU GREATER GREATER_EQUAL HARD_SWISH
    LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM MINIMUM MUL
    NEG NOT_EQUAL POW QUANTIZE RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SELECT SELECT_V2 SIGN
    SIN SQRT SQUARE SUB TANH
    """.split()
)
"""The operators that work value by value."""
LONGEST_CHAIN = 64
"""A longer chain starts another table, which keeps the search linear."""


@dataclass(eq=False, kw_only=True)
class TableNode(Node):
    """Stands for the last node of a chain. Its one operand is the tensor that starts the chain."""

    results: NDArray[np.integer]
    """The chain's output for each of ``byte_values``.

    Broadcasting with a constant of shape ``[1, 1, 1]`` gives these, like the real result, at least
    three axes.
    """

    def lower(self, context: Context) -> Tensor:
        """The look-up."""
        result = context.look_up(context.tensor(self.operands[0]), self.results.ravel())
        added_axes = self.results.ndim - len(result.shape)
        return result[(None,) * added_axes]


@dataclass(frozen=True)
class _Chain:
    source: Value
    nodes: tuple[Node, ...]
    """In the model's order."""


def collapse(model: Model, expose: bool) -> dict[Node, Node]:
    """The nodes that remain, each with itself or the ``TableNode`` that takes its place.

    The walk goes backwards, so that it meets the end of the longest chain first. A node within a
    chain remains only if something else reads its result, or with ``expose``.
    """
    chains = _chains(model)
    remaining = {}
    read = set(model.outputs)
    in_a_table: set[Node] = set()
    for node in reversed(model.nodes):
        if node in in_a_table and read.isdisjoint(node.outputs) and not expose:
            continue
        remaining[node] = node
        if node in chains and (table := _tabulate(model, chains[node])):
            remaining[node] = table
            in_a_table.update(chains[node].nodes)
        read.update(remaining[node].inputs)
    return remaining


def _chains(model: Model) -> dict[Node, _Chain]:
    """For each node that is a function of one 8-bit tensor, the longest chain that ends in it."""
    places = {node: place for place, node in enumerate(model.nodes)}
    by_result: dict[Value, _Chain] = {}
    for node in filter(_is_pointwise, model.nodes):
        tensors = [value for value in node.inputs if value.data is None or value.data.size != 1]
        before = [by_result.get(value, _Chain(value, ())) for value in tensors]
        if len({chain.source for chain in before}) != 1:
            continue
        source = before[0].source
        nodes = {node}.union(*(chain.nodes for chain in before))
        if len(nodes) > LONGEST_CHAIN:
            if len(set(tensors)) > 1:
                continue
            source = tensors[0]
            nodes = {node}
        if source.type in BYTE_TYPES and not (source.constant or source.variable):
            in_order = tuple(sorted(nodes, key=places.__getitem__))
            by_result[node.outputs[0]] = _Chain(source, in_order)
    return {chain.nodes[-1]: chain for chain in by_result.values()}


def _is_pointwise(node: Node) -> bool:
    """Whether it does the same in every place. A scale for each channel would need many tables."""
    uniform = all(
        len(value.scales) <= 1 and len(value.zero_points) <= 1 and not value.unknown
        for value in [*node.inputs, *node.outputs]
    )
    return node.operator in POINTWISE and len(node.outputs) == 1 and uniform


def _tabulate(model: Model, chain: _Chain) -> TableNode | None:
    """The chain's table, if it needs one and LiteRT takes every input."""
    source = chain.source
    last = chain.nodes[-1]
    (result,) = last.outputs
    if result.type not in BYTE_TYPES or all(node.operator in OPERATORS for node in chain.nodes):
        return None
    every_value = byte_values(source.dtype).astype(source.dtype)
    try:  # LiteRT resizes the chain to its input.
        outputs = runtime.run(cut(model, chain.nodes, [source], [result]), [every_value])
    except Error:  # As for the root of a negative number. The host meets only the actual values.
        return None
    return TableNode(
        last.operator, [source], [result], [], last.source, results=outputs[result.name]
    )
