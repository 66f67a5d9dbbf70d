"""What every format of model gives: its graph, and its results in the reference runtime."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from numpy.typing import ArrayLike, NDArray

from systolica import output, progress
from systolica.api import files, host_share, judge, samples
from systolica.api.calibration import Calibration
from systolica.api.formats.external_data import external_data
from systolica.api.samples import Arrays
from systolica.api.shapes import DeclaredInput as DeclaredInput
from systolica.api.tuning import generate_for
from systolica.compiler.ir.graph import Graph
from systolica.errors import Error
from systolica.isa.config import Config
from systolica.isa.memory import MemorySpec, MemorySystem
from systolica.isa.program import Preprocessing, Program

Tensors = dict[str, NDArray[Any]]
SHAPES_ONLY = "this float model stands for its int8 form: its shapes count, and its values are void"


class Model(ABC):
    """A model in one of the formats."""

    path: Path
    runtime: str
    """The name of the runtime whose results the program reproduces."""
    exact = True
    """Whether it does so bit for bit. A float model's program need only be close to it."""
    kernels: str | None = None
    """What the runtime runs for :meth:`references`, if that is not the file as it is written."""
    calibration: Calibration | None = None
    """The samples with which to quantise it. ``open_model`` sets them before any graph is made."""
    images = Preprocessing()
    """How images become its inputs. Its programs keep that."""
    choices: Mapping[str, Any] = MappingProxyType({})
    """The keywords with which ``open_model`` finds the same model in a copy of the file."""
    precision: Mapping[str, int] = MappingProxyType({})
    """The layers that the user has pinned to 8 or 16 bits, by patterns for names or operators."""
    weight_bits = 8
    """What the user asks for the weights of a float model: 8 or 4."""
    layer_errors: Mapping[str, float] = MappingProxyType({})
    """Of a float model, once it is quantised: each layer's estimated share of the outputs' error,
    as a relative rms, with the worst first."""
    config: Config | None = None
    """The one that it is being compiled for. Without it, 4-bit weights are made to suit any."""
    earlier_stages: Mapping[str, str] = MappingProxyType({})
    """The model as text, in the forms that it had before it became the integer graph."""

    @property
    def wide_operands(self) -> bool:
        """Whether the quantiser may give the array 16-bit operands."""
        return self.config is None or self.config.wide_operands

    def declared_inputs(self) -> list[DeclaredInput]:
        """The inputs as the file declares them, in the order in which a run takes them."""
        return []

    def input_aliases(self) -> dict[str, str]:
        """The name of each input, by any other name that it also answers to."""
        return {}

    def fix_sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Give the inputs with open sizes these ``shapes``. Call it before :meth:`graph`."""
        raise Error(f"{self.path}: its sizes are fixed")

    @abstractmethod
    def graph(self, *, expose: bool = False) -> Graph:
        """Its operations. With ``expose``, every layer's result is an output."""

    @abstractmethod
    def reference(self, inputs: Arrays, *, expose: bool = False) -> Tensors:
        """The runtime's outputs by name. With ``expose``, every layer's result too."""

    def references(self, calls: list[Arrays], *, expose: bool = False) -> list[Tensors]:
        """:meth:`reference` for each call in turn, with any state carried from one to the next."""
        return [self.reference(inputs, expose=expose) for inputs in calls]

    def rounds_as_runtime(self, program: Program) -> bool:
        """Whether ``program`` is to equal :meth:`references`, and not only be close to them."""
        return self.exact

    def original(self, calls: list[Arrays]) -> list[Tensors]:
        """The outputs of the user's file as it was written, for each call in turn.

        :meth:`references` may run a quantised or fused copy, which the program equals bit for
        bit. This says what the model means, and the program need only be close to it.
        """
        return self.references(calls)

    def original_of(
        self, program: Program, inputs: Sequence[ArrayLike], state: str
    ) -> list[Tensors]:
        """:meth:`original` for the arguments of a run of ``program``.

        Each input goes to the file as the user gave it, if the file takes its type.
        """
        calls, _ = samples.split(
            samples.as_declared(program.inputs, self.declared_inputs()), inputs
        )
        if state == "reset" and program.states:
            return [self.original([call])[0] for call in calls]
        return self.original(calls)

    def checked_graph(self, *, allow_host: bool = False) -> Graph:
        """:meth:`graph`, refused if it leaves most of its work to the host unasked."""
        with progress.stage("Importing the model"):
            graph = self.graph()
        if not allow_host:
            with files.reading(self.path):
                host_share.require_mostly_on_chip(graph)
        return graph

    def compile(
        self,
        config: Config,
        *,
        memory: MemorySpec = "ideal",
        allow_host: bool = False,
        dump_ir: str | Path | None = None,
        tolerance: float | None = None,
    ) -> Program:
        """Its program for ``config``. See ``systolica.compile`` for the keywords."""
        tolerance = judge.checked_tolerance(tolerance, self.weight_bits)
        behind = MemorySystem.parse(memory, config)
        self.config = config
        graph = self.checked_graph(allow_host=allow_host)
        if (self.precision or self.weight_bits != 8) and self.exact:
            raise Error(f"{self.path}: it comes quantised, so its layers' precision is fixed")
        dump = None if dump_ir is None else IrFolder(files.as_path(dump_ir), self.path)
        if dump:
            for stage, text in self.earlier_stages.items():
                dump(stage, text)
        with progress.stage("Compiling"), files.reading(self.path):
            program = generate_for(behind, graph, config, dump)
        aliases = {name: alias for alias, name in self.input_aliases().items()}
        inputs = tuple(replace(slot, alias=aliases.get(slot.name)) for slot in program.inputs)
        program = replace(program, inputs=inputs, images=self.images)
        if SHAPES_ONLY in program.notes:
            return replace(program, shapes_only=True)
        if self.calibration is None:
            return program
        accuracy = judge.on_calibration(self, program)
        with files.reading(self.path):
            judge.require_close(accuracy, tolerance, self.layer_errors, self.weight_bits)
        return replace(program, accuracy=accuracy)


class IrFolder:
    """Writes the model after each stage of the compiler, to files that sort in that order."""

    def __init__(self, folder: Path, model: Path, digits: int = 2) -> None:
        self._folder = folder
        self._digits = digits
        self._inputs = [model, *external_data(model)]
        self._count = 0

    def __call__(self, stage: str, text: str) -> None:
        path = self._folder / f"{self._count:0{self._digits}}-{stage}.ir"
        output.require_distinct([path], self._inputs)
        output.write(path, text)
        self._count += 1
