"""A machine to run programs and single layers on."""

import dataclasses
import time
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from systolica import forks
from systolica.api import operators, samples
from systolica.api.einsum import einsum
from systolica.api.operators import Padding, Pair
from systolica.api.result import Result
from systolica.api.runner import Runner
from systolica.compiler.pipeline import generate
from systolica.errors import Error
from systolica.isa.config import Config
from systolica.isa.instructions import Function
from systolica.isa.memory import MemorySpec, MemorySystem
from systolica.isa.program import DeviceStep, Memory, Program, hardware_differences, require_one_run
from systolica.progress import Progress, stage
from systolica.sim.backend import Measurements
from systolica.sim.backends import canonical, config_for
from systolica.sim.timing import estimate_program

STATE_MODES = ("carry", "reset")


class Device:
    """A machine of one config, on one back end.

    A simulator is built, or taken from the cache, on the first run. Close the device, or use it in
    a ``with`` block, to stop the simulator.

    Args:
        config: A ``Config``, a preset's name, ``"ROWSxCOLS"`` or a TOML file. The default is a
            board's own, and else ``default``.
        backend: ``verilator``, ``amaranth`` or ``icarus`` to simulate the RTL; ``golden`` for
            values without cycles; ``timing`` for estimated cycles without values; or a board's
            serial port.
        memory: What lies behind the two ports in a simulation: ``ideal``, ``shared``, ``ddr``,
            ``sdram``, a ULX3S board's name, a TOML file or a ``MemorySystem``. It changes only
            the cycles.
        vcd: A file for the waveform of all runs. It is complete once the device is closed.

    Raises:
        Error: The config, the back end or the memory is unknown, or a board does not answer.

    Example:
        ``systolica.Device("small").matmul([[2, 3]], [[4], [5]]).outputs[0]`` is ``[[23]]``.
    """

    def __init__(
        self,
        config: Config | str | Path | None = None,
        backend: str = "verilator",
        *,
        memory: MemorySpec = "ideal",
        vcd: str | Path | None = None,
    ) -> None:
        self.backend = canonical(str(backend))
        if config is None:
            config = config_for(self.backend, None) or "default"
        self.config = Config.parse(config)
        self.memory = MemorySystem.parse(memory, self.config)
        self._runner = Runner(self.backend, self.config, self.memory, vcd)
        self._lock = forks.Lock()

    def run(
        self,
        program: Program,
        *inputs: ArrayLike,
        progress: Progress | None = None,
        state: str = "carry",
        allow_clipping: bool = False,
    ) -> Result:
        """Run a program on one sample, or on a stack of them.

        Args:
            program: From ``compile`` or ``load``, for this device's config.
            inputs: An array for each of ``program.inputs``, with or without its batch axis. One
                more leading axis stacks samples, and the outputs are then stacked too. Floats for
                a quantised input are quantised. The ``timing`` back end needs none.
            progress: Is told the share that is done, possibly from several threads.
            state: For a recurrent model. With ``carry`` the samples are one stream, and the state
                stays for the next run of the same ``program``, until :meth:`reset`. With
                ``reset`` each sample starts afresh, and the kept state is left alone.
            allow_clipping: Accept floats that lie mostly outside the range of their input.

        Returns:
            The outputs, and the cost of one inference.

        Raises:
            Error: An input does not fit the program, or the program does not fit the device.
            MachineError: The program went wrong while it ran.

        Example:
            ``scores = device.run(program, image).outputs[0]``
        """
        if not isinstance(program, Program):
            raise Error(f"run takes a program from systolica.compile, got {type(program).__name__}")
        require_config(program, self.config)
        require_one_run(program)
        if state not in STATE_MODES:
            raise Error(f"state must be 'carry' or 'reset', got {state!r}")
        if self.backend == "timing":
            return self._estimate(program, inputs)
        batch, stacked = samples.split(program.inputs, inputs)
        if not allow_clipping:
            samples.refuse_clipping(program.inputs, inputs)
        if state == "reset":
            program = without_state(program)
        with self._lock, stage("Running") as report:
            inferences, seconds = self._runner.run(program, batch, progress or report)
        outputs, measured = inferences[0]
        if stacked:
            each_sample = [outputs for outputs, _ in inferences]
            outputs = [np.stack(parts) for parts in zip(*each_sample, strict=True)]
        return Result.of(program, outputs, measured, seconds, timed=self.backend != "golden")

    def run_step(self, program: Program, step: DeviceStep, memory: Memory) -> Measurements:
        """Run some code of ``program`` on a host ``memory`` that the caller keeps between runs."""
        with self._lock:
            return self._runner.run_step(program, step, memory)

    def _estimate(self, program: Program, inputs: tuple[ArrayLike, ...]) -> Result:
        if inputs:
            samples.split(program.inputs, inputs)
        start = time.perf_counter()
        with stage("Estimating"):
            measured = estimate_program(program, self.config, memory=self.memory)
        result = Result.of(program, [], measured, time.perf_counter() - start)
        return dataclasses.replace(result, estimated=True)

    def matmul(self, a: ArrayLike, b: ArrayLike) -> Result:
        """Multiply two matrices exactly.

        Each int16 operand halves the speed, here as in :meth:`einsum` and the convolutions.

        Args:
            a: int8, uint8 or int16 ``[M, K]``, of any size.
            b: Likewise ``[K, N]``. It becomes the weights.

        Returns:
            ``a @ b`` in ``outputs[0]``: int32, or int64 if a sum of ``K`` products could pass
            32 bits.

        Raises:
            Error: An operand has another type, or the shapes do not fit.

        Example:
            ``device.matmul([[2, 3]], [[4], [5]]).outputs[0]`` is ``[[23]]``.
        """
        left, right = operators.matrices(a, b)
        if len(right) > operators.SAFE_TERMS:  # einsum cuts long sums into parts.
            return self.einsum("mk,kn->mn", left, right)
        return self._call(operators.matmul(left, right))

    def einsum(self, equation: str, a: ArrayLike, b: ArrayLike) -> Result:
        """``numpy.einsum`` of two int8, uint8 or int16 arrays, all on chip.

        Args:
            equation: Any of two operands: batched, transposed, outer, element-wise or reducing,
                with repeated indices, ``...`` and broadcasting, and with or without ``->``.
            a: The first operand.
            b: The second.

        Returns:
            The exact result in ``outputs[0]``: int32, or int64 if a sum could pass 32 bits.

        Raises:
            Error: The equation is malformed, or does not fit the operands.

        Example:
            ``device.einsum("hqd,hkd->hqk", queries, keys)`` gives attention scores.
        """
        graph, arrays = einsum(equation, a, b)
        return self.run(generate(graph, self.config), *arrays)

    def conv2d(
        self,
        image: ArrayLike,
        kernel: ArrayLike,
        *,
        bias: ArrayLike | None = None,
        stride: Pair = 1,
        dilation: Pair = 1,
        padding: Padding = "valid",
        scale: float | None = None,
    ) -> Result:
        """Slide ``kernel``, unflipped, over an image.

        Args:
            image: int8, uint8 or int16 ``[H, W]``, ``[H, W, C]`` or ``[N, H, W, C]``.
            kernel: ``[outputs, KH, KW, inputs]``. With fewer inputs than the image has channels,
                the convolution is grouped. ``[KH, KW]`` filters each channel by itself.
            bias: An int32 for each output, which is added to its sums.
            stride: A number, or ``(height, width)``.
            dilation: Likewise.
            padding: Zeros: ``"valid"``, ``"same"``, a number, ``(height, width)`` or
                ``((top, bottom), (left, right))``.
            scale: Multiply the sums by this, round halves away from zero, and saturate to the
                image's type.

        Returns:
            The sums in ``outputs[0]``, exact unless ``scale`` is given.

        Raises:
            Error: The types or shapes do not fit, or a sum of bytes could pass 32 bits.

        Example:
            ``device.conv2d(photo, [[1, 1], [1, 1]], stride=2, scale=1 / 4)`` halves a photo.
        """
        return self._call(
            operators.conv2d(
                image,
                kernel,
                bias=bias,
                stride=stride,
                dilation=dilation,
                padding=padding,
                scale=scale,
            )
        )

    def depthwise_conv2d(
        self,
        image: ArrayLike,
        kernel: ArrayLike,
        *,
        bias: ArrayLike | None = None,
        stride: Pair = 1,
        dilation: Pair = 1,
        padding: Padding = "valid",
        scale: float | None = None,
    ) -> Result:
        """A convolution in which channels do not mix.

        The kernel is ``[KH, KW, C * M]``, with ``M`` filters for each of the image's ``C``
        channels. The other arguments, the result and the errors are those of :meth:`conv2d`.
        """
        return self._call(
            operators.depthwise_conv2d(
                image,
                kernel,
                bias=bias,
                stride=stride,
                dilation=dilation,
                padding=padding,
                scale=scale,
            )
        )

    def max_pool2d(
        self,
        image: ArrayLike,
        size: Pair,
        *,
        stride: Pair | None = None,
        padding: Padding = "valid",
    ) -> Result:
        """The maximum of each window of an image, channel by channel.

        Args:
            image: int8 or uint8 ``[H, W]``, ``[H, W, C]`` or ``[N, H, W, C]``.
            size: Of the window: a number, or ``(height, width)``.
            stride: Likewise. The default is ``size``.
            padding: As for :meth:`conv2d`, but padding is left out of each window.

        Returns:
            The maxima in ``outputs[0]``, in the image's type.

        Raises:
            Error: The image has another type, or is smaller than the window.

        Example:
            ``device.max_pool2d([[1, 2], [4, 3]], 2).outputs[0]`` is ``[[4]]``.
        """
        return self._call(
            operators.pool2d("max_pool2d", Function.MAX, image, size, stride, padding)
        )

    def avg_pool2d(
        self,
        image: ArrayLike,
        size: Pair,
        *,
        stride: Pair | None = None,
        padding: Padding = "valid",
    ) -> Result:
        """As :meth:`max_pool2d`, but the mean, rounded half away from zero."""
        return self._call(
            operators.pool2d("avg_pool2d", Function.SUM, image, size, stride, padding)
        )

    def _call(self, call: operators.Call) -> Result:
        graph, values = call
        return self.run(generate(graph, self.config), values)

    def reset(self) -> None:
        """Forget the state of recurrent models, and all that earlier runs left on chip."""
        with self._lock:
            self._runner.reset()
            self._runner.close()

    def close(self) -> None:
        """Stop the simulators, and finish the waveform. Dropping the device does the same."""
        with self._lock:
            self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Device {self.config.rows}×{self.config.cols} on {self.backend}>"


def without_state(program: Program) -> Program:
    """``program`` with its states as constants, so that every sample starts from a reset."""
    if not program.states:
        return program
    return dataclasses.replace(program, image=program.memory().tobytes(), states=())


def require_config(program: Program, config: Config) -> None:
    """Refuse a program that was compiled for other hardware."""
    if program.config == config:
        return
    if differences := hardware_differences(program.config, config):
        raise Error(
            f"the program was compiled for other hardware ({differences}): "
            "compile it again for this config, or run it with its own"
        )
