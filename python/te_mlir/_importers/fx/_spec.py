"""The layer spec of an imported region: a list of `te` ops that knows no run-time size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from te_mlir import ir
from te_mlir._importers.fx._formulas import Formula, write_body
from te_mlir.common._graph import Graph, Value
from te_mlir.common._scores import add_sink
from te_mlir.dialects import te


class Op(NamedTuple):
    """`kind` names a method of _Writer, which takes the results of `inputs`, and `options`."""

    kind: str
    inputs: tuple[int, ...]
    dtype: str
    columns: int
    options: tuple[Any, ...] = ()


class AttentionOptions(NamedTuple):
    heads: int
    kv_heads: int
    scale: float
    dropout: float
    window: tuple[int, int]
    bottom_right: bool
    # Their operands are the captures, after those that te.attention gives each region.
    scores: Formula | None
    mask: Formula | None
    has_sink: bool
    quantized: bool = False


class RegionSpec(NamedTuple):
    ops: tuple[Op, ...]
    # The name of each operand, and its run-time sizes.
    operands: tuple[tuple[str, tuple[str, ...]], ...]
    # The name of each result, and its op.
    results: tuple[tuple[str, int], ...]
    # Of each quantized GEMM.
    groups: int = 1

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return dict(self.operands).get(operand, ())

    def build(self, graph: Graph) -> dict[str, Value]:
        # Only quantized weights are watched for changes, so nothing made of others may be kept.
        plain = [op for op in self.ops if op.kind.endswith("dense") and not op.options[1]]
        for at in (at for op in plain for at in list_operands(self.ops, op.inputs[1])):
            if self.ops[at].kind == "operand":
                graph.treat_as_input(self.ops[at].options[0])
        writer = _Writer(graph)
        values: list[Any] = []
        for op in self.ops:
            writer.op = op
            values.append(getattr(writer, op.kind)([values[at] for at in op.inputs], *op.options))
        return {name: values[at] for name, at in self.results}


def list_operands(ops: Sequence[Op], at: int) -> list[int]:
    """The ops without inputs from which that one is computed."""
    return [leaf for each in ops[at].inputs for leaf in list_operands(ops, each)] or [at]


def _get_type(like: Value, *columns: int) -> ir.RankedTensorType:
    return te.tensor_type([*te.get_shape(like.type)[:-1], *columns], like.type.element_type)


def _get_scalar_type(x: Value) -> ir.Type:
    element: ir.Type = x.type.element_type
    return element if str(element).startswith("i") else ir.F32Type.get()


class _Writer:
    op: Op

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._layers = {True: 0, False: 0}
        # Attention has stream 0 of a seed, so only one op of a region may drop probabilities.
        self._last_stream = 0

    def _get_result(self, like: Value, *inner: int) -> ir.RankedTensorType:
        rows = te.get_shape(like.type)[:-1]
        return te.tensor_type([*rows, *inner, self.op.columns], ir.Type.parse(self.op.dtype))

    def _describe_layer(self, is_quantized: bool) -> dict[str, Any]:
        self._layers[is_quantized] += 1
        name = f"{'dense' if is_quantized else 'plain'}{self._layers[is_quantized]}"
        recipe = self._graph.recipe if is_quantized else te.RecipeAttr.get("bf16")
        return {"layer": name, "recipe": recipe, "loc": ir.Location.name(name)}

    def operand(self, _: Sequence[Value], name: str) -> Value:
        return self._graph.get_raw(name)

    def ones(self, _: Sequence[Value]) -> Value:
        f32 = ir.F32Type.get()
        return te.constant(te.tensor_type([self.op.columns], f32), ir.FloatAttr.get(f32, 1.0))

    def marks(self, _: Sequence[Value], marked: int) -> Value:
        listed = ir.DenseF32ArrayAttr.get([float(at == marked) for at in range(self.op.columns)])
        return te.constant(te.tensor_type([self.op.columns], ir.F32Type.get()), listed)

    def unfold(self, xs: Sequence[Value], count: int) -> Value:
        return te.reshape(self._get_result(xs[0], count), xs[0])

    def convert(self, xs: Sequence[Value]) -> Value:
        return te.convert(
            te.tensor_type(te.get_shape(xs[0].type), ir.Type.parse(self.op.dtype)), *xs
        )

    def stop_gradient(self, xs: Sequence[Value]) -> Value:
        return te.stop_gradient(*xs)

    def add(self, xs: Sequence[Value]) -> Value:
        return te.add(self._get_result(xs[0]), *xs)

    def map(self, xs: Sequence[Value], formula: Formula, lead: int) -> Value:
        op = te.MapOp([self._get_result(xs[lead])], xs)
        write_body(op.region, [_get_scalar_type(x) for x in xs], formula)
        return op.result

    def reduce(self, xs: Sequence[Value], kind: str) -> Value:
        width = xs[0].type.shape[-1] // self.op.columns
        return te.reduce(kind, xs[0], "per_row", width=width, results=[self._get_result(xs[0])])

    def slice(self, xs: Sequence[Value], start: int, heads: int) -> Value:
        """The same columns of each head."""
        (x,) = xs
        if heads == 1:
            return te.slice(self._get_result(x), x, x.type.rank - 1, start)
        apart = te.reshape(_get_type(x, heads, x.type.shape[-1] // heads), x)
        part = te.slice(_get_type(apart, self.op.columns // heads), apart, x.type.rank, start)
        return te.reshape(self._get_result(x), part)

    def concat(self, xs: Sequence[Value], heads: int) -> Value:
        """Within each head."""
        result = self._get_result(xs[0])
        if heads == 1:
            return te.concat(result, xs, result.rank - 1)
        parts = [te.reshape(_get_type(x, heads, x.type.shape[-1] // heads), x) for x in xs]
        joined = te.concat(_get_type(parts[0], self.op.columns // heads), parts, result.rank)
        return te.reshape(result, joined)

    def stack(self, xs: Sequence[Value]) -> Value:
        shape = [sum(x.type.shape[0] for x in xs), self.op.columns]
        return te.concat(te.tensor_type(shape, xs[0].type.element_type), xs, 0)

    def rotate_half(self, xs: Sequence[Value], distance: int, run: int) -> Value:
        """A kernel takes `run` columns together."""
        return te.rotate_half(
            xs[0], head_dim=run, rotary_dim=run, distance=distance, results=[xs[0].type]
        )

    def norm(self, xs: Sequence[Value], kind: str, epsilon: float, zero_centered: bool) -> Value:
        x, gamma, beta = (*xs, None)[:3]
        result = self._get_result(xs[0])
        return te.norm(
            result, kind, x, gamma, beta=beta, epsilon=epsilon, zero_centered=zero_centered
        )

    def activation(self, xs: Sequence[Value], kind: str) -> Value:
        return te.activation(self._get_result(xs[0]), kind, xs[0])

    def dropout(self, xs: Sequence[Value], rate: float, _: int) -> Value:
        self._last_stream += 1
        seed = self._graph.get_raw("seed")
        return te.dropout(xs[0].type, xs[0], seed, rate, stream=self._last_stream)

    def gather_rows(self, xs: Sequence[Value]) -> Value:
        table, column = xs
        indices = te.reshape(_get_type(column), column)
        return te.gather_rows(table, indices, results=[self._get_result(column)])

    def dense(self, xs: Sequence[Value], input_axis: int, is_quantized: bool) -> Value:
        x, kernel, bias = (*xs, None)[:3]
        result, layer = self._get_result(xs[0]), self._describe_layer(is_quantized)
        return te.dense(result, x, kernel, [result.rank - 1], [input_axis], bias=bias, **layer)

    def grouped_dense(self, xs: Sequence[Value], input_axis: int, is_quantized: bool) -> Value:
        x, kernel, sizes, bias = (*xs, None)[:4]
        result, layer = self._get_result(xs[0]), self._describe_layer(is_quantized)
        return te.grouped_dense(
            result, x, kernel, sizes, bias=bias, transposed=input_axis == 1, **layer
        )

    def sort_by_expert(self, xs: Sequence[Value], count: int) -> Any:
        sizes = te.tensor_type([count], xs[0].type.element_type)
        return te.sort_by_expert(xs[0].type, sizes, xs[0])

    def result(self, xs: Sequence[Any], index: int) -> Any:
        return xs[0][index]

    def permute(self, xs: Sequence[Value]) -> Value:
        return te.permute(self._get_result(xs[0], xs[1].type.shape[-1]), *xs)

    def unpermute(self, xs: Sequence[Value]) -> Value:
        x, rows, weights = xs
        return te.unpermute(self._get_result(rows), x, rows, weights=weights)

    def attention(self, xs: Sequence[Value], options: AttentionOptions) -> Value:
        query, key, value, *captures = xs
        sink = captures.pop() if options.has_sink else None
        batch, length, _ = te.get_shape(query.type)
        left, right = options.window
        config = te.AttentionAttr.get(
            options.heads,
            options.kv_heads,
            causal=right == 0,
            bottom_right=options.bottom_right,
            window_left=left,
            window_right=right or -1,
            scale=options.scale,
            dropout=options.dropout or None,
        )
        f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
        bodies: list[tuple[Any, Any]] = [
            ([f32, i32, i32], options.scores),
            ([i32, i32], options.mask),
        ]
        bodies = [each for each in bodies if each[1] is not None]
        op = te.AttentionOp(
            self._get_result(query),
            te.tensor_type([batch, options.heads, length], f32),
            query,
            key,
            value,
            config,
            seed=self._graph.get_raw("seed") if options.dropout else None,
            captures=captures,
            quantized=options.quantized,
            num_bodies=len(bodies),
            loc=ir.Location.name("attention"),
        )
        for region, (leading, formula) in zip(op.bodies, bodies, strict=True):
            write_body(region, [*leading, *map(_get_scalar_type, captures)], formula)
        return op.output if sink is None else add_sink(op.output, op.log_sum_exp, sink)
