"""The backend of `torch.compile(model, backend="te_mlir")`.

Plans run through their runners, as in a converted model, so they follow `autocast` at each call.
Inductor compiles what lies between them.
"""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.node import map_arg

from te_mlir._importers.fx import Use, import_graph, run_plan
from te_mlir._importers.fx._nodes import VIEWS, get_name, get_shape, get_value, is_tensor
from te_mlir.pytorch._context import Setting, _get_setting
from te_mlir.pytorch.conversion._program import Program, Report
from te_mlir.pytorch.conversion._weights import Weight, compiled_weights

__all__ = ["compile_graph"]

_CHECKPOINT = "tag_activation_checkpoint"
# The start of a module's path, up to its first index in a list.
_LAYER = re.compile(r".*?(\.\d+(?=\.|$)|\[\d+\]|\['\d+'\])")


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` may have a `recipe`. All others are Inductor's."""
    options = dict(options or {})
    recipe = options.pop("recipe", None)
    placeholders = module.graph.find_nodes(op="placeholder")
    for node, value in zip(placeholders, inputs, strict=True):
        if isinstance(value, nn.Parameter) and value.ndim > 1:
            node.meta["use"] = Use.DEFAULT
    compiled = _CompiledGraph(module, None if recipe is None else _get_setting(recipe), options)
    return compiled.run


if "te_mlir" not in torch.compiler.list_backends():
    # An installed package has an entry point, but a build tree has none.
    torch._dynamo.register_backend(compile_graph, "te_mlir")


class _CompiledGraph:
    def __init__(
        self,
        module: GraphModule,
        setting: Setting | None,
        options: dict[str, Any],
        is_inner: bool = False,
    ) -> None:
        self._setting = setting
        graph = Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        _fix_numbers(graph)
        has_layers = _mark_layers(graph)
        bodies = {}
        for node in graph.nodes:
            if node.op == "call_function" and getattr(node.target, "__name__", "") == _CHECKPOINT:
                inner = getattr(module, node.args[0].target)
                for own, given in zip(
                    inner.graph.find_nodes(op="placeholder"), node.args[1:], strict=True
                ):
                    own.meta |= {"use": given.meta["use"]} if "use" in given.meta else {}
                bodies[node.args[0].target] = _CompiledGraph(inner, setting, options, True).run
                node.target, node.kwargs = _checkpoint, {}
        has_embedding = any(get_name(node) == "embedding" for node in graph.nodes)
        imported = import_graph(
            graph, is_model=not is_inner and (has_layers or bool(bodies) or has_embedding)
        )
        for node in imported.graph.find_nodes(op="get_attr"):
            value = bodies.get(node.target) or getattr(module, node.target)
            node.op, node.target = "call_function", lambda value=value: value
        _compile_runs(imported.graph, options)
        self._program = Program(imported)
        self._uses = [node.meta.get("use") for node in graph.find_nodes(op="placeholder")]

    def _find_weight(self, parameter: torch.Tensor) -> Weight:
        """Equal layers that are compiled one by one share a graph, but not their parameters."""
        weight: Weight = compiled_weights.get(parameter) or compiled_weights.setdefault(
            parameter, Weight("", Use.DEFAULT, None)
        )
        weight.setting, weight.report = self._setting, None
        return weight

    def run(self, *inputs: Any) -> Any:
        pairs = zip(inputs, self._uses, strict=True)
        weights = [use and self._find_weight(each) for each, use in pairs]
        results = self._program.run(inputs, weights, self._setting)
        report: Report = self._program.report(weights, self._setting)
        if own := [weights[each.weight] for each in report.notes if each.weight is not None]:
            next(filter(None, own), Weight("", Use.LEFT, None)).report = report
        return results


def _checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


def _fix_numbers(graph: Graph) -> None:
    """Under `dynamic=True` a module's numbers are inputs too. A plan has them in its code."""
    sizes = set()
    for node in filter(is_tensor, graph.find_nodes(op="placeholder")):
        sizes |= {size.node.expr for size in get_shape(node) if not isinstance(size, int)}
    for node in graph.nodes:
        value = get_value(node)
        if not isinstance(value, torch.SymFloat | torch.SymInt) or value.node.hint is None:
            continue
        is_setting = isinstance(value, torch.SymFloat) and not value.node.expr.free_symbols & sizes
        if is_setting or value.node.expr.is_number:
            number = guard_scalar(value)
            for user in list(node.users):
                user.args, user.kwargs = map_arg(
                    (user.args, user.kwargs),
                    lambda each: number if each is node else each,  # noqa: B023
                )
    for node in [each for each in graph.nodes if get_name(each) == "item" and not each.users]:
        graph.erase_node(node)


def _mark_layers(graph: Graph) -> bool:
    """A layer is a member of a list of modules, and has submodules. Returns if there is one."""
    found, layers = {}, set()
    for node in graph.nodes:
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        if paths and (layer := _LAYER.match(paths[-1])):
            found[node] = layer[0]
            layers |= {layer[0]} if layer[0] != paths[-1] else set()
    for node, path in found.items():
        node.meta["layer"] = path if path in layers else None
    return bool(layers)


def _compile_piece(piece: Graph, options: dict[str, Any]) -> Callable[..., Any]:
    frames: Any = torch._C._dynamo.eval_frame

    @functools.cache
    def build() -> Callable[..., Any]:
        """Only at the first call, since Dynamo never compiles a GraphModule that a backend made."""
        return torch.compile(GraphModule(nn.Module(), piece).forward, options=options or None)

    def run(*inputs: Any) -> Any:
        if not hasattr(frames, "set_eval_frame_override"):
            return build()(*inputs)
        # Under `fullgraph`, PyTorch would skip every compilation inside the compiled function.
        outer = frames.set_eval_frame_override(frames._EvalFrameOverride.NONE)
        try:
            return build()(*inputs)
        finally:
            frames.set_eval_frame_override(outer)

    return run


def _compile_runs(graph: Graph, options: dict[str, Any]) -> None:
    """Gives Inductor each run of PyTorch's ops that has something to fuse."""

    def stays(node: Node) -> bool:
        is_plan = node.target is run_plan or node.target == "__getitem__"
        return is_plan or not get_name(node) or node.meta.get("has_effects", False)

    for is_kept, run in [(key, [*run]) for key, run in itertools.groupby([*graph.nodes], stays)]:
        if is_kept or sum(get_name(node) not in VIEWS for node in run) < 2:
            continue
        members = set(run)
        inputs = [
            *{each: None for node in run for each in node.all_input_nodes if each not in members}
        ]
        results = [node for node in run if not node.users.keys() <= members]
        piece = Graph()
        copies = {node: piece.placeholder(f"input{at}") for at, node in enumerate(inputs)}
        for node in run:
            copies[node] = piece.create_node(
                node.op, node.target, *map_arg((node.args, node.kwargs), copies.__getitem__)
            )
        piece.output([copies[node] for node in results])
        compiled = _compile_piece(piece, options)
        with graph.inserting_before(run[0]):
            call = graph.call_function(compiled, tuple(inputs))
            for index, node in enumerate(results):
                node.replace_all_uses_with(graph.call_method("__getitem__", (call, index)))
        for node in reversed(run):
            graph.erase_node(node)
