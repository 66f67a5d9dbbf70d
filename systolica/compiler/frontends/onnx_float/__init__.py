"""The front end from float ONNX to the graph of real-valued operators.

``trace.py`` runs the file once, for its shapes and constants. ``reader.py`` translates each node by
the table in ``operators/``, and ``host.py`` packs up what is left for the host. ``masks.py`` takes
the masks out of a softmax's input, and ``masked.py`` keeps all others off the chip. ``dynamic.py``
undoes dynamic quantisation.
"""

from collections.abc import Sequence

from onnx import ModelProto

from systolica.compiler.frontends.onnx_float.dynamic import computes_in_float
from systolica.compiler.frontends.onnx_float.operators import OPERATORS
from systolica.compiler.frontends.onnx_float.reader import Reader
from systolica.compiler.real.graph import Array, RealGraph
from systolica.compiler.real.patterns import find_patterns
from systolica.compiler.real.pins import Precision

__all__ = ["OPERATORS", "computes_in_float", "read"]


def read(
    model: ModelProto, specimen: Sequence[Array], precision: Precision | None = None
) -> RealGraph:
    """The graph of a float model, with its norms, attention and functions found.

    ``model`` comes from ``loading.load``, and is not changed. ``specimen`` has the inputs of one
    call, in the model's order. The graph holds for all inputs of those shapes.
    The layers that ``precision`` pins to 32 bits stay on the host.

    Raises ``Error`` if ONNX Runtime cannot run a node, or if a shape depends on the data.
    """
    graph = Reader(model, specimen, precision or {}).read()
    find_patterns(graph)
    return graph
