"""Decides which of the raised ops a plan should take, and which products are quantized."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch.fx import Graph, Node

from te_mlir._importers.fx._attention import Attention, describe_scores, raise_attention
from te_mlir._importers.fx._formulas import ELEMENTWISE
from te_mlir._importers.fx._nodes import (
    CASTS,
    FLOATS,
    VIEWS,
    get_name,
    get_shape,
    get_value,
    has_effects,
    is_same,
    is_tensor,
)
from te_mlir._importers.fx._raise import Norm, Product, Use, raise_norm, raise_product
from te_mlir._importers.fx._sizes import estimate

Raised = Product | Norm | Attention

_CHOICES = frozenset(("topk", "sort", "argsort", "argmax"))
_LOSSES = frozenset(("cross_entropy", "cross_entropy_loss", "log_softmax"))
_PASSING = VIEWS | CASTS | ELEMENTWISE | {"softmax", "dropout", "pad"}
_PRODUCTS = frozenset(("linear", "matmul", "addmm", "baddbmm", "_grouped_mm"))


def list_operands(raised: Raised) -> list[Node]:
    own = [each for each in raised if isinstance(each, Node)]
    return own + describe_scores(raised).captures if isinstance(raised, Attention) else own


def find_obstacle(node: Node) -> str | None:
    """Why no plan can give that tensor."""
    value = get_value(node)
    if value.dtype not in FLOATS:
        return f"plans do not compute in {value.dtype}"
    if value.device.type not in ("cpu", "cuda") or hasattr(value, "__tensor_flatten__"):
        return "plans take plain tensors on a GPU or the CPU"
    if value.layout != torch.strided or any(is_same(size, 0) for size in value.shape):
        return "it is sparse or empty"
    return None


def _find_slow_attention(node: Node, attention: Attention) -> str | None:
    value = get_value(node)
    if is_same(value.shape[2], 1):
        return "it has one query, and a plan would copy the whole cache"
    if value.device.type != "cuda":
        return None
    if value.dtype == torch.float32:
        return "no kernel with tensor cores takes FP32"
    if any(size % 8 or size > 256 for size in (get_shape(attention.key)[3], get_shape(node)[3])):
        return "no kernel with tensor cores takes heads of that size"
    scoring = describe_scores(attention)
    is_plain = not (scoring.scores or scoring.mask or attention.sink)
    if not is_plain and torch.cuda.get_device_capability(value.device) != (9, 0):
        return "its mask or scores need the generated kernels, which are for Hopper"
    return None


def _find_reason(node: Node, raised: Raised) -> str | None:
    if isinstance(raised, Product):
        if raised.weight.meta.get("use") is Use.LEFT:
            return "it is not among the converted weights"
        if reason := find_obstacle(raised.weight):
            return reason
    if any(get_value(each).device != get_value(node).device for each in list_operands(raised)):
        return "its operands are on several devices"
    reason = find_obstacle(node) or find_obstacle(list_operands(raised)[0])
    if isinstance(raised, Attention):
        return reason or _find_slow_attention(node, raised)
    return reason


def select(graph: Graph) -> tuple[dict[Node, Raised], dict[Node, str]]:
    """The ops that plans should take, each under its last node, and why others are left."""
    chosen, refused = {}, {}
    # A pattern reads its operands where it ends, so nothing may write to them on the way.
    epochs, epoch = {}, 0
    for node in graph.nodes:
        epoch += has_effects(node)
        epochs[node] = epoch
        if has_effects(node) or not get_name(node) or not is_tensor(node):
            continue
        if raised := raise_attention(node) or raise_product(node) or raise_norm(node):
            operands = list_operands(raised)
            operands += raised.list_captures() if isinstance(raised, Attention) else ()
            if any(epochs[each] != epoch for each in _list_inner(node, operands)):
                continue
            if reason := _find_reason(node, raised):
                refused[node] = reason
            else:
                chosen[node] = raised
    return chosen, refused


def _list_inner(root: Node, operands: list[Node]) -> set[Node]:
    """The nodes between an op's operands and its last node."""
    inner, waiting = {root}, [root]
    while waiting:
        for node in waiting.pop().all_input_nodes:
            if node not in inner and node not in operands and get_name(node) and is_tensor(node):
                inner.add(node)
                waiting.append(node)
    return inner


def _follow(node: Node) -> Iterator[Node]:
    """The ops that read a tensor, or what ops without another activation make of it."""
    for user in node.users:
        yield user
        others = (each for each in user.all_input_nodes if each is not node and is_tensor(each))
        if get_name(user) in _PASSING and all(get_value(each).ndim < 2 for each in others):
            yield from _follow(user)


def _reaches(node: Node, is_goal: Callable[[Node], bool]) -> bool:
    return any(map(is_goal, _follow(node)))


def find_roles(raised: Mapping[Node, Raised], is_model: bool) -> dict[Node, str]:
    """The products that are too sensitive or too small to quantize, unless their `Use` says so."""
    products = {node: each for node, each in raised.items() if isinstance(each, Product)}
    roles = {}
    for node, product in products.items():
        if get_value(product.weight).ndim > 2:
            continue
        ends_model = is_model and node.meta.get("layer") is None
        if _reaches(node, lambda user: get_name(user) in _LOSSES) or (
            ends_model and _reaches(node, lambda user: user.op == "output")
        ):
            roles[node] = "the output layer"
        elif _reaches(node, lambda user: get_name(user) in _CHOICES):
            roles[node] = "a router"
        passed = [node, *(each for each in _follow(node) if get_name(each) in VIEWS | CASTS)]
        for second in (user for each in passed for user in each.users if user in products):
            outer = max(estimate(get_shape(each)[-1]) for each in (product.x, second))
            is_narrow = estimate(get_shape(node)[-1]) < outer and products[second].x in passed
            if is_narrow and _reaches(
                second, lambda user: get_name(user) in ("add", "add_", "iadd")
            ):
                roles[node] = roles[second] = "a low-rank adapter"
    return roles


def count_flops(node: Node, raised: Raised | None) -> int:
    """Of the forward pass. As is usual, only products count, and a mask saves nothing."""

    def count(tensor: object) -> list[int]:
        return [*map(estimate, get_shape(tensor))]

    name = get_name(node)
    if isinstance(raised, Attention):
        keys = count(raised.key)
        return 2 * math.prod(count(node)[:3]) * keys[2] * (keys[3] + count(node)[3])
    if isinstance(raised, Product):
        return 2 * math.prod(count(node)) * count(raised.x)[-1]
    if name in _PRODUCTS:
        operands = [*filter(is_tensor, (*node.args, *node.kwargs.values()))]
        x = operands[name in ("addmm", "baddbmm")]
        return 2 * math.prod(count(node)) * count(x)[-1]
    if name in ("conv1d", "conv2d", "conv3d"):
        return 2 * math.prod(count(node)) * math.prod(count(node.args[1])[1:])
    return 0
