"""One run of the file in LiteRT, which settles every shape and every constant.

A converter leaves some work on constants in the file: ``DEQUANTIZE`` widens float16 weights, and a
reshape's sizes come from ``SHAPE``. The results of all such operators become constants.
"""

from collections.abc import Callable, Sequence

import numpy as np

from systolica.compiler.frontends.tflite import runtime
from systolica.compiler.frontends.tflite.importer import SHAPE_READERS, refuse_unfit
from systolica.compiler.frontends.tflite.macs import count_macs
from systolica.compiler.frontends.tflite.model import Model, Value
from systolica.compiler.frontends.tflite.model import Node as Step
from systolica.compiler.frontends.tflite.refusals import require
from systolica.compiler.real.graph import Array
from systolica.errors import Error

SHAPED_BY_DATA = ("WHERE", "UNIQUE")


class Trace:
    """The model's tensors as LiteRT computes them from ``specimen``."""

    def __init__(self, model: Model, specimen: Sequence[Array]) -> None:
        refuse_unfit(model)
        self.model = model
        self.values: dict[Value, Array] = dict(zip(model.inputs, specimen, strict=True))
        """The inputs, the variables, and all that is computed."""
        model.fix_sizes({name: self.values[x].shape for name, x in model.named_inputs.items()})
        for value in model.inputs:  # An input may come with contents, which are only its default.
            value.constant = False
            value.data = None
        (tensors,) = runtime.run_in_order(
            model.data, [specimen], all_tensors=True, signature=model.signature, optimized=True
        )
        for name, value in model.results(all_tensors=True).items():
            self.values[value] = tensors[name]
            value.resize(tensors[name].shape)

        self.producers: dict[Value, Step] = {}
        """Of the tensors that depend on the values of the inputs."""
        self.after_products: set[Value] = set()
        """The tensors that depend on a convolution or a matrix product."""
        self.after_floats = {value for value in model.inputs if is_real(value)}
        """The tensors that depend on a float input."""
        for step in model.nodes:
            self._add(step)

    def _add(self, step: Step) -> None:
        for value in step.inputs:
            if value.variable:  # The specimen is the first call.
                self.values[value] = np.zeros(value.shape, value.dtype)
            given = value.constant or value.variable or value in self.model.inputs
            is_there = given or value in self.producers
            require(is_there, f"{step.title}: nothing computes its input '{value.name}' before it")
        for value in step.outputs:
            is_new = not (value.constant or value in self.producers or value in self.model.inputs)
            require(is_new, f"{step.title}: its output '{value.name}' already has a value")
        if step.operator in SHAPE_READERS or all(value.constant for value in step.inputs):
            for value in step.outputs:
                value.constant = True
                value.data = self.values[value]
            return
        if step.operator in SHAPED_BY_DATA:
            raise Error(
                f"the shape of the result of {step.title} depends on the data, and the machine "
                "needs fixed shapes. Export the model without that part"
            )
        self.producers.update(dict.fromkeys(step.outputs, step))
        if count_macs(step) or not self.after_products.isdisjoint(step.inputs):
            self.after_products.update(step.outputs)
        if not self.after_floats.isdisjoint(step.inputs):
            self.after_floats.update(step.outputs)

    def steps_for(self, results: Sequence[Value], is_given: Callable[[Value], bool]) -> list[Step]:
        """The operators that compute ``results`` from constants and given tensors, in order."""
        found: set[Step] = set()
        wanted = list(results)
        while wanted:
            value = wanted.pop()
            step = self.producers.get(value)
            if step and step not in found and not value.constant and not is_given(value):
                found.add(step)
                wanted += step.inputs
        return [step for step in self.model.nodes if step in found]


def is_real(value: Value) -> bool:
    """Whether a tensor holds floats."""
    return value.type.startswith("float")
