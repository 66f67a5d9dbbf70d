"""What all models that compute in float share, in whichever format: they are quantised first."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from systolica import blas, progress
from systolica.api import files, samples
from systolica.api.formats.model import SHAPES_ONLY, Model
from systolica.api.samples import Arrays
from systolica.compiler.ir.graph import Graph
from systolica.compiler.real.graph import RealGraph
from systolica.errors import Error
from systolica.isa.program import Slot

UNUSED_SAMPLES = "the model is already quantised, so the calibration samples only judge it"


class QuantizableModel(Model):
    """A model in a format whose files may come quantised, or in float."""

    def __init__(self, path: Path, shapes_only: bool) -> None:
        self.path = path
        self._shapes_only = shapes_only
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._graphs: dict[tuple[bool, int], Graph] = {}
        """Of a float model, by what a config means to the quantiser, which is slow to repeat."""

    def fix_sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes.update(shapes)
        self._graphs.clear()

    def graph(self, *, expose: bool = False) -> Graph:
        with files.reading(self.path):
            if self.exact:
                graph = self._imported(expose)
                if self.calibration:
                    graph.notes.insert(0, UNUSED_SAMPLES)
                return graph
            machine = self.wide_operands, self._largest_block_scale()
            if machine not in self._graphs:
                self._graphs[machine] = self._quantized()
        return self._graphs[machine]

    def _largest_block_scale(self) -> int:
        """Of 4-bit weights. Without a config, it suits any."""
        from systolica.compiler.lower.fixed import rounding

        if self.config and self.weight_bits == 4:
            return rounding.largest_block_scale_for(self.config)
        return rounding.BYTE_BLOCK_SCALE

    @abstractmethod
    def _imported(self, expose: bool) -> Graph:
        """The graph of a file that comes quantised."""

    @abstractmethod
    def _quantized(self) -> Graph:
        """The graph of a file in float, from :meth:`_quantize`."""

    @blas.one_thread()
    def _quantize(self, inputs: Sequence[Slot], read: Callable[[Arrays], RealGraph]) -> Graph:
        """The integer graph of a float model. It also sets ``layer_errors``.

        ``read`` is the format's front end, and takes one call of the model as a specimen. With
        ``shapes_only`` and no calibration, a made-up sample stands in, and nothing is widened.
        """
        from systolica.compiler.quantize import quantize

        made_up = self.calibration is None
        if made_up and not self._shapes_only:
            raise Error(
                "this is a float model, and the machine computes in integers. Pass --calibration "
                "(in Python, calibration=) with typical inputs to quantise it: a .npy that stacks "
                "a hundred or so samples, or a folder of images"
            )
        calls = self.calibration.calls if self.calibration else [samples.random(inputs)]
        with progress.stage("Reading the model"):
            real = read(calls[0])
        self.earlier_stages = {"real": str(real)}
        result = quantize(
            real,
            calls,
            self.precision,
            weight_bits=self.weight_bits,
            largest_block_scale=self._largest_block_scale(),
            wide_operands=self.wide_operands,
            made_up=made_up,
        )
        self.layer_errors = result.errors
        result.graph.notes.insert(0, SHAPES_ONLY if made_up else result.note)
        return result.graph
