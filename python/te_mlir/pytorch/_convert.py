"""Puts an existing model on compiled plans by giving its modules another `forward`."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from te_mlir._importers.fx import Use
from te_mlir._importers.fx._nodes import FLOATS
from te_mlir.common.recipe import Recipe
from te_mlir.pytorch._context import _get_setting
from te_mlir.pytorch._options import warn
from te_mlir.pytorch.conversion._forward import Forward
from te_mlir.pytorch.conversion._frozen_weight import decode_entries
from te_mlir.pytorch.conversion._generation import Generate
from te_mlir.pytorch.conversion._head import HeadForward, ModelForward, takes_labels
from te_mlir.pytorch.conversion._traces import prepare_tracing
from te_mlir.pytorch.conversion._weights import WEIGHTS, Weight

_Model = TypeVar("_Model", bound=nn.Module)
_Choice = Callable[[str, nn.Module], bool]

# Their matrices are not those of products.
_OTHER_HOLDERS = nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd, nn.LayerNorm


def _get_matrices(module: nn.Module) -> dict[str, Tensor]:
    if isinstance(module, _OTHER_HOLDERS) or _is_ours(module):
        return {}
    own = module.named_parameters(recurse=False)
    return {name: each for name, each in own if each.ndim in (2, 3) and not name.endswith("bias")}


def _is_ours(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("te_mlir.") for kind in type(module).__mro__)


def _list_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """This package's own modules have their plans already."""
    if not _is_ours(module):
        yield path, module
        for name, child in module.named_children():
            yield from _list_modules(child, f"{path}.{name}" if path else name)


def _find_layers(modules: dict[nn.Module, str]) -> set[nn.Module]:
    """The blocks that a model repeats: members of a list that have weights in their submodules."""
    layers = set()
    for module in modules:
        if isinstance(module, nn.ModuleList | nn.Sequential):
            blocks = [
                child
                for child in module.children()
                if any(_get_matrices(each) for _, each in _list_modules(child) if each is not child)
                # An adapter makes no block of a linear layer.
                and not hasattr(child, "in_features")
            ]
            if isinstance(module, nn.ModuleList) or len(blocks) > 1:
                layers.update(blocks)
    return layers


def _find_output_layer(model: nn.Module, layers: set[nn.Module]) -> nn.Module | None:
    """The one that the model names, or else a module with a matrix that follows all its layers."""
    if head := getattr(model, "get_output_embeddings", lambda: None)():
        return getattr(head, "base_layer", head)  # type: ignore[no-any-return]
    inside = {each for layer in layers for each in layer.modules()}
    holders = [module for _, module in _list_modules(model) if _get_matrices(module)]
    return holders[-1] if layers and holders[-1] not in inside else None


def _count_experts(module: nn.Module) -> set[int]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return {len(module)}
    return {len(each) for each in _get_matrices(module).values() if each.ndim == 3}


def _find_routers(modules: dict[nn.Module, str]) -> set[nn.Module]:
    """A router has a row for each expert beside it, or just one to weigh a shared expert."""
    routers = set()
    for module in modules:
        counts = {count for child in module.children() for count in _count_experts(child)} - {1}
        for child in module.children() if counts else ():
            for part in () if _count_experts(child) else child.modules():
                rows = {len(each) for each in _get_matrices(part).values()}
                if rows & {1, *counts}:
                    routers.add(part)
    return routers


def _find_routed(modules: dict[nn.Module, str], routers: set[nn.Module]) -> set[nn.Module]:
    """The modules in lists of experts."""
    routed = set[nn.Module]()
    for module in modules:
        lists = [
            each for each in module.children() if isinstance(each, nn.ModuleList | nn.ModuleDict)
        ]
        others = (each for each in module.children() if each not in lists)
        if lists and any(routers.intersection(each.modules()) for each in others):
            routed.update(part for each in lists for part in each.modules())
    return routed


def _choose_use(is_allowed: bool, is_quantized: bool | None, role: str | None) -> tuple[Use, str]:
    if not is_allowed:
        return Use.LEFT, "the filter refused it"
    if is_quantized is not None:
        return (Use.QUANTIZED, "") if is_quantized else (Use.UNQUANTIZED, "`quantize` refused it")
    if role is None:
        return Use.DEFAULT, ""
    return Use.UNQUANTIZED if role == "a router" else Use.LEFT, f"it is {role}"


def _can_read(matrix: Tensor) -> bool:
    """FSDP's sharded parameters are plain ones again while their layer runs."""
    is_wrapper = hasattr(matrix, "__tensor_flatten__") and not hasattr(matrix, "to_local")
    return matrix.dtype in FLOATS and not is_wrapper


def _warn_of_small_share(modules: dict[nn.Module, str], head: nn.Module | None) -> bool:
    """Before a call, the weights are the best measure of the FLOPs."""
    total = reached = 0
    for module in modules.keys() - {head}:
        if isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase):
            total += sum(each.numel() for each in module.parameters(recurse=False))
            continue
        for name, matrix in _get_matrices(module).items():
            weight = vars(module).get(WEIGHTS, {}).get(name)
            total += matrix.numel()
            if weight and weight.use in (Use.DEFAULT, Use.QUANTIZED) and _can_read(matrix):
                reached += matrix.numel()
    if 2 * reached < total:
        warn(
            f"convert reaches only {reached / total:.0%} of the FLOPs of the model's layers, "
            "going by their weights; te_mlir.pytorch.explain says why"
        )
    return 2 * reached < total


def convert(
    model: _Model,
    filter: _Choice | None = None,
    *,
    recipe: Recipe | None = None,
    quantize: _Choice | None = None,
    reuse_weights: bool | None = None,
    store_frozen: bool = False,
    fuse_loss: bool = True,
    verbose: bool = False,
) -> _Model:
    """Makes the layers of `model` run on plans, whatever their classes are.

    The model is changed in place, and keeps its classes, parameters and `state_dict`. Without a
    `recipe` it follows `autocast`. A layer or a module with weights for which `filter(name,
    module)` is false is left to PyTorch. Routers and low-rank adapters are not quantized, and with
    a `recipe` neither is the output layer; `quantize(name, module)` decides for each module
    instead. The quantized copy of a weight is kept during `generate`; with `reuse_weights` it is
    kept until the weight changes, or never. With `store_frozen`, frozen weights are replaced by
    their codes at the first call. With `fuse_loss`, a model that is given `labels` computes its
    logits only if they are read.
    `verbose` prints what was converted and what was left.
    """
    if store_frozen and recipe is None:
        raise ValueError("store_frozen needs the recipe whose codes it is to store")
    setting = None if recipe is None else _get_setting(recipe)
    prepare_tracing()
    modules = {module: path for path, module in reversed([*_list_modules(model)])}
    modules = dict(reversed(modules.items()))
    layers = _find_layers(modules)
    head = _find_output_layer(model, layers)
    routers = _find_routers(modules)
    roles, routed = dict.fromkeys(routers, "a router"), _find_routed(modules, routers)
    roles |= {head: "the output layer"} if head and recipe else {}
    # The code around the layers runs as it is, with its masks, its loss and its loop.
    around = {each for each in modules if layers & ({*each.modules()} - {each})}
    around -= {each for layer in layers for each in layer.modules()}

    # The callbacks come first, so that one that raises leaves the model as it was.
    refused, uses = set(), {}
    for module, path in modules.items():
        has_weights = bool(_get_matrices(module)) and module not in around
        if filter and (has_weights or module in layers) and not filter(path, module):
            refused.add(module)
        if has_weights:
            is_quantized = bool(quantize(path, module)) if quantize else None
            uses[module] = _choose_use(module not in refused, is_quantized, roles.get(module))
    for module, (use, reason) in uses.items():
        own = vars(module).setdefault(WEIGHTS, {})
        for name, matrix in _get_matrices(module).items():
            if name not in own:
                own[name] = Weight(name, use, setting, reason)
                own[name].parts = [
                    Weight(name, use, None) for _ in range(len(matrix) * (matrix.ndim == 3))
                ]
                module.register_load_state_dict_pre_hook(own[name].note_load)  # type: ignore[no-untyped-call]
            for weight in (own[name], *own[name].parts):
                weight.use, weight.setting, weight.reason = use, setting, reason
                weight.is_routed = module in routed or weight is not own[name]
            own[name].reuse = None if reuse_weights is None else bool(reuse_weights)
            own[name].stores_frozen = store_frozen
        if store_frozen and decode_entries not in module._state_dict_hooks.values():
            module.register_state_dict_post_hook(decode_entries)  # type: ignore[no-untyped-call]
    for module in modules:
        has_generate = inspect.isfunction(getattr(type(module), "generate", None))
        if has_generate and "_te_mlir_generate" not in vars(module):
            Generate(module)

    inside: set[nn.Module] = set()
    left = {module for module, (use, _) in uses.items() if use is Use.LEFT}
    for module, path in modules.items():
        holders = {each for each in module.modules() if each in uses}
        is_norm = not holders and any(each.ndim == 1 for each in module.parameters(recurse=False))
        is_wanted = module in uses or (holders - left and module not in refused)
        is_wanted = is_wanted or (
            is_norm and layers and not refused & layers and module not in inside
        )
        if module in around or not is_wanted or _has_no_forward(module):
            continue
        if "_te_mlir_forward" not in vars(module):
            (HeadForward if module is head else Forward)(module, is_layer=module in layers)
        if verbose and (module in left or module not in inside):
            verdict = f"left: {uses[module][1]}" if module in left else "converted"
            print(f"{path or 'the model'}: {verdict}")
        inside.update(module.modules())
    has_warned = _warn_of_small_share(modules, head)
    for module in around:
        lists = [child for child in module.children() if isinstance(child, nn.ModuleList)]
        if any(layers.intersection(each) for each in lists) and not _has_no_forward(module):
            forward = _give_model_forward(module)
            forward.has_layers, forward.checks_share = True, not has_warned
    if head is not None:
        _set_loss_fusion(head, around, fuse_loss and head not in refused)
    return model


def _set_loss_fusion(head: nn.Module, around: set[nn.Module], is_wanted: bool) -> None:
    forward = vars(head).get("_te_mlir_forward")
    if not (isinstance(forward, HeadForward) and isinstance(head, nn.Linear)):
        return
    forward.fuses_loss = is_wanted and head.bias is None and [*_get_matrices(head)] == ["weight"]
    for module in around if forward.fuses_loss else ():
        if head in module.children() and takes_labels(module):
            _give_model_forward(module).notes_labels = True


def _give_model_forward(module: nn.Module) -> Any:
    return vars(module).get("_te_mlir_forward") or ModelForward(module, is_layer=False)


def _has_no_forward(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward or isinstance(module, _OTHER_HOLDERS[:3])
