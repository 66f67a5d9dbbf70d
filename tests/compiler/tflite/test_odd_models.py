"""Valid but unusual files: every field is obeyed, left to LiteRT on the host, or refused."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from systolica import Device, Error
from systolica.compiler.frontends.tflite import read, registry, runtime
from systolica.compiler.frontends.tflite.model import Model
from systolica.compiler.frontends.tflite.writing import cut, pack
from systolica.compiler.pipeline import generate
from tests.compiler.tflite.compare import assert_equal, check
from tests.compiler.tflite.lstm_models import lstm_model
from tests.compiler.tflite.random_models import RECIPES, one_operator
from tests.configs import DEFAULT
from tests.tflite_builder import TfliteBuilder


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def convolution(bias_scale=0.001, **options):
    """A builder with one convolution, the table of its weights, and its output."""
    model = TfliteBuilder()
    x = model.input((1, 3, 3, 4), scale=0.05)
    values = np.random.default_rng(1).integers(-7, 8, (4, 1, 1, 4))
    weights = model.constant(values, "int8", scale=[0.02] * 4, name="weights")
    bias = model.constant([90, -90, 0, 5], scale=bias_scale)
    y = model.tensor((1, 3, 3, 4), scale=0.02)
    model.add("CONV_2D", [x, weights, bias], y, "Conv2D", strideH=1, strideW=1, **options)
    return model, model.graph.tensors[weights], y


def test_an_option_that_no_lowering_reads_sends_the_layer_to_the_host(rng, monkeypatch):
    monkeypatch.setitem(registry.OPERATORS, "GELU", lambda context, node: context.operand(node))
    model = TfliteBuilder()
    x = model.input((99,), scale=0.05)
    y = model.add("GELU", [x], model.tensor((99,), scale=0.05), "Gelu", approximate=True)
    graph = check(model.finish(y), rng, host=["GELU"])
    assert "it sets approximate" in graph.notes[0]


def test_custom_options_on_a_builtin_operator_are_left_to_litert(rng):
    model, _, y = convolution()
    model.graph.operators[0].customOptions = [1, 2]
    assert "it sets custom_options" in check(model.finish(y), rng, host=["CONV_2D"]).notes[0]


def test_a_fused_activation_that_is_no_clamp_is_left_to_litert(rng):
    model, _, y = convolution(fusedActivationFunction=schema.ActivationFunctionType.TANH)
    check(model.finish(y), rng, host=["CONV_2D"])


def test_an_operator_of_a_future_version_is_refused(rng):
    model, _, y = convolution()
    model.codes[0].version = 3
    check(model.finish(y), rng)
    model.codes[0].version = 99
    with pytest.raises(Error, match=r"CONV_2D.*99"):
        read(model.finish(y))


def test_weights_with_scales_along_another_axis_are_left_to_litert(rng):
    model, weights, y = convolution()
    weights.quantization.quantizedDimension = 3
    check(model.finish(y), rng, host=["CONV_2D"])


def test_int4_weights_run_whatever_types_numpy_has_been_taught(rng):
    pytest.importorskip("ml_dtypes")
    model, weights, y = convolution()
    weights.type = schema.TensorType.INT4
    model.buffers[weights.buffer].data = rng.integers(0, 256, 8).astype(np.uint8)
    check(model.finish(y), rng)


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [("externalBuffer", 1, "'weights'.*external buffer"), ("type", 99, "'weights'.*type 99")],
)
def test_a_tensor_that_cannot_be_read_is_refused_by_name(field, value, complaint):
    model, weights, y = convolution()
    setattr(weights, field, value)
    with pytest.raises(Error, match=complaint):
        read(model.finish(y))


def test_custom_quantisation_is_left_to_litert(rng):
    model, weights, y = convolution()
    weights.quantization.detailsType = schema.QuantizationDetails.CustomQuantization
    weights.quantization.details = schema.CustomQuantizationT(custom=[1])
    assert "quantization.details" in check(model.finish(y), rng, host=["CONV_2D"]).notes[0]


def test_a_cut_keeps_the_tensor_that_holds_block_scales():
    model, weights, y = convolution()
    model.constant([0])
    scales = model.constant([0.5] * 4, "float16", name="block_scales")
    weights.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    weights.quantization.details = schema.BlockwiseQuantizationT(scales, -1, 4)
    whole = Model(model.finish(y))
    part = Model(cut(whole, whole.nodes, whole.inputs, whole.outputs))
    details = part.main.tensors[part.nodes[0].inputs[1].index].quantization.details
    assert (part.values[details.scales].name, details.zeroPoints) == ("block_scales", -1)


def test_sparse_weights_are_made_dense_at_compile_time(rng):
    model = TfliteBuilder()
    x = model.input((3, 4), scale=0.1)
    sparse = model.constant([5, -6, 7], "int8", scale=0.1)
    rows = schema.DimensionMetadataT(schema.DimensionType.DENSE, denseSize=2)
    columns = schema.DimensionMetadataT(schema.DimensionType.SPARSE_CSR)
    columns.arraySegmentsType = columns.arrayIndicesType = schema.SparseIndexVector.Int32Vector
    columns.arraySegments = schema.Int32VectorT([0, 2, 3])
    columns.arrayIndices = schema.Int32VectorT([0, 3, 1])
    model.graph.tensors[sparse].shape = [2, 4]
    model.graph.tensors[sparse].sparsity = schema.SparsityParametersT([0, 1], None, [rows, columns])
    dense = model.add("DENSIFY", [sparse], model.tensor((2, 4), scale=0.1))
    y = model.add("FULLY_CONNECTED", [x, dense, None], model.tensor(scale=0.2), "FullyConnected")
    check(model.finish(y), rng)


@pytest.mark.parametrize("side", [0, 1])
def test_scales_for_each_channel_do_not_go_through_one_table(rng, side):
    model = TfliteBuilder()
    settings = [{"scale": 0.05}, {"scale": 0.05}]
    settings[side] = {"scale": rng.uniform(0.01, 0.05, 256), "axis": 1}
    real = model.input((2, 256), **settings[0])
    for operator in ("DEQUANTIZE", "ELU"):
        real = model.add(operator, [real], model.tensor((2, 256), "float32"))
    y = model.add("QUANTIZE", [real], model.tensor((2, 256), **settings[1]))
    check(model.finish(y), rng, host=["DEQUANTIZE", "ELU", "QUANTIZE"])


@pytest.mark.parametrize("scale", [1e-35, 1e-10, 0])
def test_scales_that_overflow_litert_s_integers_are_left_to_it(rng, scale):
    model = TfliteBuilder()
    operands = [model.input((99,), "uint8", scale=0.02) for _ in range(2)]
    y = model.add("MUL", operands, model.tensor((99,), "uint8", scale=scale), "Mul")
    check(model.finish(y), rng, host=["MUL"])


def test_an_empty_constant_is_a_constant(rng):
    model = TfliteBuilder()
    x = model.input((1, 1), scale=1)
    check(model.finish(model.add("RESHAPE", [x, []], model.tensor(scale=1))), rng)


def test_scales_that_a_kernel_ignores_stay_on_chip(rng):
    model, _, y = convolution(bias_scale=0.5)
    check(model.finish(model.add("RESHAPE", [y, [-1]], model.tensor(scale=3))), rng)


def test_scales_that_a_kernel_cannot_ignore_are_refused():
    model = TfliteBuilder()
    parts = [model.input((4,), scale=scale) for scale in (0.1, 0.2)]
    y = model.add("CONCATENATION", parts, model.tensor((8,), scale=0.1), "Concatenation")
    with pytest.raises(Error, match=r"CONCATENATION.*differ in scale"):
        read(model.finish(y))


def test_a_reshape_cannot_change_the_type():
    model = TfliteBuilder()
    y = model.add("RESHAPE", [model.input((4,), "int16", 1), [4]], model.tensor((4,), scale=1))
    with pytest.raises(Error, match="cannot take int16 to int8"):
        read(model.finish(y))


def test_a_pool_needs_its_output_s_scale():
    model = TfliteBuilder()
    window = {"filterHeight": 1, "filterWidth": 1, "strideH": 1, "strideW": 1}
    x = model.input((1, 2, 2, 1), scale=1)
    with pytest.raises(Error, match="its output must be quantised"):
        read(model.finish(model.add("MAX_POOL_2D", [x], model.tensor(), "Pool2D", **window)))


def test_an_lstm_with_an_option_that_it_lacks_is_refused(rng):
    data = lstm_model(rng, (1, 2, 3), {"cells": 4, "diagonalRecurrentTensors": True})
    with pytest.raises(Error, match="it sets diagonal_recurrent_tensors"):
        read(data)


def test_state_inside_a_subgraph_is_refused():
    model = TfliteBuilder()
    branch = model.subgraph()
    state = branch.tensor((4,), scale=1)
    branch.graph.tensors[state].isVariable = True
    branch.finish(branch.add("ADD", [branch.input((4,), scale=1), state], branch.tensor(scale=1)))
    operands = [model.constant([True], "bool"), model.input((4,), scale=1)]
    fields = {"thenSubgraphIndex": 1, "elseSubgraphIndex": 1}
    with pytest.raises(Error, match=r"keeps state between calls \(ADD\)"):
        read(model.finish(model.add("IF", operands, model.tensor(scale=1), "If", **fields)))


@pytest.mark.parametrize("name", RECIPES)
def test_whatever_litert_runs_at_extreme_scales_is_right(name):
    compared = 0
    for seed, exponent in enumerate([0, -40, -22, -14, 14, 22, 40]):
        rng = np.random.default_rng([seed, *name.encode()])
        file = schema.ModelT.InitFromPackedBuf(one_operator(rng, name, "int8"), 0)
        (main,) = file.subgraphs
        meaning = main.tensors[main.outputs[0]].quantization
        meaning.scale = meaning.scale * np.float32(2.0**exponent)
        data = pack(file.operatorCodes, file.subgraphs, file.buffers)
        inputs = [rng.integers(-128, 128, value.shape, np.int8) for value in Model(data).inputs]
        try:
            expected = runtime.run(data, inputs).values()
        except Error:
            continue
        program = generate(read(data), DEFAULT)
        assert_equal(Device(DEFAULT, "golden").run(program, *inputs).outputs, expected)
        compared += 1
    assert compared
