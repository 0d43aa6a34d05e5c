"""The JAX functions on meshes of CPU devices, and on two processes."""

from jax_support import assert_trees, create_set, draw, find_device, make_step, step  # isort: skip

import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_meshes
import te_mlir.jax as te
from harness.ranks import LOCAL_NCCL
from jax_meshes import (
    GATHER,
    HIDDEN,
    INNER,
    NONE,
    SCATTER,
    compare,
    dense_case,
    get_resource,
    make_mesh,
    mlp_case,
    place,
    warm,
)
from te_mlir.jax import sharding
from te_mlir.jax.dense import dense, grouped_dense
from te_mlir.jax.layernorm_dense import layernorm_dense

pytestmark = pytest.mark.slow

MESHES = {
    "delayed": {"dp": 2, "fsdp": 2, "tpsp": 2},
    "current": {"fsdp": 2, "tpsp": 2},
    "mxfp8": {"dp": 2, "tpsp": 4},
}
every_recipe = pytest.mark.parametrize("name", MESHES)


def list_gathered(text):
    """The shapes that come out of the program's all-gathers."""
    lines = re.findall(r"= (.*?) all-gather(?:-start)?\(", text)
    shapes = [shape for line in lines for shape in re.findall(r"\w+\[([\d,]+)\]", line)]
    return [tuple(map(int, shape.split(","))) for shape in shapes]


def assert_partitioned(text, mesh, *weights):
    """No device holds, let alone gathers, an array of a whole weight's shape."""
    assert "te_mlir_run" in text
    for shape in weights:
        assert f"[{','.join(map(str, shape))}]" not in text
        assert shape not in list_gathered(text)


@every_recipe
@pytest.mark.parametrize("op", te.CollectiveOp)
def test_dense(name, op):
    mesh = make_mesh(MESHES[name])
    text = compare(mesh, *dense_case(mesh, name, op, batch=8, seq=48 * 2))
    assert_partitioned(text, mesh, (HIDDEN, INNER))
    assert ("reduce-scatter" in text) == (op != NONE)


@every_recipe
@pytest.mark.parametrize("ops", [(NONE, NONE), (GATHER, SCATTER), (GATHER, NONE), (NONE, SCATTER)])
def test_layernorm_mlp(name, ops):
    mesh = make_mesh(MESHES[name])
    text = compare(mesh, *mlp_case(mesh, name, *ops, seq=96))
    assert_partitioned(text, mesh, (HIDDEN, 2, INNER), (INNER, HIDDEN))


@pytest.mark.parametrize("name", ["bf16", "block", "nvfp4_nearest"])
def test_the_other_recipes_on_explicit_axes(name):
    mesh = make_mesh({"fsdp": 2, "tpsp": 2}, kind=AxisType.Explicit)
    compare(mesh, *mlp_case(mesh, name, GATHER, SCATTER))


def test_a_whole_weight_is_gathered_only_if_asked_for():
    mesh = make_mesh({"fsdp": 4})
    layer, arguments, specs = dense_case(mesh, "current", NONE)
    assert (HIDDEN, INNER) in list_gathered(compare(mesh, layer, arguments, specs))
    # Nothing tells the layer that this kernel is split by rows.
    mesh = make_mesh({"tpsp": 4})
    text = compare(mesh, layer, arguments, (P(), P("tpsp"), P(), P()))
    assert_partitioned(text, mesh, (HIDDEN, INNER))


def test_logical_axes():
    """A row-parallel layer, with the sequence first."""
    mesh = make_mesh({"fsdp": 2, "tpsp": 2})

    def layer(x, kernel, quantizers):
        return dense(
            x,
            kernel,
            contracting_dims=((2,), (0,)),
            transpose_batch_sequence=True,
            input_axes=(sharding.SEQLEN_AXES, sharding.BATCH_AXES, sharding.HIDDEN_TP_AXES),
            kernel_axes=(sharding.W_TP_AXES, sharding.W_FSDP_AXES),
            output_axes=("tpsp", "batch", None),
            quantizer_set=quantizers,
        )

    arguments = draw("x", 24, 4, HIDDEN), draw("w", HIDDEN, INNER), create_set("current")
    specs = P(None, "fsdp", "tpsp"), P("tpsp", "fsdp"), P()
    with nn.logical_axis_rules([("batch", "fsdp")]):
        assert (
            list_gathered(compare(mesh, layer, arguments, specs)).count((HIDDEN // 2, INNER)) == 1
        )
        with te.autocast(mesh_resource=get_resource(mesh)):
            # The arguments alone bring the mesh.
            y = jax.jit(layer)(*place(mesh, arguments, specs))
            assert y.addressable_data(0).shape == (12, 2, INNER)
            with pytest.warns(DeprecationWarning, match="with mesh"), mesh:
                assert_trees(jax.jit(layer)(*arguments), y)


def test_a_norm_on_a_split_sequence():
    mesh = make_mesh({"dp": 2, "tpsp": 2})

    def layer(x, kernel, gamma, quantizers):
        rows = sharding.BATCH_AXES, sharding.SEQLEN_TP_AXES, None
        axes = {"layernorm_input_axes": rows, "kernel_axes": (None, None, sharding.W_TP_AXES)}
        return layernorm_dense(
            x, kernel, gamma, None, norm_type="rmsnorm", quantizer_set=quantizers, **axes
        )

    arguments = draw("x", 2, 16, 64), draw("w", 64, 3, 32), draw("g", 64), create_set("delayed")
    text = compare(mesh, layer, arguments, (P("dp", "tpsp"), P(None, None, "tpsp"), P(), P()))
    assert_partitioned(text, mesh, (64, 3, 32))


@pytest.mark.parametrize("name", ["delayed", "current"])
def test_grouped_dense(name):
    mesh, sizes = make_mesh({"dp": 2, "tpsp": 2}), np.int32([20, 0, 50, 17])

    def layer(x, kernel, bias, quantizers):
        return grouped_dense(x, kernel, sizes, bias=bias, quantizer_set=quantizers)

    arguments = draw("x", 96, 32), draw("w", 4, 32, 64), draw("b", 4, 64)
    specs = P("dp"), P(None, None, "tpsp"), P(None, "tpsp"), P()
    text = compare(mesh, layer, (*arguments, create_set(name, n_groups=4)), specs)
    assert_partitioned(text, mesh, (4, 32, 64))


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_a_shard_map_of_some_axes(check_vma):
    mesh = make_mesh({"dp": 2, "tpsp": 2})
    x, kernel, dy = (draw(name, 32, 32, dtype=np.float32) for name in ("x", "w", "dy"))

    def layer(x, kernel, quantizers):
        return dense(x, kernel, quantizer_set=quantizers)

    arguments = *warm(mesh, layer, (x, kernel, create_set("delayed"))), dy

    def local_step(x, kernel, quantizers, dy, layer=layer):
        y, pull = jax.vjp(lambda x, q: layer(x, kernel, q), x, quantizers)
        return y, *pull(dy)

    rows = P("dp")
    specs = {"in_specs": (rows, P(), P(), rows), "out_specs": (rows, rows, P())}
    runs = [jax.shard_map(local_step, axis_names={"dp"}, check_vma=check_vma, **specs)]
    if check_vma:
        # Now the gradient is taken outside.
        split = jax.shard_map(layer, axis_names={"dp"}, in_specs=(rows, P(), P()), out_specs=rows)
        runs.append(lambda *each: local_step(*each, split))
    with jax.default_device(mesh.devices.flat[0]):
        *expected, state = jax.device_get(jax.jit(local_step)(*arguments))
    with jax.set_mesh(mesh), te.autocast(mesh_resource=get_resource(mesh)):
        results = [jax.jit(each)(*jax.device_get(arguments)) for each in runs]
    for *ours, our_state in results:
        assert_trees(ours, expected, 1e-5)
        assert_trees(our_state, state)


def test_context_and_tensor_axes_with_the_sequence_first():
    mesh = make_mesh({"dp": 2, "cp": 2, "tp": 2})

    def layer(x, kernel, quantizers):
        return dense(x, kernel, None, ((2,), (0,)), True, quantizer_set=quantizers)

    arguments = draw("x", 6, 10, HIDDEN), draw("w", HIDDEN, INNER), create_set("current")
    text = compare(mesh, layer, arguments, (P("cp", "dp"), P(None, "tp"), P()))
    assert_partitioned(text, mesh, (HIDDEN, INNER))
    assert not list_gathered(text)


def test_vmap_over_a_split_axis():
    def layer(xs, kernel, quantizers):
        return jax.vmap(lambda x: dense(x, kernel, quantizer_set=quantizers))(xs)

    arguments = draw("x", 4, 16, 32), draw("w", 32, 32), create_set("delayed")
    mesh = make_mesh({"dp": 2, "tpsp": 2})
    compare(mesh, layer, arguments, (P("dp"), P(None, "tpsp"), P()))


def test_an_adapted_mlp():
    mesh = make_mesh({"fsdp": 2, "tpsp": 2})
    axes = {"kernel_axes_1": ("fsdp", None, "tpsp"), "kernel_axes_2": ("tpsp", "fsdp")}
    module = te.flax.LayerNormMLP(INNER, enable_low_rank_adaptation=True, **axes)
    x = draw("x", 2, 8, HIDDEN)
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)["params"]
    parameters = {n: draw(n, *each.shape, scale=0.1) for n, each in nn.unbox(shapes).items()}

    def layer(x, parameters, _):
        return module.apply({"params": parameters}, x)[0]

    text = compare(mesh, layer, (x, parameters, ()), (P("fsdp"), nn.get_partition_spec(shapes), ()))
    assert_partitioned(text, mesh, (HIDDEN, 1, INNER), (INNER, HIDDEN))


def test_what_has_no_effect_gives_a_warning():
    with sharding.global_shard_guard(te.MeshResource("dp", tp_resource="tp")):
        rules = dict(te.flax.extend_logical_axis_rules([(sharding.HEAD_AXES, None)]))
        with jax.default_device(jax.devices("cpu")[0]), pytest.warns(UserWarning, match="no mesh"):
            dense(draw("x", 8, 8), draw("w", 8, 8))
    assert (rules[sharding.HEAD_AXES], rules[sharding.W_TP_AXES]) == (None, ("tp",))
    devices = jax.device_count()
    with pytest.warns(UserWarning, match="without num_sm_for_communication, use_ce"):
        te.collective_gemm_bootstrap(
            devices, devices, 0, 1, num_sm_for_communication=2, use_ce=True
        )


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(check_vma):
    mesh = make_mesh({"dp": 2, "tpsp": 2})
    layer, arguments, specs = dense_case(mesh, "delayed", GATHER)
    arguments, result = warm(mesh, layer, arguments), P("dp", None, "tpsp")

    def local_step(x, kernel, bias, quantizers, dy):
        y, pull = jax.vjp(lambda x, q: layer(x, kernel, bias, q), x, quantizers)
        return y, *pull(dy)

    run = jax.shard_map(
        local_step,
        in_specs=(*specs, result),
        out_specs=(result, specs[0], P()),
        check_vma=check_vma,
    )
    with jax.default_device(mesh.devices.flat[0]):
        y, dx, *_, state = jax.device_get(step(layer, *arguments))
    with jax.set_mesh(mesh), te.autocast(mesh_resource=get_resource(mesh)):
        ours = jax.jit(run)(*jax.device_get(arguments), draw("dy", *y.shape))
    assert_trees(ours[:2], (y, dx), 1e-2)
    assert_trees(ours[2], state)


def test_a_flax_model_scanned_over_microbatches():
    mesh = make_mesh({"fsdp": 2, "tpsp": 2})
    module = te.flax.LayerNormMLP(
        INNER,
        return_layernorm_output=True,
        kernel_axes_1=("embed", "act", "mlp"),
        kernel_axes_2=("mlp", "embed"),
    )
    rules = [("embed", "fsdp"), ("mlp", "tpsp")]

    def layer(xs, parameters, state):
        def apply(x):
            return sum(module.apply({"params": parameters, "fp8_metas": state}, x))

        return jax.lax.map(jax.checkpoint(apply), xs)

    xs = draw("x", 3, 2, 24, HIDDEN)
    with te.autocast(enabled=True), nn.logical_axis_rules(rules):
        variables = module.init(jax.random.key(0), xs[0])
        specs = nn.logical_to_mesh(nn.get_partition_spec(variables["params"]))
        assert specs["wo_kernel"] == P("tpsp", "fsdp")
        arguments = xs, nn.unbox(variables["params"]), variables["fp8_metas"]

    def quantized(*arguments):
        with te.autocast(enabled=True), nn.logical_axis_rules(rules):
            return layer(*arguments)

    text = compare(mesh, quantized, arguments, (P(None, "fsdp"), specs, P()))
    assert_partitioned(text, mesh, (HIDDEN, 1, INNER), (INNER, HIDDEN))


def test_devices_round_with_their_own_bits():
    mesh = make_mesh({"dp": 2})
    x, dy = (jnp.tile(draw(name, 32, 32), (2, 1)) for name in ("x", "dy"))
    layer = jax.grad(lambda x, w, q: (dense(x, w, quantizer_set=q) * dy).sum())
    with jax.set_mesh(mesh), te.autocast(mesh_resource=get_resource(mesh)):
        first, second = np.split(np.float32(layer(x, draw("w", 32, 32), create_set("nvfp4"))), 2)
    assert 0.05 < np.linalg.norm(first - second) / np.linalg.norm(first) < 0.3


def test_what_cannot_be_split_is_refused():
    mesh = make_mesh({"dp": 2, "tpsp": 2})
    x, w, resource = draw("x", 2, 3, 8), draw("w", 8, 8), get_resource(mesh)
    gather = {"collective_op_set": te.CollectiveOpSet.create(GATHER)}
    for message, given, kernel, options in (
        ("nothing says how", te.MeshResource(), w, {}),
        ("tpsp_resource", te.MeshResource(dp_resource="dp"), w, gather),
        ("a sequence of 3", resource, w, gather),
        (r"the kernel's \[7\]", resource, w[:, :7], gather),
        ("'embed' means nothing", resource, w, {"kernel_axes": ("embed", None)}),
        ("do not suit", resource, w, {"input_axes": ("dp",)}),
        ("which the mesh lacks", te.MeshResource("data"), w, {}),
    ):
        with (
            jax.set_mesh(mesh),
            te.autocast(mesh_resource=given),
            pytest.raises(ValueError, match=message),
        ):
            dense(x, kernel, None, ((2,), (0,)), **options)


@pytest.mark.parametrize("name", ["delayed", "current"])
def test_a_gpu_plan_overlaps_its_own_collectives(name, monkeypatch):
    """It is only traced and compiled."""
    programs = []
    monkeypatch.setattr("te_mlir.jax._partition.find_target", lambda arrays: "sm_90a")
    monkeypatch.setattr("te_mlir.jax._programs.warn_of_fallbacks", programs.append)
    mesh = make_mesh({"dp": 2, "tpsp": 2})
    layer, arguments, _ = dense_case(mesh, name, GATHER)
    with jax.set_mesh(mesh), te.autocast(mesh_resource=get_resource(mesh)):
        text = jax.jit(make_step(layer)).lower(*arguments).as_text()
    assert text.count("devices = dense<[0, 1, 2, 3]>") == 2
    assert "all_gather" not in text
    assert "reduce_scatter" not in text
    commands = [command for program in programs for command in program.report["commands"]]
    streams = [
        command["stream"]
        for command in commands
        if command["kind"] == "collective" and command["entry"] != "update_scales"
    ]
    # A cold slot needs the amax of all the rows that are gathered.
    assert len(streams) == 3 + (name == "delayed")
    assert all(streams)


GEMM_CASES = ["delayed:ALL_GATHER", "delayed:REDUCE_SCATTER", "nvfp4:REDUCE_SCATTER"]
GEMM_CASES += [f"{name}:mlp" for name in ("delayed", "current", "block", "mxfp8", "nvfp4_nearest")]
RING_CASES = ["RING:bshd", "RING:thd", "ALL_GATHER:bshd"]


@pytest.mark.gpu
@pytest.mark.parametrize("cases", [GEMM_CASES, RING_CASES], ids=["gemms", "attention"])
def test_collectives_on_two_processes(cases):
    """Both share one card, and NCCL takes them for two machines. Most of the time is start-up."""
    find_device("cuda")
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [
        subprocess.Popen(
            [sys.executable, jax_meshes.__file__, coordinator, str(rank), "2", "cuda", *cases],
            env=os.environ | LOCAL_NCCL | {"NCCL_HOSTID": f"rank{rank}"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.wait() for process in processes] == [0, 0]
    assert [output.count("agrees") for output in outputs] == [len(cases)] * 2
