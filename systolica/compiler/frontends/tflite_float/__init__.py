"""The front end from a float or dynamic-range ``.tflite`` to the graph of real-valued operators.

``trace.py`` runs the file once, for its shapes and constants. ``reader.py`` translates each
operator by the table in ``operators/``, and ``host.py`` packs up what is left for the host.
``masks.py`` takes the masks out of a softmax's input.
"""

from collections.abc import Sequence

from systolica.compiler.frontends.tflite.model import Model
from systolica.compiler.frontends.tflite_float.operators import OPERATORS
from systolica.compiler.frontends.tflite_float.reader import Reader
from systolica.compiler.real.graph import Array, RealGraph
from systolica.compiler.real.patterns import find_patterns
from systolica.compiler.real.pins import Precision

__all__ = ["OPERATORS", "read"]


def read(model: Model, specimen: Sequence[Array], precision: Precision | None = None) -> RealGraph:
    """The graph of a float model, with its norms, attention and functions found.

    ``specimen`` has the inputs of one call, in the model's order. The graph holds for all inputs of
    those shapes, and the tensors of ``model`` take those shapes too. The variables of an LSTM
    become further inputs and outputs: see ``state.py``.
    The layers that ``precision`` pins to 32 bits stay on the host.

    Raises ``Error`` if LiteRT cannot run the model, or if it keeps any other state between calls.
    """
    graph = Reader(model, specimen, precision or {}).read()
    find_patterns(graph)
    return graph
