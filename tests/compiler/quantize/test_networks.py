"""Float networks in ONNX, through ``systolica.compile``, against ONNX Runtime."""

import dataclasses
import re

import numpy as np
import pytest

import systolica
from systolica.api.models import open_model
from systolica.compiler.ir.graph import Convolution, Elementwise
from systolica.compiler.onnx import runtime
from systolica.compiler.quantize import widening
from systolica.errors import Error
from tests.compiler.onnx.draft import Draft
from tests.configs import DEFAULT

EDGES = ["QuantizeLinear", "DequantizeLinear"]
SHAPE = (1, 3, 8, 8)


def convolve(d, x, outputs, depth, **attributes):
    weights = d.floats(outputs, depth, 3, 3, scale=(9 * depth) ** -0.5)
    return d.node("Conv", x, weights, pads=[1] * 4, **attributes)


def batch_norm(d, x, channels):
    gain, variance = (np.float32(d.rng.uniform(0.5, 2, channels)) for _ in range(2))
    offset, mean = d.floats(2, channels, scale=0.3)
    return d.node("BatchNormalization", x, gain, offset, mean, variance)


def dense(d, x, depth, width):
    product = d.node("MatMul", x, d.floats(depth, width, scale=depth**-0.5))
    return d.node("Add", product, d.floats(1, width, scale=0.1))


def residual_network(d):
    x = d.raw_input(d.floats(*SHAPE), ["batch", *SHAPE[1:]])
    x = d.node("Relu", batch_norm(d, convolve(d, x, 8, 3), 8))
    x = d.node("Relu", d.node("Add", x, batch_norm(d, convolve(d, x, 8, 8), 8)))
    x = batch_norm(d, d.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), 8)
    return dense(d, d.node("ReduceMean", x, axes=[2, 3], keepdims=0), 8, 10)


def mobile_network(d):
    x = convolve(d, d.raw_input(d.floats(*SHAPE)), 8, 3)
    x = convolve(d, d.node("Mul", x, d.node("Sigmoid", x)), 8, 1, group=8)
    x = d.node("HardSwish", x)
    excitation = d.node("HardSigmoid", convolve(d, d.node("GlobalAveragePool", x), 8, 8))
    x = d.node("Clip", d.node("Mul", x, excitation), np.float32(0), np.float32(6))
    return dense(d, d.node("Flatten", x), 512, 10)


def keras_network(d):
    x = d.node("Transpose", d.raw_input(d.floats(1, 8, 8, 3)), perm=[0, 3, 1, 2])
    x = d.node("Transpose", d.node("Relu", convolve(d, x, 4, 3)), perm=[0, 2, 3, 1])
    x = d.node("Tanh", dense(d, d.node("Reshape", x, [-1, 256]), 256, 16))
    return dense(d, batch_norm(d, x, 16), 16, 10)


def check(d, *outputs, host=EDGES, within=0.05, config=DEFAULT, **options):
    """Compile, and hold every output to ONNX Runtime's on samples that calibration did not see."""
    stacks = [d.floats(36, *sample.shape) for sample in d.samples]
    path = d.save(*outputs)
    program = systolica.compile(path, config, calibration=[x[4:] for x in stacks], **options)
    assert program.host_ops == host
    ours = systolica.Device(config, "golden").run(program, *(x[:4] for x in stacks)).outputs
    theirs = runtime.run_as_written(path, [[x[index] for x in stacks] for index in range(4)])
    for slot, values in zip(program.outputs, ours, strict=True):
        exact = np.stack([call[slot.name] for call in theirs])
        assert (values.shape, values.dtype) == (exact.shape, exact.dtype)
        assert np.linalg.norm(values - exact) < within * np.linalg.norm(exact)
    return program


def graph_of(d, y, **settings):
    model = open_model(d.save(y), calibration=d.floats(16, *d.samples[0].shape))
    vars(model).update(settings)
    return model.graph()


@pytest.mark.parametrize(
    ("network", "opset"),
    [(residual_network, 8), (residual_network, 17), (mobile_network, 20), (keras_network, 15)],
)
def test_a_float_model_runs_on_chip_and_stays_close(tmp_path, network, opset):
    d = Draft(tmp_path, opset=opset)
    program = check(d, network(d))
    assert program.notes[0].startswith("quantised from 32 samples")


def test_a_gated_activation_of_even_channels_is_one_table(tmp_path):
    d = Draft(tmp_path)
    x = convolve(d, d.raw_input(d.floats(*SHAPE)), 8, 3)
    graph = graph_of(d, convolve(d, d.node("Mul", x, d.node("Sigmoid", x)), 4, 8))
    steps = [op for op in graph.operations if isinstance(op, Convolution | Elementwise)]
    assert [op.requantize.table is not None for op in steps] == [True, False]


def uneven_network(d):
    """A hard-swish whose channels differ a thousand times in size, and all matter alike."""
    sizes = np.float32(np.geomspace(0.3, 300, 8))
    x = convolve(d, d.raw_input(d.floats(*SHAPE)), 8, 3)
    x = d.node("HardSwish", d.node("Mul", x, sizes[:, None, None]))
    return convolve(d, d.node("Div", x, sizes[:, None, None]), 4, 8)


def test_the_quantiser_widens_what_needs_it_and_says_so(tmp_path):
    d = Draft(tmp_path, opset=20)
    y = uneven_network(d)
    note = check(d, y).notes[0]
    before, after = map(float, re.search(r"from ([\d.]+)% to ([\d.]+)% rms", note).groups())
    assert "(gated table)" in note and "more cycles" in note and before > 20 and after < 5


def test_pins_decide_a_layers_precision(tmp_path):
    def input_types(**settings):
        d = Draft(tmp_path)
        hidden = d.node("Relu", convolve(d, d.raw_input(d.floats(*SHAPE)), 8, 3))
        graph = graph_of(d, dense(d, d.node("Flatten", hidden), 512, 4), **settings)
        return [op.input.dtype for op in graph.operations if isinstance(op, Convolution)]

    assert input_types(precision={"*": 8}) == [np.int8, np.int8]
    assert input_types(precision={"*": 8, "Conv": 16}) == [np.int16, np.int8]
    with pytest.raises(Error, match="no layer's name or operator matches 'Cnov'"):
        input_types(precision={"Cnov": 16})
    with pytest.raises(Error, match="lacks wide_operands"):
        input_types(precision={"Conv": 16}, config=systolica.Config(wide_operands=False))


def test_only_the_loud_neurons_of_a_block_are_widened(tmp_path):
    d = Draft(tmp_path, opset=20)
    up = d.floats(16, 512, scale=0.25)
    bias = np.zeros(512, np.float32)
    up[:, [7, 300]] *= 300
    bias[[7, 300]] = -400  # They seldom fire, and then reach hundreds.
    hidden = d.node(
        "Gelu", d.node("Add", d.node("MatMul", d.raw_input(d.floats(1, 40, 16)), up), bias)
    )
    y = dense(d, hidden, 512, 16)
    depths = [
        op.weights.shape[3] for op in graph_of(d, y).operations if isinstance(op, Convolution)
    ]
    assert sorted(depths) == [16, 16, 32, 480]
    assert check(d, y).macs == 2 * 40 * 16 * 512


def test_layers_of_32_bits_run_on_the_host(tmp_path):
    d = Draft(tmp_path)
    x = d.node("Mul", dense(d, d.raw_input(d.floats(1, 16)), 16, 16), np.float32(20))
    x = d.node("Log", d.node("Sum", d.node("Exp", x), np.float32(1e-30)))
    host = [*EDGES, "Exp", "Sum", "Log", *EDGES]
    check(d, dense(d, x, 16, 4), host=host, precision={"n[3-5]": 32})


def test_a_classifier_that_hesitates_gets_more_precision():
    clear, close = (widening.lenience([lead] * 100) for lead in (5, 0.3))
    assert clear > widening.lenience([]) > close


def test_a_config_without_wide_operands_gets_bytes(tmp_path):
    d = Draft(tmp_path, opset=20)
    check(d, mobile_network(d), config=dataclasses.replace(DEFAULT, wide_operands=False))


def test_several_inputs(tmp_path):
    d = Draft(tmp_path)
    y = d.node("Sub", dense(d, d.raw_input(d.floats(1, 5)), 5, 4), d.raw_input(d.floats(1, 4)))
    check(d, y, host=["QuantizeLinear", *EDGES])


def test_a_float_model_needs_samples(tmp_path):
    d = Draft(tmp_path, opset=17)
    with pytest.raises(Error, match="Pass --calibration"):
        systolica.compile(d.save(residual_network(d)))


def test_a_layer_that_gives_nan_is_named(tmp_path):
    d = Draft(tmp_path)
    path = d.save(dense(d, d.node("Sqrt", d.raw_input(d.floats(1, 5))), 5, 4))
    with pytest.raises(Error, match=r"\(Sqrt\) gives NaN or infinity on calibration sample 0"):
        systolica.compile(path, calibration=-np.abs(d.floats(4, 1, 5)))


def test_made_up_samples_may_give_nan(tmp_path):
    d = Draft(tmp_path)
    x = d.node("Log", d.node("Neg", d.raw_input(d.floats(1, 5))))
    program = systolica.compile(d.save(dense(d, x, 5, 4)), shapes_only=True)
    assert systolica.Device(DEFAULT, "timing").run(program).macs == 20


@pytest.mark.parametrize("name", ["zoo_mnist_float", "tum_micro_kws_m_float"])
def test_real_float_models_run_on_chip(shared_models, name):
    path = shared_models / f"{name}.onnx"
    shape = [size or 1 for size in open_model(path).declared_inputs()[0].shape]
    samples = np.random.default_rng(0).random((16, *shape), np.float32)
    assert systolica.compile(path, calibration=samples).host_ops == EDGES


def test_outputs_may_repeat_and_be_inputs(tmp_path):
    d = Draft(tmp_path)
    x = d.raw_input(d.floats(*SHAPE))
    y = convolve(d, x, 4, 3)
    assert [slot.name for slot in check(d, x, y, y).outputs] == [x, y]


def test_inputs_of_very_different_units_are_standardised_on_chip(tmp_path):
    d = Draft(tmp_path)
    units = np.float32([1e-3, 1, 1e2, 1e5])
    y = dense(d, d.node("Div", d.node("Sub", d.raw_input(d.floats(1, 4)), 9 * units), units), 4, 3)
    samples = (d.floats(40, 1, 4) + 9) * units
    program = systolica.compile(path := d.save(y), calibration=samples)
    (ours,) = systolica.Device(DEFAULT, "golden").run(program, samples).outputs
    exact = np.stack([call[y] for call in runtime.run_as_written(path, [[x] for x in samples])])
    assert np.linalg.norm(ours - exact) < 0.03 * np.linalg.norm(exact)


@pytest.mark.parametrize("axis", [1, 2])
def test_each_part_of_an_output_keeps_its_own_scale(tmp_path, axis):
    d = Draft(tmp_path)
    x = d.raw_input(d.floats(*SHAPE))
    boxes = d.node("Mul", convolve(d, x, 4, 3), np.float32(5000))
    y = d.node("Concat", boxes, d.node("Sigmoid", convolve(d, x, 4, 3)), axis=axis)
    samples = d.floats(16, *SHAPE)
    program = systolica.compile(path := d.save(y), calibration=samples)
    (ours,) = systolica.Device(DEFAULT, "golden").run(program, samples[0]).outputs
    exact = runtime.run_as_written(path, [[samples[0]]])[0][y]
    assert np.abs(np.split(ours - exact, 2, axis)[1]).max() < 0.03


def test_a_convolution_of_volumes_runs_on_the_host(tmp_path):
    d = Draft(tmp_path)
    y = d.node("Conv", d.raw_input(d.floats(1, 2, 4, 4, 4)), d.floats(4, 2, 3, 3, 3))
    assert check(d, y, host=["Conv"], within=1e-6, allow_host=True).host_macs == 4 * 8 * 54
