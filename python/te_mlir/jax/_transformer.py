"""The description of a whole transformer layer, which runs as one plan."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from te_mlir.common._layer_specs import LayerSpec, Mlp, Norm, QkvProjection, TransformerLayerSpec
from te_mlir.jax._attend import AttentionArguments
from te_mlir.jax._describe import (
    NormArguments,
    Weights,
    check_float,
    describe_projection,
    find_activation,
    flatten_operands,
)
from te_mlir.jax._layout import Dimensions, LogicalAxes, Tensor
from te_mlir.jax._partition import Description

CHECKPOINT_NAME = "transformer_layer"


class TransformerArguments(NamedTuple):
    # The norm, the GEMMs that give the queries, keys and values, and the one after attention.
    attention_weights: Weights
    # With its heads and its layout. Its key serves every dropout.
    attention: AttentionArguments
    head_dim: int
    mlp_weights: Weights
    activation: tuple[Sequence[str], Mapping[str, float] | None]
    output_norm: NormArguments | None
    hidden_dropout: float
    intermediate_dropout: float
    residual_after_norm: bool


def describe_transformer(x: Array, axes: LogicalAxes, given: TransformerArguments) -> Description:
    """Only the batch may be split. Kernels that arrive split are gathered."""
    check_float("the input", x)
    attention = given.attention.spec
    rows = ("batch", "seq") if attention.batch_first else ("seq", "batch")
    batch, length = (x.shape[rows.index(label)] for label in ("batch", "seq"))
    tensors = {"x": Tensor(x, (*rows, "in"), axes)}

    def add_norm(norm: NormArguments | None, prefix: str) -> Norm | None:
        spec, parameters = norm.describe("in", prefix) if norm else (None, {})
        tensors.update(parameters)
        return spec

    first_norm = add_norm(given.attention_weights.norm, "attention_")
    mlp_norm = add_norm(given.mlp_weights.norm, "mlp_")
    output_norm = add_norm(given.output_norm, "output_")
    linears = *given.attention_weights.linears, *given.mlp_weights.linears
    inputs = {1: ["qkv"], 2: ["query", "kv"], 3: ["query", "key", "value"]}[len(linears) - 3]
    prefixes = {name: f"{name}_" for name in (*inputs, "out")} | {"ffn1": "up_", "ffn2": ""}
    for (name, prefix), ((kernel, names), bias, _) in zip(prefixes.items(), linears, strict=True):
        labels = tuple(f"{name}{axis}" for axis in range(kernel.ndim))
        tensors[f"{prefix}kernel"] = Tensor(jnp.asarray(kernel), labels, names)
        if bias is not None:
            tensors[f"{prefix}bias"] = Tensor(jnp.asarray(bias), labels[1:])
    weights = [name for name in tensors if name != "x"]
    tensors |= given.attention.label((batch, attention.heads, length, length))
    activation, parameters = find_activation(*given.activation)

    def make_layer_spec(names: Sequence[str], *_: object) -> LayerSpec:
        first, *key_value, out, up, down = (
            describe_projection(*each, names, None, None) for each in prefixes.items()
        )
        return TransformerLayerSpec(
            QkvProjection(first_norm, first, attention.heads, attention.kv_heads, given.head_dim),
            attention,
            out,
            Mlp(up, activation, down, mlp_norm, parameters, dropout=given.intermediate_dropout),
            ropes=(given.attention.rope,) if given.attention.rope else (),
            dropout=given.hidden_dropout,
            residual_after_norm=given.residual_after_norm,
            output_norm=output_norm,
            key_value=tuple(key_value),
        )

    def flatten(operands: dict[str, Array], _: object) -> dict[str, Array]:
        kernels = {name: 1 for name in weights if name.endswith("kernel")}
        flat = flatten_operands({name: operands[name] for name in weights}, kernels)
        own_batch = operands["x"].shape[rows.index("batch")]
        return given.attention.complete(operands | flat, (own_batch, length, length))

    return Description(
        make_layer_spec,
        tensors,
        Dimensions(rows, ("in",), (), (), not attention.batch_first),
        {name: each.quantizers for name, each in zip(prefixes, linears, strict=True)},
        flatten,
        x.dtype,
        checkpoint_name=CHECKPOINT_NAME,
    )
