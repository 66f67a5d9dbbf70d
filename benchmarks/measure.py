"""Our own figures. Each comes from a run whose outputs were checked."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

import systolica
from systolica.api import samples
from systolica.api.check import check
from systolica.api.formats.model import Model
from systolica.api.models import open_model
from systolica.api.samples import Arrays
from systolica.compiler.ir.graph import Convolution, Graph
from systolica.compiler.pipeline import generate
from systolica.isa.config import ceil_div
from systolica.isa.program import HostStep

SHARED = Path(__file__).resolve().parents[2] / "shared"
SHARED_MODELS = SHARED / "models"
BYTE_COUNTERS = ("host_read_bytes", "host_write_bytes", "weight_read_bytes")
RSS_BYTES = 1 if sys.platform == "darwin" else 1024
"""The unit of ``ru_maxrss``."""


@dataclass(frozen=True)
class Measurement:
    """A model's inference on a device."""

    graph: Graph
    program: systolica.Program
    inputs: Arrays
    result: systolica.Result
    _cycles: dict[str, int | None] = field(default_factory=dict)

    @property
    def limit(self) -> int:
        """The cycles that no machine with this array and this weight port can beat."""
        layers = [op for op in self.graph.operations if isinstance(op, Convolution)]
        weight_bytes = sum(layer.weights.size for layer in layers)
        return limit(self.program.config, self.program.macs, weight_bytes)

    @property
    def all_on_chip(self) -> bool:
        """Whether the host did no more than quantise float inputs and dequantise outputs."""
        on_host = {step.runtime for step in self.program.steps if isinstance(step, HostStep)}
        return not self.result.host_ops or on_host <= {"quantize", "dequantize"}

    @property
    def bytes_moved(self) -> int:
        """Over both ports, in both directions, with the code."""
        return sum(self.result.counters[name] for name in BYTE_COUNTERS)

    def cycles_on(self, memory: str) -> int | None:
        """The RTL's cycles for the same program and input, behind another memory."""
        if memory not in self._cycles:
            self._cycles[memory] = self._simulate(memory)
        return self._cycles[memory]

    def timing_error(self, memory: str) -> float:
        """By what share the timing model's cycles exceed the RTL's."""
        device = systolica.Device(self.program.config, "timing", memory=memory)
        estimate = device.run(self.program).cycles
        cycles = self.result.cycles if memory == "ideal" else self.cycles_on(memory)
        return estimate / cycles - 1 if estimate and cycles else 0

    def _simulate(self, memory: str) -> int | None:
        with systolica.Device(self.program.config, "verilator", memory=memory) as device:
            result = device.run(self.program, *self.inputs)
        if not all(map(np.array_equal, result.outputs, self.result.outputs)):
            raise systolica.MachineError(f"the outputs change on the memory {memory!r}")
        return result.cycles


def cpu_seconds() -> float:
    """Of this process, and of those that it started and that have ended."""
    used = os.times()
    return used.user + used.system + used.children_user + used.children_system


def models_in(folder: Path) -> list[Path]:
    """The models in a folder, by name."""
    return sorted(path for path in folder.glob("*") if path.suffix.lower() in (".tflite", ".onnx"))


def limit(config: systolica.Config, macs: int, weight_bytes: int) -> int:
    """Cycles that the array needs for its multiplies, or the weight port for its bytes."""
    return max(ceil_div(macs, config.peak_macs), ceil_div(weight_bytes, config.weight_bus_bytes))


def matmul(
    device: systolica.Device, m: int, k: int, n: int, types: Sequence[str] = ("int8", "int8")
) -> systolica.Result:
    """A product of random matrices, checked against numpy's."""
    rng = np.random.default_rng(0)
    a = rng.integers(0, 2**16, (m, k)).astype(types[0])
    b = rng.integers(0, 2**16, (k, n)).astype(types[1])
    result = device.matmul(a, b)
    if not np.array_equal(result.outputs[0], a.astype(float) @ b):
        raise systolica.MachineError("the product differs from numpy's")
    return result


def _real_inputs(path: Path) -> Path:
    return path.with_suffix(".input.npy")


def compiled(path: Path, config: systolica.Config) -> tuple[Model, Graph, systolica.Program]:
    """A float model's cycles depend on its calibration, so it needs real inputs beside it."""
    source = open_model(path)
    if not source.exact:
        if not _real_inputs(path).exists():
            raise systolica.Error(f"it is float, and has no {_real_inputs(path).name} beside it")
        source = open_model(path, calibration=_real_inputs(path))
        source.config = config
    graph = source.graph()
    return source, graph, generate(graph, config)


_measured: WeakKeyDictionary[systolica.Device, dict[Path, Measurement]] = WeakKeyDictionary()
"""Several tables show the same runs."""


def model(device: systolica.Device, path: Path) -> Measurement:
    """One inference, checked against the golden model and the reference runtime."""
    runs = _measured.setdefault(device, {})
    if path not in runs:
        runs[path] = _checked_run(device, path)
    return runs[path]


def _checked_run(device: systolica.Device, path: Path) -> Measurement:
    source, graph, program = compiled(path, device.config)
    real = _real_inputs(path)
    inputs = [np.load(real)[0]] if real.exists() else samples.random(program.inputs)
    result = device.run(program, *inputs)
    check(source, device, program, inputs, result)
    return Measurement(graph, program, inputs, result)
