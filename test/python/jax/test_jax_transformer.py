"""TransformerLayer and MultiHeadAttention."""

from jax_support import RECIPES, assert_trees, draw, make_step, on_device, step  # isort: skip  # noqa: F401

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen as nn
from flax import traverse_util
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_mlir.jax as te
import te_mlir.pytorch as te_torch
import torch_support
from jax_meshes import get_resource, make_mesh
from te_mlir.jax.flax import (
    MultiHeadAttention,
    TransformerLayer,
    TransformerLayerType,
)

KEY, WIDTH, INNER, HEADS = jax.random.key(0), 64, 96, 4
X = draw("x", 4, 16, WIDTH)
PLAIN = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "enable_relative_embedding": False}
LLAMA = PLAIN | {
    "num_gqa_groups": 2,
    "layernorm_type": "rmsnorm",
    "mlp_activations": ("silu", "linear"),
    "enable_rotary_pos_emb": True,
    "rotary_pos_emb_group_method": "alternate",
    "scale_attn_logits": True,
}


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def make_layer(**options):
    return TransformerLayer(WIDTH, INNER, HEADS, **options)


def autocast(name, mesh=None):
    return te.autocast(name != "bf16", RECIPES[name], mesh and get_resource(mesh))


def draw_variables(module, *inputs, **options):
    """Cheaper than `init`, and no bias is zero."""

    def make(path, leaf):
        name = jax.tree_util.keystr(path)
        if "params" not in name:
            return np.full(leaf.shape, "_scale" in name, leaf.dtype)
        values = draw(name, *leaf.shape, dtype=leaf.dtype, scale=0.1)
        return values + ("'scale'" in name)

    shapes = jax.eval_shape(lambda: nn.unbox(module.init(KEY, *inputs, **options)))
    return jax.tree.map_with_path(make, shapes)


def flatten(tree):
    return traverse_util.flatten_dict(tree, sep="/")


def count_calls(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count("@te_mlir_run")


def test_names_shapes_and_logical_axes():
    def describe(module, *inputs):
        boxed = jax.eval_shape(module.init, KEY, *inputs)["params"]
        flat = flatten(boxed)
        return {
            name: (box.value.shape, *(str(axis).removeprefix("nvte_") for axis in box.names))
            for name, box in flat.items()
        }

    fsdp, joined, tp, whole = "w_fsdp", "w_joined", "w_tp", ((WIDTH,), "w_no_shard")
    assert describe(make_layer(), X) == {
        "relpos_bias/rel_embedding": ((HEADS, 32), "heads", "relpos_buckets"),
        "attention/qkv/scale": whole,
        "attention/qkv/ln_bias": whole,
        "attention/qkv/kernel": ((WIDTH, 3, WIDTH), fsdp, joined, tp),
        "attention/out/kernel": ((WIDTH, WIDTH), tp, fsdp),
        "mlp/scale": whole,
        "mlp/ln_bias": whole,
        "mlp/wi_kernel": ((WIDTH, 1, INNER), fsdp, joined, tp),
        "mlp/wo_kernel": ((INNER, WIDTH), tp, fsdp),
    }
    options = {"use_bias": True, "output_layernorm": True, "softmax_type": "learnable"}
    decoder = describe(
        make_layer(layer_type=TransformerLayerType.DECODER, **LLAMA, **options), X, X
    )
    offset = "self_attention/DotProductAttention_0/_FusedDotProductAttention_0/softmax_offset"
    assert decoder.items() >= {
        ("self_attention/query/kernel", ((WIDTH, WIDTH), fsdp, tp)),
        ("self_attention/kv/bias", ((2, WIDTH // 2), joined, tp)),
        ("encoder_decoder_attention/query/scale", whole),
        ("output_layernorm/scale", whole),
        (offset, ((1, HEADS, 1, 1), "None", "head", "None", "None")),
    }
    assert "self_attention/query/scale" not in decoder


def test_the_query_starts_smaller():
    module = MultiHeadAttention(16, HEADS, kernel_init=nn.initializers.ones)
    kernel = nn.unbox(jax.jit(lambda: module.init(KEY, X, X))())["params"]["qkv"]["kernel"]
    assert kernel.mean((0, 2)).tolist() == [0.25, 1, 1]


def to_torch_names(parameters):
    """Kernels become [out, in], with the queries, the keys and the values in that order."""
    names = {"scale": "layer_norm_weight", "ln_bias": "layer_norm_bias", "kernel": "weight"}
    names |= {"wi_kernel": "fc1_weight", "wi_bias": "fc1_bias"}
    names |= {"wo_kernel": "fc2_weight", "wo_bias": "fc2_bias"}
    owners = {"mlp": "layernorm_mlp", "out": "self_attention.proj"}
    flat, parts = flatten(parameters), {}
    for path in sorted(flat, key=lambda path: "/kv/" in path):
        *_, owner, leaf = path.split("/")
        array = np.float32(flat[path])
        array = array.reshape(len(array), -1).T if leaf.endswith("kernel") else array.ravel()
        name = f"{owners.get(owner, 'self_attention.layernorm_qkv')}.{names.get(leaf, leaf)}"
        parts.setdefault(name, []).append(array)
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}


GPT = PLAIN | {"use_bias": True, "scale_attn_logits": True}
MODELS = {
    "gpt": (GPT, {}),
    "llama": (LLAMA, {"num_gqa_groups": 2, "normalization": "RMSNorm", "activation": "swiglu"}),
    "interleaved": (
        LLAMA | {"num_gqa_groups": None, "rotary_pos_emb_group_method": "consecutive"},
        {"normalization": "RMSNorm", "activation": "swiglu", "rotary_pos_interleaved": True},
    ),
}


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("model", "name", "dtype", "tolerance"),
    [
        ("gpt", "bf16", "float32", 1e-5),
        ("llama", "bf16", "float32", 1e-5),
        # Both frontends then build the same program.
        ("interleaved", "delayed", "bfloat16", 0),
        ("interleaved", "mxfp8", "bfloat16", 0),
    ],
)
def test_a_transformer_agrees_with_pytorch(model, name, dtype, tolerance):
    options, torch_options = MODELS[model]
    ours = nn.Sequential([make_layer(dtype=jnp.dtype(dtype), **options) for _ in range(2)])
    x = X.astype(dtype)
    with autocast(name):
        variables = draw_variables(ours, x)
        y, gradients, x_gradient = step(ours.apply, variables, x)

    def to_torch(array):
        return torch.tensor(np.float32(array)).to(getattr(torch, dtype))

    layers = []
    for parameters in variables["params"].values():
        layer = te_torch.TransformerLayer(
            WIDTH,
            INNER,
            HEADS,
            bias=options.get("use_bias", False),
            layernorm_epsilon=1e-6,
            hidden_dropout=0,
            attention_dropout=0,
            fuse_qkv_params=True,
            qkv_weight_interleaved=False,
            attn_input_format="bshd",
            params_dtype=getattr(torch, dtype),
            device="cpu",
            **torch_options,
        )
        for key, array in to_torch_names(parameters).items():
            layer.get_parameter(key).data.copy_(to_torch(array))
        layers.append(layer)
    interleaved = torch_options.get("rotary_pos_interleaved", False)
    rope = te_torch.RotaryPositionEmbedding(WIDTH // HEADS, interleaved=interleaved)(x.shape[1])
    theirs = leaf = to_torch(x).requires_grad_()
    with torch_support.autocast(name):
        for layer in layers:
            theirs = layer(theirs, rotary_pos_emb=None if model == "gpt" else rope.cpu())
    theirs.backward(to_torch(draw("dy", *y.shape)))
    results = [np.float32(y), np.float32(x_gradient)]
    expected = [theirs.detach(), leaf.grad]
    for layer, own in zip(layers, gradients["params"].values(), strict=True):
        results.append(to_torch_names(own))
        expected.append({key: p.grad for key, p in layer.named_parameters() if p.numel()})
    assert_trees(results, jax.tree.map(lambda each: each.float().numpy(), expected), tolerance)


OPTIONS = {
    "t5": {"self_attn_mask_type": "padding", "softmax_type": "learnable", "use_bias": True},
    "post-norm": LLAMA
    | {"output_layernorm": True, "fuse_qkv_params": False, "transpose_batch_sequence": True},
    "residual": GPT | {"apply_residual_connection_post_layernorm": True, "window_size": (3, 0)},
}


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("case", OPTIONS)
def test_one_plan_is_its_submodules(case):
    layer, x = make_layer(**OPTIONS[case]), np.float32(X)
    mask = np.arange(16) >= np.array([16, 9, 3, 12])[:, None, None, None] if case == "t5" else None
    variables = draw_variables(layer, x)

    def apply(module):
        return lambda each, x: module.apply(each, x, attention_mask=mask, deterministic=True)

    whole, parts = apply(layer), apply(layer.clone(one_plan=False))
    assert count_calls(whole, variables, x) == 1 < count_calls(parts, variables, x)
    assert_trees(step(whole, variables, x), step(parts, variables, x), 1e-5)


@pytest.mark.usefixtures("on_device")
def test_each_gemm_of_one_plan_keeps_its_own_state():
    layer, x = TransformerLayer(128, 256, 2, **LLAMA | {"num_gqa_groups": 1}), draw("x", 2, 64, 128)
    with autocast("delayed"):
        variables = draw_variables(layer, x)
        whole, parts = (
            step(each.apply, variables, x) for each in (layer, layer.clone(one_plan=False))
        )
    amaxes = [
        np.array([leaf[-1] for leaf in jax.tree.leaves(each[1].pop("fp8_metas"))[::2]])
        for each in (whole, parts)
    ]
    # Apart, a norm's result is rounded before its cast, so some codes fall the other way.
    np.testing.assert_allclose(*amaxes, rtol=0.1)
    assert_trees(whole, parts, 0.25)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("option", ["hidden_dropout", "intermediate_dropout", "attention_dropout"])
def test_dropout(option):
    layer = make_layer(**PLAIN | {option: 0.5})
    variables = draw_variables(layer, X)
    run = jax.jit(lambda seed: layer.apply(variables, X, rngs={"dropout": jax.random.key(seed)}))
    assert_trees(run(1), run(1))
    assert (run(1) != run(2)).mean() > 0.5


@pytest.mark.usefixtures("on_cpu")
def test_drop_path_drops_whole_samples():
    layer, x = make_layer(**PLAIN, drop_path=0.7), draw("x", 16, 4, WIDTH)
    y = jax.jit(layer.apply)(draw_variables(layer, x), x, rngs={"dropout": KEY})
    unchanged = (y == x).mean((1, 2))
    assert 3 < (unchanged == 1).sum() < 13
    assert ((unchanged == 1) | (unchanged < 0.2)).all()


@pytest.mark.usefixtures("on_cpu")
def test_a_decoder_generates_with_a_cache():
    options = LLAMA | {"enable_relative_embedding": True}
    layer = make_layer(layer_type=TransformerLayerType.DECODER, **options)
    x, encoded = np.float32(X[:2, :6]), np.float32(X[2:, :9])
    hidden = np.arange(9) >= np.array([9, 4])[:, None, None, None]
    variables = draw_variables(layer, x, encoded, decode=True)
    expected = jax.jit(layer.apply)({"params": variables["params"]}, x, encoded, None, hidden)

    @jax.jit
    def generate(cache, tokens):
        given = {"decode": True, "max_decode_length": 6, "mutable": "cache"}
        return layer.apply(variables | cache, tokens, encoded, None, hidden, **given)

    cache, results = {"cache": variables["cache"]}, []
    for tokens in np.split(x, [3, 4, 5], axis=1):
        y, cache = generate(cache, tokens)
        results.append(y)
    assert_trees(np.concatenate(results, axis=1), expected, 1e-5)
    assert np.isnan(generate(cache, tokens)[0][0]).all(), "the cache is full"
    with pytest.raises(ValueError, match="max_decode_length"):
        layer.apply(variables, tokens, encoded, decode=True, mutable="cache")


class Block(nn.Module):
    options: dict

    @nn.compact
    def __call__(self, x):
        return make_layer(**LLAMA, **self.options)(x), None


def make_stack(**options):
    return nn.scan(
        nn.remat(Block, prevent_cse=False),
        variable_axes={"params": 0, "fp8_metas": 0},
        split_rngs={"params": True},
        length=2,
        metadata_params={nn.PARTITION_NAME: None},
    )(options)


def train(model, variables, steps=4):
    """Learns to repeat the token before. Returns the losses, the variables and the program."""
    optimizer = optax.sgd(1.5)

    def measure(variables, x):
        y = model.apply(variables, x)[0].astype(jnp.float32)
        return ((y - jnp.roll(X, 1, axis=1)) ** 2).mean()

    def update(variables, x):
        loss, gradients = jax.value_and_grad(measure)(variables, x)
        changes, _ = optimizer.update(gradients["params"], optimizer.init(variables["params"]))
        new = {"params": optax.apply_updates(variables["params"], changes)}
        return te.update_collections(new, gradients), loss

    def run(variables, x):
        return jax.lax.scan(lambda each, _: update(each, x), variables, length=steps)

    lowered = jax.jit(run).lower(variables, X)
    variables, losses = lowered.compile()(variables, X)
    assert losses[-1] < 0.7 * losses[0]
    return np.asarray(losses), variables, lowered.as_text()


@pytest.mark.slow
@pytest.mark.usefixtures("on_device")
def test_a_stack_trains_under_scan_and_remat():
    with autocast("delayed"):
        _, variables, _ = train(make_stack(), draw_variables(make_stack(), X))
    histories = jax.tree.leaves(variables["fp8_metas"])[::2]
    assert len(histories) == 15
    assert all((history[:, 1:] > 0).all() for history in histories)


@pytest.fixture(scope="module")
def losses_on_one_device():
    with jax.default_device(jax.devices("cpu")[0]):
        return train(make_stack(), draw_variables(make_stack(), X))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes", "kind"),
    [
        ("delayed", {"dp": 2, "fsdp": 2, "tpsp": 2}, AxisType.Auto),
        ("current", {"dp": 2, "fsdp": 2, "pp": 2}, AxisType.Explicit),
        ("bf16", {"fsdp": 2, "cp": 2, "tp": 2}, AxisType.Auto),
    ],
    ids=["tensor", "one plan", "context"],
)
def test_it_trains_alike_on_eight_devices(name, sizes, kind, losses_on_one_device):
    mesh, model = make_mesh(sizes, kind=kind), make_stack(enable_sequence_parallel="tpsp" in sizes)
    with autocast(name):
        specs = nn.get_partition_spec(jax.eval_shape(model.init, KEY, X))
        variables = draw_variables(model, X)
    with jax.set_mesh(mesh), autocast(name, mesh):
        rules = te.flax.extend_logical_axis_rules(())
        variables = jax.device_put(variables, nn.logical_to_mesh_sharding(specs, mesh, rules))
        losses, variables, text = train(model, variables)
    np.testing.assert_allclose(losses, losses_on_one_device, rtol=2e-3 if name == "bf16" else 2e-2)
    kernel = variables["params"]["TransformerLayer_0"]["mlp"]["wi_kernel"]
    assert kernel.addressable_data(0).size == kernel.size // (2 if "pp" in sizes else 4)
    gathered = [line for line in text.splitlines() if "all_gather" in line]
    assert gathered
    assert all(("xui8>" in line) == (name != "bf16") for line in gathered)


def test_explicit_axes_reach_through_a_decoder():
    """It is only traced, which checks every type."""
    mesh = make_mesh({"fsdp": 2, "tpsp": 2}, kind=AxisType.Explicit)
    layer = make_layer(layer_type="decoder", enable_sequence_parallel=True, drop_path=0.1)
    with jax.set_mesh(mesh), autocast("current", mesh):
        variables = draw_variables(layer, X, X, decode=True)
        given = {
            "decode": True,
            "max_decode_length": 16,
            "mutable": "cache",
            "rngs": {"dropout": KEY},
        }
        traced = jax.jit(lambda each: layer.apply(each, X[:, :2], X, **given)).trace(variables)
    assert traced.out_info[0].sharding.spec == P("fsdp", "tpsp", None)


def test_an_empty_batch():
    layer = make_layer(**PLAIN)
    assert jax.eval_shape(layer.apply, draw_variables(layer, X), X[:0]).shape == X[:0].shape


def test_errors():
    def call(*inputs, **options):
        return lambda: jax.eval_shape(make_layer(**options).init, KEY, *inputs or [X])

    calls = {
        "a decoder needs": call(layer_type=TransformerLayerType.DECODER),
        "own mask is attention_mask": call(X, X),
        "three axes": call(X[0]),
        "must divide the 4 heads": call(num_gqa_groups=3),
        "low_rank_adaptation_scope": call(low_rank_adaptation_scope="some"),
        "'consecutive' or 'alternate'": call(**LLAMA | {"rotary_pos_emb_group_method": "half"}),
        "NO_BIAS takes no bias": call(self_attn_bias_type="no_bias"),
    }
    for message, each in calls.items():
        with pytest.raises(ValueError, match=message):
            each()
    with jax.set_mesh(make_mesh({"dp": 2})), pytest.raises(ValueError, match="mesh_resource"):
        call()()
