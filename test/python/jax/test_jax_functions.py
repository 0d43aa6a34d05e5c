"""The JAX functions on one device, against plain JAX."""

from jax_support import (  # isort: skip
    TOLERANCES,
    assert_trees,
    create_set,
    draw,
    draw_mlp,
    every_recipe,
    find_device,
    make_step,
    on_device,  # noqa: F401
    step,
)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_mlir.jax as te
from te_mlir.common import recipe
from te_mlir.common._activations import ACTIVATION_PAIRS
from te_mlir.jax._ffi import plans
from te_mlir.jax.dense import dense, grouped_dense
from te_mlir.jax.layernorm_dense import layernorm_dense
from te_mlir.jax.layernorm_mlp import layernorm_mlp
from te_mlir.jax.quantize import QuantizerSet, noop_quantizer_set

both_devices = pytest.mark.usefixtures("on_device")

ACTIVATIONS = {
    **{
        name: getattr(jax.nn, name)
        for name in ("gelu", "silu", "relu", "sigmoid", *ACTIVATION_PAIRS)
    },
    "quick_gelu": lambda a: a * jax.nn.sigmoid(1.702 * a),
    "squared_relu": lambda a: jax.nn.relu(a) ** 2,
    "linear": lambda a: a,
    "clamped_silu": lambda a: jnp.minimum(a, 0.5) * jax.nn.sigmoid(1.702 * jnp.minimum(a, 0.5)),
    "clamped_linear": lambda a: jnp.clip(a, -0.5, 0.5) + 1,
}


def exact_step(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return step(function, *jax.tree.map(lambda array: array.astype(np.float32), arguments))


def norm(x, gamma, beta):
    x = x if beta is None else x - x.mean(-1, keepdims=True)
    normed = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gamma
    return normed if beta is None else normed + beta


def mlp(x, gamma, beta, kernels, biases, names):
    wide = jnp.tensordot(norm(x, gamma, beta), kernels[0], 1) + biases[0]
    active = jnp.prod(
        jnp.stack([ACTIVATIONS[n](wide[..., at, :]) for at, n in enumerate(names)]), 0
    )
    return active @ kernels[1] + biases[1]


@both_devices
@every_recipe
def test_dense(name):
    operands = draw("x", 2, 25, 4, 18), draw("kernel", 4, 18, 5, 8), draw("bias", 5, 8)
    quantizers = create_set(name)

    def layer(*operands):
        return dense(*operands, ((2, 3), (0, 1)), quantizer_set=quantizers)

    ours = step(layer, *operands)
    expected = exact_step(lambda x, kernel, bias: jnp.tensordot(x, kernel, 2) + bias, *operands)
    assert_trees(ours, expected, TOLERANCES[name])
    assert {each.dtype.name for each in ours} == {"bfloat16"}
    # Without gradients another plan runs, here outside jit.
    assert_trees(layer(*operands), ours[0], 2e-3)


@both_devices
@pytest.mark.parametrize(("rows", "depth", "width"), [(4096, 712, 896), (1, 256, 5120)])
def test_awkward_shapes(rows, depth, width):
    operands, quantizers = (draw("x", rows, depth), draw("w", depth, width)), create_set("block")
    ours = step(lambda x, w: dense(x, w, quantizer_set=quantizers), *operands)
    assert_trees(ours, exact_step(jnp.matmul, *operands), TOLERANCES["block"])


@both_devices
@pytest.mark.parametrize("name", ["current", "nvfp4"])
def test_zeros_and_tiny_values_stay_finite(name):
    quantizers, w = create_set(name), draw("w", 32, 32, dtype=np.float32)
    run = jax.jit(make_step(lambda x, w: dense(x, w, quantizer_set=quantizers)))
    y, dx, dw = run(np.zeros((16, 32), np.float32), w)
    assert (bool(y.any()), bool(dw.any()), bool(jnp.isfinite(dx).all())) == (False, False, True)
    assert all(jnp.isfinite(each).all() for each in run(np.full((16, 32), 1e-37, np.float32), w))


@both_devices
def test_strided_inputs():
    """Under jit, XLA is free to leave a transposed or sliced value where it lies."""
    gamma, w, quantizers = draw("gamma", 256), draw("w", 256, 32), create_set("current")

    def layer(x):
        return layernorm_dense(x, w, gamma, gamma, quantizer_set=quantizers)

    wide, tall = draw("wide", 128, 512), draw("tall", 256, 128)
    for base, view in (wide, lambda x: x[:, ::2]), (tall, lambda x: x.T):
        expected = step(layer, np.ascontiguousarray(view(base)))
        assert_trees(jax.jit(lambda x, view=view: make_step(layer)(view(x)))(base), expected)


@pytest.mark.gpu
def test_beyond_32_bits():
    @jax.jit
    def run(quantizers):
        x = jnp.zeros((19345706, 128), jnp.bfloat16).at[-1, -1].set(3)
        w = jnp.ones((128, 16), jnp.bfloat16)
        y, pull = jax.vjp(lambda w, q: dense(x, w, quantizer_set=q), w, quantizers)
        return jnp.count_nonzero(y), y[-1], *pull(jnp.ones_like(y))

    with jax.default_device(find_device("cuda")):
        count, last, dw, state = run(create_set("delayed"))
    assert (count, last.tolist(), state.x.amax_history[-1]) == (16, [3] * 16, 3)
    assert dw.sum(1).tolist() == [0] * 127 + [48]


@both_devices
@pytest.mark.parametrize(("name", "norm_type"), [("bf16", "layernorm"), ("delayed", "rmsnorm")])
def test_layernorm_dense(name, norm_type):
    is_rms = norm_type == "rmsnorm"
    gamma, beta, *_ = draw_mlp(64, 1, 1, np.float32)
    operands = draw("x", 3, 11, 64), draw("w", 64, 48, dtype=np.float32), gamma
    operands += (None if is_rms else beta,)
    quantizers = create_set(name)
    ours = step(
        lambda *each: layernorm_dense(*each, None, norm_type, not is_rms, quantizer_set=quantizers),
        *operands,
    )
    expected = exact_step(lambda x, w, g, b: norm(x, g + (not is_rms), b) @ w, *operands)
    assert_trees(ours, expected, TOLERANCES[name])
    assert [each.dtype.name for each in ours[:4]] == ["bfloat16"] * 2 + ["float32"] * 2


@both_devices
@every_recipe
def test_layernorm_mlp(name):
    names, operands = ("silu", "linear"), (draw("x", 2, 40, 64), *draw_mlp(64, 96, 2))
    sets = create_set(name, 2)
    ours = step(
        lambda *each: layernorm_mlp(*each, "layernorm", activation_type=names, quantizer_sets=sets),
        *operands,
    )
    # A gradient passes through three GEMMs, whose errors are independent.
    assert_trees(ours, exact_step(lambda *each: mlp(*each, names), *operands), 2 * TOLERANCES[name])


def test_activations():
    plain = "gelu", "silu", "relu", "quick_gelu", "squared_relu", *ACTIVATION_PAIRS
    gated = [(name, "linear") for name in (*plain, "sigmoid")]
    x = draw("x", 4, 16, dtype=np.float32)
    for names in [*zip(plain), *gated, ("clamped_silu", "clamped_linear")]:
        operands = x, *draw_mlp(16, 8, len(names), np.float32)
        parameters = {"limit": 0.5} if "clamped_silu" in names else None
        with jax.default_device(jax.devices("cpu")[0]):
            ours = layernorm_mlp(
                *operands, "layernorm", activation_type=names, activation_params=parameters
            )
            assert_trees(ours, mlp(*operands, names), 1e-5)


@both_devices
def test_one_gemm_of_an_mlp_stays_unquantized():
    operands, used = (draw("x", 32, 32), *draw_mlp(32, 32, 1)), create_set("delayed")
    *_, state = step(
        lambda q: layernorm_mlp(*operands, "layernorm", quantizer_sets=(noop_quantizer_set, q)),
        used,
    )
    assert state.kernel.amax_history[-1] == np.abs(operands[3][1]).max()


def grouped(x, kernel, bias, sizes, starts):
    rows = jnp.arange(len(x))[:, None]
    member = (rows >= starts) & (rows < starts + sizes)
    return jnp.einsum("mg,mk,gkn->mn", member, x, kernel) + member @ bias


@both_devices
@every_recipe
def test_grouped_dense(name):
    operands = draw("x", 200, 64), draw("kernel", 4, 64, 32), draw("bias", 4, 32)

    @jax.jit
    def run(sizes, quantizers):
        return make_step(
            lambda x, kernel, bias, q: grouped_dense(x, kernel, sizes, bias=bias, quantizer_set=q)
        )(*operands, quantizers)

    quantizers = jax.device_put(create_set(name, n_groups=4))
    for sizes in np.int32([[130, 0, 37, 20], [0, 200, 0, 0]]):
        traced = jax.device_put(sizes)
        *ours, state = run(traced, quantizers)
        starts = sizes.cumsum() - sizes
        expected = exact_step(lambda *each, at=(sizes, starts): grouped(*each, *at), *operands)
        assert_trees(tuple(ours), expected, TOLERANCES[name])
        assert not ours[2][sizes == 0].any()
        if name == "delayed":
            amaxes = [np.abs(part).max(initial=0) for part in np.split(operands[0], sizes.cumsum())]
            assert state.x.amax_history[:, -1].tolist() == amaxes[:4]
    assert run._cache_size() == 1
    compiled = run.lower(traced, quantizers).compile().as_text()
    assert "te_mlir_run" in compiled
    assert "callback" not in compiled


@both_devices
def test_rows_of_no_group_reach_no_result():
    live, kernel, quantizers = draw("x", 64, 64), draw("kernel", 2, 64, 32), create_set("mxfp8")

    @jax.jit
    def run(x, sizes):
        layer = make_step(lambda *each: grouped_dense(*each, sizes, quantizer_set=quantizers))
        return layer(x, kernel)

    zeros, nans = (np.concatenate([live, np.full_like(live, each)]) for each in (0, np.nan))
    assert_trees(run(nans, np.int32([24, 40])), run(zeros, np.int32([24, 40])))
    y, _, gradient = run(live[:0], np.int32([0, 0]))
    assert (y.shape, gradient.shape, bool(gradient.any())) == ((0, 32), kernel.shape, False)


@both_devices
def test_grouped_options(device):
    x, kernel = draw("x", 64, 32), draw("kernel", 2, 16, 32)
    sizes, starts = np.int32([10, 20]), np.int32([3, 40])
    y = grouped_dense(x, kernel, sizes, ((1,), (2,)), None, "highest", jnp.float32, starts)
    wide = np.float32(x), np.float32(kernel).swapaxes(1, 2), np.zeros((2, 16), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_trees(y, grouped(*wide, sizes, starts), 1e-6)

    def run(sizes, amax=None):
        quantizers = create_set("current", n_groups=2)
        return grouped_dense(
            x, kernel, sizes, ((1,), (2,)), kernel_amax=amax, quantizer_set=quantizers
        )

    amax = np.abs(np.float32(kernel)).max((1, 2))
    assert_trees(run(sizes, amax), run(sizes))
    # Now many of the kernel's values are clipped.
    assert jnp.abs(run(sizes, amax / 8)).sum() < 0.8 * jnp.abs(run(sizes)).sum()
    if device == "cuda":
        assert jnp.isnan(run(np.int32([60, 5]))[0]).all()
    else:
        with pytest.raises((ValueError, RuntimeError), match="only 64 rows"):
            run(np.int32([60, 5])).block_until_ready()


@pytest.mark.gpu
def test_grouped_dense_does_not_wait_for_its_sizes():
    """The sizes come at the end of a long queue, and the host is done long before that."""
    find_device("cuda")
    x, kernel, quantizers = draw("x", 200, 64), draw("kernel", 4, 64, 32), create_set("current")
    x, kernel, big = jax.device_put((x, kernel, jnp.ones((8192, 8192), jnp.bfloat16)))
    square = jax.jit(lambda a: jnp.minimum(a @ a @ a @ a @ a, 1))

    @jax.jit
    def run(big):
        sizes = 50 * big[0, :4].astype(jnp.int32)
        return make_step(lambda *each: grouped_dense(*each, sizes, quantizer_set=quantizers))(
            x, kernel
        )

    expected = jax.block_until_ready(run(square(big)))
    for _ in range(12):
        big = square(big)
    ours = run(big)
    assert not big.is_ready()
    assert_trees(ours, expected)


@both_devices
def test_no_tokens():
    y, dx, dw, state = step(
        lambda x, w, q: dense(x, w, quantizer_set=q),
        draw("x", 0, 32),
        draw("w", 32, 16),
        create_set("delayed"),
    )
    assert (y.shape, dx.shape, dw.shape, bool(dw.any())) == ((0, 16), (0, 32), (32, 16), False)
    assert state.x.scale == 1


def test_backward_computes_only_what_is_asked_for():
    x, w = draw("x", 8, 24), draw("w", 24, 40)
    text = str(jax.make_jaxpr(jax.grad(lambda x: dense(x, w).sum().astype(float)))(x))
    assert text.count("= ffi_call") == 2
    assert ":bf16[24,40] = ffi_call" not in text
    compiled = plans.get_info().compiled
    jax.make_jaxpr(jax.grad(lambda x: dense(x, w).sum().astype(float)))(x)
    assert plans.get_info().compiled == compiled


def test_a_fallback_on_a_gpu_gives_a_warning(monkeypatch):
    """The layers are only traced and compiled."""
    monkeypatch.setattr("te_mlir.jax._partition.find_target", lambda arrays: "sm_90a")
    x, w = draw("x", 32, 96), draw("w", 96, 32)
    with pytest.warns(UserWarning, match="is emulated in BF16"):
        jax.make_jaxpr(lambda x: dense(x, w, quantizer_set=create_set("mxfp8")))(x)
    with pytest.warns(UserWarning, match="without tensor cores"):
        jax.make_jaxpr(lambda x: grouped_dense(x, np.float32(w)[None], np.int32([32])))(
            np.float32(x)
        )


def test_bad_arguments():
    x, w, v = draw("x", 4, 16), draw("w", 16, 8), draw("v", 16)
    stacked, sizes = w[None], np.int32([4])
    gamma, beta, kernels, biases = draw_mlp(16, 8, 1)
    delayed, current = create_set("delayed"), create_set("current")
    scatter = te.CollectiveOpSet.create(te.CollectiveOp.REDUCE_SCATTER)

    def run_mlp(**options):
        return layernorm_mlp(x, gamma, beta, kernels, biases, "layernorm", **options)

    for message, call in {
        "must name the last axes": lambda: dense(x, w, contracting_dims=((0,), (0,))),
        "does not suit": lambda: dense(x, w.T),
        "x is int32": lambda: dense(x.astype(np.int32), w),
        "rmsnorm takes neither": lambda: layernorm_dense(x, w, v, None, None, "rmsnorm", True),
        "norm_type is": lambda: layernorm_dense(x, w, v, v, None, "batchnorm"),
        "is none of": lambda: run_mlp(activation_type=("tanh",)),
        "has 1 parts": lambda: run_mlp(activation_type=("gelu", "linear")),
        "no parameter 'limit'": lambda: run_mlp(activation_params={"limit": 1}),
        "can only gather": lambda: run_mlp(collective_op_sets=(scatter, scatter)),
        "the same recipe": lambda: run_mlp(quantizer_sets=(delayed, current)),
        "one recipe": lambda: dense(x, w, quantizer_set=QuantizerSet(delayed.x, None, None)),
        "n_groups=2": lambda: dense(x, w, quantizer_set=create_set("delayed", n_groups=2)),
        "kernel_fsdp_info": lambda: grouped_dense(x, stacked, sizes, kernel_fsdp_info=("fsdp", 1)),
        "positional": lambda: te.flax.DenseGeneral(8, False),
        "kernel_amax needs": lambda: grouped_dense(x, stacked, sizes, kernel_amax=v[:1]),
        "must hold integers": lambda: grouped_dense(x, stacked, v[:1]),
        "must be a float": lambda: grouped_dense(x, stacked, sizes, preferred_element_type=int),
        "first argument is `enabled`": lambda: te.autocast(current.recipe).__enter__(),
        "only DelayedScaling": lambda: te.flax.merge_fp8_metas([{}], current.recipe),
        "no fp8_metas": lambda: te.flax.merge_fp8_metas([], delayed.recipe),
        "reduce_amax": lambda: te.autocast(
            True, recipe.DelayedScaling(reduce_amax=False)
        ).__enter__(),
    }.items():
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            call()
