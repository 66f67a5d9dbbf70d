"""Rounding weights to 4, 8 and 16 bits, by itself and through ``systolica.compile``."""

import numpy as np
import pytest

import systolica
from systolica.api.models import open_model
from systolica.compiler.ir.graph import Convolution
from systolica.compiler.lower.fixed.rounding import Compensation, keep_codes, round_weights
from systolica.compiler.real.codes import BLOCK, find_codes
from systolica.errors import Error
from tests.compiler.onnx.draft import Draft
from tests.compiler.quantize.test_networks import check, convolve, dense, graph_of


def has_4_bit_blocks(weights):
    """Whether, along each line of the filter, every block is 16 codes times one scale."""
    lines = weights.reshape(-1, np.prod(weights.shape[-2:])).astype(int)
    for start in range(0, lines.shape[1], BLOCK):
        block = lines[:, start : start + BLOCK]
        codes = block // np.maximum(np.gcd.reduce(block, axis=1, keepdims=True), 1)
        if np.ptp(codes, axis=1).max() > 15:
            return False
    return True


def related_inputs(rng, count):
    common = rng.normal(0, 1, (5000, 6)) @ rng.normal(0, 1, (6, count))
    return common + rng.normal(0, 0.1, (5000, count))


@pytest.mark.parametrize("bits", [4, 8])
def test_compensated_rounding_cancels_the_errors_of_related_inputs(bits):
    rng = np.random.default_rng(0)
    inputs = related_inputs(rng, 100)
    input_scales = np.exp(rng.normal(0, 0.5, 100))
    weights = rng.normal(0, 1, (20, 100))

    def error(compensation):
        values, scales = round_weights(weights, bits, compensation, input_scales=input_scales)
        return np.linalg.norm(inputs / input_scales @ values.T * scales - inputs @ weights.T)

    assert error(Compensation.of_samples(inputs)) < error(None) / 2


@pytest.mark.parametrize("shape", [(5, 1, 1, 96), (7, 3, 3, 16), (3, 2, 1, 45), (4, 1, 1, 3)])
@pytest.mark.parametrize(("largest", "dtype"), [(15, np.int8), (31, np.int16)])
def test_4_bit_weights_are_codes_times_block_scales(shape, largest, dtype):
    rng = np.random.default_rng(1)
    weights = rng.standard_t(4, shape)
    weights[0] = 0
    for compensation in (None, Compensation.of_samples(related_inputs(rng, weights[0].size))):
        values, scales = round_weights(weights, 4, compensation, largest_block_scale=largest)
        assert values.dtype == dtype and has_4_bit_blocks(values) and not values[0].any()
        assert -8 * largest <= values.min() and values.max() <= 7 * largest
        error = values * scales[:, None, None, None] - weights
        assert np.linalg.norm(error) < 0.2 * np.linalg.norm(weights)


def test_the_search_beats_block_scales_that_clip_nothing():
    weights = np.random.default_rng(2).normal(0, 1, (200, 128))
    values, scales = round_weights(weights, 4, largest_block_scale=31)
    blocks = weights.reshape(-1, BLOCK)
    steps = np.maximum(blocks.max(axis=1) / 7, blocks.min(axis=1) / -8)[:, None]
    unclipped = np.linalg.norm(np.rint(blocks / steps) * steps - blocks)
    assert np.linalg.norm(values * scales[:, None] - weights) < 0.97 * unclipped


def network(d):
    """A small first layer, a large one, a depthwise one and a large fully connected one."""
    x = d.node("Relu", convolve(d, d.raw_input(d.floats(1, 3, 4, 4)), 16, 3))
    x = convolve(d, d.node("Relu", convolve(d, x, 32, 16)), 32, 1, group=32)
    return dense(d, d.node("Flatten", x), 512, 16)


@pytest.mark.parametrize(
    ("precision", "narrow"),
    [({}, [False, True, False, True]), ({"Conv": 8}, [False, False, False, True])],
)
def test_large_layers_get_4_bits_unless_they_are_pinned(tmp_path, precision, narrow):
    d = Draft(tmp_path)
    graph = graph_of(d, network(d), weight_bits=4, precision=precision)
    layers = [op for op in graph.operations if isinstance(op, Convolution)]
    assert [op.groups == 1 and has_4_bit_blocks(op.weights) for op in layers] == narrow
    assert f"4-bit weights in {sum(narrow)} of 4 layers" in graph.notes[1]


def test_a_model_with_4_bit_weights_stays_close(tmp_path):
    d = Draft(tmp_path)
    check(d, network(d), within=0.16, weight_bits=4)


def test_a_refusal_says_how_to_keep_8_bits(tmp_path):
    d = Draft(tmp_path)
    with pytest.raises(Error, match="PATTERN=8 keeps 8-bit weights"):
        check(d, network(d), weight_bits=4, tolerance=0.02)


def test_only_a_float_model_takes_weight_bits(tmp_path):
    d = Draft(tmp_path)
    path = d.save(d.island("Relu", d.input(1, 8)).name)
    with pytest.raises(Error, match="comes quantised"):
        systolica.compile(path, weight_bits=4)
    with pytest.raises(Error, match="8 or 4, got 5"):
        systolica.compile(path, weight_bits=5)


@pytest.mark.parametrize("block", [16, 32, 64])
@pytest.mark.parametrize("largest", [15, 31])
def test_weights_that_had_4_bits_keep_their_codes(block, largest):
    rng = np.random.default_rng(block)
    blocks = (40, 256 // block, 1)
    codes = rng.integers(0, 16, (*blocks[:2], block)) - rng.integers(0, 16, blocks)
    codes[0, 0] = 0
    steps = rng.uniform(0.5, 1, blocks) * rng.choice([-1, 1], blocks)
    weights = np.float32(np.float16(codes * steps)).reshape(40, 1, 1, 256)[..., :250]
    found = find_codes(weights)
    values, scales = keep_codes(weights, found, input_scale=0.5, largest_block_scale=largest)
    assert found.block == min(block, BLOCK) and np.abs(values).max() <= 8 * largest + 7
    assert np.array_equal(np.sign(values), np.sign(weights))
    assert block < BLOCK or has_4_bit_blocks(values)
    error = values * scales[:, None, None, None] - 0.5 * weights
    assert np.linalg.norm(error) < 0.6 / largest * np.linalg.norm(0.5 * weights)
    weights[-1, ..., -1] += 0.1
    assert find_codes(weights) is None


@pytest.mark.parametrize("zero_points", [False, True])
def test_matmul_nbits_keeps_its_codes_behind_a_gain_for_each_input(tmp_path, zero_points):
    d = Draft(tmp_path)
    x = d.node("Mul", d.raw_input(d.floats(4, 128)), np.float32(d.rng.uniform(0.2, 2, 128)))
    operands = [d.bytes((32, 4, 16), np.uint8), np.float32(d.rng.uniform(0.01, 0.02, 128))]
    operands += [d.bytes(64, np.uint8)] * zero_points
    y = d.node("MatMulNBits", x, *operands, K=128, N=32, bits=4, block_size=32)
    program = check(d, y, within=0.04)
    assert "1 of them keep the codes of the file" in program.notes[1]
    (op,) = (op for op in graph_of(d, y).operations if isinstance(op, Convolution))
    assert has_4_bit_blocks(op.weights)


def weight_bytes(program):
    """What a run of ``program`` reads, besides its code."""
    counters = systolica.Device(program.config, "timing").run(program, *zeros(program)).counters
    return counters["weight_read_bytes"] + counters["host_read_bytes"]


def zeros(program):
    return [np.zeros(slot.shape, slot.dtype) for slot in program.inputs]


@pytest.mark.parametrize("from_file", [False, True])
def test_4_bit_weights_take_little_more_than_4_bits(tmp_path, from_file):
    d = Draft(tmp_path)
    x = d.raw_input(d.floats(1, 1024))
    if from_file:
        scales = np.float32(d.rng.uniform(0.01, 0.02, 4096) * d.rng.choice([-1, 1], 4096))
        codes = d.bytes((128, 32, 16), np.uint8)
        y = d.node("MatMulNBits", x, codes, scales, K=1024, N=128, bits=4, block_size=32)
    else:
        y = dense(d, x, 1024, 128)
    program = check(d, y, within=0.16, weight_bits=8 if from_file else 4)
    assert 4 < 8 * weight_bytes(program) / (1024 * 128) < 4.6


def test_4_bit_weights_suit_each_config_whichever_came_first(tmp_path):
    d = Draft(tmp_path)
    path = d.save(network(d))
    calibration = d.floats(16, *d.samples[0].shape)

    def weights_for(*configs):
        model = open_model(path, calibration=calibration)
        model.weight_bits = 4
        programs = [model.compile(config, tolerance=1) for config in configs]
        return bytes(programs[-1].weights)

    bytes_only = systolica.Config(weight_zero_point=False)
    assert weights_for(systolica.Config(), bytes_only) == weights_for(bytes_only)
