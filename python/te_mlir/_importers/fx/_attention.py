"""Finds attention: PyTorch's operator, or two products with a softmax between them."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from te_mlir._importers.fx._formulas import Formula
from te_mlir._importers.fx._nodes import (
    get_argument,
    get_dropout_rate,
    get_input,
    get_name,
    get_permutation,
    get_ranges,
    get_shape,
    get_value,
    is_last_axis,
    is_number,
    is_same,
    is_tensor,
    skip_copies,
)

# A finite mask leaves a query that sees nothing with equal weights on all keys, whereas the kernels
# would give zeros. So scores are raised to this, which is too low to count beside any other.
_FLOOR = -(2.0**15)


class MaskForm(NamedTuple):
    """What a caller has learnt of a mask's values. A graph has it in `meta["mask"]` of that input.

    The mask only hides keys, and if it is additive it leaves each query one.
    """

    # It hides all keys outside this window, whose diagonal ends at the last key. -1 is no limit.
    window: tuple[int, int]
    # It hides no others.
    is_window: bool


class Step(NamedTuple):
    """One of "mul", "tanh" or "add". "keep" and "fill" set scores to `fill` by a boolean mask."""

    kind: str
    operand: Any = None
    fill: float = -math.inf


class Attention(NamedTuple):
    """Tensors are `[batch, heads, length, size]`."""

    query: Node
    key: Node
    value: Node
    steps: tuple[Step, ...]
    dropout: float = 0.0
    causal: bool = False
    # `[batch, heads, queries, 1]`: the score of a key whose value is zero.
    sink: Node | None = None

    def list_captures(self) -> list[Node]:
        return [step.operand for step in self.steps if isinstance(step.operand, Node)]


def _skip_repeats(node: Node) -> Node:
    """The keys or values before their heads were repeated for the queries'."""
    merged = skip_copies(node)
    if get_name(merged) == "repeat_interleave" and get_argument(merged, 2, "dim") in (1, -3):
        return get_input(merged) if is_number(get_argument(merged, 1, "repeats")) else node
    if get_name(merged) not in ("reshape", "flatten", "view"):
        return node
    expanded = skip_copies(get_input(merged))
    if get_name(expanded) != "expand" or get_value(expanded).ndim != 5:
        return node
    spaced = get_input(expanded)
    source, ranges = get_ranges(spaced) or (None, None)
    if get_name(spaced) == "unsqueeze":
        source, ranges = get_input(spaced), []
    if source is None or ranges or get_value(source).ndim != 4:
        return node
    batch, heads, *rest = get_shape(source)
    repeats = get_shape(expanded)[2]
    is_spaced = is_same(get_shape(spaced), (batch, heads, 1, *rest))
    is_merged = is_same(get_shape(merged), (batch, heads * repeats, *rest))
    return source if is_spaced and is_merged else node


def _read_operator(node: Node) -> Attention | None:
    names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"
    query, key, value, mask, dropout, causal, scale = (
        get_argument(node, at, name) for at, name in enumerate(names)
    )
    size = get_shape(query)[-1]
    if not all(each is None or is_number(each) for each in (dropout, causal, scale, size)):
        return None
    steps = [Step("mul", size**-0.5 if scale is None else scale)]
    if mask is not None:
        steps.append(Step("keep" if get_value(mask).dtype == torch.bool else "add", mask))
    return Attention(query, key, value, tuple(steps), dropout or 0.0, bool(causal))


def _read_steps(node: Any) -> tuple[Node, list[Step]] | None:
    """The product of queries and keys from which scores come, and what was done to it."""
    node = skip_copies(node)
    name = get_name(node)
    if name == "matmul":
        return node, []
    if not name or node.kwargs:
        return None
    choices: list[tuple[Any, Step]] = []
    if name == "tanh":
        choices = [(node.args[0], Step("tanh"))]
    elif name in ("add", "mul") and len(node.args) == 2:
        fits = is_tensor if name == "add" else is_number
        choices = [(x, Step(name, y)) for x, y in (node.args, node.args[::-1]) if fits(y)]
    elif name == "div" and is_number(node.args[1]) and node.args[1]:
        choices = [(node.args[0], Step("mul", 1 / node.args[1]))]
    elif name == "masked_fill" and is_number(node.args[2]):
        choices = [(node.args[0], Step("fill", *node.args[1:]))]
    elif name == "where" and len(node.args) == 3 and is_number(node.args[2]):
        condition, x = node.args[:2]
        if get_value(condition).dtype == torch.bool:
            choices = [(x, Step("keep", condition, node.args[2]))]
    for source, step in choices:
        is_whole = is_tensor(source) and is_same(get_shape(source), get_value(node).shape)
        if is_whole and (found := _read_steps(source)):
            return found[0], [*found[1], step]
    return None


def _skip_shift(node: Any) -> Any:
    """Taking each row's maximum away changes no softmax."""
    if get_name(node) != "sub" or len(node.args) != 2 or node.kwargs:
        return node
    x, largest = node.args
    if (get_name(largest) == "getitem" and largest.args[1] == 0) or (
        getattr(largest, "target", None) is getattr and largest.args[1] == "values"
    ):
        largest = largest.args[0]
    if get_name(largest) not in ("max", "amax") or get_input(largest) is not x:
        return node
    is_by_row = is_last_axis(x, get_argument(largest, 1, "dim"))
    return x if is_by_row and get_argument(largest, 2, "keepdim") else node


def _drops_last_column(node: Any) -> bool:
    if get_name(node) == "slice":
        return is_last_axis(node, node.args[1]) and node.args[2:] in ((0, -1), (None, -1))
    return get_name(node) == "getitem" and node.args[1] == (..., slice(None, -1))


def _read_products(node: Node) -> Attention | None:
    weights, dropout, sink = skip_copies(node.args[0]), 0.0, None
    if get_name(weights) == "dropout":
        # Whoever else reads the weights must see what was dropped.
        if len(weights.users) > 1:
            return None
        weights, dropout = skip_copies(get_input(weights)), get_dropout_rate(weights)
    has_sink = _drops_last_column(weights)
    weights = skip_copies(get_input(weights)) if has_sink else weights
    if get_name(weights) != "softmax" or not is_last_axis(weights, get_argument(weights, 1, "dim")):
        return None
    scores = _skip_shift(skip_copies(get_input(weights)))
    if has_sink:
        if get_name(scores) != "cat" or not is_last_axis(scores, get_argument(scores, 1, "dim")):
            return None
        if len(scores.args[0]) != 2 or not is_same(get_shape(scores.args[0][1])[-1], 1):
            return None
        scores, sink = scores.args[0]
    if not (found := _read_steps(scores)) or len(found[0].args) != 2 or not is_number(dropout):
        return None
    query, transposed = map(skip_copies, found[0].args)
    if not get_name(transposed) or get_permutation(transposed) != [0, 1, 3, 2]:
        return None
    key, value = get_input(transposed), skip_copies(node.args[1])
    return Attention(query, key, value, tuple(found[1]), dropout, False, sink)


def raise_attention(node: Node) -> Attention | None:
    name, found = get_name(node), None
    if name == "scaled_dot_product_attention":
        found = _read_operator(node)
    elif name == "matmul" and len(node.args) == 2:
        found = _read_products(node)
    if not found or any(get_value(each).ndim != 4 for each in found[:3]) or found.dropout >= 1:
        return None
    key, value = _skip_repeats(found.key), _skip_repeats(found.value)
    if is_same(get_shape(key)[1], get_shape(value)[1]):
        found = found._replace(key=key, value=value)
    query, keys, values = (get_shape(each) for each in found[:3])
    if not all(isinstance(shape[at], int) for shape in (query, keys, values) for at in (1, 3)):
        return None
    fits = is_same(query[0], keys[0]) and is_same(keys[:3], values[:3]) and keys[1]
    return found if fits and not query[1] % keys[1] else None


class Scoring(NamedTuple):
    """The steps of an attention, as te.attention takes them."""

    scale: float
    window: tuple[int, int]
    is_bottom_right: bool
    scores: Formula | None
    mask: Formula | None
    captures: list[Node]


def describe_scores(attention: Attention) -> Scoring:
    steps, scale = list(attention.steps), 1.0
    while steps and steps[0].kind == "mul" and 0 < steps[0].operand < 1e9:
        scale *= steps.pop(0).operand
    window, is_bottom_right = (-1, 0 if attention.causal else -1), False
    start: Formula = ("operand", 0)
    score = start
    seen: Formula | None = None
    captures: list[Node] = []
    needs_floor = False
    for index, (kind, operand, fill) in enumerate(steps):
        if kind in ("mul", "tanh"):
            score = ("mul", score, operand) if kind == "mul" else ("tanh", score)
            continue
        is_final = all(step.kind not in ("mul", "tanh") for step in steps[index:])
        is_plain = is_final and kind != "fill" and fill == -math.inf
        form = operand.meta.get("mask") if is_plain else None
        if form and window == (-1, -1):
            window, is_bottom_right = form.window, True
            if form.is_window:
                continue
        term: Formula = ("operand", 3 + len(captures))
        test: Formula = ("operand", 2 + len(captures))
        captures.append(operand)
        if form or (is_final and kind != "add" and fill == -math.inf):
            test = {"add": ("equal", test, 0.0), "keep": test, "fill": ("not", test)}[kind]
            seen = test if seen is None else ("and", seen, test)
            continue
        needs_floor = True
        choices = (score, fill) if kind == "keep" else (fill, score)
        score = ("add", score, term) if kind == "add" else ("select", term, *choices)
    if needs_floor:
        is_low = ("and", ("less", score, _FLOOR), ("less", -math.inf, score))
        score = ("select", is_low, _FLOOR, score)
    return Scoring(
        scale, window, is_bottom_right, None if score is start else score, seen, captures
    )


def find_masks(graph: Graph) -> list[Node]:
    """The inputs for which a MaskForm may give faster attention."""
    attentions = filter(None, (raise_attention(node) for node in graph.nodes if is_tensor(node)))
    captures = {capture: None for each in attentions for capture in each.list_captures()}
    inputs = (each for each in captures if each.op == "placeholder")
    return [
        each for each in inputs if get_value(each).ndim > 1 and not get_value(each).requires_grad
    ]
