"""The recipes of the operators that only move values."""

import math

import numpy as np


def as_int8(d, x):
    scale, d.dtype = x.scale * d.fine, "int8"
    return d.add("QUANTIZE", [x], d.result(x.shape, scale=scale))


def pad(d, x):
    widths = d.rng.integers(0, 3, (len(x.shape), 2))
    if len(x.shape) == 4 and d.pick(False, True, True):
        widths[::3] = 0
    y = d.result(x.shape + widths.sum(1), x)
    if d.pick(False, True):
        return d.add("PAD", [x, widths.tolist()], y)
    return d.add("PADV2", [x, widths.tolist(), d.constant((), x)], y)


def reshape(d, x, shape=None):
    shape = list(shape or d.pick((-1,), (1, -1, x.shape[0]), x.shape[::-1]))
    y = d.result(np.zeros(x.shape).reshape(shape).shape, x)
    return d.add("RESHAPE", [x, shape][: d.pick(1, 2)], y, "Reshape", newShape=shape)


def transpose(d, x):
    order = d.rng.permutation(len(x.shape)).tolist()
    return d.add("TRANSPOSE", [x, order], d.result([x.shape[axis] for axis in order], x))


def reverse(d, x):
    axis = d.number(-len(x.shape), len(x.shape) - 1)
    return d.add("REVERSE_V2", [x, [axis]], d.result(x.shape, x))


def tile(d, x):
    times = [d.pick(1, 1, 2, 3) for _ in x.shape]
    return d.add("TILE", [x, times], d.result(np.multiply(x.shape, times), x))


def mirror_pad(d, x):
    symmetric = d.pick(0, 1)
    widths = [[d.number(0, min(n - 1 + symmetric, 2)) for _ in "ab"] for n in x.shape]
    y = d.result(x.shape + np.sum(widths, 1), x)
    return d.add("MIRROR_PAD", [x, widths], y, "MirrorPad", mode=symmetric)


def slice_(d, x):
    begin = [d.number(0, n // 2) for n in x.shape]
    shape = [d.number(1, n - b) for n, b in zip(x.shape, begin, strict=True)]
    size = [-1 if b + s == n else s for n, b, s in zip(x.shape, begin, shape, strict=True)]
    return d.add("SLICE", [x, begin, size], d.result(shape, x))


def strided_slice(d, x):
    index = []
    for n in x.shape:
        part = slice(
            d.pick(None, d.number(-n, n)), d.pick(None, d.number(-n, n + 2)), d.pick(1, 2, -1, -3)
        )
        part = part if range(n)[part] else slice(None, None, 1)
        index.append(d.pick(part, part, part, d.number(-n, n - 1)))
    if len(index) > 2 and d.pick(False, True):
        index[:2] = d.pick([...], [..., None]) if len(index) < 4 else [...]
    parts = [
        slice(i, i + 1, 1) if isinstance(i, int) else i if isinstance(i, slice) else slice(0, 0, 1)
        for i in index
    ]

    def mask(flags):
        return sum(flag << position for position, flag in enumerate(flags))

    return d.add(
        "STRIDED_SLICE",
        [x, *([getattr(part, end) or 0 for part in parts] for end in ("start", "stop", "step"))],
        d.result(np.zeros(x.shape)[tuple(index)].shape, x),
        "StridedSlice",
        beginMask=mask(part.start is None for part in parts),
        endMask=mask(part.stop is None for part in parts),
        ellipsisMask=mask(i is ... for i in index),
        newAxisMask=mask(i is None for i in index),
        shrinkAxisMask=mask(isinstance(i, int) for i in index),
    )


def _with(shape, axis, size):
    shape = list(shape)
    shape[axis] = size
    return shape


def split(d, x):
    axis = d.number(-len(x.shape), len(x.shape) - 1)
    count = max(n for n in (1, 2, 3) if x.shape[axis] % n == 0)
    parts = [d.result(_with(x.shape, axis, x.shape[axis] // count), x) for _ in range(count)]
    return d.pick(*d.add("SPLIT", [[axis], x], parts, "Split", numSplits=count))


def split_v(d, x):
    axis = d.number(-len(x.shape), len(x.shape) - 1)
    first = d.number(1, x.shape[axis])
    sizes = [n for n in (first, x.shape[axis] - first) if n]
    parts = [d.result(_with(x.shape, axis, size), x) for size in sizes]
    inputs = [x, d.pick(sizes, [-1, *sizes[1:]]), [axis]]
    return d.pick(*d.add("SPLIT_V", inputs, parts, "SplitV", numSplits=len(sizes)))


def unpack(d, x):
    axis = int(np.argmin(x.shape)) - d.pick(0, len(x.shape))
    parts = [d.result(np.delete(x.shape, axis), x) for _ in range(x.shape[axis])]
    return d.pick(*d.add("UNPACK", [x], parts, "Unpack", num=len(parts), axis=axis))


def pack(d, x):
    parts = [x, *(d.pick(d.input, d.constant)(x.shape, x) for _ in range(d.number(0, 2)))]
    axis = d.number(-len(x.shape) - 1, len(x.shape))
    y = d.result(np.stack([np.zeros(x.shape)] * len(parts), axis).shape, x)
    return d.add("PACK", parts, y, "Pack", valuesCount=len(parts), axis=axis)


def concatenation(d, x):
    axis, like = d.number(-len(x.shape), len(x.shape) - 1), x if d.dtype != "uint8" else None
    others = [d.pick(d.input, d.constant)(_with(x.shape, axis, d.number(1, 5)), like) for _ in "ab"]
    parts = d.pick([x, *others], [others[0], x], [x, x])
    y = d.result(_with(x.shape, axis, sum(part.shape[axis] for part in parts)), d.pick(x, like))
    return d.add("CONCATENATION", parts, y, "Concatenation", axis=axis)


def space_to_depth_and_back(d, x):
    x = as_int8(d, x) if x.dtype == "int16" else x  # LiteRT has no int16 kernel for these.
    block = d.number(1, 3)
    extra = [[0, 0], *([0, -n % block] for n in x.shape[1:3]), [0, 0]]
    x = d.add("PAD", [x, extra], d.result(x.shape + np.sum(extra, 1), x))
    batch, height, width, channels = x.shape
    deep = d.result((batch, height // block, width // block, channels * block**2), x)
    d.add("SPACE_TO_DEPTH", [x], deep, "SpaceToDepth", blockSize=block)
    return d.add("DEPTH_TO_SPACE", [deep], d.result(x.shape, x), "DepthToSpace", blockSize=block)


def resize(operator):
    def recipe(d, x):
        corners, centres = d.pick((False, False), (True, False), (False, True))
        sides = [d.pick(n, 2 * n, 3 * n, d.number(1, 2 * n + 3)) for n in x.shape[1:3]]
        if operator == "RESIZE_BILINEAR" and d.dtype == "uint8":
            sides = [(n - corners) * d.pick(1, 2, 4) + corners for n in x.shape[1:3]]
        y = d.result((x.shape[0], *sides, x.shape[3]), x)
        options = operator.title().replace("_", "")
        return d.add(
            operator, [x, sides], y, options, alignCorners=corners, halfPixelCenters=centres
        )

    return recipe


def computed_reshape(d, x):
    """Flatten, as converters spell it for a batch of unknown size."""
    model = d.model
    shape = d.add("SHAPE", [x], model.tensor([len(x.shape)], "int32"), "Shape", outType=2)
    batch = model.tensor((), "int32")
    d.add("STRIDED_SLICE", [shape, [0], [1], [1]], batch, "StridedSlice", shrinkAxisMask=1)
    flat = d.add(
        "PACK", [batch, model.constant(-1)], model.tensor([2], "int32"), "Pack", valuesCount=2
    )
    return d.add("RESHAPE", [x, flat], d.result((x.shape[0], math.prod(x.shape[1:])), x))
