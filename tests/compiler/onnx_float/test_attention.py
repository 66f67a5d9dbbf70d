"""Attention and its masks. Each model is read with a mask that leaves nothing out."""

import numpy as np
import pytest
from onnx import TensorProto

from systolica.compiler.real.attention import Attention
from systolica.compiler.real.graph import Constant, Host, Input
from tests.compiler.onnx_float.models import Sketch, host_operators, kinds

BATCH, HEADS, TOKENS, DEPTH = 2, 4, 5, 3
WIDTH = HEADS * DEPTH
KEEP = np.array([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1]]).reshape(BATCH, 1, 1, TOKENS)
NO_KEYS = KEEP * np.array([1, 0]).reshape(BATCH, 1, 1, 1)
CAUSAL = np.tri(TOKENS, dtype=bool)
MICROSOFT = {"domain": "com.microsoft"}


def heads(s, x, count=HEADS):
    split = s.Reshape(s.linear(x, WIDTH, count * DEPTH), [BATCH, TOKENS, count, DEPTH])
    return s.Transpose(split, perm=[0, 2, 1, 3])


def layer(s, x, shares, operand=heads):
    scores = s.MatMul(s.Mul(heads(s, x), 0.5), s.Transpose(operand(s, x), perm=[0, 1, 3, 2]))
    mixed = s.Transpose(s.MatMul(shares(scores), operand(s, x)), perm=[0, 2, 1, 3])
    return s.linear(s.Reshape(mixed, [BATCH, TOKENS, WIDTH]), WIDTH, WIDTH)


def flags(s, dtype, test=KEEP):
    return s.input(np.ones(test.shape, dtype), test.astype(dtype))


def penalty(s, keep):
    return s.Mul(s.Sub(1.0, s.Cast(keep, to=TensorProto.FLOAT)), -1e9)


def merged_heads(s, x):
    masked = s.Reshape(s.Add(x, penalty(s, flags(s, np.int64))), [BATCH * HEADS, TOKENS, TOKENS])
    return s.Reshape(s.Add(masked, s.normal(TOKENS, TOKENS)), [BATCH, HEADS, TOKENS, TOKENS])


def less_the_largest(s, x):
    masked = s.Add(x, penalty(s, flags(s, np.int64)))
    return s.Sub(masked, s.ReduceMax(masked, axes=[-1]))


MASKS = {
    "less_the_largest": less_the_largest,
    "integers": lambda s, x: s.Add(x, penalty(s, flags(s, np.int64))),
    "floats_first": lambda s, x: s.Add(penalty(s, flags(s, np.float32)), x),
    "subtracted": lambda s, x: s.Sub(x, s.Mul(s.Sub(1.0, flags(s, np.float32)), 1e4)),
    "given": lambda s, x: s.Add(x, s.data(TOKENS, TOKENS)),
    "selected": lambda s, x: s.Where(flags(s, bool), x, -np.inf),
    "filled": lambda s, x: s.Where(s.Not(flags(s, bool)), -1e9, x),
    "causal": lambda s, x: s.Where(CAUSAL, x, -1e4),
    "then_scaled": lambda s, x: s.Div(s.Add(x, s.normal(HEADS, TOKENS, TOKENS)), 3.0),
    "floored": lambda s, x: s.Max(s.Add(x, penalty(s, flags(s, bool))), -3e38),
    "merged_heads": merged_heads,
}


@pytest.mark.parametrize("name", MASKS)
def test_any_mask_is_one_input_of_attention(name):
    s = Sketch()
    graph = s.check(layer(s, s.data(BATCH, TOKENS, WIDTH), lambda x: s.Softmax(MASKS[name](s, x))))
    assert [k for k in kinds(graph) if k != "Host"] == [
        *["Convolution"] * 3,
        "Attention",
        "Convolution",
    ]
    (node,) = (node for node in graph.nodes() if isinstance(node, Attention))
    assert isinstance(node.inputs[3], Constant | Host | Input)


def test_layers_share_a_mask_which_has_no_repeats():
    s = Sketch()
    keep = s.Expand(flags(s, bool), [BATCH, 1, TOKENS, TOKENS])
    x = s.data(BATCH, TOKENS, WIDTH)
    for _ in range(2):
        x = layer(s, x, lambda scores: s.Softmax(s.Add(scores, s.Where(keep, 0.0, -1e9))))
    assert [n.shape for n in s.check(x).nodes() if isinstance(n, Host)] == [KEEP.shape]


def guarded(keep, fill):
    """The kinds of nodes in a layer whose softmax has a guard against NaN."""
    s = Sketch()

    def shares(scores):
        raw = s.Softmax(s.Add(scores, s.Where(flags(s, bool, keep), 0.0, fill)))
        return s.Where(s.IsNaN(raw), 0.0, raw)

    return kinds(s.check(layer(s, s.data(BATCH, TOKENS, WIDTH), shares)))


@pytest.mark.parametrize(("fill", "products"), [(-np.inf, 1), (-1e9, 0)])
def test_a_guard_against_nan_stays_only_where_a_row_can_be_empty(fill, products):
    found = guarded(NO_KEYS, fill)
    assert (found.count("Attention"), found.count("Multiply")) == (1, products)
    assert "View" not in found


@pytest.mark.parametrize("keep", [KEEP, 0 * KEEP])
def test_a_guard_against_nan_for_one_sequence_is_on_chip_too(keep):
    found = guarded(keep[:1], -np.inf)
    assert (found.count("Attention"), found.count("Multiply")) == (1, 1)


def test_grouped_queries_read_the_keys_once():
    def repeated(s, x):
        copies = s.Expand(s.Unsqueeze(heads(s, x, 2), [2]), [BATCH, 2, 2, TOKENS, DEPTH])
        return s.Reshape(copies, [BATCH, HEADS, TOKENS, DEPTH])

    s = Sketch()
    graph = s.check(layer(s, s.data(BATCH, TOKENS, WIDTH), s.Softmax, repeated))
    assert kinds(graph) == [*["Convolution"] * 3, "Attention", "Convolution"]


@pytest.mark.parametrize(
    "shares",
    [
        lambda s, x: s.Softmax(x, axis=2),
        lambda s, x: s.Transpose(s.Softmax(x), perm=[0, 1, 3, 2]),
        lambda s, x: s.Softmax(s.Tanh(x)),
        lambda s, x: s.Mul(s.Softmax(x), s.normal(TOKENS)),
        lambda s, x: s.Softmax(s.Where(CAUSAL, x, 0.0)),
    ],
)
def test_look_alikes_stay_general_nodes(shares):
    s = Sketch()
    found = kinds(s.check(layer(s, s.data(BATCH, TOKENS, WIDTH), lambda x: shares(s, x))))
    assert "Attention" not in found
    assert "Host" not in found


@pytest.mark.parametrize(
    "mask",
    [
        lambda s, keep: keep,
        lambda s, keep: s.Where(keep, 0.0, -np.inf),
        lambda s, keep: s.Where(keep, 0.0, float(np.finfo(np.float32).min)),
    ],
)
def test_the_attention_operator_on_a_query_without_keys(mask):
    s = Sketch(opset=23)
    x = s.data(BATCH, TOKENS, WIDTH)
    keep = s.Expand(flags(s, bool, NO_KEYS), [BATCH, 1, TOKENS, TOKENS])
    graph = s.check(s.Attention(heads(s, x), heads(s, x), heads(s, x), mask(s, keep)))
    assert "Attention" in kinds(graph)


def test_the_runtime_s_own_attention_operators():
    s = Sketch()
    x = s.data(BATCH, TOKENS, WIDTH)
    keep = flags(s, np.int32, KEEP[:, 0, 0])
    lengths = s.input(np.int32([5, 5]), np.int32([2, 4]))
    for mask in (keep, lengths):
        weights = s.normal(WIDTH, 3 * WIDTH) / 4
        x = s.Attention(x, weights, s.normal(3 * WIDTH), mask, num_heads=HEADS, **MICROSOFT)
    x = s.MultiHeadAttention(x, x, x, s.normal(3 * WIDTH), keep, num_heads=HEADS, **MICROSOFT)
    assert kinds(s.check(x)).count("Attention") == 3


def test_a_classifier_s_bias_is_no_mask():
    s = Sketch()
    graph = s.check(s.Softmax(s.Add(s.linear(s.data(1, 8), 8, 4), s.normal(4))))
    assert kinds(graph) == ["Convolution", "Softmax"]
    assert len(graph.outputs[0].node.inputs) == 1
    assert not host_operators(graph)


@pytest.mark.parametrize("name", MASKS)
def test_a_softmax_that_is_spelled_out_is_attention_too(name):
    def shares(scores):
        terms = s.Exp(MASKS[name](s, scores))
        return s.Div(terms, s.ReduceSum(terms, [-1]))

    s = Sketch()
    assert "Attention" in kinds(s.check(layer(s, s.data(BATCH, TOKENS, WIDTH), shares)))


def angles(s, pairs):
    turns = s.normal(16, pairs)
    return np.cos(turns), np.sin(turns)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [[3], [[0, 1, 2, 3, 4], [7, 5, 3, 1, 9]]])
@pytest.mark.parametrize("settings", [{}, {"num_heads": 1, "rotary_embedding_dim": 8}])
def test_the_runtime_s_own_rotary_embedding(interleaved, positions, settings):
    s = Sketch()
    given = s.input(np.zeros_like(positions), np.array(positions))
    x = s.data(BATCH, TOKENS, 16)
    y = s.RotaryEmbedding(x, given, *angles(s, 4), interleaved=interleaved, **settings, **MICROSOFT)
    assert "RotaryEmbedding" not in host_operators(s.check(y))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("settings", [{}, {"do_rotary": 1}, {"local_window_size": 3}])
def test_the_runtime_s_own_grouped_queries(packed, settings):
    s = Sketch()
    operands = [s.data(BATCH, TOKENS, 16 * count) for count in ([8] if packed else [4, 2, 2])]
    last = s.input(np.int32([4, 4]), np.int32([4, 2]))
    tables = angles(s, 8) if "do_rotary" in settings else ()
    inputs = [*operands, *[""] * (5 - len(operands)), last, np.int32(TOKENS), *tables]
    results = s.GroupQueryAttention(
        *inputs, outputs=3, num_heads=4, kv_num_heads=2, **settings, **MICROSOFT
    )
    assert "Attention" in kinds(s.check(*results))
