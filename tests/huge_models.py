"""Compiles a model of every operator with a huge number in it, under limits of memory and time.

``python -m tests.huge_models FOLDER SEED...`` prints each case that ends otherwise than in a
program or in an ``Error``.
"""

import resource
import signal
import sys
import traceback
from pathlib import Path

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema

import systolica
from systolica.compiler.frontends.tflite.writing import pack
from tests.compiler.onnx import recipes
from tests.compiler.onnx.draft import Draft
from tests.compiler.tflite import random_models

MEMORY_BYTES = 4 * 2**30
CPU_SECONDS = 10
HUGE = 2**31 - 1, 2**30, 2**29 + 1, -(2**31)


def enlarge(rng, lists):
    """Put a huge number into one of some lists."""
    numbers = [x for x in lists if x is not None and len(x)]
    chosen = numbers[rng.integers(len(numbers))]
    chosen[rng.integers(len(chosen))] = HUGE[rng.integers(len(HUGE))]


def tflite_model(folder, name, rng):
    data = bytearray(random_models.one_operator(rng, name, "int8"))
    model = schema.ModelT.InitFromPackedBuf(data)
    (graph,) = model.subgraphs
    lists = [graph.tensors[index].shape for index in graph.inputs]
    for tensor in graph.tensors:
        values = model.buffers[tensor.buffer].data
        if tensor.type == schema.TensorType.INT32 and values is not None:
            lists += 2 * [values.view(np.int32)]
    options = [vars(op.builtinOptions) for op in graph.operators if op.builtinOptions]
    sizes = [(o, k) for o in options for k in o if k.startswith(("stride", "dilation", "filter"))]
    boxes = [[o[key]] for o, key in sizes]
    enlarge(rng, lists + boxes)
    for (o, key), (value,) in zip(sizes, boxes, strict=True):
        o[key] = value
    (folder / "model.tflite").write_bytes(pack(model.operatorCodes, model.subgraphs, model.buffers))
    return folder / "model.tflite"


def onnx_model(folder, name, rng):
    draft = Draft(folder, int(rng.integers(1000)))
    outputs = recipes.RECIPES[name](draft, name)
    path = draft.save(*(outputs if isinstance(outputs, list) else [outputs]))
    model = onnx.load(path)
    graph = model.graph
    dims = [dim for port in graph.input for dim in port.type.tensor_type.shape.dim]
    shape = [dim.dim_value for dim in dims]
    constants = [c for c in graph.initializer if c.data_type == onnx.TensorProto.INT64]
    values = [np.frombuffer(c.raw_data, np.int64).copy() for c in constants]
    enlarge(rng, [shape, *values, *(a.ints for node in graph.node for a in node.attribute)])
    for dim, size in zip(dims, shape, strict=True):
        dim.dim_value = size
    for constant, value in zip(constants, values, strict=True):
        constant.raw_data = value.tobytes()
    onnx.save(model, path)
    return path


def too_slow(*_):
    raise SystemExit(f"more than {CPU_SECONDS} s")


def main(folder, *seeds):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, too_slow)
    cases = [(tflite_model, name) for name in random_models.RECIPES]
    cases += [(onnx_model, name) for name in recipes.RECIPES]
    refused = 0
    for seed in map(int, seeds):
        for make, name in cases:
            path = make(Path(folder), name, np.random.default_rng([seed, *name.encode()]))
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            try:
                systolica.compile(path)
            except systolica.Error:
                refused += 1
            except (Exception, SystemExit):
                print(f"{name}, seed {seed}: {traceback.format_exc(limit=-3)}", flush=True)
            signal.setitimer(signal.ITIMER_PROF, 0)
    print(f"{refused} of {len(cases) * len(seeds)} refused")


if __name__ == "__main__":
    main(*sys.argv[1:])
