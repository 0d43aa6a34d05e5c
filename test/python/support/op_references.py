"""Each differentiable op and option as a small FP32 program, beside the same in PyTorch."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from kernel_cases import GATED, PLAIN
from program_builder import Program, Type

SEED = [-0x0123_4567_89AB_CDEF, 0x3_0000_0009]
TOKENS = ("batch", "seq")


@dataclass(frozen=True)
class Case:
    """`reference` takes the program's inputs by name, and returns `y`."""

    program: Program
    reference: Callable


def _program():
    return Program(batch=3, seq=6)


def _input(program, name, shape):
    """Its values keep 1/32 away from every multiple of 1/16, where functions have their kinks."""
    return program.input(
        name, shape, "f32", lambda rng, live: (np.floor(rng.normal(0, 24, live)) + 0.5) / 16
    )


def _case(program, y, reference):
    program.output("y", y)
    return Case(program, reference)


def _situ(a, b, beta1=4, beta2=25):
    return beta1 * torch.tanh(a / beta1) * torch.sigmoid(a) * beta2 * torch.tanh(b / beta2)


def _clamped(a, b, limit=7, alpha=1.702, offset=1):
    a = a.clamp(max=limit)
    return a * torch.sigmoid(alpha * a) * (b.clamp(-limit, limit) + offset)


# Those that torch.nn.functional lacks, or defines otherwise.
_FUNCTIONS = {
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "erf_gelu": functional.gelu,
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "srelu": lambda x: functional.relu(x) ** 2,
    "clamped_swiglu": _clamped,
    "situ_glu": _situ,
}
# The function that each of these applies to its first half; for any other NAME_glu, it is NAME.
_GATES = {"geglu": "gelu", "erf_geglu": "erf_gelu", "qgeglu": "qgelu", "swiglu": "silu"}
_GATES |= {"reglu": "relu", "sreglu": "srelu", "glu": "sigmoid"}


def _activate(kind, *operands):
    if kind in _FUNCTIONS:
        return _FUNCTIONS[kind](*operands)
    if kind in GATED:
        a, b = operands
        return _activate(_GATES.get(kind, kind.removesuffix("_glu")), a) * b
    return getattr(functional, kind)(*operands)


def activation(kind, *parameters):
    program = _program()
    x = _input(program, "x", [*TOKENS, 10])
    listed = f"{{parameters = array<f32: {str(parameters)[1:-1]}>}}" if parameters else ""
    result = x.type.with_columns(5 if kind in GATED else 10)
    y = program.op(f"activation {kind} $ {listed}", [x], result)
    if kind in PLAIN:
        return _case(program, y, lambda x: _activate(kind, x))
    return _case(program, y, lambda x: _activate(kind, *x.chunk(2, -1), *parameters))


def norm(kind, *, width=12, beta=False, zero_centered=False):
    program = _program()
    operands = [_input(program, "x", [*TOKENS, 12]), _input(program, "gamma", [width])]
    operands += [_input(program, "beta", [width])] if beta else []
    attributes = "epsilon = 0.25 : f32" + ", zero_centered" * zero_centered
    y = program.op(f"norm {kind} @ {{{attributes}}}", operands, operands[0].type)

    def reference(x, gamma, beta=None):
        heads, gain = x.unflatten(-1, (-1, width)), gamma + float(zero_centered)
        if kind == "rms":
            return functional.rms_norm(heads, [width], gain, 0.25).flatten(-2)
        return functional.layer_norm(heads, [width], gain, beta, 0.25).flatten(-2)

    return _case(program, y, reference)


def rope(attributes, frequencies):
    program = _program()
    x = _input(program, "x", [*TOKENS, 16])
    positions = program.input(
        "positions", TOKENS, "i32", lambda rng, live: rng.integers(0, 9, live)
    )
    y = program.op(f"rope @ {{head_dim = 8{attributes}}}", [x, positions], x.type)

    def reference(x, positions):
        heads = x.unflatten(-1, (2, 8))
        turned, kept = heads[..., : 2 * len(frequencies)], heads[..., 2 * len(frequencies) :]
        angles = positions[..., None, None] * torch.tensor(frequencies, dtype=x.dtype)
        turn = torch.exp((-1j if "inverse" in attributes else 1j) * angles)
        if "interleaved" in attributes:
            pairs = torch.complex(turned[..., ::2], turned[..., 1::2]) * turn
            return torch.cat([torch.view_as_real(pairs).flatten(-2), kept], -1).flatten(-2)
        pairs = torch.complex(*turned.chunk(2, -1)) * turn
        return torch.cat([pairs.real, pairs.imag, kept], -1).flatten(-2)

    return _case(program, y, reference)


def _philox(counter, key):
    keys = [key % 2**32, key >> 32]
    for _ in range(10):
        (high0, low0), (high1, low1) = (
            divmod(counter[0] * 0xD2511F53, 2**32),
            divmod(counter[2] * 0xCD9E8D57, 2**32),
        )
        counter = [high1 ^ counter[1] ^ keys[0], low1, high0 ^ counter[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return np.array(counter, "<u4").view("<u2")


def _drop(x, rate, stream=0):
    key, offset = (SEED[0] + stream * 0x9E3779B97F4A7C15) % 2**64, SEED[1]
    bits = [
        _philox([column // 8, row, offset % 2**32, offset >> 32], key)[column % 8]
        for row in range(math.prod(x.shape[:-1]))
        for column in range(x.shape[-1])
    ]
    return x * torch.tensor(np.array(bits) >= round(rate * 65536)).reshape(x.shape) / (1 - rate)


def dropout(stream):
    program = _program()
    operands = [_input(program, "x", [*TOKENS, 19]), program.constant("seed", SEED, "i64")]
    y = program.op(f"dropout @ {{rate = 0.3 : f32, stream = {stream}}}", operands, operands[0].type)
    return _case(program, y, lambda x, seed: _drop(x, 0.3, stream))


def _visible(queries, keys, shape, options):
    """Which keys each query of a sequence of these lengths sees."""
    i, j = torch.arange(shape[0])[:, None], torch.arange(shape[1])
    distance = j - i - (keys - queries if options.get("bottom_right") else 0)
    right = 0 if options.get("causal") else options.get("window_right", math.inf)
    within = (distance >= -options.get("window_left", math.inf)) & (distance <= right)
    return within & (i < queries) & (j < keys)


def attention(queries=5, keys=5, *, heads=2, kv_heads=2, value_dim=4, lengths=None, **options):
    program = Program(batch=3)
    operands = [
        program.input("q", ["batch", queries, heads * 4], "f32"),
        program.input("k", ["batch", keys, kv_heads * 4], "f32"),
        program.input("v", ["batch", keys, kv_heads * value_dim], "f32"),
    ]
    syntax = "attention $, $, $"
    if lengths:
        syntax += " lengths $, $"
        for name, values in zip(("query_lengths", "key_lengths"), lengths, strict=True):
            operands.append(program.input(name, ["batch"], "i32", lambda rng, live, v=values: v))
    if "dropout" in options:
        syntax += " seed $"
        operands.append(program.constant("seed", SEED, "i64"))
    config = "".join(f", {name} = {str(value).lower()}" for name, value in options.items())
    y, _ = program.op(
        f"{syntax} <heads = {heads}, kv_heads = {kv_heads}{config}>",
        operands,
        operands[0].type.with_columns(heads * value_dim),
        Type(("batch", heads, queries), "f32"),
    )

    def reference(q, k, v, **_):
        q = q.unflatten(-1, (heads, -1))
        k, v = (
            t.unflatten(-1, (kv_heads, -1)).repeat_interleave(heads // kv_heads, 2) for t in (k, v)
        )
        live = zip(*lengths, strict=True) if lengths else [(queries, keys)] * len(q)
        visible = torch.stack([_visible(*pair, (queries, keys), options) for pair in live])[:, None]
        scores = torch.einsum("bihd,bjhd->bhij", q, k) * options.get("scale", 0.5)
        weights = scores.masked_fill(~visible, -1e30).softmax(-1) * visible
        if "dropout" in options:
            weights = _drop(weights, options["dropout"])
        return torch.einsum("bhij,bjhd->bihd", weights, v).flatten(-2)

    return _case(program, y, reference)


def clear_padding(lengths):
    program = Program(batch=3)
    x = program.input("x", ["batch", 5, 8], "f32")
    counts = program.input("lengths", ["batch"], "i32", lambda rng, live: lengths)
    is_token = torch.arange(5) < torch.tensor(lengths)[:, None]
    y = program.op("clear_padding @", [x, counts], x.type)
    return _case(program, y, lambda x, **_: x * is_token[..., None])


def dense(x_shape, w_shape, x_axes, w_axes, *, bias=True):
    program = _program()
    x_kept = [size for axis, size in enumerate(x_shape) if axis not in x_axes]
    w_kept = [size for axis, size in enumerate(w_shape) if axis not in w_axes]
    operands = [_input(program, "x", x_shape), _input(program, "w", w_shape)]
    operands += [_input(program, "b", w_kept)] if bias else []
    y = program.op(
        f"dense @ contract {x_axes} x {w_axes}", operands, Type((*x_kept, *w_kept), "f32")
    )
    return _case(program, y, lambda x, w, b=0: torch.tensordot(x, w, (x_axes, w_axes)) + b)


def simple(syntax, shapes, result, reference):
    """An op whose operands are called `a` and `b`."""
    program = _program()
    operands = [_input(program, name, shape) for name, shape in zip("ab", shapes, strict=False)]
    return _case(program, program.op(syntax, operands, Type(tuple(result), "f32")), reference)


def shared_weight():
    """Values with several uses: a residual around one weight that is applied twice."""
    program = _program()
    x, w = program.input("x", [*TOKENS, 7], "f32"), program.parameter("w", [7, 7], "f32", 0.4)
    hidden = program.op("dense @ contract [2] x [1]", [x, w], x.type)
    hidden = program.op("activation silu $", [hidden], x.type)
    hidden = program.op("dense @ contract [2] x [1]", [hidden, w], x.type)
    y = program.op("add @", [x, hidden], x.type)
    return _case(program, y, lambda x, w: x + functional.silu(x @ w.T) @ w.T)


_ROWS = [*TOKENS, 8]
_LENGTHS = ([5, 2, 4], [3, 7, 0])

CASES = {kind: activation(kind) for kind in PLAIN + GATED} | {
    "clamped_swiglu-parameters": activation("clamped_swiglu", 1.0, 1.25, 0.5),
    "situ_glu-parameters": activation("situ_glu", 2.0, 3.0),
    "layer_norm": norm("layer", beta=True),
    "layer_norm-no-beta": norm("layer"),
    "layer_norm-zero-centered-per-head": norm("layer", width=4, beta=True, zero_centered=True),
    "rms_norm": norm("rms"),
    "rms_norm-zero-centered-per-head": norm("rms", width=6, zero_centered=True),
    "rope": rope("", [1, 0.1, 0.01, 0.001]),
    "rope-interleaved-inverse": rope(", interleaved, inverse", [1, 0.1, 0.01, 0.001]),
    "rope-partial": rope(", rotary_dim = 4, base = 16.0", [1, 0.25]),
    "rope-listed": rope(
        ", rotary_dim = 4, interleaved, frequencies = array<f32: 0.5, 2.0>", [0.5, 2]
    ),
    "dropout": dropout(0),
    "dropout-stream": dropout(5),
    "attention": attention(),
    "attention-causal": attention(causal=True),
    "attention-grouped-scaled": attention(heads=4, kv_heads=2, value_dim=6, scale=0.25),
    "attention-top-left": attention(4, 7, causal=True),
    "attention-bottom-right": attention(4, 7, causal=True, bottom_right=True),
    "attention-blind-queries": attention(7, 4, causal=True, bottom_right=True),
    "attention-window": attention(7, 7, window_left=2, window_right=1),
    "attention-lengths": attention(5, 7, lengths=_LENGTHS),
    "attention-lengths-window": attention(
        5, 7, lengths=_LENGTHS, causal=True, bottom_right=True, window_left=1
    ),
    "clear_padding": clear_padding([5, 2, 0]),
    "attention-dropout": attention(5, 11, kv_heads=1, dropout=0.25),
    "attention-long": attention(300, 280, heads=1, kv_heads=1, causal=True, window_left=100),
    "dense": dense(_ROWS, [5, 8], [2], [1]),
    "dense-in-out": dense(_ROWS, [8, 5], [2], [0], bias=False),
    "dense-heads-out": dense(_ROWS, [8, 2, 3], [2], [0]),
    "dense-heads-in": dense([*TOKENS, 2, 4], [2, 4, 5], [2, 3], [0, 1]),
    "dense-scattered": dense([4, "seq", 3], [3, 5, 4], [2, 0], [0, 2]),
    "dense-many-tiles": dense([270, 20], [260, 20], [1], [1]),
    "add": simple("add @", [_ROWS, _ROWS], _ROWS, lambda a, b: a + b),
    "add-vector": simple("add @", [_ROWS, [8]], _ROWS, lambda a, b: a + b),
    "convert": simple("convert @", [_ROWS], _ROWS, lambda a: a),
    "copy": simple("copy @", [_ROWS], _ROWS, lambda a: a),
    "slice-columns": simple("slice $ axis 2 from 1", [_ROWS], [*TOKENS, 3], lambda a: a[..., 1:4]),
    "slice-rows": simple("slice $ axis 0 from 2", [[5, 2, 3]], [2, 2, 3], lambda a: a[2:4]),
    "concat-columns": simple(
        "concat @ axis 2", [_ROWS, [*TOKENS, 3]], [*TOKENS, 11], lambda a, b: torch.cat([a, b], 2)
    ),
    "concat-rows": simple(
        "concat @ axis 0", [[2, 3], [4, 3]], [6, 3], lambda a, b: torch.cat([a, b])
    ),
    "reshape": simple("reshape @", [_ROWS], [*TOKENS, 2, 4], lambda a: a.unflatten(2, (2, 4))),
    "transpose": simple(
        "transpose $ [2, 0, 1]", [["seq", 3, 4]], [4, "seq", 3], lambda a: a.permute(2, 0, 1)
    ),
    "shared-weight": shared_weight(),
}
