"""Reads FX nodes, whether they call PyTorch's functions, a tensor's methods or ATen's operators."""

import functools
import inspect
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

FLOATS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
# The result's shape says all about one of these, and its type all about a cast.
RESHAPES = frozenset(
    [
        "view",
        "reshape",
        "view_as",
        "reshape_as",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
        "contiguous",
        "clone",
        "alias",
        "_unsafe_view",
    ]
)
CASTS = frozenset(["to", "_to_copy", "type", "type_as", "float", "half", "bfloat16"])
PERMUTES = frozenset(["transpose", "permute", "t", "T", "mT"])
SPLITS = frozenset(["chunk", "split", "split_with_sizes", "unbind"])
SLICES = frozenset(["getitem", "slice", "narrow", "select"])
EXPANDS = frozenset(["expand", "expand_as", "broadcast_to"])
VIEWS = RESHAPES | PERMUTES | SPLITS | SLICES | EXPANDS

_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "rtruediv": "rdiv",
    "radd": "add",
    "rmul": "mul",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "swapaxes": "transpose",
    "mm": "matmul",
    "bmm": "matmul",
    "grouped_mm": "_grouped_mm",
    "grouped_mm_fallback": "_grouped_mm",
    "invert": "bitwise_not",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "floordiv": "floor_divide",
    "mod": "remainder",
}
# They have no ATen operator of their name.
_OTHER_PURE = VIEWS | CASTS | {"rdiv", "rpow", "bool", "int", "long", "normalize"}
# Their schemas do not say that they write to an argument, or that they let its memory escape.
_OTHER_IMPURE = {"batch_norm", "instance_norm", "data", "backward", "numpy", "record_stream"}
_TRUSTED = ("torch", "_operator", "te_mlir")


@functools.lru_cache(maxsize=4096)
def name_function(function: Any) -> str:
    """One name for all spellings of an op, or "" for a function that is not PyTorch's."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        space, name = str(function).split(".")[:2]
        name = name if space in ("aten", "transformers") else ""
    elif isinstance(function, str):
        name = function
    else:
        owner = getattr(function, "__objclass__", function)
        is_trusted = (getattr(owner, "__module__", None) or "").partition(".")[0] in _TRUSTED
        name = getattr(function, "__name__", "") if is_trusted else ""
    if name in ("__bool__", "__int__", "__float__"):
        return ""
    name = name[2:-2] if name.startswith("__") else name
    return _SYNONYMS.get(name, name)


def get_name(node: object) -> str:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    if node.target is getattr:
        return str(node.args[1]) if node.args[1] in PERMUTES else ""
    return name_function(node.target)


@functools.cache
def is_pure(name: str) -> bool:
    """Whether an op of that name only computes its result, unless it has `out` or `inplace`."""
    if name in _OTHER_PURE or name.endswith("_experts"):
        return True
    if not name or name.endswith("_") or name in _OTHER_IMPURE or name.startswith("_assert"):
        return False
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    schemas = [getattr(packet, each)._schema for each in packet.overloads()]  # type: ignore[no-untyped-call]
    return any(schema.returns and not schema.is_mutable for schema in schemas)


def writes_by_option(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    if inspect.isfunction(function) and len(args) > 1:
        kwargs = {**dict(zip(function.__code__.co_varnames, args, strict=False)), **kwargs}
    return bool(kwargs.get("inplace") or kwargs.get("max_norm")) or kwargs.get("out") is not None


def has_effects(node: Node) -> bool:
    """Nothing may be moved across such a node."""
    if node.op in ("placeholder", "get_attr"):
        return False
    if isinstance(get_value(node), torch.SymInt | torch.SymFloat | torch.SymBool | torch.Size):
        return False
    return not is_pure(get_name(node)) or writes_by_option(node.target, node.args, node.kwargs)


def get_value(node: object) -> Any:
    """The fake tensor, or other example, that a tracer has noted."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else node


def get_shape(node: object) -> tuple[Any, ...]:
    """A size that a tracer has found to be fixed is a plain number."""
    return tuple(int(size) if is_concrete_int(size) else size for size in get_value(node).shape)


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(get_value(node), Tensor)


def is_number(value: object) -> bool:
    return isinstance(value, int | float)


def get_argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def get_input(node: Node) -> Any:
    return get_argument(node, 0, "input")


def is_same(left: Any, right: Any) -> bool:
    """Of two sizes or shapes. Comparing symbolic ones with == would make the tracer guard them."""
    if isinstance(left, tuple):
        return len(left) == len(right) and all(map(is_same, left, right))
    return bool(statically_known_true(left == right))


def is_cast(node: object) -> bool:
    """Between floats on one device."""
    if not isinstance(node, Node) or get_name(node) not in CASTS or not is_tensor(node):
        return False
    before, after = get_value(get_input(node)), get_value(node)
    return before.device == after.device and before.dtype in FLOATS and after.dtype in FLOATS


def get_dropout_rate(node: Node) -> Any:
    trains = get_argument(node, 2, "training", node.kwargs.get("train", True))
    return get_argument(node, 1, "p", 0.5) if trains else 0.0


def is_copy(node: Any) -> bool:
    """Whether its values are those of its input, but for a rounding."""
    name = get_name(node)
    if name in RESHAPES | EXPANDS:
        before, after = get_value(get_input(node)), get_value(node)
        return is_same(before.shape, after.shape) and before.dtype == after.dtype
    return is_cast(node) or (name == "dropout" and get_dropout_rate(node) == 0)


def skip_copies(node: Any) -> Any:
    while is_copy(node) and not has_effects(node):
        node = get_input(node)
    return node


def is_last_axis(node: Node, axis: Any) -> bool:
    axis = axis[0] if isinstance(axis, list | tuple) and len(axis) == 1 else axis
    return isinstance(axis, int) and axis in (-1, get_value(node).ndim - 1)


def get_permutation(node: Node) -> list[int] | None:
    name, order = get_name(node), list(range(get_value(node).ndim))
    if name == "permute":
        axes: Any = node.args[1:] if len(node.args) > 2 else get_argument(node, 1, "dims")
        return [order[axis] for axis in ([axes] if isinstance(axes, int) else axes)]
    if name in ("t", "T"):
        return order[::-1]
    if name not in PERMUTES or not order:
        return None
    first, second = get_argument(node, 1, "dim0", -2), get_argument(node, 2, "dim1", -1)
    order[first], order[second] = order[second], order[first]
    return order


class Range(NamedTuple):
    axis: int
    start: int
    length: int
    step: int = 1


def _read_index(shape: tuple[Any, ...], index: Any) -> list[Range] | None:
    items = list(index) if isinstance(index, tuple) else [index]
    items = [each for each in items if each is not None]
    ranges, axis = [], 0
    for item in items:
        if item is Ellipsis:
            axis += len(shape) - len(items) + 1
            continue
        if type(item) is int:
            item = slice(item, item + 1 or None)
        if not isinstance(item, slice):
            return None
        bounds = get_value(item.start), get_value(item.stop), get_value(item.step)
        is_whole = bounds[1] is None or statically_known_true(bounds[1] >= shape[axis])
        if not (is_whole and item.start in (None, 0) and item.step in (None, 1)):
            if not all(isinstance(each, int | None) for each in (*bounds, shape[axis])):
                return None
            taken = range(*slice(*bounds).indices(shape[axis]))
            ranges.append(Range(axis, taken.start, len(taken), taken.step))
        axis += 1
    return ranges


def get_ranges(node: Any) -> tuple[Node, list[Range]] | None:
    """The tensor of which a node is a slice, and the axes of which it takes only a part."""
    name = get_name(node)
    if name not in SLICES or not is_tensor(node):
        return None
    source, index = get_input(node), get_argument(node, 1, "dim", 0)
    if node.target is operator.getitem and get_name(source) in SPLITS:
        split, source = source, get_input(source)
        if get_name(split) == "unbind":
            axis, item = get_argument(split, 1, "dim", 0), index
        else:
            axis = get_argument(split, 2, "dim", 0)
            sizes = [get_shape(part)[axis] for part in get_value(split)]
            item = slice(sum(sizes[:index]), sum(sizes[:index]) + sizes[index])
    elif name == "slice":
        bounds = (
            get_argument(node, at + 2, key) for at, key in enumerate(("start", "end", "step"))
        )
        axis, item = index, slice(*bounds)
    elif name == "narrow":
        start, length = get_argument(node, 2, "start"), get_argument(node, 3, "length")
        if not (is_number(start) and is_number(length)):
            return None
        axis, item = index, slice(start, start + length or None)
    elif name == "select":
        axis, item = index, get_argument(node, 2, "index")
    if not is_tensor(source):
        return None
    shape = get_shape(source)
    if name != "getitem" or source is not get_input(node):
        index = (*[slice(None)] * (axis % len(shape)), item)
    ranges = _read_index(shape, index)
    return None if ranges is None else (source, ranges)
