"""Cut out the operators that the host runs, as small ``.tflite`` files."""

from collections.abc import Callable, Sequence

from systolica.compiler.frontends.tflite import runtime
from systolica.compiler.frontends.tflite.macs import count_macs
from systolica.compiler.frontends.tflite.model import Node as Step
from systolica.compiler.frontends.tflite.model import Value
from systolica.compiler.frontends.tflite.writing import cut
from systolica.compiler.frontends.tflite_float.trace import Trace
from systolica.compiler.real.graph import Array, Host, Node
from systolica.errors import Error
from systolica.isa.program import Layer


def sources_of(steps: Sequence[Step]) -> list[Value]:
    """The tensors that ``steps`` read from outside, but for constants."""
    made = {value for step in steps for value in step.outputs}
    read = dict.fromkeys(value for step in steps for value in step.inputs)
    return [value for value in read if value not in made and not value.constant]


def host_node(
    trace: Trace, steps: Sequence[Step], result: Value, node_of: Callable[[Value], Node]
) -> Host:
    """The node that has LiteRT run ``steps`` for ``result``. ``node_of`` gives their sources."""
    sources = sources_of(steps)
    shape = result.shape

    def run(model: bytes, inputs: list[Array]) -> dict[str, Array]:
        outputs = runtime.run(model, inputs)
        if any(values.shape != shape for values in outputs.values()):
            raise Error(
                f"the shape of the result of {steps[-1].title} depends on the data, and the "
                "machine needs fixed shapes"
            )
        return outputs

    return Host(
        layer=Layer(steps[-1].name, steps[-1].operator),
        inputs=tuple(map(node_of, sources)),
        shape=shape,
        dtype=result.dtype,
        runtime="litert",
        model=cut(trace.model, steps, sources, [result]),
        input_types=tuple(value.dtype for value in sources),
        layers=tuple(Layer(step.name, step.operator, count_macs(step)) for step in steps),
        run=run,
    )
