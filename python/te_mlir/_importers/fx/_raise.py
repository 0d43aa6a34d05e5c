"""Finds products with weights, norms and activations in the ops that people write them with."""

import enum
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from te_mlir._importers.fx._nodes import (
    FLOATS,
    Range,
    get_argument,
    get_input,
    get_name,
    get_permutation,
    get_ranges,
    get_shape,
    get_value,
    is_copy,
    is_last_axis,
    is_number,
    is_same,
    is_tensor,
    skip_copies,
)


class Use(enum.Enum):
    """What becomes of the products with a weight. A graph has it in `meta["use"]` of that input."""

    # Quantized, unless the graph shows a router or a low-rank adapter.
    DEFAULT = enum.auto()
    QUANTIZED = enum.auto()
    UNQUANTIZED = enum.auto()
    LEFT = enum.auto()


class Product(NamedTuple):
    x: Node
    # `[in, out]` or `[out, in]`, after an axis of experts if it is grouped.
    weight: Node
    input_axis: int
    bias: Node | None = None
    # Of a grouped product: each token's experts, or the row at which each group ends. With
    # neither, the groups are equal.
    experts: Node | None = None
    ends: Node | None = None


class Norm(NamedTuple):
    kind: str
    x: Node
    epsilon: float
    gamma: Node | None = None
    beta: Node | None = None
    zero_centered: bool = False


def _is_vector(node: object, size: Any) -> bool:
    value = get_value(node)
    return is_tensor(node) and value.dtype in FLOATS and is_same(value.shape, (size,))


def _find_weight(node: Node, input_axis: int) -> tuple[Node, int]:
    """Looks through casts and transposes, so that the plan reads the parameter as it lies."""
    node, rank = skip_copies(node), get_value(node).ndim
    if get_name(node) and get_permutation(node) == [*range(rank - 2), rank - 1, rank - 2]:
        return _find_weight(get_input(node), 1 - input_axis)
    return node, input_axis


def raise_product(node: Node) -> Product | None:
    name, bias, experts, ends, axis = get_name(node), None, None, None, 0
    x, weight = (*node.args, None, None)[:2]
    if name == "linear":
        weight, bias, axis = get_argument(node, 1, "weight"), get_argument(node, 2, "bias"), 1
    elif name == "addmm" and len(node.args) == 3 and not node.kwargs:
        bias, x, weight = node.args
    elif name == "multiply_by_experts":
        x, weight, bias, experts, axis = node.args  # type: ignore[assignment]
    elif name == "_grouped_mm" and get_argument(node, 3, "bias") is None:
        ends = get_argument(node, 2, "offs")
    elif name != "matmul":
        return None
    if not (isinstance(x, Node) and isinstance(weight, Node)) or get_value(weight).ndim < 2:
        return None
    weight, axis = _find_weight(weight, axis)
    shape, rows = get_shape(weight), get_shape(x)[:-1]
    if len(shape) == 2:
        fits = name != "_grouped_mm" and (bias is None or _is_vector(bias, shape[1 - axis]))
    elif name == "matmul":
        fits = len(shape) == 3 and len(rows) == 2 and is_same(rows[0], shape[0])
    else:
        fits = len(shape) == 3 and len(rows) == 1 and (experts or ends) is not None
    if name in ("matmul", "addmm"):
        # A product of two activations, or of two weights, is no layer.
        fits = fits and "use" in weight.meta and "use" not in _find_weight(x, 0)[0].meta
    if not fits:
        return None
    return Product(x, weight, axis, bias, experts, ends)  # type: ignore[arg-type]


def _split(node: Any, name: str) -> list[tuple[Any, Any]]:
    """The operands of a commutative op, in both orders."""
    node = skip_copies(node)
    if get_name(node) != name or len(node.args) != 2 or node.kwargs:
        return []
    return [(node.args[0], node.args[1]), (node.args[1], node.args[0])]


def _find_base(node: Any, exponent: float, name: str) -> Any:
    """Of a power, which is also spelled `name`."""
    node = skip_copies(node)
    is_power = get_name(node) == "pow" and get_argument(node, 1, "exponent") == exponent
    return skip_copies(get_input(node)) if is_power or get_name(node) == name else None


def _is_by_row(node: Any, name: str, x: Node) -> bool:
    """Whether it is that reduction of each row of a tensor like `x`, and keeps the axis."""
    if get_name(node) != name or not is_last_axis(x, get_argument(node, 1, "dim")):
        return False
    return bool(get_argument(node, 2 + (name == "var"), "keepdim"))


def _find_uncentered(node: Any) -> Node | None:
    """The `x` of `x - x.mean(-1, keepdim=True)`."""
    if get_name(node) != "sub" or len(node.args) != 2 or node.kwargs:
        return None
    x, mean = map(skip_copies, node.args)
    is_mean = is_tensor(x) and _is_by_row(mean, "mean", x)
    return x if is_mean and skip_copies(get_input(mean)) is x else None


def _is_mean_square(node: Any, x: Node) -> bool:
    """Of the rows of `x`. Code may center a tensor twice, or ask for its variance."""
    uncentered = _find_uncentered(x)
    if _is_by_row(node, "var", x):
        is_biased = get_argument(node, 2, "unbiased") is False or node.kwargs.get("correction") == 0
        return is_biased and skip_copies(get_input(node)) is uncentered
    if not _is_by_row(node, "mean", x):
        return False
    squares = get_input(node)
    factors = [skip_copies(each) for each, _ in _split(squares, "mul")]
    return all(
        each is x or (uncentered is not None and _find_uncentered(each) is uncentered)
        for each in factors or [_find_base(squares, 2, "square")]
    )


def _find_epsilon(variance: Any, x: Node) -> float | None:
    """If `variance` is the mean square of the rows of `x`, and a number."""
    for mean, epsilon in _split(variance, "add"):
        if is_number(epsilon) and 0 <= epsilon < 1e30 and _is_mean_square(skip_copies(mean), x):
            return float(epsilon)
    return None


def _raise_bare_norm(node: Node) -> Norm | None:
    name = get_name(node)
    if name in ("layer_norm", "rms_norm"):
        x, axes = get_input(node), get_argument(node, 1, "normalized_shape")
        is_layer, gamma = name == "layer_norm", get_argument(node, 2, "weight")
        epsilon = get_argument(node, 4, "eps", 1e-5) if is_layer else get_argument(node, 3, "eps")
        epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
        if not (isinstance(axes, list | tuple) and len(axes) == 1 and is_number(epsilon)):
            return None
        beta = get_argument(node, 3, "bias") if is_layer else None
        return Norm(name.removesuffix("_norm"), x, float(epsilon), gamma, beta)
    pairs = [(x, _find_base(root, -0.5, "rsqrt")) for x, root in _split(node, "mul")]
    pairs += [(x, _find_base(root, 0.5, "sqrt")) for x, root in _split(node, "div")[:1]]
    for x, variance in pairs:
        if is_tensor(x) and (epsilon := _find_epsilon(variance, skip_copies(x))) is not None:
            if uncentered := _find_uncentered(skip_copies(x)):
                return Norm("layer", uncentered, epsilon)
            return Norm("rms", skip_copies(x), epsilon)
    return None


def raise_norm(node: Node) -> Norm | None:
    if is_copy(node):
        return None
    for normed, gamma in _split(node, "mul"):
        if not (is_tensor(normed) and get_value(normed).ndim > 1):
            continue
        if not _is_vector(gamma, get_shape(normed)[-1]):
            continue
        if (norm := _raise_bare_norm(skip_copies(normed))) and not (norm.gamma or norm.beta):
            for one, rest in _split(gamma, "add"):
                if is_number(one) and one == 1:
                    return norm._replace(gamma=skip_copies(rest), zero_centered=True)
            return norm._replace(gamma=skip_copies(gamma))
    return _raise_bare_norm(node)


def get_activation(node: Any) -> str | None:
    """Its name in the dialect."""
    name = get_name(node)
    if name == "gelu":
        return "gelu" if get_argument(node, 1, "approximate") == "tanh" else "erf_gelu"
    return name if name in ("silu", "relu", "mish") else None


GATED = {
    "gelu": "geglu",
    "erf_gelu": "erf_geglu",
    "silu": "swiglu",
    "relu": "reglu",
    "mish": "mish_glu",
}


def raise_rotation(node: Node) -> Node | None:
    """The `x` of `cat([-x[..., half:], x[..., :half]], -1)`.

    Of a `stack`, it is the `x` of `stack([-x[..., 1::2], x[..., ::2]], -1)`.
    """
    parts = get_argument(node, 0, "tensors")
    if len(parts) != 2 or get_name(parts[0]) != "neg":
        return None
    second, first = get_ranges(get_input(parts[0])), get_ranges(parts[1])
    if not (first and second and first[0] is second[0]):
        return None
    shape = get_shape(first[0])
    axis, half = len(shape) - 1, shape[-1] // 2
    wanted = [Range(axis, 0, half)], [Range(axis, half, half)]
    if get_name(node) == "stack":
        wanted, shape = (
            ([Range(axis, 0, half, 2)], [Range(axis, 1, half, 2)]),
            (*shape[:-1], half, 2),
        )
    is_halved = (first[1], second[1]) == wanted and is_same(get_shape(first[0])[-1], 2 * half)
    return first[0] if is_halved and is_same(shape, get_value(node).shape) else None
