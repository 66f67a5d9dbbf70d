"""Single layers: matrix products, and what 16-bit operands cost."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import systolica
from benchmarks import measure, peers
from benchmarks.tables import Table, count, percent, times

MATMULS = [(256, 4096, 1024), (512, 512, 512), (128, 256, 256), (64, 64, 64)]
WIDE_TYPES = [("int16", "int8"), ("int8", "int16"), ("int16", "int16")]
DEPTHWISE = [(112, 96, 3, 2), (56, 144, 3, 1), (28, 240, 5, 1), (14, 480, 3, 1), (7, 1152, 5, 1)]
"""Layers of EfficientNet-B0: the image's side, its channels, the kernel's side and the stride."""


def matmuls(device: systolica.Device) -> Table:
    """Matrix products beside Gemmini's."""
    table = Table()
    for m, k, n in MATMULS:
        result = measure.matmul(device, m, k, n)
        gemmini = peers.GEMMINI_MATMULS.get((m, k, n))
        table.rows.append(
            {
                "M×K×N": f"{m}×{k}×{n}",
                "Limit": count(measure.limit(device.config, result.macs, k * n)),
                "Ours": count(result.cycles),
                "Utilisation": percent(result.utilization),
                "Gemmini, reported": count(gemmini),
                "Gemmini ÷ ours": times(gemmini, result.cycles),
            }
        )
    return table


def wide_operands(device: systolica.Device) -> Table:
    """Each layer's cycles with 16-bit operands, over its cycles with bytes."""
    layers = [(f"Product {m}×{k}×{n}", measure.matmul, (m, k, n)) for m, k, n in MATMULS]
    for side, channels, taps, stride in DEPTHWISE:
        name = f"Depthwise {taps}×{taps}, stride {stride}, on {side}×{side}×{channels}"
        layers.append((name, depthwise, (side, channels, taps, stride)))
    table = Table()
    for name, run, sizes in layers:
        narrow = run(device, *sizes, ("int8", "int8")).cycles
        row = {"Layer": name}
        for types in WIDE_TYPES:
            row[" × ".join(types)] = times(run(device, *sizes, types).cycles, narrow)
        table.rows.append(row)
    return table


def depthwise(
    device: systolica.Device,
    side: int,
    channels: int,
    taps: int,
    stride: int,
    types: tuple[str, str],
) -> systolica.Result:
    """A depthwise layer whose result has the image's type, checked against numpy's."""
    rng = np.random.default_rng(0)
    image = rng.integers(0, 2**16, (side, side, channels)).astype(types[0])
    kernel = rng.integers(0, 2**16, (taps, taps, channels)).astype(types[1])
    scale = 2.0 ** -np.iinfo(kernel.dtype).bits
    edge = taps // 2
    result = device.depthwise_conv2d(image, kernel, stride=stride, padding=edge, scale=scale)

    padded = np.pad(image.astype(float), [(edge, edge), (edge, edge), (0, 0)])
    windows = sliding_window_view(padded, (taps, taps), axis=(0, 1))[::stride, ::stride]
    real = np.einsum("yxcij,ijc->yxc", windows, kernel) * scale
    rounded = np.trunc(real + np.copysign(0.5, real))
    limits = np.iinfo(image.dtype)
    if not np.array_equal(result.outputs[0], rounded.clip(limits.min, limits.max)):
        raise systolica.MachineError("the depthwise convolution differs from numpy's")
    return result
