"""A ``.tflite`` file, with LiteRT or TFLite Micro as its reference.

The front end is imported only where it is used: LiteRT's schema is slow to load, and most commands
never need it.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from systolica.api import files, samples
from systolica.api.formats.floats import QuantizableModel
from systolica.api.formats.model import DeclaredInput, Tensors
from systolica.api.samples import Arrays
from systolica.compiler.ir.graph import Graph
from systolica.compiler.real.graph import RealGraph
from systolica.errors import Error
from systolica.extras import needs
from systolica.isa.program import Slot

if TYPE_CHECKING:
    from systolica.compiler.frontends.tflite.model import Model as ParsedFile

LARGEST_TFLITE_BYTES = 2**31
"""A flatbuffer's offsets reach no further."""
MICRO_ARENA_BYTES = 2**27


class TfLiteModel(QuantizableModel):
    """The model in ``path``, or one of its signatures.

    ``match`` is the reference runtime: ``litert`` or ``tflite-micro``. With ``shapes_only``, a
    float model needs no calibration. Without a ``signature``, a file with several must have
    one called ``serving_default``.
    """

    def __init__(
        self, path: Path, match: str, shapes_only: bool, signature: str | None = None
    ) -> None:
        from systolica.compiler.frontends.tflite.importer import is_float
        from systolica.compiler.frontends.tflite.mediapipe import with_builtins

        super().__init__(path, shapes_only)
        self.runtime = "LiteRT" if match == "litert" else "TFLite Micro"
        self._match = match
        self._signature = signature
        with files.reading(path):
            if path.stat().st_size > LARGEST_TFLITE_BYTES:
                raise Error("a .tflite model may have 2 GiB at most")
            self._data = path.read_bytes()
            parsed = self._parse()
            self._data = with_builtins(parsed)
        self._inputs = parsed.named_inputs
        self.exact = not is_float(parsed)

    def _parse(self) -> "ParsedFile":
        from systolica.compiler.frontends.tflite import model

        return model.Model(self._data, self._signature)

    def declared_inputs(self) -> list[DeclaredInput]:
        with files.reading(self.path):
            return [
                DeclaredInput(name, value.dtype.name, value.declared_shape)
                for name, value in self._inputs.items()
            ]

    def input_aliases(self) -> dict[str, str]:
        """The name of each input by its tensor's name, where a signature gives it another."""
        return {value.name: name for name, value in self._inputs.items() if value.name != name}

    def fix_sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        with files.reading(self.path):
            self._parse().fix_sizes(shapes)  # Refuse now what does not fit.
        super().fix_sizes(shapes)

    def _imported(self, expose: bool) -> Graph:
        from systolica.compiler.frontends.tflite import importer

        return importer.read(
            self._data,
            match=self._match,
            expose=expose,
            signature=self._signature,
            shapes=self._shapes,
        )

    def _quantized(self) -> Graph:
        from systolica.compiler.frontends import tflite_float
        from systolica.compiler.frontends.tflite.importer import refuse_unfit

        parsed = self._parse()
        refuse_unfit(parsed)
        parsed.fix_sizes(self._shapes)
        parsed.settle_sizes()
        inputs = [Slot(name, x.dtype.name, x.shape, 0) for name, x in parsed.named_inputs.items()]
        read = partial(tflite_float.read, parsed, precision=self.precision)
        if any(value.variable for value in parsed.values.values()):
            return self._quantized_with_state(inputs, read)
        return self._quantize(inputs, read)

    def _quantized_with_state(
        self, inputs: list[Slot], read: Callable[[Arrays], RealGraph]
    ) -> Graph:
        """To the quantiser, states are further inputs, which need samples like any others."""
        from systolica.compiler.frontends.tflite_float import state

        given = self.calibration
        real = read(given.calls[0] if given else samples.random(inputs))
        slots = [Slot(node.layer.name, node.dtype.name, node.shape, 0) for node in real.inputs]
        if given:
            self.calibration = replace(given, calls=state.with_states(real, given.calls))
        try:
            graph = self._quantize(slots, lambda specimen: real)
        finally:
            self.calibration = given
        state.join_states(graph, len(inputs))
        return graph

    def reference(self, inputs: Arrays, *, expose: bool = False) -> Tensors:
        return self.references([inputs], expose=expose)[0]

    def references(self, calls: list[Arrays], *, expose: bool = False) -> list[Tensors]:
        with files.reading(self.path):
            if self._match == "litert":
                return self._run_litert(calls, expose)
            return [self._run_micro(inputs, expose) for inputs in calls]

    def _run_litert(self, calls: list[Arrays], expose: bool) -> list[Tensors]:
        from systolica.compiler.frontends.tflite import runtime

        return runtime.run_in_order(
            self._data,
            calls,
            all_tensors=expose,
            signature=self._signature,
            optimized=not self.exact,
        )

    def _run_micro(self, inputs: Arrays, expose: bool) -> Tensors:
        """TFLite Micro runs only a file's first subgraph, at the sizes that the file states.

        For anything else, and to see inner tensors, it gets a copy that is cut to suit.
        """
        from systolica.compiler.frontends.tflite.writing import cut

        with needs("micro", "comparing with TFLite Micro"):
            from tflite_micro import runtime

        parsed = self._parse()
        wanted = parsed.results(all_tensors=expose)
        given = dict(zip(parsed.inputs, inputs, strict=True))
        resized = any(value.shape != array.shape for value, array in given.items())
        if resized:  # LiteRT works out the other tensors' shapes.
            (tensors,) = self._run_litert([inputs], expose=True)
            for name, value in parsed.results(all_tensors=True).items():
                value.resize(tensors[name].shape)
            for value, array in given.items():
                value.resize(array.shape)
        if resized or expose or parsed.main_index:
            input_order = parsed.inputs
            output_order = list(dict.fromkeys(wanted.values()))
            data = cut(parsed, parsed.nodes, input_order, output_order)
        else:
            input_order = [parsed.values[index] for index in parsed.main.inputs]
            output_order = [parsed.values[index] for index in parsed.main.outputs]
            data = self._data
        try:
            interpreter = runtime.Interpreter.from_bytes(data, arena_size=MICRO_ARENA_BYTES)
            for position, value in enumerate(input_order):
                interpreter.set_input(given[value].copy(), position)
            interpreter.invoke()
            return {
                name: interpreter.get_output(output_order.index(value)).copy()
                for name, value in wanted.items()
            }
        except (RuntimeError, ValueError) as error:
            raise Error(f"TFLite Micro cannot run it: {error}") from None
