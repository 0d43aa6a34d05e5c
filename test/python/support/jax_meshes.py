"""Layers on a mesh, beside the same layers on one device.

As a program, with `COORDINATOR RANK RANKS DEVICE RECIPE:LAYER...`, it is one process of a mesh.
Attention is `STRATEGY:bshd` or `STRATEGY:thd`.
"""

import sys

from jax_support import TOLERANCES, assert_trees, create_set, draw, draw_mlp, make_step  # isort: skip

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import te_mlir.jax as te
from te_mlir.jax.attention import SequenceDescriptor
from te_mlir.jax.dense import dense
from te_mlir.jax.layernorm_mlp import layernorm_mlp

NONE, GATHER, SCATTER = te.CollectiveOp
HIDDEN, INNER = 128, 256


def make_mesh(sizes, platform="cpu", kind=AxisType.Auto):
    devices = np.array(jax.devices(platform)[: np.prod(list(sizes.values()))])
    return jax.sharding.Mesh(devices.reshape(*sizes.values()), tuple(sizes), (kind,) * len(sizes))


def get_resource(mesh):
    return te.MeshResource(**{f"{axis}_resource": axis for axis in mesh.axis_names})


def get_axes(mesh):
    """Those of the batch, of FSDP and of the tensors."""
    names = mesh.axis_names
    batch = tuple(axis for axis in ("dp", "fsdp") if axis in names) or None
    return batch, *(axis if axis in names else None for axis in ("fsdp", "tpsp"))


def dense_case(mesh, name, op, batch=4, seq=64):
    """A function, its arguments, and how each is split. No logical axis is given."""
    data, fsdp, tp = get_axes(mesh)
    ops = te.CollectiveOpSet.create(op)

    def layer(x, kernel, bias, quantizers):
        return dense(x, kernel, bias, ((2,), (0,)), collective_op_set=ops, quantizer_set=quantizers)

    arguments = draw("x", batch, seq, HIDDEN), draw("w", HIDDEN, INNER), draw("b", INNER)
    specs = {
        NONE: (P(data), P(fsdp, tp), P(tp)),
        GATHER: (P(data, tp), P(fsdp, tp), P(tp)),
        SCATTER: (P(data, None, tp), P(tp, fsdp), P()),
    }
    return layer, (*arguments, create_set(name)), (*specs[op], P())


def mlp_case(mesh, name, first, second, batch=4, seq=64):
    data, fsdp, tp = get_axes(mesh)

    def layer(*arguments):
        return layernorm_mlp(
            *arguments[:-1],
            "layernorm",
            activation_type=("silu", "linear"),
            collective_op_sets=[te.CollectiveOpSet.create(op) for op in (first, second)],
            quantizer_sets=arguments[-1],
        )

    arguments = draw("x", batch, seq, HIDDEN), *draw_mlp(HIDDEN, INNER, 2), create_set(name, 2)
    x = P(data, tp) if first == GATHER else P(data)
    return (
        layer,
        arguments,
        (x, P(), P(), [P(fsdp, None, tp), P(tp, fsdp)], [P(None, tp), P()], P()),
    )


def attention_case(strategy, is_packed, batch, seq):
    """Causal, with tokens in their order. Its state is empty."""
    module = te.flax.DotProductAttention(
        64,
        4,
        qkv_layout="thd_thd_thd" if is_packed else "bshd_bshd_bshd",
        max_segments_per_seq=3 if is_packed else 1,
        context_parallel_strategy=strategy,
    )
    ids = np.searchsorted([0, 37, seq - 50], np.arange(seq) - np.arange(batch)[:, None], "right")
    sequences = SequenceDescriptor.from_segment_ids_and_pos(ids) if is_packed else None

    def layer(qkv, _state):
        axis = "" if jax.sharding.get_abstract_mesh().empty else "cp"
        return module.clone(context_parallel_axis=axis).apply({}, *qkv, sequences)

    qkv = [draw(name, batch, seq, 4 if name == "q" else 2, 64) for name in "qkv"]
    return layer, (qkv, ()), (P(None, "cp"), P())


def place(mesh, arguments, specs):
    def place_leaf(spec, leaf):
        whole = np.asarray(leaf)
        return jax.make_array_from_callback(
            whole.shape, NamedSharding(mesh, spec), whole.__getitem__
        )

    return jax.tree.map(
        lambda spec, tree: jax.tree.map(lambda leaf: place_leaf(spec, leaf), tree), specs, arguments
    )


def warm(mesh, layer, arguments):
    """With the state, which comes last, after a step. Each device has its own cold scales."""
    *operands, state = arguments
    if not any("amax" in jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(state)):
        return arguments
    with jax.default_device(mesh.local_devices[0]):
        state = jax.jit(make_step(layer))(*jax.device_get(arguments))[-1]
    return *operands, jax.device_get(state)


def compare(mesh, layer, arguments, specs, tolerance=1e-2):
    """Checks the result, the gradients and the state. Returns the compiled program's text."""
    arguments = warm(mesh, layer, arguments)
    with jax.default_device(mesh.local_devices[0]):
        expected = jax.jit(make_step(layer))(*jax.device_get(arguments))
    placed = place(mesh, arguments, specs)
    with jax.set_mesh(mesh), te.autocast(mesh_resource=get_resource(mesh)):
        compiled = jax.jit(make_step(layer)).lower(*placed).compile()
        ours = jax.jit(lambda each: each, out_shardings=P())(compiled(*placed))
    ours = jax.tree.map(lambda leaf: np.asarray(leaf.addressable_data(0)), ours)
    assert_trees(ours[:-1], expected[:-1], tolerance)
    # Each cast sees the values that it sees on one device.
    assert_trees(ours[-1], expected[-1], 0 if mesh.local_devices[0].platform == "cpu" else 1e-2)
    return compiled.as_text()


def main(coordinator, rank, ranks, device, *cases):
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        coordinator, int(ranks), int(rank), local_device_ids=[0], initialization_timeout=60
    )
    te.collective_gemm_bootstrap(int(ranks), 1, int(rank), int(ranks))
    sizes = {"batch": 2, "seq": 128 * int(ranks)}
    for case in cases:
        name, kind = case.split(":")
        is_attention = kind in ("bshd", "thd")
        mesh = make_mesh({"cp" if is_attention else "tpsp": int(ranks)}, device)
        if is_attention:
            layer = attention_case(name, kind == "thd", **sizes)
        elif kind == "mlp":
            layer = mlp_case(mesh, name, GATHER, SCATTER, **sizes)
        else:
            layer = dense_case(mesh, name, te.CollectiveOp[kind], **sizes)
        # Ranks round at random with other bits than one device does.
        text = compare(mesh, *layer, TOLERANCES[name] if name == "nvfp4" else 2e-2)
        if device == "cuda":
            assert f"ranks = {ranks}" in text, "no call has a communicator"
            assert "all-gather" not in text
            assert "reduce-scatter" not in text
        print(f"{case} agrees", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
