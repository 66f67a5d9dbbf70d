"""The host's share of a model: LiteRT's reference kernels, and the steps to and from floats."""

import atexit
import functools
import io
import json
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE
from typing import IO, Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike, DTypeLike, NDArray

from systolica.compiler.frontends.tflite import worker
from systolica.compiler.frontends.tflite.model import LOOPS, Model, has_misplaced_axis
from systolica.compiler.frontends.tflite.rescale import round_away
from systolica.compiler.frontends.tflite.writing import cut, pack
from systolica.compiler.ir.builder import type_limits
from systolica.errors import Error
from systolica.progress import stage

QUIET_MILLISECONDS = 5000
LOOP_SECONDS = 60
"""The processor time for one call of a model that has a loop, which may be endless."""


def quantize(values: ArrayLike, scale: float, zero_point: int, dtype: DTypeLike) -> NDArray[Any]:
    """LiteRT's QUANTIZE: divide in float32, round half away from zero, and saturate."""
    with np.errstate(over="ignore"):
        steps = round_away(np.asarray(values, np.float32) / np.float32(scale))
    return np.asarray(np.clip(steps + zero_point, *type_limits(dtype)), dtype)


def dequantize(values: ArrayLike, scale: float, zero_point: int) -> NDArray[np.float32]:
    """LiteRT's DEQUANTIZE."""
    steps = np.asarray(values, np.int64) - zero_point
    return np.asarray(steps * np.float64(np.float32(scale)), np.float32)


def run(
    model: bytes, inputs: Sequence[NDArray[Any]], *, all_tensors: bool = False
) -> dict[str, NDArray[Any]]:
    """The outputs of ``model`` by name, in its order; then every operator's, if ``all_tensors``."""
    return run_in_order(model, [inputs], all_tensors=all_tensors)[0]


def run_in_order(
    model: bytes,
    samples: Sequence[Sequence[NDArray[Any]]],
    *,
    all_tensors: bool = False,
    signature: str | None = None,
    optimized: bool = False,
) -> list[dict[str, NDArray[Any]]]:
    """As :func:`run` for each sample, with the model's state carried from one to the next.

    LiteRT gets the file as it is, and resizes it to the samples. The one exception is a file with
    a known fault of old converters, which LiteRT opens only once that is mended.

    ``optimized`` chooses LiteRT's usual kernels. They are for float models, where no rounding has
    to be matched: they are far faster, and the reference kernel of
    ``LOCAL_RESPONSE_NORMALIZATION`` leaves the last channel out of each window.
    """
    parsed = Model(model, signature)
    names = list(parsed.results(all_tensors))
    wanted = list(parsed.results(all_tensors).values())
    if any(has_misplaced_axis(value) for value in parsed.values.values()):
        model = cut(parsed, parsed.nodes, parsed.inputs, list(dict.fromkeys(wanted)))
        parsed = Model(model)
        mended = {value.name: value for value in parsed.outputs}
        wanted = [mended[value.name] for value in wanted]
    has_loop = any(node.operator in LOOPS for node in parsed.all_nodes())
    job = worker.Job(
        calls=len(samples),
        subgraph=parsed.main_index,
        signature=parsed.signature,
        inputs={name: value.index for name, value in parsed.named_inputs.items()},
        outputs=[value.index for value in wanted],
        all_tensors=all_tensors,
        optimized=optimized,
        seconds=LOOP_SECONDS if has_loop else 0,
    )
    outputs = iter(_WORKER.ask(model, job, [array for sample in samples for array in sample]))
    return [{name: next(outputs) for name in names} for _ in samples]


def output_shapes(model: bytes) -> list[list[int]]:
    """The shapes that LiteRT works out for the outputs of ``model``, without running it."""
    job = worker.Job(
        calls=0,
        subgraph=0,
        signature=None,
        inputs={},
        outputs=[],
        all_tensors=False,
        optimized=False,
        seconds=0,
    )
    return [shape.tolist() for shape in _WORKER.ask(model, job, [])]


@functools.cache
def knows_version(operator: str, version: int) -> bool:
    """Whether LiteRT has this version of a builtin operator. A later one may mean anything.

    LiteRT looks up every operator code as it opens a file. This file has one code and nothing to
    run, so no kernel can abort, and it needs no worker.
    """
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    code = schema.OperatorCodeT(
        version=version, builtinCode=getattr(schema.BuiltinOperator, operator)
    )
    empty = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
    try:
        Interpreter(
            model_content=pack([code], [empty], [schema.BufferT()]),
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
    except ValueError:
        return False
    return True


def _wait_for(pipe: IO[bytes]) -> None:
    """Wait until LiteRT answers, and say so if it is slow."""
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    if not poller.poll(QUIET_MILLISECONDS):
        with stage("Waiting for LiteRT to finish the model, or a loop in it"):
            poller.poll()


class _Worker:
    """This process's end of ``worker.py``, which starts when it is first needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._one_at_a_time = threading.Lock()

    def ask(
        self, model: bytes, job: worker.Job, inputs: Sequence[NDArray[Any]]
    ) -> list[NDArray[Any]]:
        reply = []
        with self._one_at_a_time:
            process = self._start()
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    request = [np.frombuffer(model, np.uint8), np.array(json.dumps(job)), *inputs]
                    worker.send(process.stdin, request)
                    _wait_for(process.stdout)
                    reply = worker.receive(process.stdout)
            finally:
                if not reply:  # It has died, or an interrupt has left it amid a request.
                    self.stop()
        if process.returncode == -signal.SIGPROF:
            raise Error(f"a WHILE in the model has not ended after {job['seconds']:g} s, the limit")
        complaint = str(reply[0]) if reply else "it aborted, as it does on values past its range"
        if complaint:
            raise Error(f"LiteRT cannot run it: {complaint}")
        return reply[1:]

    def _start(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            command = [sys.executable, "-P", worker.__file__, str(os.getpid())]
            self._process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        return self._process

    def stop(self) -> None:
        process = self._process
        self._process = None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()

    def leave_to_parent(self) -> None:
        """In a forked child: let go of the parent's worker, so as to start another if need be."""
        self._one_at_a_time = threading.Lock()  # A thread that is gone may hold the old one.
        if self._process:
            for pipe in (self._process.stdin, self._process.stdout):
                assert isinstance(pipe, io.BufferedWriter | io.BufferedReader)
                pipe.raw.close()  # Beneath the buffer, which may hold part of the parent's request.
            self._process.poll()  # It finds no such child, and so will not wait for one.
            self._process = None


_WORKER = _Worker()
atexit.register(_WORKER.stop)
os.register_at_fork(after_in_child=_WORKER.leave_to_parent)
