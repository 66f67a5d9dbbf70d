"""The report on a run, as text and as JSON."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from systolica.api.formats.model import Model
from systolica.api.result import Result
from systolica.api.samples import describe
from systolica.cli.report import (
    accuracy_facts,
    accuracy_records,
    counted,
    distance_in_words,
    host_and_notes,
    host_share,
    image_facts,
    input_facts,
    print_facts,
)
from systolica.isa.memory import MemorySystem
from systolica.isa.program import Accuracy, Layer, Preprocessing, Program, Slot
from systolica.names import short_name
from systolica.sim.backends import is_board

TOP_CLASSES = 5
SHOWN_VALUES = 64
"""A larger output is shown by its first and last values."""


@dataclasses.dataclass
class Run:
    """The report of a run."""

    backend: str
    program: Program
    result: Result
    labels: Sequence[str] | None = None
    memory: MemorySystem | None = None
    """That of a simulation which counts cycles."""
    random_input: bool = False
    images: Preprocessing = dataclasses.field(default_factory=Preprocessing)
    """How the inputs that were images were prepared."""
    equal_to: list[str] | None = None
    """What a check found the outputs equal to."""
    from_original: Sequence[Accuracy] = ()
    """How far a check found the outputs from those of the user's file, as it is written."""
    model: Model | None = None
    """The model with which a check compared."""
    quantised_inputs: Sequence[str] = ()
    """The inputs that came as floats, and that a check's references took as integers."""
    files: Sequence[str] | None = None
    """The name of each sample, if they came from a folder."""

    @property
    def samples(self) -> int:
        """How many inferences ran."""
        pairs = zip(self.program.outputs, self.result.outputs, strict=False)
        return next((len(a) for slot, a in pairs if a.ndim > len(slot.shape)), 1)

    @property
    def inexact(self) -> list[Layer]:
        """The layers whose results can be one step from the reference runtime's."""
        return [layer for layer in self.program.layers if layer.inexact]

    def top_classes(self) -> list[list[dict[str, Any]]]:
        """For each row of scores in the first output, its best classes."""
        if not self.labels:
            return []
        slot = self.program.outputs[0]
        values = self.result.outputs[0].reshape(-1, len(self.labels)).astype(float)
        return [
            [
                {"index": index, "label": self.labels[index], "score": float(scores[index])}
                for index in np.argsort(-scores, kind="stable")[:TOP_CLASSES].tolist()
            ]
            for scores in (values - slot.zero_point) * (slot.scale or 1)
        ]

    def print_json(self) -> None:
        """All but the outputs' values, as one object."""
        result = dataclasses.asdict(dataclasses.replace(self.result, outputs=[]))
        result["outputs"] = [_record(slot) for slot in self.program.outputs]
        from_original = accuracy_records(self.from_original)
        more = {
            "inputs": [_record(slot) for slot in self.program.inputs],
            "random_input": self.random_input,
            "inexact_layers": [layer.name for layer in self.inexact],
            "samples": self.samples,
            "top_classes": self.top_classes(),
            "equal_to": self.equal_to,
            "from_float": from_original if self.model and not self.model.exact else None,
            "from_original": from_original,
            "accuracy": accuracy_records(self.program.accuracy),
            "files": self.files,
            "notes": self.program.notes,
            "config": dataclasses.asdict(self.program.config),
            "memory": self.memory and dataclasses.asdict(self.memory),
        }
        print(json.dumps({"backend": self.backend, **result, **more}, indent=2))

    def print_text(self) -> None:
        """Layers, outputs and totals."""
        self.print_layers()
        for slot, values in zip(self.program.outputs, self.result.outputs, strict=False):
            _print_output(slot, values)
        rows = self.top_classes()
        for number, top in enumerate(rows):
            classes = [f"{each['label']} ({each['score']:.3g})" for each in top]
            if self.files and len(self.files) == len(rows):
                print(f"{self.files[number]}: {', '.join(classes)}")
            elif len(rows) > 1:
                print(f"Sample {number}: {', '.join(classes)}")
            else:
                print(*(f"{rank}. {text}" for rank, text in enumerate(classes, 1)), sep="\n")
        if rows:
            print()
        self.print_totals()

    def print_layers(self) -> None:
        """Each layer's work and cycles."""
        if not self.result.layers:
            return
        from tabulate import tabulate

        rows = [
            (
                short_name(layer.name),
                layer.operator,
                f"{layer.macs:,}",
                "" if layer.cycles is None else f"{layer.cycles:,}",
            )
            for layer in self.result.layers
        ]
        cycles = "Cycles, estimated" if self.result.estimated else "Cycles"
        headings = ("Layer", "Operator", "MACs", cycles)
        sides = ("left", "left", "right", "right")
        print(tabulate(rows, headings, colalign=sides, disable_numparse=True), end="\n\n")

    def print_totals(self) -> None:
        """The cost of the run, and how it was checked."""
        result = self.result
        config = self.program.config
        facts = [("Machine", f"{config.array_name} on {self.backend}")]
        if self.memory:
            facts.append(("Memory", self.memory.describe()))
        if not result.estimated:
            facts += input_facts(self.program)
        facts += image_facts(self.images)
        if self.random_input:
            facts.append(("Values", "seeded random input"))
        real = is_board(self.backend)
        if result.cycles is None:
            cycles = "none: the golden model gives values only"
        elif result.estimated:
            cycles = f"{result.cycles:,} for one inference, estimated by the timing model"
        else:
            source = "by the board's counter" if real else "in simulated RTL"
            cycles = f"{result.cycles:,} for one inference, {source}"
        facts.append(("Cycles", cycles + host_share(result.host_macs, result.macs)))
        if result.utilization:
            on_chip = result.macs - result.host_macs
            facts.append(("Utilisation", f"{result.utilization:.1%}, with {on_chip:,} MACs"))
        each = f" for {self.samples:,} samples" if self.samples > 1 else ""
        facts.append(("Ran in" if real else "Simulated in", f"{result.sim_seconds:.2f} s{each}"))
        facts += accuracy_facts(self.program)
        facts += host_and_notes(self.program.host_ops, self.program.notes)
        if self.inexact:
            names = ", ".join(f"{layer.name} ({layer.operator})" for layer in self.inexact)
            facts.append(("Inexact", f"can differ by one step from the reference runtime: {names}"))
        print_facts([*facts, *self._check_facts()])

    def _check_facts(self) -> list[tuple[str, str]]:
        """What a check compared, with whom, and how close that was."""
        facts = []
        noun = "random sample" if self.random_input else "sample"
        model = self.model
        if self.equal_to:
            full_names = {model.runtime: model.kernels} if model and model.kernels else {}
            whom = " and to ".join(full_names.get(name, name) for name in self.equal_to)
            outputs = counted(len(self.program.outputs), "output")
            text = f"equal to {whom}, bit for bit: {outputs} of {counted(self.samples, noun)}"
            if self.quantised_inputs:
                text += f", after quantising {', '.join(self.quantised_inputs)}"
            facts.append(("Check", text))
        title = "From the file" if model and model.exact else "From float"
        verdict = " (not judged)" if self.random_input else ""
        return facts + [
            (title, distance_in_words(each, noun) + verdict) for each in self.from_original
        ]


def _record(slot: Slot) -> dict[str, Any]:
    return {key: getattr(slot, key) for key in ("name", "dtype", "shape", "scale", "zero_point")}


def _print_output(slot: Slot, values: Any) -> None:
    meaning = f", scale {slot.scale:.6g}, zero point {slot.zero_point}" if slot.scale else ""
    print(f"Output {slot.name}: {describe(values)}{meaning}")
    if values.size > SHOWN_VALUES:  # numpy would show both ends of every axis, over many screens.
        values = values.reshape(len(values), -1) if values.ndim > 1 else values
    print(np.array2string(values, max_line_width=100, threshold=SHOWN_VALUES), end="\n\n")
