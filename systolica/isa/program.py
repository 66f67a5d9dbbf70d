"""A program: everything that a back end needs to run a model on one config."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from systolica import collector
from systolica.errors import Error
from systolica.isa import encoding
from systolica.isa.config import Config
from systolica.isa.instructions import Instruction
from systolica.isa.language import Language

Memory = NDArray[np.uint8]
WHITE = 255
"""The brightest pixel."""
LARGEST_IMAGE_SIZE = 8192
FOR_LANGUAGE = (
    "a language model's code is linked anew for each token, so only `generate`, `eval`, `profile` "
    "and `compile` take one, or in Python LanguageModel"
)


def require_windows(config: Config, host_bytes: int, weight_bytes: int) -> None:
    """Raise an error unless the machine can address so much of each memory."""
    for name, size in ("host", host_bytes), ("weight", weight_bytes):
        if size.bit_length() > config.address_bits:
            raise Error(
                f"the program needs {size:,} bytes of {name} memory, which is too many for a "
                f"config with address_bits = {config.address_bits}"
            )


def hardware_differences(one: Config, other: Config) -> str:
    """How the hardware of two configs differs, such as ``rows = 4, not 8``. Empty if equal."""
    ours = asdict(one.hardware)
    theirs = asdict(other.hardware)
    differing = [name for name in ours if ours[name] != theirs[name]]
    return "; ".join(f"{name} = {ours[name]}, not {theirs[name]}" for name in differing)


@dataclass(frozen=True)
class Slot:
    """A dense tensor in host memory."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    address: int
    scale: float | None = None
    """With ``zero_point``, what the values mean, if they are quantised."""
    zero_point: int = 0
    low: float | None = None
    high: float | None = None
    """Of a float input that the program quantises: values outside this range are clipped."""
    alias: str | None = None
    """Another name for an input: that of its tensor, where ``name`` is a signature's."""

    @property
    def size(self) -> int:
        """Bytes in the tensor."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def view(self, memory: Memory) -> NDArray[np.generic]:
        """The tensor's place in ``memory``, to read or to write."""
        place = memory[self.address : self.address + self.size]
        return place.view(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Layer:
    """An operator of the source model. A debug tag with its index marks the end of its work."""

    name: str
    operator: str
    """By the format's own name."""
    macs: int = 0
    """Its multiply-accumulates, on chip or on the host."""
    inexact: bool = False
    """Whether its results can be one step from the reference runtime's."""
    folded_macs: int = 0
    """Those of the source model that nothing does: the compiler has folded their channels away, or
    left out their tiles of zeros. ``macs`` leaves them out."""
    weights: int = 0
    weight_bytes: int = 0
    """Its constant weights on chip, and the bytes in which the program stores them."""


@dataclass(frozen=True)
class DeviceStep:
    """Code in host memory that the machine runs from start to halt."""

    start: int
    size: int


@dataclass(frozen=True)
class HostStep:
    """Operators that the host runs between two runs of the machine."""

    runtime: str
    """``litert`` or ``onnxruntime``, to run ``model``; or ``quantize`` or ``dequantize``; or
    ``softmax``, whose inputs are the rows, and ``activate``'s terms, numerators and shift; or
    ``to_fixed``, ``to_float`` or ``mask``, of ``compiler/lower/fixed/conversions.py``."""
    model: bytes
    layers: tuple[int, ...]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]


@dataclass(frozen=True)
class Preprocessing:
    """How an image, with pixels from 0 to 255, becomes an input.

    With neither ``mean`` nor ``deviation``, the pixels span the range of the input.

    Args:
        size: Scale the shorter side to this many pixels, and crop the centre. None stretches
            the whole image to fit.
        mean: With ``deviation``, the input is ``(pixel - mean) / deviation``. Each is one
            number, or one for each channel.
        deviation: See ``mean``.

    Raises:
        Error: A setting is out of range.

    Example:
        ``Preprocessing(mean=[127.5], deviation=[127.5])`` gives inputs from -1 to 1.
    """

    size: int | None = None
    mean: Sequence[float] | None = None
    deviation: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.size is not None and not 1 <= self.size <= LARGEST_IMAGE_SIZE:
            raise Error(f"size must be from 1 to {LARGEST_IMAGE_SIZE}, got {self.size}")
        for name in ("mean", "deviation"):
            numbers = getattr(self, name)
            if numbers is None:
                continue
            if not (np.size(numbers) and np.isfinite(numbers).all()):
                raise Error(f"mean and deviation must be finite numbers, got {numbers}")
            # As tuples of floats, equal settings compare equal however they were given.
            object.__setattr__(self, name, tuple(map(float, np.ravel(numbers))))
        if self.deviation is not None and min(self.deviation) < 1:
            raise Error(
                f"mean and deviation count pixel values from 0 to {WHITE}, so a deviation of "
                f"{min(self.deviation)} is too small: multiply figures for 0 to 1 by {WHITE}"
            )


@dataclass(frozen=True)
class Accuracy:
    """How close an output is to that of the user's model. docs/accuracy.md gives the method."""

    name: str
    samples: int
    """The number of inferences that were compared."""
    cosine: float
    error: float
    """The rms of the difference, over that of the model's output."""
    worst: float
    """The largest error that was found in any respect. This is what a tolerance bounds."""
    where: str
    """That respect, such as "in indices 4 to 83 of axis 1"."""
    same_top: float | None = None
    """For a vector of scores: the share of the samples whose top class is the model's."""


@dataclass(frozen=True)
class Program:
    """Code, constants and weights, and where the inputs and outputs lie.

    ``systolica.compile`` and ``systolica.load`` make one, and ``Device.run`` runs it. ``inputs``
    and ``outputs`` give each tensor's name, type, shape and quantisation, in the order of a run.
    """

    config: Config
    image: bytes
    """The start of host memory: constants and code. The rest starts as zeros."""
    memory_size: int
    weights: bytes
    steps: tuple[DeviceStep | HostStep, ...]
    inputs: tuple[Slot, ...] = ()
    outputs: tuple[Slot, ...] = ()
    layers: tuple[Layer, ...] = ()
    notes: tuple[str, ...] = ()
    """What the compiler has to tell, such as a layer that cannot be exact."""
    states: tuple[Slot, ...] = ()
    """What a run reads and overwrites for the next. After a reset, each holds its zero point."""
    images: Preprocessing = Preprocessing()
    """How an image becomes an input, as chosen when the program was compiled."""
    accuracy: tuple[Accuracy, ...] = ()
    """Of each output on the calibration samples, if the compiler quantised the model."""
    shapes_only: bool = False
    """Whether its scales are made up. Then its cycles count, and a run gives no values."""
    language: Language | None = None
    """Of a language model. Its steps are then routines, which ``LanguageModel`` calls."""

    def __post_init__(self) -> None:
        require_windows(self.config, self.memory_size, len(self.weights))

    @property
    def macs(self) -> int:
        """The model's own multiply-accumulates for one inference."""
        return sum(layer.macs for layer in self.layers)

    @property
    def host_layers(self) -> list[Layer]:
        """The layers that run on the host, in order."""
        on_host = [step for step in self.steps if isinstance(step, HostStep)]
        indices = dict.fromkeys(index for step in on_host for index in step.layers)
        return [self.layers[index] for index in indices]

    @property
    def host_ops(self) -> list[str]:
        """The operators that run on the host, in order."""
        on_host = [step for step in self.steps if isinstance(step, HostStep)]
        return [self.layers[index].operator for step in on_host for index in step.layers]

    @property
    def host_macs(self) -> int:
        """Those of :attr:`macs` that are left to the host."""
        return sum(layer.macs for layer in self.host_layers)

    def memory(self) -> Memory:
        """A fresh host memory, before any input is written."""
        memory = np.zeros(self.memory_size, np.uint8)
        memory[: len(self.image)] = np.frombuffer(self.image, np.uint8)
        for slot in self.states:
            slot.view(memory)[...] = slot.zero_point
        return memory

    def code(self, step: DeviceStep) -> bytes:
        """The machine code of ``step``."""
        return self.image[step.start : step.start + step.size]

    @collector.paused()
    def instructions(self, step: DeviceStep) -> list[Instruction]:
        """The code of ``step``, decoded."""
        return list(encoding.decode(self.code(step), self.config))


def require_one_run(program: Program) -> None:
    """Refuse the program of a language model, whose steps are not meant to run in order."""
    if program.language:
        raise Error(FOR_LANGUAGE)
