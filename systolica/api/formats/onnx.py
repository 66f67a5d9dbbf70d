"""An ``.onnx`` file, with ONNX Runtime as its reference."""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from systolica.api import files
from systolica.api.formats.floats import QuantizableModel
from systolica.api.formats.model import DeclaredInput, Tensors
from systolica.api.samples import Arrays
from systolica.compiler.ir.graph import Graph
from systolica.errors import Error
from systolica.extras import needs
from systolica.isa.program import Program

if TYPE_CHECKING:
    from onnx import ModelProto

    from systolica.compiler.frontends.onnx import Fused


class OnnxModel(QuantizableModel):
    """The file is prepared on first use, so that :meth:`fix_sizes` can come before that."""

    runtime = "ONNX Runtime"
    kernels = "ONNX Runtime's fused kernels"

    def __init__(self, path: Path, shapes_only: bool) -> None:
        with needs("onnx", "reading an ONNX model"):
            from systolica.compiler.frontends.onnx_float import computes_in_float
            from systolica.compiler.onnx import loading

        super().__init__(path, shapes_only)
        self._branch_notes: list[str] = []
        with files.reading(path):
            model = loading.read_file(path)
            self._declared = [
                DeclaredInput(value.name, *loading.declared_type(value))
                for value in loading.true_inputs(model)
            ]
            self.exact = not computes_in_float(model)

    def declared_inputs(self) -> list[DeclaredInput]:
        return list(self._declared)

    def fix_sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        names = [each.name for each in self._declared]
        for name in shapes:
            if name not in names:
                raise Error(f"{self.path}: it has no input {name!r}; its inputs are {names}")
        super().fix_sizes(shapes)
        vars(self).pop("_fused", None)

    def _load(self) -> "ModelProto":
        from systolica.compiler.frontends.onnx_branches import straighten
        from systolica.compiler.onnx import loading

        model = loading.load(self.path, self._shapes)
        self._branch_notes = straighten(model)
        return model

    @cached_property
    def _fused(self) -> "Fused":
        from systolica.compiler.frontends import onnx

        return onnx.fuse(self._load())

    def _quantized(self) -> Graph:
        from systolica.compiler.frontends import onnx_float
        from systolica.compiler.onnx import loading

        model = self._load()
        read = partial(onnx_float.read, model, precision=self.precision)
        graph = self._quantize(loading.input_slots(model), read)
        graph.notes += self._branch_notes
        return graph

    def _imported(self, expose: bool) -> Graph:
        graph = self._fused.graph(expose=expose)
        graph.notes += self._branch_notes
        return graph

    def reference(self, inputs: Arrays, *, expose: bool = False) -> Tensors:
        from systolica.compiler.onnx import runtime

        if not self.exact:
            return self.original([inputs])[0]
        with files.reading(self.path):
            return runtime.run(self._fused.data, inputs, all_tensors=expose)

    def rounds_as_runtime(self, program: Program) -> bool:
        """ONNX Runtime has no integer kernels for 16 bits, so there is no rounding to equal."""
        from systolica.compiler.frontends.onnx.registry import WIDE_NOTE

        return self.exact and WIDE_NOTE not in program.notes

    def original(self, calls: list[Arrays]) -> list[Tensors]:
        """The outputs of the file as it is written, in ONNX Runtime with its optimiser off."""
        from systolica.compiler.onnx import runtime

        with files.reading(self.path):
            return runtime.run_as_written(self.path, calls)
