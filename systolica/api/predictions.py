"""A classifier's predictions, as tasks that other processes and other machines can carry out."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from systolica.api import files, models, samples
from systolica.api.datasets import Dataset
from systolica.api.device import Device
from systolica.api.formats.external_data import external_data
from systolica.api.formats.model import Model
from systolica.api.labels import Classes
from systolica.api.result import NO_VALUES
from systolica.api.runner import cores
from systolica.api.samples import Arrays
from systolica.errors import Error
from systolica.isa.config import MIB, ceil_div
from systolica.isa.program import Preprocessing, Program, Slot

MOST_CALLS_A_TASK = 100
MOST_BYTES_A_TASK = 12 * MIB
"""Each task loads the source model anew, so tasks are large: 20 photos of 224×224 in float."""
TASKS_A_CORE = 4
"""With few samples, tasks shrink so that there are still this many."""


def batch_and_classes(program: Program) -> tuple[int, int]:
    """How many samples one inference classifies, and into how many classes."""
    if program.shapes_only:
        raise Error(NO_VALUES)
    if not program.inputs or not program.outputs:
        raise Error("a classifier needs an input and an output")
    scores = program.outputs[0]
    firsts = {slot.shape[0] if len(slot.shape) > 1 else 1 for slot in [*program.inputs, scores]}
    batch = firsts.pop() if len(firsts) == 1 else 1
    sizes = [size for size in _one_sample(scores, batch).shape if size > 1]
    if len(sizes) != 1:
        raise Error(
            f"accuracy needs a score for each class in the first output, and {scores.name!r} is "
            f"{samples.describe(scores)}"
        )
    return batch, sizes[0]


def _one_sample(slot: Slot, batch: int) -> Slot:
    return replace(slot, shape=(1, *slot.shape[1:])) if batch > 1 else slot


@dataclass
class Tasks:
    """The data in pieces, each read when it is taken. A piece has a stack for each input."""

    dataset: Dataset
    program: Program
    batch: int
    images: Preprocessing
    allow_clipping: bool

    def _firsts(self) -> range:
        """The first sample of each piece."""
        total = len(self.dataset.labels)
        call_bytes = sum(slot.size for slot in self.program.inputs)
        fair_share = ceil_div(total, self.batch * TASKS_A_CORE * cores())
        calls = min(fair_share, ceil_div(MOST_BYTES_A_TASK, call_bytes), MOST_CALLS_A_TASK)
        return range(0, total, calls * self.batch)

    def __len__(self) -> int:
        return len(self._firsts())

    def __iter__(self) -> Iterator[Arrays]:
        slots = self.program.inputs
        rows = [_one_sample(slot, self.batch) for slot in slots]
        firsts = self._firsts()
        for first in firsts:
            stacks = self.dataset.take(slice(first, first + firsts.step), rows, self.images)
            with files.reading(self.dataset.name):
                samples.split(rows, stacks)  # It refuses wrong types, and NaN.
                if not self.allow_clipping:
                    samples.refuse_clipping(rows, stacks)
            calls = math.ceil(len(stacks[0]) / self.batch)
            pairs = zip(stacks, slots, strict=True)
            yield [np.resize(stack, (calls, *slot.shape)) for stack, slot in pairs]


@dataclass(frozen=True)
class Source:
    """The user's model, for a worker that may not see the user's files."""

    name: str
    contents: dict[str, bytes]
    """The model's file, and any that hold its weights."""
    options: dict[str, Any]

    @classmethod
    def of(cls, model: Model, program: Program) -> "Source":
        contents = {}
        for path in [model.path, *external_data(model.path)]:
            with files.reading(path):
                contents[str(path.relative_to(model.path.parent))] = path.read_bytes()
        shape = {slot.name: slot.shape for slot in program.inputs}
        return cls(model.path.name, contents, {**model.choices, "shape": shape})

    def first_outputs(self, program: Program, stacks: Arrays) -> NDArray[Any]:
        """The first output for each call, from the file as it is written."""
        with tempfile.TemporaryDirectory(prefix="systolica-") as folder:
            for name, content in self.contents.items():
                path = Path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            model = models.open_model(Path(folder, self.name), **self.options)
            results = model.original_of(program, stacks, "reset")
        return np.stack([outputs[program.outputs[0].name] for outputs in results])


@dataclass(frozen=True, repr=False)
class Job:
    """What all tasks share."""

    program: Program
    backend: str
    source: Source | None


def predict(job: Job, stacks: Arrays) -> Classes:
    """A row for each sample: the program's class, and then the source's if there is one."""
    program = job.program
    with Device(program.config, job.backend) as device:
        scores = [device.run(program, *stacks, state="reset", allow_clipping=True).outputs[0]]
    if job.source:
        scores.append(job.source.first_outputs(program, stacks))
    _, count = batch_and_classes(program)
    return np.stack([each.reshape(-1, count).argmax(axis=1) for each in scores], axis=1)
