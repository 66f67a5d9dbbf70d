"""The Llama family: rotary embeddings, grouped queries, RMS norms and gated feed-forward blocks.

Its members differ in little. Mistral has a sliding window, Qwen2 adds biases to queries, keys and
values, and Qwen3 normalises each head of its queries and keys.
"""

from functools import partial

from systolica.compiler.frontends.checkpoint import layers, rotary
from systolica.compiler.frontends.checkpoint.folder import Settings, Weights
from systolica.compiler.real.builder import RealBuilder
from systolica.compiler.real.decoder import (
    KEYS,
    QUERIES,
    RESIDUAL,
    VALUES,
    Block,
    Decoder,
    TokenGraph,
    token_input,
)
from systolica.compiler.real.graph import Input, Node
from systolica.compiler.real.pointwise import Multiply
from systolica.errors import Error
from systolica.isa.program import Layer

FAMILY = ("llama", "mistral", "qwen2", "qwen3")
USUAL_WINDOW = 4096
QWEN_FULL_BLOCKS = 28
QWEN3_DEPTH = 128
"""The defaults of ``transformers``."""
DEEPEST_HEAD = 2**16
"""The rotary tables are made before any tensor's shape confirms a head's depth."""


def decoder(settings: Settings, weights: Weights) -> Decoder:
    """The model."""
    kind = settings.get("model_type", str)
    channels = settings.count("hidden_size")
    heads = settings.count("num_attention_heads")
    key_heads = settings.count("num_key_value_heads", heads)
    usual_depth = QWEN3_DEPTH if kind == "qwen3" else channels // heads
    depth = settings.count("head_dim", usual_depth, most=DEEPEST_HEAD)
    neurons = settings.count("intermediate_size")
    epsilon = settings.number("rms_norm_eps", 1e-6)
    function = settings.get("hidden_act", str, "silu")
    if heads % key_heads:
        raise Error(f"config.json: {heads} heads of queries cannot share {key_heads} of keys")
    embeddings = weights.get("embed_tokens.weight", settings.count("vocab_size"), channels)
    tables = rotary.tables(rotary.frequencies(settings, depth))

    def linear(name: str, x: Node, outputs: int) -> Node:
        matrix = weights.get(f"{name}.weight", outputs, x.channels)
        bias = weights.get(f"{name}.bias", outputs) if f"{name}.bias" in weights else None
        return layers.linear(name, x, matrix, bias)

    def norm(name: str, x: Node) -> Node:
        return layers.norm(weights, name, x, epsilon, centred=False)

    def turned(name: str, x: Node, count: int, angles: list[Input]) -> Node:
        projected = linear(f"{name}_proj", x, count * depth)
        builder = RealBuilder(projected.layer)
        by_head = builder.reshape(projected, (-1, count, depth))
        if kind == "qwen3":
            by_head = norm(f"{name}_norm", by_head)
        return builder.reshape(rotary.turned(by_head, angles), projected.shape)

    def before(name: str) -> TokenGraph:
        x = token_input(RESIDUAL, channels)
        angles = [token_input(table, 1, depth) for table in tables]
        normal = norm(f"{name}.input_layernorm", x)
        outputs = {
            QUERIES: turned(f"{name}.self_attn.q", normal, heads, angles),
            KEYS: turned(f"{name}.self_attn.k", normal, key_heads, angles),
            VALUES: linear(f"{name}.self_attn.v_proj", normal, key_heads * depth),
        }
        return TokenGraph.of([x, *angles], outputs)

    def after(name: str) -> TokenGraph:
        x = token_input(RESIDUAL, channels)
        attended, copy = layers.attended(f"{name}.self_attn", heads * depth)
        middle = layers.plus(x, linear(f"{name}.self_attn.o_proj", copy, channels))
        normal = norm(f"{name}.post_attention_layernorm", middle)
        gate = layers.activation(function, linear(f"{name}.mlp.gate_proj", normal, neurons))
        factors = gate, linear(f"{name}.mlp.up_proj", normal, neurons)
        hidden = Multiply(layer=Layer(f"{name}.mlp", "Mul"), inputs=factors, shape=gate.shape)
        result = layers.plus(middle, linear(f"{name}.mlp.down_proj", hidden, channels))
        return TokenGraph.of([x, attended], {RESIDUAL: result})

    def block(index: int) -> Block:
        name = f"layers.{index}"
        return Block(name, before(name), after(name), heads, depth**-0.5, _window(settings, index))

    tied = settings.get("tie_word_embeddings", bool, False)
    return Decoder(
        embeddings,
        tables,
        entry=None,
        blocks=layers.stack(block, settings.count("num_hidden_layers")),
        head=partial(layers.head, weights, embeddings, "norm", epsilon, centred=False, tied=tied),
        longest_context=settings.count("max_position_embeddings", 2048),
    )


def _window(settings: Settings, block: int) -> int | None:
    """The sliding window of a block, if it has one."""
    kind = settings.get("model_type", str)
    if kind == "llama" or settings.entries.get("sliding_window", USUAL_WINDOW) is None:
        return None
    if kind != "mistral":
        types = settings.get("layer_types", list, [])
        is_late = block >= settings.get("max_window_layers", int, QWEN_FULL_BLOCKS)
        slides = types[block : block + 1] == ["sliding_attention"] if types else is_late
        if not (slides and settings.get("use_sliding_window", bool, False)):
            return None
    return settings.count("sliding_window", USUAL_WINDOW)
