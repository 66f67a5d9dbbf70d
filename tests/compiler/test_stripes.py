"""Chains in stripes: random networks equal numpy, and large tensors stay on chip."""

from dataclasses import replace

import numpy as np
import pytest

from systolica.compiler.ir.builder import Builder
from systolica.compiler.ir.graph import Port, Requantize
from systolica.compiler.ir.tensor import Tensor
from systolica.compiler.ir.windows import Window
from systolica.compiler.pipeline import generate
from systolica.compiler.transforms import chains
from systolica.isa import instructions as isa
from systolica.isa.config import KIB, PRESETS, Config
from systolica.isa.instructions import Function
from systolica.isa.registers import Counter
from systolica.sim.timing import estimate_program
from tests.compiler.test_backend import any_config, any_values, convolve, run
from tests.compiler.test_backend_forms import code_of


class Network:
    """A graph, and each of its tensors' values by numpy."""

    def __init__(self, rng, shape):
        self.rng = rng
        self.builder = Builder()
        self.input = Tensor.new("x", np.int8, shape)
        self.values = {self.input: any_values(rng, shape, np.int8).astype(int)}

    def made(self, tensor, values):
        limits = np.iinfo(tensor.dtype)
        self.values[tensor] = values.clip(limits.min, limits.max)
        return tensor

    def begin(self, operator):
        self.builder.begin(f"layer{len(self.values)}", operator)

    def convolution(self, x, channels=None, taps=1, stride=1, dtype=np.int8):
        """It is depthwise if it is given no ``channels``."""
        self.begin("CONV")
        batch, height, width, depth = x.shape
        weights = (channels or depth, taps, taps, depth if channels else 1)
        shape = (batch, -(-height // stride), -(-width // stride), weights[0])
        shift = 7 + int(np.log2(np.prod(weights[1:])) / 2)
        shift += 6 * (x.dtype.itemsize - np.dtype(dtype).itemsize)
        bias = self.rng.integers(-999, 999, weights[0], dtype=np.int32)
        y = self.builder.convolve(
            x,
            self.builder.new(dtype, shape),
            any_values(self.rng, weights, np.int8),
            stride=(stride, stride),
            padding=(taps // 2, taps // 2),
            requantize=Requantize(bias=bias, shift=shift),
        )
        sums = convolve(self.values[x], self.builder.graph.operations[-1]) + bias
        return self.made(y, (sums + (1 << shift - 1)) >> shift)

    def add(self, a, b):
        self.begin("ADD")
        y = self.builder.new(a.dtype, a.shape)
        self.builder.elementwise(a, y, second=b, function=Function.ADD)
        return self.made(y, self.values[a] + self.values[b])

    def pool(self, x):
        self.begin("POOL")
        y = self.builder.new(x.dtype, x.shape)
        self.builder.pool(x, y, Function.MAX, [Window(3, 1, 1, 1)] * 2)
        padded = np.pad(self.values[x], [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
        return self.made(y, windows.max(axis=(-2, -1)))

    def centred(self, x):
        """Each pixel less the largest of its channels: vector work as in a layer norm."""
        self.begin("NORM")
        largest = self.builder.reduce(x, [3], Function.MAX, x.dtype)[..., None]
        y = self.builder.new(x.dtype, x.shape)
        self.builder.elementwise(x, y, second=largest, second_multiplier=-1, function=Function.ADD)
        return self.made(y, self.values[x] - self.values[x].max(axis=3, keepdims=True))

    def joined(self, a, b, axis):
        self.begin("CONCATENATION")
        y = self.builder.concatenate([a, b], axis)
        return self.made(y, np.concatenate([self.values[a], self.values[b]], axis))

    def upside_down(self, x):
        return self.made(x[:, ::-1], self.values[x][:, ::-1])

    def checked(self, config, *outputs):
        """The program, once its outputs have proved right."""
        graph = self.builder.graph
        graph.inputs = [Port("x", self.input)]
        graph.outputs = [Port(f"y{n}", self.builder.alone(y)) for n, y in enumerate(outputs)]
        program = generate(graph, config)
        for result, y in zip(run(program, self.values[self.input]), outputs, strict=True):
            np.testing.assert_array_equal(result, self.values[y])
        return program


def any_layer(net, x):
    rng = net.rng
    taps = int(rng.choice([1, 3, 3, 5]))
    stride = int(rng.choice([1, 1, 1, 2]))
    channels = int(rng.choice([3, 8, 20]))
    layers = [
        lambda: net.convolution(x, channels, taps, stride, rng.choice([np.int8, np.int16])),
        lambda: net.convolution(x, channels, dtype=x.dtype),
        lambda: net.convolution(x, None, taps, stride),
        lambda: net.add(x, net.convolution(net.convolution(x, None, taps), x.shape[3])),
        lambda: net.pool(x),
        lambda: net.centred(x),
        lambda: net.joined(x, net.convolution(x, channels, taps, dtype=x.dtype), 3),
        lambda: net.joined(net.pool(x), x, 1) if rng.random() < 0.5 else net.upside_down(x),
    ]
    return layers[rng.integers(len(layers))]()


@pytest.mark.parametrize("seed", range(40))
def test_a_random_network_in_stripes_equals_numpy(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    # Stripes are free here, so that even small networks get many.
    monkeypatch.setattr(chains, "PART_PRICE", {True: 1, False: 1})
    shape = [(1, 30, 12), (1, 41, 7), (6, 7, 7), (1, 1, 300)][seed % 4]
    net = Network(rng, (*shape, int(rng.choice([3, 16]))))
    tensors = [net.input]
    for _ in range(rng.integers(2, 7)):
        tensors.append(any_layer(net, tensors[-1]))
    config = [PRESETS["tiny"], Config(), any_config(rng)][seed % 3]
    config = replace(config, accumulator_rows=256, buffer_bytes=int(rng.choice([12, 24])) * KIB)
    net.checked(config, *dict.fromkeys([tensors[-1], tensors[rng.integers(1, len(tensors))]]))


def moved(program, kind):
    return sum(i.size * i.count for i in code_of(program, kind))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_block_whose_tensors_pass_the_buffer_moves_each_byte_once(stride):
    net = Network(np.random.default_rng(0), (1, 64, 32, 16))
    x = net.convolution(net.convolution(net.input, 64, taps=3), None, taps=3, stride=stride)
    y = net.convolution(x, 16)
    program = net.checked(Config(buffer_bytes=96 * KIB), y)
    operations = net.builder.graph.operations
    constants = sum(op.weights.size + op.requantize.bias.nbytes for op in operations)
    assert moved(program, isa.WriteHostMemory) == y.size
    assert moved(program, isa.ReadHostMemory) <= net.input.size + 1.1 * constants
    assert not program.weights


def test_every_layer_of_a_chain_is_tagged_in_every_stripe():
    net = Network(np.random.default_rng(0), (1, 64, 32, 16))
    y = net.convolution(net.convolution(net.input, 64), 16)
    tags = [i.tag for i in code_of(net.checked(Config(buffer_bytes=64 * KIB), y), isa.DebugTag)]
    assert len(tags) > 2
    assert tags == [0, 1] * (len(tags) // 2)


def test_the_weights_of_late_layers_come_while_early_ones_run():
    net = Network(np.random.default_rng(0), (1, 32, 32, 16))
    x = net.convolution(net.convolution(net.input, 16, taps=3), 64, taps=3, stride=8)
    y = net.convolution(x, 64, taps=3)
    program = net.checked(Config(), y)
    code = program.instructions(program.steps[0])
    end_of_first = next(at for at, i in enumerate(code) if isinstance(i, isa.DebugTag))
    reads = [i for i in code[:end_of_first] if isinstance(i, isa.ReadHostMemory)]
    assert sum(i.size * i.count for i in reads) > 0.6 * moved(program, isa.ReadHostMemory)


def all_read(program):
    """The bytes that come over both ports, without the code."""
    streamed = [i.tiles for i in code_of(program, isa.ReadWeights) if not i.from_buffer]
    return moved(program, isa.ReadHostMemory) + sum(streamed) * program.config.cells


def test_a_tensor_gives_way_to_weights_that_would_be_read_again_and_again():
    net = Network(np.random.default_rng(0), (1, 32, 32, 256))
    x = net.convolution(net.input, 80)
    y = net.convolution(net.upside_down(x), 16, stride=32)
    program = net.checked(Config(buffer_bytes=96 * KIB), y)
    assert all_read(program) < 1.1 * (net.input.size + 256 * 80 + x.size)


def test_a_strided_shortcut_reads_its_weights_once():
    net = Network(np.random.default_rng(0), (1, 32, 32, 128))
    y = net.convolution(net.input, 512, stride=2)
    program = net.checked(Config(buffer_bytes=96 * KIB), y)
    assert all_read(program) < 1.1 * (net.input.size // 4 + 128 * 512)


def test_weights_too_many_to_hold_are_shared_by_long_tasks():
    net = Network(np.random.default_rng(0), (1, 32, 32, 256))
    y = net.convolution(net.input, 256)
    program = net.checked(Config(buffer_bytes=96 * KIB), y)
    limit = net.input.size * 256 // program.config.cells
    (estimate,) = estimate_program(program, memory="shared")
    assert estimate.counters[Counter.CYCLES] < 1.1 * limit
