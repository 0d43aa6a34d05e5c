"""fused_attn and the modules around it, against plain JAX."""

from jax_support import assert_trees, draw, make_step, on_device, step  # isort: skip  # noqa: F401

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_mlir.jax as te
from jax_meshes import get_resource, make_mesh, place
from te_mlir.jax.attention import (
    AttnBiasType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    ReorderStrategy,
    SequenceDescriptor,
    canonicalize_attn_mask_type,
    fused_attn,
    inverse_reorder_causal_load_balancing,
    is_fused_attn_kernel_available,
    reorder_causal_load_balancing,
)
from te_mlir.jax.flax import DotProductAttention, RelativePositionBiases

BATCH, LENGTH, HEADS, SIZE, SCALE = 2, 16, 4, 8, 0.3
KEY, PLACES = jax.random.key(0), np.arange(LENGTH)
LAGS = PLACES[:, None] - PLACES
LENGTHS = np.array([11, 16]), np.array([13, 5])
IDS = np.array([[0, 1, 1, 1, 1, 0, 0, 2, 2, 2, 2, 2, 3, 3, 0, 0], [1] * 7 + [3] * 9])
IN_SEGMENT = (IDS[:, None, :, None] == IDS[:, None, None]) & (IDS[:, None, None] > 0)


def draw_qkv(kv_heads=2, keys=LENGTH, size=SIZE, dtype=np.float32):
    return (
        draw("q", BATCH, LENGTH, HEADS, size, dtype=dtype),
        *(draw(name, BATCH, keys, kv_heads, size, dtype=dtype) for name in "kv"),
    )


def attend(qkv, mask_type="no_mask", sequences=None, bias=None, **options):
    defaults = {
        "seed": None,
        "attn_bias_type": AttnBiasType.NO_BIAS if bias is None else AttnBiasType.POST_SCALE_BIAS,
        "attn_mask_type": canonicalize_attn_mask_type(mask_type),
        "qkv_layout": QKVLayout.BSHD_BSHD_BSHD,
        "softmax_type": AttnSoftmaxType.VANILLA_SOFTMAX,
        "scaling_factor": SCALE,
        "dropout_probability": 0.0,
        "is_training": True,
    }
    return fused_attn(qkv, bias, sequences, **defaults | options)


def score(qkv):
    query, key = (each.astype(jnp.float32) for each in qkv[:2])
    key = jnp.repeat(key, HEADS // key.shape[2], axis=2)
    return SCALE * jnp.einsum("bqhd,bkhd->bhqk", query, key, precision="highest")


def refer(qkv, seen=True, bias=0, sink=None):
    powers = jnp.where(seen, jnp.exp(score(qkv) + bias), 0)
    total = powers.sum(-1, keepdims=True) + (1e-12 if sink is None else jnp.exp(sink))
    value = jnp.repeat(qkv[2].astype(jnp.float32), HEADS // qkv[2].shape[2], axis=2)
    y = jnp.einsum("bhqk,bkhd->bqhd", powers / total, value, precision="highest")
    return y.astype(qkv[0].dtype)


def within(queries, keys):
    return (PLACES[:, None] < queries[:, None, None, None]) & (keys[:, None, None, None] > PLACES)


SHIFTED = LAGS + (LENGTHS[1] - LENGTHS[0])[:, None, None, None]
SCATTERED = draw("mask", BATCH, HEADS, LENGTH, LENGTH) > 0.5
BY_LENGTHS, BY_IDS = (
    SequenceDescriptor.from_seqlens(LENGTHS),
    SequenceDescriptor.from_segment_ids_and_pos(IDS, np.tile(PLACES, (BATCH, 1))),
)
BY_OFFSETS = SequenceDescriptor.from_seqlens_and_offsets(
    np.array([[4, 5, 2], [7, 9, -1]]), np.array([[1, 7, 12, 14], [0, 7, -1, -1]])
)
PACKED = {"qkv_layout": QKVLayout.THD_THD_THD, "max_segments_per_seq": 3}
# The mask type, the sequences, other options, and what is seen.
MASKS = {
    "window": ("no_mask", None, {"window_size": (3, 1)}, (LAGS <= 3) & (LAGS >= -1)),
    "causal window": ("causal", None, {"window_size": (3, 2)}, (LAGS <= 3) & (LAGS >= 0)),
    "lengths": ("causal_padding", BY_LENGTHS, {}, within(*LENGTHS) & (LAGS >= 0)),
    "padding mask": (
        *("padding_causal_bottom_right", np.uint8(~within(*LENGTHS)), {}),
        within(*LENGTHS) & (SHIFTED >= 0),
    ),
    "any mask": ("causal", SCATTERED, {}, ~SCATTERED & (LAGS >= 0)),
    "five axes": ("causal", SCATTERED[:, None, :1], {}, ~SCATTERED[:, :1] & (LAGS >= 0)),
    "segments": ("padding", BY_IDS, {}, IN_SEGMENT),
    "packed segments": ("padding_causal", BY_IDS, PACKED, IN_SEGMENT & (LAGS >= 0)),
    "packed offsets": ("padding", BY_OFFSETS, PACKED, IN_SEGMENT),
}


@pytest.mark.parametrize("case", MASKS)
def test_masks(case):
    mask_type, sequences, options, seen = MASKS[case]
    with jax.default_device(jax.devices("cpu")[0]):
        ours = step(lambda qkv: attend(qkv, mask_type, sequences, **options), draw_qkv())
        assert_trees(ours, step(lambda qkv: refer(qkv, seen), draw_qkv()), 1e-5)


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("case", ["lengths", "packed segments"])
def test_bf16_with_nan_in_the_padding(case):
    mask_type, sequences, options, seen = MASKS[case]
    qkv = draw_qkv(size=64, dtype=jnp.bfloat16)
    used = (IDS > 0,) * 3 if options else [n[:, None] > PLACES for n in (*LENGTHS, LENGTHS[1])]
    spoilt = tuple(
        jnp.where(m[..., None, None], x, jnp.nan) for m, x in zip(used, qkv, strict=True)
    )
    ours = step(lambda qkv: attend(qkv, mask_type, sequences, **options), spoilt)
    assert_trees(ours, step(lambda qkv: refer(qkv, seen), qkv), 2e-2)


def test_biases_and_sinks():
    bias = draw("bias", 1, HEADS, LENGTH, 12, dtype=np.float32)
    arguments = draw_qkv(keys=12), bias, draw("sink", 1, HEADS, 1, 1, dtype=np.float32)

    def ours(qkv, bias, sink):
        kinds = {
            "attn_bias_type": AttnBiasType.PRE_SCALE_BIAS,
            "softmax_type": AttnSoftmaxType.LEARNABLE_SOFTMAX,
        }
        return attend(qkv, bias=bias, softmax_offset=sink, **kinds) + attend(
            qkv, "causal_bottom_right", bias=bias, softmax_type=AttnSoftmaxType.OFF_BY_ONE_SOFTMAX
        )

    def expected(qkv, bias, sink):
        return refer(qkv, True, SCALE * bias, sink) + refer(qkv, LAGS[:, :12] >= 4, bias, 0.0)

    with jax.default_device(jax.devices("cpu")[0]):
        assert_trees(step(ours, *arguments), step(expected, *arguments), 1e-5)


def test_the_module_takes_each_layout():
    qkv = draw_qkv(kv_heads=HEADS)
    layouts = {"bs3hd": [np.stack(qkv, 2)], "bshd_bs2hd": [qkv[0], np.stack(qkv[1:], 2)]}
    for layout, arrays in layouts.items():
        module = DotProductAttention(
            SIZE,
            HEADS,
            qkv_layout=layout,
            scale_factor=SCALE,
            transpose_batch_sequence=True,
            return_max_logit=True,
        )
        inputs = [each.swapaxes(0, 1) for each in arrays] + [None] * (3 - len(arrays))
        with jax.default_device(jax.devices("cpu")[0]):
            y, maxima = jax.jit(module.apply)({}, *inputs)
        assert_trees(y.swapaxes(0, 1), refer(qkv, LAGS >= 0), 1e-5)
        assert_trees(maxima, jnp.where(LAGS >= 0, score(qkv), -jnp.inf).max((0, 2, 3)), 1e-5)


def test_dropout():
    """With the identity as values, the result is the probabilities."""
    zeros = np.zeros((BATCH, LENGTH, 1, LENGTH), np.float32)
    qkv = zeros, zeros, zeros + np.eye(LENGTH, dtype=np.float32)[:, None]

    @jax.jit
    def run(seed):
        y, pull = jax.vjp(lambda qkv: attend(qkv, seed=seed, dropout_probability=0.25), qkv)
        return y, pull(jnp.ones_like(y))[0][2]

    mesh = make_mesh({"dp": 2})
    with jax.set_mesh(mesh), te.autocast(mesh_resource=get_resource(mesh)):
        (first, gradient), (second, _) = (run(jax.random.PRNGKey(seed)) for seed in (1, 2))
        evaluated = attend(qkv, dropout_probability=0.25, is_training=False)
    assert_trees(first, np.where(first == 0, 0, evaluated / 0.75), 1e-6)
    assert 0.2 < (first == 0).mean() < 0.3
    assert (first[0] != first[1]).mean() > 0.3 < (first != second).mean()
    assert_trees(gradient[:, :, 0, 0], first.sum((1, 2)), 1e-6)


def test_impossible_sequences_make_the_first_token_nan():
    def is_marked(sequences, **options):
        y = jax.jit(lambda each: attend(draw_qkv(), "padding", each, **options))(sequences)
        return np.isnan(y[0, 0]).all() and np.isfinite(y[1]).all()

    describe = SequenceDescriptor.from_segment_ids_and_pos
    lengths, starts = BY_OFFSETS.seqlens[0], BY_OFFSETS.seq_offsets[0]
    with jax.default_device(jax.devices("cpu")[0]):
        assert is_marked(SequenceDescriptor.from_seqlens(np.array([3, 17])))
        assert is_marked(describe(IDS, np.tile(PLACES[::-1], (BATCH, 1))))
        # Too many segments, one in two places, falling numbers, and an overlap.
        for ids in (IDS + (IDS == 3), np.where(IDS == 3, 1, IDS), IDS[:, ::-1]):
            assert is_marked(describe(ids), **PACKED)
        assert is_marked(SequenceDescriptor.from_seqlens_and_offsets(lengths + 1, starts), **PACKED)


@pytest.mark.parametrize(
    ("kind", "kv_heads"), [(AxisType.Auto, 2), (AxisType.Auto, 1), (AxisType.Explicit, 2)]
)
def test_the_batch_and_the_heads_are_split(kind, kv_heads):
    mesh = make_mesh({"dp": 2, "tp": 2}, kind=kind)
    arguments = draw_qkv(kv_heads), draw("bias", 1, HEADS, LENGTH, LENGTH, dtype=np.float32)
    heads = P("dp", None, "tp")
    placed = place(mesh, arguments, ((heads, *[heads if kv_heads > 1 else P("dp")] * 2), P()))
    with jax.set_mesh(mesh), te.autocast(mesh_resource=get_resource(mesh)):
        run = jax.jit(make_step(lambda qkv, bias: attend(qkv, "padding", BY_LENGTHS, bias)))
        compiled = run.lower(*placed).compile()
    assert f"f32[1,{LENGTH},{HEADS // 2 * SIZE}]" in compiled.as_text()
    expected = step(lambda qkv, bias: refer(qkv, within(*LENGTHS), bias), *arguments)
    assert_trees(compiled(*placed), expected, 1e-5)


@pytest.mark.parametrize("strategy", ReorderStrategy)
def test_balanced_context_parallelism(strategy):
    is_striped = strategy == ReorderStrategy.Striped
    order = strategy, 2, 1, 2 if is_striped else None
    first_rank = reorder_causal_load_balancing(PLACES[None], *order)[0, :8].tolist()
    assert first_rank == (
        [0, 1, 4, 5, 8, 9, 12, 13] if is_striped else [0, 1, 2, 3, 12, 13, 14, 15]
    )
    options = {"context_parallel_axis": "cp", "context_parallel_causal_load_balanced": True}
    options |= PACKED | {"stripe_size": 2} if is_striped else {}

    def ours(qkv):
        given = qkv, BY_IDS if is_striped else None
        qkv, sequences = jax.tree.map(lambda x: reorder_causal_load_balancing(x, *order), given)
        y = attend(qkv, "padding_causal", sequences, **options)
        return inverse_reorder_causal_load_balancing(y, *order)

    with jax.set_mesh(make_mesh({"cp": 2})):
        results = step(ours, draw_qkv())
    seen = (LAGS >= 0) & (IN_SEGMENT if is_striped else True)
    assert_trees(results, step(lambda qkv: refer(qkv, seen), draw_qkv()), 1e-5)


def attend_on_ranks(qkv, mask_type, sequences, strategy, balanced=False, ranks=2, **options):
    """Takes and gives tokens in their order."""
    order = ReorderStrategy.DualChunkSwap, ranks, 1
    if balanced and "qkv_layout" in options:
        order = ReorderStrategy.Striped, ranks, 1, options.get("stripe_size")

    def reorder(tree):
        return jax.tree.map(lambda x: reorder_causal_load_balancing(x, *order), tree)

    if balanced:
        qkv, sequences = reorder(qkv), reorder(sequences) if sequences is BY_IDS else sequences
    y = attend(
        qkv,
        mask_type,
        sequences,
        context_parallel_axis="cp",
        context_parallel_strategy=CPStrategy[strategy],
        context_parallel_causal_load_balanced=balanced,
        **options,
    )
    return inverse_reorder_causal_load_balancing(y, *order) if balanced else y


RING_MASKS = MASKS | {
    "causal": ("causal_bottom_right", None, {}, LAGS >= 0),
    "padded": ("padding", BY_LENGTHS, {}, within(*LENGTHS)),
    "causal padded": (
        *("padding_causal", SequenceDescriptor.from_seqlens(LENGTHS[1]), {}),
        within(LENGTHS[1], LENGTHS[1]) & (LAGS >= 0),
    ),
    "striped": ("padding_causal", BY_IDS, PACKED | {"stripe_size": 2}, IN_SEGMENT & (LAGS >= 0)),
}


@pytest.mark.parametrize(
    ("strategy", "case", "balanced", "sizes", "kind"),
    [
        ("RING", "causal", True, {"dp": 2, "cp": 2, "tp": 2}, AxisType.Auto),
        ("RING", "causal padded", False, {"cp": 4}, AxisType.Explicit),
        ("RING", "padded", False, {"cp": 2}, AxisType.Auto),
        ("RING", "striped", True, {"cp": 2}, AxisType.Auto),
        ("RING", "packed offsets", False, {"dp": 2, "cp": 4}, AxisType.Auto),
        ("ALL_GATHER", "causal window", True, {"cp": 4}, AxisType.Auto),
        ("ALL_GATHER", "packed segments", True, {"cp": 4}, AxisType.Auto),
        ("ALL_GATHER", "padded", False, {"tp": 2, "cp": 2}, AxisType.Explicit),
    ],
)
def test_each_strategy_gives_the_results_of_one_device(strategy, case, balanced, sizes, kind):
    mask_type, sequences, options, seen = RING_MASKS[case]
    arguments = draw_qkv(), draw("sink", 1, HEADS, 1, 1, dtype=np.float32)
    mesh, options = make_mesh(sizes, kind=kind), options | {"softmax_type": "learnable"}

    def ours(qkv, sink):
        given = mask_type, sequences, strategy, balanced, sizes["cp"]
        return attend_on_ranks(qkv, *given, softmax_offset=sink, **options)

    with jax.set_mesh(mesh), te.autocast(mesh_resource=get_resource(mesh)):
        results = step(ours, *arguments)
    assert_trees(results, step(lambda qkv, sink: refer(qkv, seen, 0, sink), *arguments), 1e-5)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        # In each of three steps, the keys and values of both passes, and their gradients.
        ("RING", {"collective-permute": 3 * 6}),
        ("ALL_GATHER", {"all-gather": 4, "reduce-scatter": 2}),
    ],
)
def test_only_keys_and_values_travel(strategy, expected):
    mesh = make_mesh({"cp": 4})
    options = {"context_parallel_strategy": strategy, "context_parallel_axis": "cp"}
    module = DotProductAttention(SIZE, HEADS, context_parallel_causal_load_balanced=True, **options)
    qkv = place(mesh, draw_qkv(), P(None, "cp"))
    with jax.set_mesh(mesh):
        lowered = jax.jit(make_step(lambda qkv: module.apply({}, *qkv))).lower(qkv)
    found = re.findall(r"(\d+)\]\S* (all-\S+|collective-\S+|reduce-\S+)\(", lowered.as_text("hlo"))
    assert collections.Counter(found) == {(f"{2 * SIZE}", name): n for name, n in expected.items()}
    assert "all-to-all" not in lowered.compile().as_text()


def test_a_ring_gives_one_gradient_under_scan_and_remat():
    query, key, value = draw_qkv(kv_heads=HEADS)

    def repeat(attention):
        def layer(x, _):
            return x + attention((query, x, value)), None

        return lambda x: jax.lax.scan(jax.checkpoint(layer), x, length=2)[0]

    with jax.set_mesh(make_mesh({"cp": 2})):
        ours = step(repeat(lambda qkv: attend_on_ranks(qkv, "causal", None, "RING")), key)
    assert_trees(ours, step(repeat(lambda qkv: refer(qkv, LAGS >= 0)), key), 1e-5)


def test_dropout_in_a_ring():
    """With the identity as values, the result is the probabilities."""
    zeros = np.zeros((BATCH, LENGTH, 1, LENGTH), np.float32)
    qkv = zeros, zeros, zeros + np.eye(LENGTH, dtype=np.float32)[:, None]
    options = PACKED | {"seed": KEY, "dropout_probability": 0.25}
    whole = SequenceDescriptor.from_segment_ids_and_pos(np.ones_like(IDS))

    def run(qkv):
        y, pull = jax.vjp(
            lambda qkv: attend_on_ranks(qkv, "padding", whole, "RING", **options), qkv
        )
        return y, pull(jnp.ones_like(y))[0][2]

    with jax.set_mesh(make_mesh({"cp": 2})):
        y, gradient = map(np.asarray, jax.jit(run)(qkv))
    assert_trees(y, np.where(y == 0, y, 1 / LENGTH / 0.75), 1e-6)
    assert 0.2 < (y == 0).mean() < 0.3
    assert ((y[0] == 0) != (y[1] == 0)).mean() > 0.3
    assert_trees(gradient[:, :, 0, 0], y.sum((1, 2)), 1e-6)


def test_what_a_ring_cannot_do():
    qkv, bias = draw_qkv(), np.zeros((1, 1, LENGTH, LENGTH), np.float32)

    def call(mask_type="causal", sequences=None, qkv=qkv, strategy="RING", **options):
        return lambda: attend_on_ranks(qkv, mask_type, sequences, strategy, **options)

    calls = {
        "RING takes no bias; use DEFAULT": call(bias=bias),
        "no mask array": call(sequences=SCATTERED),
        "no segment ids outside": call(sequences=BY_IDS),
        "no return_max_logit": call(return_max_logit=True),
        "no window; use ALL_GATHER": call(window_size=(3, 0)),
        "without a causal mask": call("no_mask", strategy="ALL_GATHER", window_size=(3, 1)),
        "unless there are as many keys": call(qkv=draw_qkv(keys=12)),
        "pad both to a multiple of 4": call("no_mask", qkv=draw_qkv(keys=6)),
        "multiple of 32": call(sequences=BY_IDS, balanced=True, stripe_size=8, **PACKED),
        "needs it as context_parallel_axis": lambda: attend(qkv, context_parallel_strategy="ring"),
    }
    mesh = make_mesh({"cp": 2})
    with jax.set_mesh(mesh), te.autocast(mesh_resource=get_resource(mesh)):
        for message, each in calls.items():
            with pytest.raises((ValueError, NotImplementedError), match=message):
                jax.eval_shape(each)
        assert np.isnan(jax.jit(call("padding_causal", BY_LENGTHS))()[0, 0]).all()


@pytest.mark.parametrize("bidirectional", [False, True])
def test_relative_positions_are_those_of_t5(bidirectional):
    torch = pytest.importorskip("torch")
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    leads = torch.arange(150) - torch.arange(140)[:, None]
    buckets = t5.T5Attention._relative_position_bucket(leads, bidirectional, 32, 128).numpy()
    table, module = draw("table", 2, 32, dtype=np.float32), RelativePositionBiases(32, 128, 2)
    bias = module.apply({"params": {"rel_embedding": table}}, 140, 150, bidirectional)
    assert_trees(bias, table[None, :, buckets])


def test_what_is_available():
    def ask(dtype=jnp.bfloat16, layout="thd_thd_thd", bias="no_bias", kv_heads=2):
        kinds = QKVLayout[layout.upper()], AttnBiasType[bias.upper()], "causal", "vanilla"
        return is_fused_attn_kernel_available(
            True, dtype, dtype, *kinds, 0, 4, kv_heads, 9, 9, 8, 8
        )

    assert ask()
    assert ask(layout="bs3hd", bias="pre_scale_bias", kv_heads=4)
    assert not any(
        [ask(jnp.int32), ask(layout="t3hd"), ask(bias="pre_scale_bias"), ask(kv_heads=3)]
    )


def test_errors():
    qkv, bias = draw_qkv(), np.zeros((1, 1, LENGTH, LENGTH), np.float32)
    calls = {
        "tuple of 1 for BS3HD": lambda: attend(qkv, qkv_layout=QKVLayout.BS3HD),
        "make no groups": lambda: attend(draw_qkv(kv_heads=3)),
        "does not suit": lambda: attend((*qkv[:2], qkv[2][:, :5])),
        "one type": lambda: attend((*qkv[:2], np.float16(qkv[2]))),
        "NO_BIAS takes no bias": lambda: attend(qkv, bias=bias, attn_bias_type="no_bias"),
        "four axes that broadcast": lambda: attend(qkv, bias=bias[..., :3]),
        "needs a seed": lambda: attend(qkv, dropout_probability=0.1),
        "goes with LEARNABLE": lambda: attend(qkv, softmax_offset=np.zeros(HEADS)),
        "needs a SequenceDescriptor": lambda: attend(qkv, **PACKED),
        "come with seq_offsets": lambda: attend(qkv, "padding", BY_LENGTHS, **PACKED),
        "THD layout takes no bias": lambda: attend(qkv, "padding", BY_IDS, bias, **PACKED),
        "max_segments_per_seq": lambda: attend(qkv, max_segments_per_seq=2),
        "is no AttnMaskType": lambda: attend(qkv, "diagonal"),
        "lacks the context_parallel_axis": lambda: attend(qkv, context_parallel_axis="cp"),
        "but the inputs have": lambda: DotProductAttention(SIZE, 8).apply({}, *qkv),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            call()
