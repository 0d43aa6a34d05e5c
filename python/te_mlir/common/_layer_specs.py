"""What the frontends compile. A layer spec is a hashable description that can write its own IR.

It names its operands and knows none of their sizes. `x` is the input, and `y` the first output.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from te_mlir import ir
from te_mlir.common._attention_spec import Attention
from te_mlir.common._graph import Graph, Ranks, Value
from te_mlir.dialects import te

# All axes but the last, as one run-time size.
TOKENS = ("tokens",)
POSITIONS = ("positions", "key_positions")


class LayerSpec(Protocol):
    def __hash__(self) -> int: ...

    def get_dims(self, operand: str) -> tuple[str, ...]:
        """The run-time sizes that lead the shape of an operand. A parameter has none."""

    def build(self, graph: Graph) -> dict[str, Value]:
        """Returns the outputs."""


def is_gated(activation: str) -> bool:
    return activation.endswith("glu")


class Norm(NamedTuple):
    kind: str
    weight: str
    bias: str | None
    epsilon: float
    zero_centered: bool = False
    # Each of these ranks has other heads, and so a part of the parameters' gradients.
    shared_by: Ranks | None = None

    def apply(self, graph: Graph, x: Value) -> Value:
        return te.norm(
            graph.get_type(x),
            self.kind,
            x,
            graph.fan_out(graph.get(self.weight), self.shared_by),
            beta=graph.fan_out(graph.get(self.bias), self.shared_by) if self.bias else None,
            epsilon=self.epsilon,
            zero_centered=self.zero_centered,
            loc=ir.Location.name(self.weight),
        )

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand == "x" else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        return {"y": self.apply(graph, graph.get("x"))}


class Columns(NamedTuple):
    """Cuts `x` into parts of those widths, which have its type under mixed precision too."""

    widths: tuple[int, ...]

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS

    def build(self, graph: Graph) -> dict[str, Value]:
        x, parts = graph.get_raw("x"), {}
        for index, width in enumerate(self.widths):
            part = te.tensor_type([te.get_shape(x.type)[0], width], x.type.element_type)
            parts[f"part{index}" if index else "y"] = te.slice(part, x, 1, sum(self.widths[:index]))
        return parts


class Projection(NamedTuple):
    """One GEMM, whose weights and biases are joined along its outputs."""

    layer: str
    weights: tuple[str, ...]
    biases: tuple[str, ...] = ()
    # 1 for [out, in] weights, 0 for [in, out].
    input_axis: int = 1
    # The bias is added after the product has been rounded.
    late_bias: bool = False
    # The input's rows are first gathered from these ranks, or the product's are summed and
    # scattered over them.
    gather: Ranks | None = None
    scatter: Ranks | None = None
    # The same for rows that all these ranks hold.
    fan_out: Ranks | None = None
    reduce: Ranks | None = None

    def apply(self, graph: Graph, x: Value) -> Value:
        kernel = graph.concat([graph.get(name) for name in self.weights], 1 - self.input_axis)
        bias = graph.concat([graph.get(name) for name in self.biases], 0) if self.biases else None
        is_late = self.late_bias or bool(self.scatter or self.reduce)
        x = graph.all_gather(x, self.gather) if self.gather else graph.fan_out(x, self.fan_out)
        y = graph.dense(self.layer, x, kernel, None if is_late else bias, self.input_axis)
        y = graph.reduce_scatter(y, self.scatter) if self.scatter else y
        y = graph.all_reduce(y, self.reduce) if self.reduce else y
        return graph.add(y, bias) if bias and is_late else y


class Dense(NamedTuple):
    projection: Projection
    norm: Norm | None = None
    return_norm: bool = False
    # The norm's result is returned with the rows of all these ranks.
    gather_norm: Ranks | None = None
    # Of `y` and `x`, those whose value or gradient is returned in FP8.
    fp8_results: tuple[str, ...] = ()

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand == "x" else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        normed = self.norm.apply(graph, graph.get("x")) if self.norm else graph.get("x")
        y = self.projection.apply(graph, normed)
        graph.fp8_results = dict.fromkeys(self.fp8_results, self.projection.layer)
        normed = graph.all_gather(normed, self.gather_norm) if self.gather_norm else normed
        return {"y": y, "normed": normed} if self.return_norm else {"y": y}


class GroupedDense(NamedTuple):
    """Takes `x`, a stacked `kernel` and `group_sizes`, and may take `bias` and `group_offsets`."""

    layer: str
    # The kernel is [groups, out, in], and not [groups, in, out].
    transposed: bool

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand == "x" else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        x, kernel = graph.get("x"), graph.get("kernel")
        y = te.grouped_dense(
            graph.get_type(x, kernel.type.shape[1 if self.transposed else 2]),
            x,
            kernel,
            graph.get_raw("group_sizes"),
            bias=graph.get("bias") if graph.has("bias") else None,
            group_offsets=graph.get_raw("group_offsets") if graph.has("group_offsets") else None,
            transposed=self.transposed,
            layer=self.layer,
            recipe=graph.recipe,
            loc=ir.Location.name(self.layer),
        )
        return {"y": y}


class Mlp(NamedTuple):
    up: Projection
    activation: str
    down: Projection
    norm: Norm | None = None
    activation_parameters: tuple[float, ...] | None = None
    return_norm: bool = False
    # Of the activation's result.
    dropout: float = 0.0
    # As for Dense.
    gather_norm: Ranks | None = None

    def apply(self, graph: Graph, x: Value) -> tuple[Value, Value]:
        """The output, and that of the norm."""
        normed = self.norm.apply(graph, x) if self.norm else x
        wide = self.up.apply(graph, normed)
        active = te.activation(
            graph.get_type(wide, wide.type.shape[-1] // (2 if is_gated(self.activation) else 1)),
            self.activation,
            wide,
            parameters=self.activation_parameters,
        )
        return self.down.apply(graph, graph.dropout(active, self.dropout)), normed

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand == "x" else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        y, normed = self.apply(graph, graph.get("x"))
        normed = graph.all_gather(normed, self.gather_norm) if self.gather_norm else normed
        return {"y": y, "normed": normed} if self.return_norm else {"y": y}


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    interleaved: bool

    def apply(self, graph: Graph, x: Value, positions: str, head_dim: int) -> Value:
        return te.rope(
            x.type,
            x,
            graph.get_raw(positions),
            head_dim,
            rotary_dim=2 * len(self.frequencies),
            frequencies=self.frequencies,
            interleaved=self.interleaved,
            loc=ir.Location.name("rotary_pos_emb"),
        )


class Rotation(NamedTuple):
    """RoPE alone. It takes `x` and `positions`, in one layout."""

    rope: Rope
    head_dim: int
    batch_first: bool

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return ("batch", "seq") if self.batch_first else ("seq", "batch")

    def build(self, graph: Graph) -> dict[str, Value]:
        return {"y": self.rope.apply(graph, graph.get("x"), POSITIONS[0], self.head_dim)}


class Sublayer(NamedTuple):
    """A spec that has some of the `layers` of a larger one, and shares its scaling state."""

    spec: LayerSpec
    layers: tuple[str, ...]

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return self.spec.get_dims(operand)

    def build(self, graph: Graph) -> dict[str, Value]:
        graph.share_slots(self.layers)
        return self.spec.build(graph)


def split_qkv(graph: Graph, parts: Sequence[Value]) -> list[Value]:
    """Queries, keys and values from up to three tensors. The last holds the rest, side by side."""
    *apart, joined = parts
    count = 3 - len(apart)
    widths = [joined.type.shape[-1] // count] * count
    return [*apart, *(graph.split(joined, widths) if count > 1 else [joined])]


class QkvProjection(NamedTuple):
    """From an input to queries, keys and values, which alone are `y`, `key` and `value`."""

    norm: Norm | None
    projection: Projection
    heads: int
    kv_heads: int
    head_dim: int
    # Each group's queries, key and value lie together.
    interleaved: bool = False
    query_norm: Norm | None = None
    key_norm: Norm | None = None

    def split(self, graph: Graph, qkv: Value) -> list[Value]:
        widths = [count * self.head_dim for count in (self.heads, self.kv_heads, self.kv_heads)]
        if not self.interleaved or self.kv_heads == 1:
            return graph.split(qkv, widths)
        *rows, _ = te.get_shape(qkv.type)
        groups = graph.reshape(qkv, [*rows, self.kv_heads, sum(widths) // self.kv_heads])
        parts = graph.split(groups, [width // self.kv_heads for width in widths])
        return [graph.reshape(part, [*rows, n]) for part, n in zip(parts, widths, strict=True)]

    def normalize(self, graph: Graph, query: Value, key: Value) -> tuple[Value, Value]:
        if not self.query_norm or not self.key_norm:
            return query, key
        return self.query_norm.apply(graph, query), self.key_norm.apply(graph, key)

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand == "x" else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        normed = self.norm.apply(graph, graph.get_raw("x")) if self.norm else graph.get("x")
        query, key, value = self.split(graph, self.projection.apply(graph, normed))
        query, key = self.normalize(graph, query, key)
        return {"y": query, "key": key, "value": value}


class PostAttention(NamedTuple):
    """The rest of a pre-norm layer, from its input `x` and attention's result `mixed`."""

    projection: Projection
    mlp: Mlp
    dropout: float = 0.0

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand in ("x", "mixed") else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        # Under mixed precision the residual keeps its wider type.
        branch = self.projection.apply(graph, graph.get("mixed"))
        hidden = graph.add(graph.get_raw("x"), graph.dropout(branch, self.dropout))
        branch, _ = self.mlp.apply(graph, hidden)
        return {"y": graph.add(hidden, graph.dropout(branch, self.dropout))}


class TransformerLayerSpec(NamedTuple):
    """Transformer Engine's TransformerLayer. It takes one of POSITIONS for each of `ropes`."""

    qkv: QkvProjection
    attention: Attention
    projection: Projection
    mlp: Mlp
    # That of the queries and keys, or one for each.
    ropes: tuple[Rope, ...] = ()
    dropout: float = 0.0
    norm_before_rope: bool = False
    residual_after_norm: bool = False
    parallel_mlp: bool = False
    output_norm: Norm | None = None
    # With these, `qkv` gives only the queries. They give the keys and values, joined or apart.
    key_value: tuple[Projection, ...] = ()

    def get_dims(self, operand: str) -> tuple[str, ...]:
        if operand in POSITIONS:
            return "batch", "seq"
        return tuple("seq" if dim == "keys" else dim for dim in self.attention.get_dims(operand))

    def _rotate(self, graph: Graph, x: Value, index: int) -> Value:
        return self.ropes[index].apply(graph, x, POSITIONS[index], self.qkv.head_dim)

    def _attend(self, graph: Graph, normed: Value) -> Value:
        parts = [
            self.attention.reorder(graph, projection.apply(graph, normed))
            for projection in (self.qkv.projection, *self.key_value)
        ]
        query, key, value = (
            split_qkv(graph, parts) if self.key_value else self.qkv.split(graph, parts[0])
        )
        if self.norm_before_rope:
            query, key = self.qkv.normalize(graph, query, key)
        if self.ropes:
            query = self._rotate(graph, query, 0)
            key = self._rotate(graph, key, len(self.ropes) - 1)
        if not self.norm_before_rope:
            query, key = self.qkv.normalize(graph, query, key)
        mixed = self.attention.reorder(graph, self.attention.apply(graph, query, key, value))
        return self.projection.apply(graph, mixed)

    def build(self, graph: Graph) -> dict[str, Value]:
        x = graph.get("x")
        normed = self.qkv.norm.apply(graph, x) if self.qkv.norm else x
        attended = self._attend(graph, normed)
        if self.parallel_mlp:
            residual, branch = x, graph.add(attended, self.mlp.apply(graph, x)[0])
        else:
            residual = normed if self.residual_after_norm else x
            hidden = graph.add(residual, graph.dropout(attended, self.dropout))
            branch, normed = self.mlp.apply(graph, hidden)
            residual = normed if self.residual_after_norm else hidden
        y = graph.add(residual, graph.dropout(branch, self.dropout))
        return {"y": self.output_norm.apply(graph, y) if self.output_norm else y}
