"""Cuts a graph into regions, which become plans, and the nodes that stay with PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from te_mlir._importers.fx import _lowering, _nodes
from te_mlir._importers.fx._attention import Attention, raise_attention
from te_mlir._importers.fx._formulas import ELEMENTWISE
from te_mlir._importers.fx._layouts import Mismatch
from te_mlir._importers.fx._nodes import get_name, get_value, has_effects, is_tensor
from te_mlir._importers.fx._raise import Norm, Product, Use, get_activation, raise_product
from te_mlir._importers.fx._region import Placed, Region, Source, Step
from te_mlir._importers.fx._selection import (
    count_flops,
    find_obstacle,
    find_roles,
    list_operands,
    select,
)
from te_mlir._importers.fx._sizes import Sizes
from te_mlir._importers.fx._spec import RegionSpec

_EXPERT_RULES = {
    "dispatch_to_experts": _lowering.lower_dispatch,
    "combine_from_experts": _lowering.lower_combine,
}
_ARITHMETIC = ELEMENTWISE | _nodes.CASTS | {"dropout"}
_PRIMITIVES = _ARITHMETIC | _lowering.REDUCTIONS | {"cat", "stack"}


class Note(NamedTuple):
    """What became of one op of the graph."""

    op: str
    # The index of its plan, or None if it stays with PyTorch.
    plan: int | None
    flops: int = 0
    # The index of its weight among the graph's inputs.
    weight: int | None = None
    is_quantized: bool = False
    # Why it is left, or why it is not quantized.
    reason: str = ""


class Plan(NamedTuple):
    spec: RegionSpec
    # For each GEMM that a recipe quantizes, the indices of its weights among the graph's inputs.
    weights: tuple[tuple[int, ...], ...]
    # It needs a seed.
    drops: bool


class Imported(NamedTuple):
    # It takes the original's inputs. Each call of `run_plan` stands for one of `plans`.
    graph: Graph
    plans: list[Plan]
    notes: list[Note]


def run_plan(index: int, *operands: Tensor) -> Sequence[Tensor]:
    """Whoever runs the graph puts a plan in the place of this."""
    raise NotImplementedError


def is_importable(name: str) -> bool:
    """Whether an op of that name may become a part of a plan."""
    raised = "linear addmm matmul _grouped_mm layer_norm rms_norm scaled_dot_product_attention"
    return name in _PRIMITIVES | {*raised.split(), "silu", "gelu", "relu", "mish"} or (
        name.endswith("_experts")
    )


def import_graph(graph: Graph, is_model: bool = False, is_whole: bool = False) -> Imported:
    """Each node has an example of its value, as the tracers of PyTorch give it.

    No plan holds nodes that differ in `meta["layer"]`. With `is_model`, a product that gives a
    result of the graph is its output layer. With `is_whole`, plans take all that they can.
    """
    return _Partitioner(graph, is_model, is_whole).run()


class _Partitioner:
    def __init__(self, graph: Graph, is_model: bool, is_whole: bool) -> None:
        self._source, self._is_whole = graph, is_whole
        self._result = Imported(Graph(), [], [])
        self._written: dict[Node, Any] = {}
        self._notes: dict[Node, Note] = {}
        self._sizes = Sizes(graph, self._result.graph, self._translate)
        self._inputs = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
        self._raised, self._reasons = select(graph)
        self._roles = find_roles(self._raised, is_model)
        self._find_readers()
        self._start_region()

    def _start_region(self) -> None:
        self._region = Region(self._sizes)
        self._gemms: dict[int, tuple[int, ...]] = {}

    def _is_size(self, node: Node) -> bool:
        return node.op != "placeholder" and self._sizes.is_known(get_value(node))

    def _find_readers(self) -> None:
        """Of the nodes that are still needed, now that some patterns are single ops."""
        self._readers: dict[Node, list[Node]] = {}
        # Arithmetic before a GEMM or a norm starts a region, so that it fuses with the cast.
        self._starters: set[Node] = set()
        for node in reversed(self._source.nodes):
            if has_effects(node) or node.op == "placeholder":
                self._readers.setdefault(node, [])
            if node not in self._readers or self._is_size(node):
                continue
            raised = self._raised.get(node)
            for operand in list_operands(raised) if raised else node.all_input_nodes:
                self._readers.setdefault(operand, []).append(node)
            if isinstance(raised, Product | Norm):
                self._add_starters(node, [raised.x])
            elif node in self._starters and not raised:
                shape = get_value(node).shape
                operands = filter(is_tensor, node.all_input_nodes)
                whole = [each for each in operands if _nodes.is_same(get_value(each).shape, shape)]
                self._add_starters(node, whole)

    def _add_starters(self, reader: Node, nodes: Sequence[Node]) -> None:
        for node in nodes:
            is_near = node.meta.get("layer") == reader.meta.get("layer")
            if is_near and (get_name(node) in _ARITHMETIC or get_activation(node)):
                self._starters.add(node)

    def _translate(self, node: Node) -> Any:
        if node not in self._written:
            self._written[node] = self._sizes.write_known(get_value(node))
        return self._written[node]

    def _copy(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self._translate)
        copy = self._result.graph.create_node(node.op, node.target, args, kwargs, node.name)
        copy.meta["has_effects"] = has_effects(node)
        self._written[node] = copy

    def run(self) -> Imported:
        layer = None
        for node in self._source.nodes:
            if node not in self._readers or self._is_size(node):
                continue
            if node.op in ("placeholder", "get_attr"):
                self._copy(node)
                continue
            if has_effects(node) or node.meta.get("layer") != layer:
                layer = node.meta.get("layer")
                self._finish_region()
            if node not in self._region.tensors and node not in self._written:
                self._add(node)
        return self._result._replace(notes=[*self._notes.values()])

    def _add(self, node: Node) -> None:
        if has_effects(node):
            return self._leave(node)
        name, region = get_name(node), self._region
        is_view = name in _nodes.VIEWS or (_nodes.is_copy(node) and self._keeps_type(node))
        can_start = node in self._raised or name in _EXPERT_RULES or bool(get_activation(node))
        can_start = can_start or self._is_whole or node in self._starters
        if is_view or not can_start:
            if any(each in region.tensors for each in node.all_input_nodes):
                if self._try(node, is_view):
                    return None
                if is_tensor(node):
                    self._reasons.setdefault(node, "its operands do not lie as a plan needs them")
            return self._leave(node)
        if self._try(node, is_view):
            return None
        if region.tensors and self._has_rule(node):
            self._finish_region()
            if self._try(node, is_view):
                return None
        self._reasons.setdefault(node, "its sizes are not those that a plan takes")
        if node in self._raised:
            return self._revive(node)
        return self._leave(node)

    def _revive(self, node: Node) -> None:
        """Leaves a raised op to PyTorch after all, with the nodes that it stood for."""
        self._finish_region()
        for each in node.all_input_nodes:
            if each not in self._written and not self._is_size(each):
                self._revive(each)
        self._leave(node)

    def _keeps_type(self, node: Node) -> bool:
        return bool(get_value(node).dtype == get_value(_nodes.get_input(node)).dtype)

    def _has_rule(self, node: Node) -> bool:
        name = get_name(node)
        if not is_tensor(node) or (node in self._reasons and node not in self._raised):
            return False
        if reason := find_obstacle(node):
            self._reasons[node] = reason
        elif not self._sizes.is_known(get_value(node).shape):
            self._reasons[node] = "its shape depends on the values of a tensor"
        elif (
            node in self._raised
            or name in _PRIMITIVES
            or name in _EXPERT_RULES
            or get_activation(node)
            or (self._is_whole and name == "embedding")
        ):
            return True
        else:
            self._reasons[node] = "the importer has no rule for it"
        return False

    def _try(self, node: Node, is_view: bool) -> bool:
        region = self._region
        if is_view and is_tensor(node) and find_obstacle(node):
            return False
        if not (is_view or self._has_rule(node)):
            return False
        live_sizes = dict(region.live_sizes)
        try:
            if is_view:
                region.tensors[node] = _lowering.lower_view(region, node)
                region.views.add(node)
            else:
                for each, placed in self._lower(node).items():
                    region.tensors[each] = placed
                    self._note(each, len(self._result.plans))
        except Mismatch:
            region.live_sizes = live_sizes
            return False
        return True

    def _explain_precision(self, node: Node, product: Product) -> str:
        """Why a product is not quantized, or ""."""
        use = product.weight.meta.get("use")
        if use is Use.DEFAULT and node in self._roles:
            return f"it is {self._roles[node]}"
        if use is None:
            return "its weight is computed, or is no parameter"
        return "its weight is not among the quantized ones" if use is Use.UNQUANTIZED else ""

    def _describe_product(self, node: Node) -> tuple[object, ...] | None:
        """What the products of one GEMM have in common."""
        product = self._raised.get(node)
        if not isinstance(product, Product) or product.weight not in self._inputs:
            return None
        if product.bias and product.bias not in self._inputs:
            return None
        weight, x = get_value(product.weight), product.x
        while _nodes.is_copy(x) and not has_effects(x) and x not in self._inputs:
            x = _nodes.get_input(x)
        return (
            (x, get_value(product.x).dtype, get_value(node).dtype, product.input_axis),
            (weight.ndim, weight.requires_grad, product.bias is None),
            bool(self._explain_precision(node, product)),
        )

    def _find_siblings(self, first: Node) -> dict[Node, Any]:
        siblings, node, wanted = {first: self._raised[first]}, first.next, None
        if get_value(self._raised[first][1]).ndim == 2:
            wanted = self._describe_product(first)
        while wanted and not has_effects(node):
            if node.op != "placeholder" and node.meta.get("layer") != first.meta.get("layer"):
                break
            is_alike = node in self._readers and self._describe_product(node) == wanted
            if is_alike and all(self._raised[node][1] is not each[1] for each in siblings.values()):
                siblings[node] = self._raised[node]
            node = node.next
        return siblings

    def _lower(self, node: Node) -> dict[Node, Placed]:
        region, raised, name = self._region, self._raised.get(node), get_name(node)
        if isinstance(raised, Norm):
            return {node: _lowering.lower_norm(region, node, raised)}
        if isinstance(raised, Attention):
            return {node: _lowering.lower_attention(region, node, raised)}
        if raised is None:
            rules = _EXPERT_RULES | {"embedding": _lowering.lower_embedding}
            return {node: rules.get(name, _lowering.lower_primitive)(region, node)}
        products, is_quantized = (
            self._find_siblings(node),
            not self._explain_precision(node, raised),
        )
        if get_value(raised.weight).ndim == 2:
            placed = _lowering.lower_products(region, products, is_quantized)
        else:
            placed = {node: _lowering.lower_grouped(region, node, raised, is_quantized)}
        if is_quantized:
            weights = tuple(self._inputs[each.weight] for each in products.values())
            self._gemms[placed[node].op] = weights
        return placed

    def _note(self, node: Node, plan: int | None) -> None:
        name = get_name(node)
        if node.op == "output" or name in _nodes.VIEWS or (_nodes.is_copy(node) and name != "to"):
            return
        if not (is_tensor(node) or isinstance(get_value(node), tuple | list)):
            return
        if _nodes.is_copy(node) and self._keeps_type(node):
            return
        raised = self._raised.get(node)
        if not raised and is_tensor(node) and not has_effects(node):
            raised = raise_attention(node) or raise_product(node)
        name = name or getattr(node.target, "__name__", str(node.target))
        note = Note(name, plan, count_flops(node, raised))
        if isinstance(raised, Product):
            kind = "dense" if get_value(raised.weight).ndim == 2 else "experts"
            reason = self._explain_precision(node, raised)
            note = Note(kind, plan, note.flops, self._inputs.get(raised.weight), not reason, reason)
        elif raised:
            note = note._replace(op=type(raised).__name__.lower())
        if plan is None:
            has_rule = not has_effects(node) and self._has_rule(node)
            reason = "there is no plan for it to join" if has_rule else "it may write to a tensor"
            reason = reason if is_tensor(node) else "the importer has no rule for it"
            note = note._replace(is_quantized=False, reason=self._reasons.get(node, reason))
        self._notes[node] = note

    def _leave(self, node: Node) -> None:
        region = self._region
        self._note(node, None)
        if any(each in region.tensors or each in region.later for each in node.all_input_nodes):
            region.later[node] = None
        else:
            self._copy(node)

    def _apply(self, tensor: Node, steps: Sequence[Step]) -> Node:
        graph = self._result.graph
        for step, argument in steps:
            if step in ("reshape", "expand"):
                argument = tuple(map(self._sizes.write, argument))
            elif isinstance(argument, int):
                argument = self._sizes.write(argument)
            args = (tensor,) if argument is None else (tensor, argument)
            kind = "call_method" if isinstance(step, str) else "call_function"
            tensor = graph.create_node(kind, step, args)
        return tensor

    def _drop_bypassed(self) -> None:
        """RoPE's rule reads past the negation of a slice, which a plan may not take."""
        region = self._region
        for node in sorted(region.later, reverse=True):
            readers = self._readers[node]
            is_rotated = all(get_name(each) in ("cat", "stack") for each in readers)
            if get_name(node) == "neg" and is_rotated and region.tensors.keys() >= {*readers}:
                del region.later[node]
                self._notes.pop(node, None)
                for each in node.all_input_nodes:
                    self._readers[each].remove(node)

    def _finish_region(self) -> None:
        self._drop_bypassed()
        region, needed = self._region, set[Node]()
        for node in sorted(region.tensors, reverse=True):
            readers = self._readers[node]
            if any(each not in region.tensors or each in needed & region.views for each in readers):
                needed.add(node)
        results = {node: region.place(node) for node in sorted(needed - region.views)}
        if results:
            self._write_plan(results)
        for node in sorted({*region.later, *(needed & region.views)}):
            self._copy(node)
        self._start_region()

    def _write_plan(self, results: dict[Node, Placed]) -> None:
        region, graph = self._region, self._result.graph
        ops = list(dict.fromkeys(op for op, _ in results.values()))
        spec, sources = region.finish(ops)
        operands = [self._read(source) for source in sources.values()]
        call = graph.call_function(run_plan, (len(self._result.plans), *operands))
        taken = set()
        for node, (op, layout) in results.items():
            tensor = graph.call_method("__getitem__", (call, ops.index(op)))
            # Equal tensors are still two, of which one may be written to.
            steps: list[Step] = [("clone", None)] if op in taken else []
            steps += region.list_exit_steps(node, layout)
            self._written[node] = self._apply(tensor, steps)
            taken.add(op)
        drops = any(op.kind == "dropout" for op in spec.ops) or region.drops_probabilities
        self._result.plans.append(Plan(spec, tuple(self._gemms.values()), drops))

    def _read(self, source: Source) -> Node:
        return self._apply(self._translate(source.node), source.steps)
