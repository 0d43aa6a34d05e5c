"""From the arguments of the public functions to descriptions of their layers."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from te_mlir.common._activations import ACTIVATION_PAIRS
from te_mlir.common._graph import Ranks
from te_mlir.common._layer_specs import Dense, LayerSpec, Mlp, Norm, Projection
from te_mlir.jax._layer import SEED
from te_mlir.jax._layout import Dimensions, LogicalAxes, Tensor
from te_mlir.jax._partition import Description
from te_mlir.jax._quantizers import QuantizerSet, noop_quantizer_set
from te_mlir.jax.cpp_extensions.gemm import CollectiveOp, CollectiveOpSet

FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)
_NORMS = {"layernorm": "layer", "rmsnorm": "rms"}
_ACTIVATIONS: dict[tuple[str, ...], str] = {
    ("gelu",): "gelu",
    ("gelu", "linear"): "geglu",
    ("silu",): "silu",
    ("silu", "linear"): "swiglu",
    ("relu",): "relu",
    ("relu", "linear"): "reglu",
    ("quick_gelu",): "qgelu",
    ("quick_gelu", "linear"): "qgeglu",
    ("squared_relu",): "srelu",
    ("squared_relu", "linear"): "sreglu",
    ("sigmoid", "linear"): "glu",
    ("clamped_silu", "clamped_linear"): "clamped_swiglu",
    **{(name,): plain for name, (plain, _) in ACTIVATION_PAIRS.items()},
    **{(name, "linear"): gated for name, (_, gated) in ACTIVATION_PAIRS.items()},
}
_CLAMPED_DEFAULTS = {"limit": 7.0, "alpha": 1.702, "glu_linear_offset": 1.0}


class NormArguments(NamedTuple):
    norm_type: str
    gamma: Array
    beta: Array | None
    zero_centered_gamma: bool
    epsilon: float

    def describe(self, label: str, prefix: str = "") -> tuple[Norm, dict[str, Tensor]]:
        kind = _NORMS.get(self.norm_type.lower().replace("_", "").replace("-", ""))
        if kind is None:
            raise ValueError(f"norm_type is 'layernorm' or 'rmsnorm', not {self.norm_type!r}")
        if kind == "rms" and (self.beta is not None or self.zero_centered_gamma):
            raise ValueError("rmsnorm takes neither a beta nor zero_centered_gamma")
        gamma, beta = f"{prefix}gamma", f"{prefix}beta"
        tensors = label_tensors(**{gamma: (self.gamma, (label,)), beta: (self.beta, (label,))})
        options = float(self.epsilon), bool(self.zero_centered_gamma)
        return Norm(kind, gamma, beta if beta in tensors else None, *options), tensors


class Linear(NamedTuple):
    kernel: tuple[Array, LogicalAxes]
    bias: Array | None
    quantizers: QuantizerSet


class Weights(NamedTuple):
    """Those of a norm, and of the GEMMs that follow it."""

    norm: NormArguments | None
    linears: tuple[Linear, ...]


def label_tensors(
    **given: tuple[Array | None, tuple[str, ...]] | tuple[Array, tuple[str, ...], LogicalAxes],
) -> dict[str, Tensor]:
    """Leaves out those that are None."""
    return {
        name: Tensor(jnp.asarray(array), *rest)
        for name, (array, *rest) in given.items()
        if array is not None
    }


def check_float(name: str, array: Array) -> None:
    if array.dtype not in FLOATS:
        raise TypeError(f"{name} is {array.dtype}, but must be bfloat16, float16 or float32")


def check_tensors(tensors: Mapping[str, Tensor]) -> None:
    sizes: dict[str, tuple[int, str]] = {}
    for name, (array, labels, _) in tensors.items():
        if not name.startswith("group_") and name != SEED:
            check_float(name, array)
        if array.ndim != len(labels):
            raise ValueError(f"{name} has the shape {array.shape}, but needs {len(labels)} axes")
        for label, size in zip(labels, array.shape, strict=True):
            known, other = sizes.setdefault(label, (size, name))
            if known != size:
                raise ValueError(
                    f"{name} has the shape {array.shape}, "
                    f"which does not suit the {tensors[other].array.shape} of {other}"
                )


def _number(stem: str, count: int) -> tuple[str, ...]:
    return tuple(f"{stem}{index}" for index in range(count))


def _fold(array: Array, leading: int) -> Array:
    return array.reshape(math.prod(array.shape[:leading]), math.prod(array.shape[leading:]))


def flatten_operands(operands: dict[str, Array], leading: Mapping[str, int]) -> dict[str, Array]:
    """Matrices of those whose `leading` axes are given, and vectors of the rest."""
    return {
        name: _fold(array, leading[name]) if name in leading else array.ravel()
        for name, array in operands.items()
    }


def describe_projection(
    layer: str, prefix: str, names: Sequence[str], gather: Ranks | None, scatter: Ranks | None
) -> Projection:
    biases = (f"{prefix}bias",) if f"{prefix}bias" in names else ()
    return Projection(layer, (f"{prefix}kernel",), biases, 0, gather=gather, scatter=scatter)


def _label_rows(x: Array, contracted: int) -> tuple[str, ...]:
    if x.ndim <= contracted:
        raise ValueError(f"x has the shape {x.shape}, and needs an axis that is not contracted")
    return _number("row", x.ndim - contracted)


def describe_norm(
    x: tuple[Array, LogicalAxes], norm: NormArguments, sequence_first: bool
) -> Description:
    rows = _label_rows(x[0], 1)
    spec, parameters = norm.describe("in")
    tensors = label_tensors(x=(x[0], (*rows, "in"), x[1])) | parameters
    check_tensors(tensors)
    return Description(
        lambda *_: spec,
        tensors,
        Dimensions(rows, ("in",), (), (), sequence_first),
        {"norm": noop_quantizer_set},
        lambda operands, _: flatten_operands(operands, {"x": len(rows)}),
        tensors["x"].array.dtype,
    )


def describe_dense(
    x: tuple[Array, LogicalAxes],
    kernel: tuple[Array, LogicalAxes],
    bias: Array | None,
    *,
    contracted: int,
    norm: NormArguments | None,
    sequence_first: bool,
    collective: CollectiveOp,
    quantizers: QuantizerSet,
) -> Description:
    rows, depth = _label_rows(x[0], contracted), _number("in", contracted)
    columns = _number("out", kernel[0].ndim - contracted)
    norm_spec, parameters = norm.describe(depth[0]) if norm else (None, {})
    tensors = parameters | label_tensors(
        x=(x[0], rows + depth, x[1]),
        kernel=(kernel[0], depth + columns, kernel[1]),
        bias=(bias, columns),
    )
    check_tensors(tensors)
    return Description(
        lambda names, *ranks: Dense(describe_projection("dense", "", names, *ranks), norm_spec),
        tensors,
        Dimensions(
            rows,
            columns,
            columns,
            () if norm else depth,
            sequence_first,
            gathers=collective == CollectiveOp.ALL_GATHER,
            scatters=collective == CollectiveOp.REDUCE_SCATTER,
        ),
        {"dense": quantizers},
        lambda operands, _: flatten_operands(operands, {"x": len(rows), "kernel": contracted}),
        tensors["x"].array.dtype,
    )


def find_activation(
    names: Sequence[str], given: Mapping[str, float] | None
) -> tuple[str, tuple[float, ...] | None]:
    key = (names,) if isinstance(names, str) else tuple(names)
    if key not in _ACTIVATIONS:
        raise ValueError(f"the activation {names!r} is none of {list(_ACTIVATIONS)}")
    defaults = _CLAMPED_DEFAULTS if _ACTIVATIONS[key] == "clamped_swiglu" else {}
    if unknown := set(given or ()) - set(defaults):
        raise ValueError(f"the activation {key} has no parameter '{min(unknown)}'")
    return _ACTIVATIONS[key], tuple(map(float, {**defaults, **(given or {})}.values())) or None


def describe_mlp(
    x: tuple[Array, LogicalAxes],
    kernels: Sequence[tuple[Array, LogicalAxes]],
    biases: Sequence[Array | None],
    *,
    norm: NormArguments | None,
    activation: tuple[Sequence[str], Mapping[str, float] | None],
    sequence_first: bool,
    collectives: Sequence[CollectiveOpSet],
    quantizers: Sequence[QuantizerSet],
    checkpoint_name: str,
    hidden_axes: LogicalAxes,
    dropout: tuple[float, Array] | None = None,
) -> Description:
    """`dropout` is a rate and a seed."""
    if {len(kernels), len(biases), len(collectives), len(quantizers)} != {2}:
        raise ValueError("an MLP has two kernels, biases, collective op sets and quantizer sets")
    first, second = (each.forward for each in collectives)
    if first == CollectiveOp.REDUCE_SCATTER or second == CollectiveOp.ALL_GATHER:
        raise ValueError("an MLP's first GEMM can only gather, and its second only scatter")
    kind, parameters = find_activation(*activation)
    rows = _label_rows(x[0], 1)
    norm_spec, norm_parameters = norm.describe("in") if norm else (None, {})
    tensors = norm_parameters | label_tensors(
        x=(x[0], (*rows, "in"), x[1]),
        up_kernel=(kernels[0][0], ("in", "part", "hidden"), kernels[0][1]),
        up_bias=(biases[0], ("part", "hidden")),
        kernel=(kernels[1][0], ("hidden", "out"), kernels[1][1]),
        bias=(biases[1], ("out",)),
        **{SEED: (dropout[1] if dropout else None, ("word",))},
    )
    check_tensors(tensors)
    if (parts := kernels[0][0].shape[1]) != (2 if kind.endswith("glu") else 1):
        raise ValueError(
            f"the first kernel has {parts} parts, but the activation is {activation[0]}"
        )

    def make_layer_spec(
        names: Sequence[str], gather: Ranks | None, scatter: Ranks | None
    ) -> LayerSpec:
        return Mlp(
            describe_projection("ffn1", "up_", names, gather, None),
            kind,
            describe_projection("ffn2", "", names, None, scatter),
            norm_spec,
            parameters,
            dropout=dropout[0] if dropout else 0.0,
        )

    return Description(
        make_layer_spec,
        tensors,
        Dimensions(
            rows,
            ("out",),
            ("hidden",),
            ("hidden",),
            sequence_first,
            gathers=first == CollectiveOp.ALL_GATHER,
            scatters=second == CollectiveOp.REDUCE_SCATTER,
            hidden_axes=hidden_axes,
        ),
        {"ffn1": quantizers[0], "ffn2": quantizers[1]},
        lambda operands, _: flatten_operands(
            operands, {"x": len(rows), "up_kernel": 1, "kernel": 1}
        ),
        tensors["x"].array.dtype,
        checkpoint_name=checkpoint_name,
    )
