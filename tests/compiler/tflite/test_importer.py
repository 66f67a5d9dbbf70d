"""The walk over a model: the host's share, shortcuts between operators, and bad files."""

import numpy as np
import pytest

from systolica import Device, Error
from systolica.compiler.frontends.tflite import read, runtime
from systolica.compiler.frontends.tflite.writing import pack
from systolica.compiler.ir.graph import Convolution, HostCall
from systolica.compiler.pipeline import generate
from tests.compiler.tflite import random_models as recipes
from tests.compiler.tflite.compare import assert_equal, check, litert, random_inputs
from tests.compiler.tflite.draft import VALID, Draft
from tests.configs import DEFAULT
from tests.tflite_builder import TfliteBuilder


@pytest.fixture
def d():
    return Draft(np.random.default_rng(1), "int8")


def conv_3x3(d, x):
    fields = {"padding": VALID, "strideH": 1, "strideW": 1}
    return recipes.conv_2d(d, x, ((3, 3), fields, np.subtract(x.shape[1:3], 2)))


def host_calls(graph):
    return [op.runtime for op in graph.operations if isinstance(op, HostCall)]


def test_float_edges_need_no_runtime(d):
    real = d.model.input((4, 300), "float32")
    x = d.add("QUANTIZE", [real], d.result((4, 300), scale=0.1))
    y = d.add("DEQUANTIZE", [recipes.unary("RELU")(d, x)], d.model.tensor((4, 300), "float32"))
    ties = (np.arange(-600, 600) / 2 * 0.1).astype(np.float32).reshape(4, 300)
    data = d.model.finish(y, x.index)
    graph = check(data, d.rng, inputs=[ties], host=["QUANTIZE", "DEQUANTIZE"])
    assert host_calls(graph) == ["quantize", "dequantize"]


def test_host_operators_on_parallel_branches_share_a_call(d):
    x, branches = d.input((3, 5)), []
    for _ in range(3):
        view = recipes.transpose(d, recipes.unary("TANH")(d, x))
        picked = d.add("GATHER", [view, [2, 0]], d.result((), view), "Gather")
        again = d.add("GATHER", [picked, [1, 0]], d.result((), view), "Gather", axis=1)
        branches.append(recipes.unary("LOGISTIC")(d, again).index)
    graph = check(d.model.finish(*branches), d.rng, host=["GATHER"] * 6)
    assert host_calls(graph) == ["litert"]


def test_a_known_operator_with_variable_weights_runs_on_the_host(d):
    x, weights = d.input((1, 2, 2, 9)), d.input((4, 1, 1, 9), zero_point=0, scale=0.01)
    bias = d.model.constant([0] * 4, scale=x.scale * weights.scale)
    y = d.add("CONV_2D", [x, weights, bias], d.result((1, 2, 2, 4)), "Conv2D", strideH=1, strideW=1)
    graph = check(d.model.finish(y.index), d.rng, host=["CONV_2D"])
    assert "runs on the host" in graph.notes[0]


def test_control_flow_takes_its_subgraphs_to_the_host(d):
    branch = TfliteBuilder()
    branch.codes, branch.buffers = d.model.codes, d.model.buffers
    a, b = branch.input((5,), scale=0.1), branch.constant(range(5), "int8", scale=0.2)
    branch.finish(branch.add("ADD", [a, b], branch.tensor((5,), scale=0.1), "Add"))
    x = d.add("RELU", [d.input((5,))], d.result((5,), scale=0.1, zero_point=0))
    fields = {"thenSubgraphIndex": 1, "elseSubgraphIndex": 1}
    y = d.add("IF", [d.model.constant([True], "bool"), x], d.result((5,), x), "If", **fields)
    d.model.finish(recipes.unary("TANH")(d, y).index)
    check(pack(branch.codes, [d.model.graph, branch.graph], branch.buffers), d.rng, host=["IF"])


def test_outputs_may_be_constants_and_inputs(d):
    x = d.input((2, 3))
    shape = d.add("SHAPE", [x], d.model.tensor((2,), "int32"), "Shape", outType=2)
    check(d.model.finish(shape, x.index, recipes.transpose(d, x).index), d.rng)


def test_uint8_bilinear_resize_that_rounds_in_floats_runs_on_the_host(d):
    d.dtype = "uint8"
    x = d.input((1, 4, 4, 2))
    y = d.add("RESIZE_BILINEAR", [x, [7, 9]], d.result((1, 7, 9, 2), x), "ResizeBilinear")
    check(d.model.finish(y.index), d.rng, host=["RESIZE_BILINEAR"])


def test_a_convolution_reads_through_padding_and_a_change_of_sign(d):
    x = d.input((1, 6, 5, 3), dtype="uint8", zero_point=100)
    signed = d.add("QUANTIZE", [x], d.result(x.shape, x, dtype="int8", zero_point=-28))
    widths = [[0, 0], [2, 0], [1, 3], [0, 0]]
    padded = d.add("PAD", [signed, widths], d.result((1, 8, 9, 3), signed))
    graph = check(d.model.finish(conv_3x3(d, padded).index), d.rng)
    assert [type(op) for op in graph.operations] == [Convolution]


def test_a_convolution_between_batch_operators_is_a_dilated_one(d):
    x = d.input((1, 8, 9, 4))
    batched = d.result((6, 6, 5, 4), x)
    y = conv_3x3(d, d.add("SPACE_TO_BATCH_ND", [x, [2, 3], [[2, 2], [3, 3]]], batched))
    y = d.add("BATCH_TO_SPACE_ND", [y, [2, 3], [[0, 0], [0, 0]]], d.result((), y))
    (operation,) = check(d.model.finish(y.index), d.rng).operations
    assert operation.dilation == (2, 3)


def test_a_flat_row_of_many_classes(d):
    """LiteRT itself aborts here, which must take neither us down nor its next run."""
    x = d.input((1, 1000))
    data, flat = d.model.finish(recipes.unary("SOFTMAX")(d, x).index), np.zeros(x.shape, np.int8)
    (result,) = Device(DEFAULT, "golden").run(generate(read(data), DEFAULT), flat).outputs
    assert np.all(result == -128)
    with pytest.raises(Error, match="aborted"):
        runtime.run(data, [flat])
    assert runtime.run(unary_model(), [np.int8([-1, 0, 1, 2])])["out"].tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("seed", range(6))
def test_exposed_tensors_equal_the_runtime_s_by_name(seed):
    rng = np.random.default_rng(seed)
    data = recipes.network(rng, "int8")
    graph = read(data, expose=True)
    inputs = random_inputs(rng, graph.inputs)
    expected = runtime.run(data, inputs, all_tensors=True)
    outputs = Device(DEFAULT, "golden").run(generate(graph, DEFAULT), *inputs).outputs
    assert_equal(outputs, [expected[port.name] for port in graph.outputs])
    assert_equal(outputs[: len(read(data).outputs)], litert(data, inputs))
    assert len(outputs) >= 2


def test_names_are_made_unique():
    model = TfliteBuilder()
    x, a, b = (make((4,), scale=1, name="same") for make in (model.input, *[model.tensor] * 2))
    data = model.finish(model.add("RELU", [x], a), model.add("RELU6", [x], b))
    assert len({port.name for port in read(data).outputs}) == 2
    assert len(runtime.run(data, [np.zeros(4, np.int8)])) == 2


def unary_model(operator="RELU", shape=(4,), dtype="int8", scale=1.0, variable=False):
    model = TfliteBuilder()
    x = model.input(shape, dtype, scale)
    model.graph.tensors[x].isVariable = variable
    return model.finish(model.add(operator, [x], model.tensor(shape, dtype, scale, name="out")))


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "not a TensorFlow Lite model"),
        (b"\x08\x07\x12\x07pytorch", "not a TensorFlow Lite model"),
        (unary_model()[:100], "truncated or damaged"),
        (unary_model(dtype="float32", scale=None), "floating point"),
        (unary_model(shape=(2**30, 2**30)), "claims the shape"),
        (unary_model(shape=(-1, 4)), "claims the shape"),
        (unary_model(scale=np.nan), "not finite"),
        (unary_model(variable=True), "keeps state"),
        (unary_model("READ_VARIABLE"), "keeps state"),
        (unary_model("edgetpu-custom-op"), "another accelerator"),
        (unary_model("MyOperator"), r"layer 'out' \(MyOperator\): LiteRT cannot run it"),
        (unary_model("CONV_2D"), r"layer 'out' \(CONV_2D\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(data, complaint):
    with pytest.raises(Error, match=complaint):
        read(data)


def test_an_operator_cannot_make_a_huge_tensor(d):
    x = d.input((1, 1))
    y = d.add("PAD", [x, [[0, 2**30], [0, 2**30]]], d.result((), x))
    with pytest.raises(Error, match="claims the shape"):
        read(d.model.finish(y.index))


def test_an_unknown_runtime_is_refused():
    with pytest.raises(Error, match="litert or tflite-micro"):
        read(unary_model(), match="tflm")


def damaged(rng):
    data = np.frombuffer(recipes.network(rng, "int8"), np.uint8)
    for _ in range(25):
        copy, places = data.copy(), rng.integers(8, len(data), rng.integers(1, 4))
        copy[places] = rng.choice([0, 1, 2, 127, 255, rng.integers(256)], len(places))
        yield copy.tobytes()


def test_damaged_files_are_read_or_refused():
    refused = 0
    for data in (data for seed in range(12) for data in damaged(np.random.default_rng(seed))):
        try:
            read(data)
        except Error:
            refused += 1
    assert 30 < refused < 270


@pytest.mark.parametrize("operator", ["FULLY_CONNECTED", "BATCH_MATMUL"])
def test_weights_that_another_layer_computes_are_computed(d, operator):
    x, source = d.input((4, 8)), d.input((8, 8))
    weights = d.add("TANH", [source], d.result((8, 8), scale=1 / 128, zero_point=0))
    options = {"FULLY_CONNECTED": "FullyConnected", "BATCH_MATMUL": "BatchMatMul"}[operator]
    operands = [x, weights, None] if operator == "FULLY_CONNECTED" else [x, weights]
    y = d.add(operator, operands, d.result((4, 8), scale=3 * x.scale), options)
    check(d.model.finish(y.index), d.rng)


def test_an_empty_input_is_refused(d):
    with pytest.raises(Error, match="the input 't0' has an empty axis"):
        read(d.model.finish(recipes.unary("TANH")(d, d.input((0, 4))).index))


def test_names_stay_apart_where_c_strings_would_end(d):
    x, y = (d.model.input((2,), scale=1, name=name) for name in ("a\0x", "a\0y"))
    assert [port.name for port in read(d.model.finish(x, y)).outputs] == ["a_x", "a_y"]
