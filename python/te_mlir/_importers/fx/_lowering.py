"""Adds a node of the graph to a region. Each rule gives its result, or raises Mismatch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from te_mlir._importers.fx import _nodes
from te_mlir._importers.fx._attention import Attention, describe_scores
from te_mlir._importers.fx._formulas import read_formula
from te_mlir._importers.fx._layouts import Factor, Layout, Mismatch, Rows
from te_mlir._importers.fx._nodes import get_argument, get_input, get_name, get_value
from te_mlir._importers.fx._raise import GATED, Norm, Product, get_activation, raise_rotation
from te_mlir._importers.fx._region import Placed, Region, Source
from te_mlir._importers.fx._spec import AttentionOptions
from te_mlir.common._attention_spec import HEADS

_FIRST, _SECOND = ("operand", 0), ("operand", 1)


def _get_dtype(node: Node) -> str:
    return _nodes.FLOATS[get_value(node).dtype]


def lower_view(region: Region, node: Node) -> Placed:
    """It adds no op."""
    name, source, ranges = get_name(node), get_input(node), []
    if name in _nodes.SLICES:
        source, ranges = _nodes.get_ranges(node) or (None, [])
    if source not in region.tensors:
        raise Mismatch
    op, layout = region.tensors[source]
    if name in _nodes.SPLITS:
        return Placed(op, layout)
    if get_value(node).dtype != get_value(source).dtype:
        raise Mismatch
    for part in ranges:
        layout = layout.slice(part)
    shape = region.sizes.get_shape(node)
    if name in _nodes.EXPANDS:
        return Placed(op, layout.expand(shape))
    if order := _nodes.get_permutation(node):
        return Placed(op, layout.permute(order))
    return Placed(op, layout.reshape(shape))


def _place_rows(region: Region, node: Node, rows: Rows | None = None) -> Placed:
    """For an op that takes the whole row as the last axis."""
    placed = region.place(node, rows)
    if placed.layout.count_heads() != 1:
        raise Mismatch
    return placed


def lower_products(
    region: Region, products: dict[Node, Product], is_quantized: bool
) -> dict[Node, Placed]:
    """Products of one input become one GEMM."""
    first = next(iter(products.values()))
    dtype, axis = _get_dtype(next(iter(products))), first.input_axis
    if is_quantized and region.groups not in (None, 1):
        raise Mismatch
    x, layout = _place_rows(region, first.x)
    widths = [region.sizes.get_shape(node)[-1] for node in products]
    parts = [region.convert(region.read_whole(each.weight), dtype) for each in products.values()]
    if len(parts) > 1:
        joined = ("stack", parts, dtype, layout.columns), ("concat", parts, dtype, sum(widths), 1)
        parts = [region.add(*joined[1 - axis])]
    inputs = [region.convert(x, dtype), *parts]
    if first.bias:
        biases = [each.bias for each in products.values() if each.bias]
        parts = [region.convert(region.read_whole(bias), dtype) for bias in biases]
        inputs += [region.add("concat", parts, dtype, sum(widths), 1)] if parts[1:] else parts
    op = region.add("dense", inputs, dtype, sum(widths), axis, is_quantized)
    region.groups = 1 if is_quantized else region.groups
    whole = layout.resize(sum(widths))
    if len(products) == 1:
        return dict.fromkeys(products, Placed(op, whole))
    last = len(whole.axes) - 1
    return {
        node: Placed(op, whole.slice(_nodes.Range(last, sum(widths[:index]), widths[index])))
        for index, node in enumerate(products)
    }


def _sort(region: Region, experts: Node, count: int, rows: Rows | None = None) -> tuple[int, Rows]:
    """The op that sorts, and the rows of the tokens."""
    shape = region.sizes.get_shape(experts)
    rows = rows or region.name_rows(shape[:1])
    indices = region.fetch(experts, Layout.in_order(rows, shape[1], shape), torch.int32)
    return region.add("sort_by_expert", [indices], "i32", shape[1], count), rows


def _fetch_in_order(region: Region, node: Node, rows: Rows) -> int:
    shape = region.sizes.get_shape(node)
    return region.fetch(node, Layout.in_order(rows, shape[-1], shape))


def _place_in_order(region: Region, node: Node, op: int, rows: Rows) -> Placed:
    return Placed(op, Layout.in_order(rows, region.ops[op].columns, region.sizes.get_shape(node)))


def lower_dispatch(region: Region, node: Node) -> Placed:
    x, experts, count = (get_argument(node, at, "") for at in range(3))
    sort, rows = _sort(region, experts, count, region.place(x).layout.rows)
    choices = region.ops[sort].columns
    inputs = [_fetch_in_order(region, x, rows), region.add("result", [sort], "i32", choices, 0)]
    op = region.add("permute", inputs, _get_dtype(node), region.ops[inputs[0]].columns)
    return _place_in_order(region, node, op, (*rows, ("", choices)))


def lower_combine(region: Region, node: Node) -> Placed:
    x, experts, count, weights = (get_argument(node, at, "") for at in range(4))
    sort, rows = _sort(region, experts, count)
    choices = region.ops[sort].columns
    inputs = [
        _fetch_in_order(region, x, (*rows, ("", choices))),
        region.add("result", [sort], "i32", choices, 0),
        _fetch_in_order(region, weights, rows),
    ]
    op = region.add("unpermute", inputs, _get_dtype(node), region.ops[inputs[0]].columns)
    return _place_in_order(region, node, op, rows)


def count_group_rows(ends: Tensor) -> Tensor:
    return torch.diff(ends, prepend=ends.new_zeros(1))


def count_equal_rows(weight: Tensor, rows: int) -> Tensor:
    return torch.full(weight.shape[:1], rows, dtype=torch.int32, device=weight.device)


def lower_grouped(region: Region, node: Node, product: Product, is_quantized: bool) -> Placed:
    dtype, count = _get_dtype(node), region.sizes.get_shape(product.weight)[0]
    shape = region.sizes.get_shape(node)
    if is_quantized and region.groups not in (None, count):
        raise Mismatch
    if product.experts:
        sort, rows = _sort(region, product.experts, count)
        rows = (*rows, ("", region.ops[sort].columns))
        sizes = region.add("result", [sort], "i32", count, 1)
    else:
        placed = region.tensors.get(product.x)
        rows = placed.layout.rows if placed else region.name_rows([math.prod(shape[:-1])])
        if product.ends:
            source = Source(product.ends, ((count_group_rows, None),))
        else:
            source = Source(product.weight, ((count_equal_rows, shape[1]),), dtype=torch.int32)
        sizes = region.read(source, count)
    x = _fetch_in_order(region, product.x, rows)
    inputs = [region.convert(op, dtype) for op in (x, region.read_whole(product.weight))] + [sizes]
    if product.bias:
        inputs.append(region.convert(region.read_whole(product.bias), dtype))
    op = region.add("grouped_dense", inputs, dtype, shape[-1], product.input_axis, is_quantized)
    region.groups = count if is_quantized else region.groups
    return _place_in_order(region, node, op, rows)


def _lay_out_heads(region: Region, shape: Sequence[int]) -> Layout:
    batch, heads, length, size = shape
    rows = region.name_rows((batch, length))
    return Layout.in_order(rows, heads * size, (batch, length, heads, size)).permute((0, 2, 1, 3))


def lower_norm(region: Region, node: Node, norm: Norm) -> Placed:
    x, layout = region.place(norm.x)
    layout.count_heads()
    width = layout.shape[-1]
    gamma = region.read_whole(norm.gamma) if norm.gamma else region.add("ones", [], "f32", width)
    inputs = [x, gamma, *([region.read_whole(norm.beta)] if norm.beta else [])]
    options = norm.kind, norm.epsilon, norm.zero_centered
    return Placed(region.add("norm", inputs, _get_dtype(node), layout.columns, *options), layout)


def lower_attention(region: Region, node: Node, attention: Attention) -> Placed:
    dtype, get_shape = _get_dtype(node), region.sizes.get_shape
    if attention.dropout and region.drops_probabilities:
        raise Mismatch
    layouts = [_lay_out_heads(region, get_shape(each)) for each in attention[:3]]
    inputs = [
        region.convert(region.fetch(each, layout), dtype)
        for each, layout in zip(attention[:3], layouts, strict=True)
    ]
    scoring = describe_scores(attention)
    dims = "batch", HEADS, layouts[0].rows[1][0], layouts[1].rows[1][0]
    for capture in scoring.captures:
        shape = get_shape(capture)
        steps = (("reshape", (1,) * (4 - len(shape)) + shape),) if len(shape) < 4 else ()
        inputs.append(region.read(Source(capture, steps, dims), 1))
    layout = _lay_out_heads(region, get_shape(node))
    if attention.sink:
        inputs.append(region.fetch(attention.sink, layout.resize(1)))
    options = AttentionOptions(
        layout.shape[1],
        layouts[1].shape[1],
        scoring.scale,
        attention.dropout,
        scoring.window,
        scoring.is_bottom_right and dims[2] != dims[3],
        scoring.scores,
        scoring.mask,
        attention.sink is not None,
    )
    region.drops_probabilities |= attention.dropout > 0
    return Placed(region.add("attention", inputs, dtype, layout.columns, options), layout)


def _lower_gate(region: Region, node: Node) -> Placed | None:
    """An activation of one half of a GEMM's columns, times the other half."""
    for active, other in (node.args, node.args[::-1]):
        kind = get_activation(active)
        gate = region.tensors.get(get_input(active)) if kind else None  # type: ignore[arg-type]
        if not (kind and gate and isinstance(other, Node) and other in region.tensors):
            continue
        width, layout = gate.layout.shape[-1], gate.layout
        is_halved = layout.columns == 2 * width and not layout.offset
        if is_halved and region.tensors[other] == (gate.op, layout._replace(offset=width)):
            layout = region.compact(gate).layout
            if layout.count_heads() == 1 and gate.layout.axes[-1] == layout.axes[-1]:
                op = region.add("activation", [gate.op], _get_dtype(node), width, GATED[kind])
                return Placed(op, layout)
        # An adapter has added to each half. As one op, nothing between the two is saved.
        is_whole = layout.columns == width and layout.axes[-1] == (Factor(width, 1),)
        halves = [gate.op, region.tensors[other].op]
        is_alike = {region.ops[at].dtype for at in halves} == {_get_dtype(node)}
        if is_whole and is_alike and not layout.is_broadcast and region.tensors[other][1] == layout:
            joined = region.add("concat", halves, _get_dtype(node), 2 * width, 1)
            op = region.add("activation", [joined], _get_dtype(node), width, GATED[kind])
            return Placed(op, layout)
    return None


def _find_lead(region: Region, node: Node, operands: Sequence[Node]) -> tuple[Node, Layout]:
    """The operand whose layout the result takes."""
    shape = region.sizes.get_shape(node)
    whole = [each for each in operands if region.sizes.get_shape(each) == shape]
    for lead in sorted(whole, key=lambda each: each not in region.tensors):
        if get_value(lead).dtype in _nodes.FLOATS:
            layout = region.place(lead).layout
            if not layout.is_broadcast:
                return lead, layout
    raise Mismatch


def _lower_formula(region: Region, node: Node) -> Placed:
    if not (found := read_formula(node)):
        raise Mismatch
    formula, operands = found
    if any(get_value(each).device != get_value(node).device for each in operands):
        raise Mismatch
    if formula == ("mul", _FIRST, _SECOND) and (gated := _lower_gate(region, node)):
        return gated
    lead, layout = _find_lead(region, node, operands)
    inputs, dtype = [region.broadcast(each, layout) for each in operands], _get_dtype(node)
    is_whole = all(region.sizes.get_shape(each) == layout.shape for each in operands)
    is_sum = formula == ("add", _FIRST, _SECOND) and is_whole and len(layout.shape) > 1
    if is_sum and all(region.ops[op].columns == layout.columns for op in inputs):
        return Placed(region.add("add", inputs, dtype, layout.columns), layout)
    op = region.add("map", inputs, dtype, layout.columns, formula, operands.index(lead))
    return Placed(op, layout)


def _lower_reduction(region: Region, node: Node, name: str) -> Placed:
    source, dtype = get_input(node), _get_dtype(node)
    if not _nodes.is_last_axis(source, get_argument(node, 1, "dim")):
        raise Mismatch
    x, layout = region.place(source)
    heads, columns = layout.count_heads(), layout.columns
    if name == "softmax":
        largest = region.add("reduce", [x], "f32", heads, "max")
        shift = region.add("stop_gradient", [largest], "f32", heads)
        powers = region.add("map", [x, shift], "f32", columns, ("exp", ("sub", _FIRST, _SECOND)), 0)
        sums = region.add("reduce", [powers], "f32", heads, "sum")
        op = region.add("map", [powers, sums], dtype, columns, ("div", _FIRST, _SECOND), 0)
        return Placed(op, layout)
    kind = "max" if name == "amax" else "sum"
    op = region.add("reduce", [x], "f32" if name == "mean" else dtype, heads, kind)
    if name == "mean":
        op = region.add("map", [op], dtype, heads, ("div", _FIRST, layout.shape[-1]), 0)
    return Placed(op, layout.resize(1).reshape(region.sizes.get_shape(node)))


def _find_norm_width(region: Region, at: int) -> int:
    """Of the norm that gives that result, or 1. An op fuses with it if it takes the same runs."""
    op = region.ops[at]
    if op.kind == "convert":
        return _find_norm_width(region, op.inputs[0])
    return region.ops[op.inputs[1]].columns if op.kind == "norm" else 1


def _lower_rotation(region: Region, node: Node, source: Node, distance: int) -> Placed:
    x, layout = region.place(source)
    layout.count_heads()
    run = math.lcm(layout.shape[-1], _find_norm_width(region, x))
    op = region.add("rotate_half", [x], _get_dtype(node), layout.columns, distance, run)
    return Placed(op, layout.reshape(region.sizes.get_shape(node)))


def _lower_stack(region: Region, node: Node) -> Placed:
    """Only that of RoPE on neighboring columns."""
    source = raise_rotation(node)
    if source not in region.tensors or not _nodes.is_last_axis(node, get_argument(node, 1, "dim")):
        raise Mismatch
    return _lower_rotation(region, node, source, 1)


def _lower_concatenation(region: Region, node: Node) -> Placed:
    dtype, get_shape = _get_dtype(node), region.sizes.get_shape
    parts = [each for each in get_argument(node, 0, "tensors") if 0 not in get_shape(each)]
    if len(parts) == 1 and parts[0] in region.tensors:
        op, layout = region.place(parts[0])
        return Placed(region.convert(op, dtype), layout)
    if not _nodes.is_last_axis(node, get_argument(node, 1, "dim", 0)):
        raise Mismatch
    width = get_shape(node)[-1]
    if (source := raise_rotation(node)) and source in region.tensors:
        return _lower_rotation(region, node, source, width // 2)
    lead = region.place(min(parts, key=lambda each: each not in region.tensors)).layout
    inputs = [region.fetch(each, lead.resize(get_shape(each)[-1])) for each in parts]
    inputs, heads = [region.convert(op, dtype) for op in inputs], lead.count_heads()
    return Placed(region.add("concat", inputs, dtype, heads * width, heads), lead.resize(width))


def lower_embedding(region: Region, node: Node) -> Placed:
    """Only for a whole program. PyTorch's own is as fast, and reports a bad index."""
    table, indices = get_argument(node, 0, "weight"), get_argument(node, 1, "indices")
    shape = region.sizes.get_shape(indices)
    rows = region.name_rows(shape)
    found = region.fetch(indices, Layout.in_order(rows, 1, shape), torch.int32)
    op = region.read_whole(table)
    op = region.add("gather_rows", [op, found], _get_dtype(node), region.ops[op].columns)
    return _place_in_order(region, node, op, rows)


REDUCTIONS = frozenset(("sum", "mean", "amax", "softmax"))


def lower_primitive(region: Region, node: Node) -> Placed:
    name, dtype = get_name(node), _get_dtype(node)
    if name in REDUCTIONS:
        return _lower_reduction(region, node, name)
    if name == "cat":
        return _lower_concatenation(region, node)
    if name == "stack":
        return _lower_stack(region, node)
    kind = get_activation(node)
    if not (kind or name == "dropout" or _nodes.is_cast(node)):
        return _lower_formula(region, node)
    x, layout = region.place(get_input(node))
    if layout.is_broadcast:
        raise Mismatch
    if kind:
        return Placed(region.add("activation", [x], dtype, layout.columns, kind), layout)
    if name != "dropout":
        return Placed(region.convert(x, dtype), layout)
    rate = _nodes.get_dropout_rate(node)
    if not (_nodes.is_number(rate) and rate < 1):
        raise Mismatch
    # Its number keeps it apart from another dropout of the same tensor.
    return Placed(region.add("dropout", [x], dtype, layout.columns, rate, len(region.ops)), layout)
