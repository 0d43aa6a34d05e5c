"""Puts an existing model on compiled plans by giving its modules another `forward`."""

import copy
import functools
import types
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from te_mlir.common._activations import ACTIVATION_PAIRS
from te_mlir.common._layer_specs import (
    Dense,
    LayerSpec,
    Mlp,
    Norm,
    PostAttention,
    Projection,
    QkvProjection,
)
from te_mlir.pytorch._context import quantizes_attention
from te_mlir.pytorch._options import refuse, warn
from te_mlir.pytorch._stand_ins import Hidden, LayerCode, Parts, run_with
from te_mlir.pytorch.execution._runner import Runner
from te_mlir.pytorch.execution._tensors import TYPES, Paths
from te_mlir.pytorch.modules._hooks import find_author, get_own_forward, has_global_hooks, has_hooks

_Model = TypeVar("_Model", bound=nn.Module)

_DTYPES = tuple(TYPES.values())
_LINEARS = ("Linear", "Conv1D")
_LLAMA_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
# By the class of the module that computes them: the plain function, and the gated one.
_ACTIVATIONS = {
    "SiLU": ("silu", "swiglu"),
    "SiLUActivation": ("silu", "swiglu"),
    "GELUActivation": ("erf_gelu", "erf_geglu"),
    "NewGELUActivation": ("gelu", "geglu"),
    "FastGELUActivation": ("gelu", "geglu"),
    "GELUTanh": ("gelu", "geglu"),
    "PytorchGELUTanh": ("gelu", "geglu"),
    "QuickGELUActivation": ("qgelu", "qgeglu"),
    "ReLU": ("relu", "reglu"),
    "ReLUSquaredActivation": ("srelu", "sreglu"),
    "Sigmoid": (None, "glu"),
}


class _Unsupported(Exception):
    """Why a module is left as it is."""


class _Implied(_Unsupported):
    """It follows from the filter or from another reason, and needs no warning."""


def _get_class(module: nn.Module) -> str:
    """Its name, if it is one of PyTorch or transformers."""
    kind = type(module)
    return kind.__name__ if kind.__module__.startswith(("torch.nn.", "transformers.")) else ""


def _require(root: nn.Module, path: str, classes: Container[str]) -> Any:
    """The part at `path`, if it is of such a class and computes what that class was written to."""
    part: Any = root
    for name in filter(None, path.split(".")):
        part = getattr(part, name, None)
    subject = path or "it"
    kind = type(part)
    if not isinstance(part, nn.Module) or _get_class(part) not in classes:
        raise _Unsupported(f"{subject} is a {kind.__name__}")
    if find_author(kind.forward) != kind.__name__ or (
        path and kind.__call__ is not nn.Module.__call__
    ):
        raise _Unsupported(f"the class {kind.__name__} is patched")
    if get_own_forward(part):
        raise _Unsupported(f"{subject} has been given another forward")
    return part


def _name_classes(suffix: str) -> list[str]:
    return [family + suffix for family in _LLAMA_FAMILIES]


class _Stage:
    """One plan, and the parameters that it reads."""

    def __init__(self, spec: LayerSpec, *parts: Projection | Norm | None) -> None:
        self.spec = spec
        self.runner = Runner(sum(isinstance(part, Projection) for part in parts))
        paths: list[str] = []
        for part in filter(None, parts):
            is_norm = isinstance(part, Norm)
            names = (part.weight, part.bias) if is_norm else part.weights + part.biases  # type: ignore[union-attr]
            paths += filter(None, names)
        self.parameters = Paths(paths)
        self._holders = {path.rpartition(".")[0] for path in paths}

    def follow_loads(self, module: nn.Module) -> None:
        for path in self._holders:
            module.get_submodule(path).register_load_state_dict_pre_hook(self._note_load)  # type: ignore[no-untyped-call]

    def _note_load(self, holder: nn.Module, given: Container[str], prefix: str, *rest: Any) -> None:
        """No checkpoint has the scales, so new weights start as they would in a new process."""
        if f"{prefix}weight" in given and self.runner.state:
            self.runner.state.reset()

    def __call__(self, module: nn.Module, x: Tensor) -> Sequence[Tensor]:
        if quantizes_attention():
            refuse(**{"fp8_dpa in a converted model, which keeps its own attention,": True})
        return self.runner(self.spec, self.parameters.collect(module, {"x": x}))


def _describe_projection(root: nn.Module, layer: str, *prefixes: str) -> Projection:
    parts = [_require(root, prefix.rstrip("."), _LINEARS) for prefix in prefixes]
    if len({part.bias is None for part in parts}) > 1:
        raise _Unsupported(f"only some parts of {layer} have a bias")
    return Projection(
        layer,
        tuple(f"{prefix}weight" for prefix in prefixes),
        tuple(f"{prefix}bias" for prefix in prefixes if parts[0].bias is not None),
        input_axis=1 if isinstance(parts[0], nn.Linear) else 0,
    )


def _describe_norm(root: nn.Module, path: str) -> Norm:
    norm = _require(root, path, ["LayerNorm", *_name_classes("RMSNorm")])
    if not isinstance(norm, nn.LayerNorm):
        return Norm("rms", f"{path}.weight", None, float(norm.variance_epsilon))
    if norm.bias is None or len(norm.normalized_shape) > 1:
        raise _Unsupported(f"{path} has no bias, or several dimensions")
    return Norm("layer", f"{path}.weight", f"{path}.bias", float(norm.eps))


def _describe_mlp(root: nn.Module, prefix: str, norm: Norm | None) -> Mlp:
    mlp = _require(root, prefix.rstrip("."), ["GPT2MLP", *_name_classes("MLP")])
    gated = _get_class(mlp) != "GPT2MLP"
    path = "act_fn" if gated else "act"
    name = _get_class(getattr(mlp, path))
    named = ACTIVATION_PAIRS.get(name.removesuffix("Activation").lower(), (None, None))
    if not (activation := _ACTIVATIONS.get(name, named)[gated]):
        raise _Unsupported(f"its activation is a {type(getattr(mlp, path)).__name__}")
    # Some of these classes keep their formula in an attribute.
    function, x = _require(root, prefix + path, [name]), torch.arange(-4.0, 4, device="cpu")
    if not torch.allclose(function.forward(x.clone()), type(function)().forward(x), atol=1e-6):
        raise _Unsupported(f"its {name} has another formula")
    *ups, down = ("gate_proj", "up_proj", "down_proj") if gated else ("c_fc", "c_proj")
    return Mlp(
        _describe_projection(root, "up", *(f"{prefix}{name}." for name in ups)),
        activation,
        _describe_projection(root, "down", f"{prefix}{down}."),
        norm,
    )


def _read_settings(module: nn.Module) -> tuple[object, ...]:
    """What a plan has taken from a module, beside its parameters."""
    own = module.__dict__
    return (
        find_author(type(module).forward),
        own.get("eps", own.get("variance_epsilon")),
        own.get("out_features", own.get("head_dim")),
        module._parameters.get("bias", own.get("bias")) is None,
    )


def _unwrap(value: object) -> object:
    """torch.compile can compare plain functions, but not partial or bound ones."""
    if isinstance(value, functools.partial):
        return value.func, value.args, tuple(value.keywords.items())
    return value.__func__ if isinstance(value, types.MethodType) else value


def _list_formula_attributes(module: nn.Module) -> list[tuple[nn.Module, str, object]]:
    """Those of its activations, some of which keep their function or its constants in one."""
    return [
        (part, name, _unwrap(value))
        for path, part in module.named_modules()
        if path.rpartition(".")[2] in ("act", "act_fn")
        for name, value in vars(part).items()
        if not name.startswith("_") and name not in ("training", "inplace", "forward")
    ]


def _has_plain_weight(module: nn.Module) -> bool:
    """A tensor that wraps others, as quantization libraries make, has products of its own."""
    weight = module._parameters.get("weight")
    return weight is None or (weight.dtype in _DTYPES and not hasattr(weight, "__tensor_flatten__"))


class _Forward:
    """Stands for a module's `forward`, as long as it and its parts are as `convert` saw them."""

    description: str

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self._settings = _read_settings(module)
        self._parts = [
            (parent, name, child, _read_settings(child))
            for parent in module.modules()
            for name, child in parent._modules.items()
            if child is not None
        ]
        self._formula = _list_formula_attributes(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if reason := self._find_change():
            warn(f"a {type(self.module).__name__} runs its own forward, since {reason}")
            return type(self.module).forward(self.module, *args, **kwargs)
        if not args:
            name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
            args = (kwargs.pop(name),)
        return self.run(*args, **kwargs)

    def _find_change(self) -> str | None:
        if _read_settings(self.module) != self._settings:
            return "it was changed after convert"
        if not _has_plain_weight(self.module):
            return "no plan reads its type of weight"
        if self._parts and has_global_hooks():
            return "there is a hook on all modules"
        for parent, name, child, settings in self._parts:
            own = get_own_forward(child)
            is_hooked = has_hooks(child) or not (own is None or isinstance(own, _Forward))
            if is_hooked or parent._modules.get(name) is not child:
                return f"its '{name}' has a hook or was replaced after convert"
            if _read_settings(child) != settings or not _has_plain_weight(child):
                return f"its '{name}' was changed after convert, or no plan reads its weight"
        for activation, name, value in self._formula:
            if _unwrap(activation.__dict__.get(name)) != value:
                return f"the '{name}' of its activation was changed after convert"
        return None

    def install(self, module: nn.Module) -> None:
        self.module = module
        vars(module).update(forward=self, _replicate_for_data_parallel=self._replicate)

    def list_stages(self) -> list[_Stage]:
        return [each for each in vars(self).values() if isinstance(each, _Stage)]

    def _replicate(self) -> nn.Module:
        """DataParallel copies a module's attributes, and `self` would read the wrong parameters."""
        replica: nn.Module = type(self.module)._replicate_for_data_parallel(self.module)
        if vars(replica).get("forward") is self:
            copy.copy(self).install(replica)
        return replica

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class _LinearForward(_Forward):
    description = "a linear layer"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        projection = _describe_projection(module, "linear", "")
        self._stage = _Stage(Dense(projection), projection)

    def run(self, x: Tensor) -> Tensor:
        return self._stage(self.module, x)[0]


class _MlpForward(_Forward):
    description = "an MLP, in one plan"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        mlp = _describe_mlp(module, "", None)
        self._stage = _Stage(mlp, mlp.up, mlp.down)
        self._drops = _get_class(module) == "GPT2MLP"

    def run(self, x: Tensor) -> Tensor:
        y = self._stage(self.module, x)[0]
        return self.module.dropout(y) if self._drops else y


def _skip(x: Any) -> Any:
    return x


def _give(result: Tensor, x: Any) -> Tensor:
    return result


class _DecoderForward(_Forward):
    """Two plans, around the model's own attention with its masks, positions and cache."""

    description = "a decoder layer, in two plans"
    _before: _Stage
    # The names of the layer's parts.
    _ATTENTION: str
    _NORMS: tuple[str, str]
    # Those of attention's parts that the first plan's results stand for, and its output projection.
    _PROJECTIONS: tuple[str, ...]
    _OUTPUT: str

    def _describe_rest(self, *covered: str) -> None:
        """`covered` names the further parts of attention that the plans compute."""
        output = _describe_projection(self.module, "output", f"{self._ATTENTION}.{self._OUTPUT}.")
        mlp = _describe_mlp(self.module, "mlp.", _describe_norm(self.module, self._NORMS[1]))
        self._rest = PostAttention(output, mlp)
        self._after = _Stage(self._rest, output, mlp.norm, mlp.up, mlp.down)
        self._code = LayerCode(type(self.module))
        self._skipped = dict.fromkeys((self._OUTPUT, *covered), _skip)

    def _get_dropout(self) -> float:
        return 0.0

    def _attend(self, hidden_states: Hidden, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        x, attention = hidden_states.x, self.module._modules[self._ATTENTION]
        results = zip(self._PROJECTIONS, self._before(self.module, x), strict=True)
        parts = {name: functools.partial(_give, result) for name, result in results}
        mixed, *rest = run_with(attention, {**parts, **self._skipped}, x, *args, **kwargs)
        return Hidden(x, mixed), *rest

    def _finish(self, hidden: Hidden) -> Hidden:
        spec = PostAttention(self._rest.projection, self._rest.mlp, self._get_dropout())
        operands = {"x": hidden.x, "mixed": hidden.mixed}
        self._after.parameters.collect(self.module, operands)
        output = self._after.runner(spec, operands, drops=spec.dropout > 0)[0]
        return Hidden(hidden.x, output=output)

    def run(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        parts: Parts = {self._ATTENTION: self._attend, "mlp": self._finish}
        norms = dict.fromkeys(self._NORMS, _skip)
        return self._code.run(self.module, {**parts, **norms}, x, *args, **kwargs)


class _LlamaForward(_DecoderForward):
    _ATTENTION, _NORMS = "self_attn", ("input_layernorm", "post_attention_layernorm")
    _PROJECTIONS, _OUTPUT = ("q_proj", "k_proj", "v_proj"), "o_proj"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        attention = _require(module, "self_attn", _name_classes("Attention"))
        norm = _describe_norm(module, "input_layernorm")
        prefixes = (f"self_attn.{name}." for name in self._PROJECTIONS)
        qkv = _describe_projection(module, "qkv", *prefixes)
        names = ("q_norm", "k_norm") if _get_class(attention) == "Qwen3Attention" else ()
        head_norms = [_describe_norm(module, f"self_attn.{name}") for name in names]
        size = attention.head_dim
        counts = attention.q_proj.out_features // size, attention.k_proj.out_features // size
        spec = QkvProjection(norm, qkv, *counts, size, False, *head_norms)
        self._before = _Stage(spec, norm, qkv, *head_norms)
        self._describe_rest(*names)


class _Gpt2Forward(_DecoderForward):
    _ATTENTION, _NORMS = "attn", ("ln_1", "ln_2")
    _PROJECTIONS, _OUTPUT = ("c_attn",), "c_proj"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        if hasattr(module, "crossattention"):
            raise _Unsupported("it has cross-attention")
        _require(module, "attn", ["GPT2Attention"])
        paths = "attn.resid_dropout", "mlp.dropout"
        self._dropouts = [_require(module, path, ["Dropout"]) for path in paths]
        norm = _describe_norm(module, "ln_1")
        qkv = _describe_projection(module, "qkv", "attn.c_attn.")
        self._before = _Stage(Dense(qkv, norm), norm, qkv)
        self._describe_rest("resid_dropout")

    def _get_dropout(self, index: int = 0) -> float:
        return float(self._dropouts[index].p) if self._dropouts[index].training else 0.0

    def _find_change(self) -> str | None:
        if self._get_dropout(0) != self._get_dropout(1):
            return "its two residual branches have different dropout rates"
        return super()._find_change()


_FORWARDS: dict[str, type[_Forward]] = {
    **dict.fromkeys(_LINEARS, _LinearForward),
    **dict.fromkeys(["GPT2MLP", *_name_classes("MLP")], _MlpForward),
    **dict.fromkeys(_name_classes("DecoderLayer"), _LlamaForward),
    "GPT2Block": _Gpt2Forward,
}


def convert(
    model: _Model, filter: Callable[[str, nn.Module], bool] | None = None, *, verbose: bool = False
) -> _Model:
    """Makes `model`'s linear layers, and the MLPs and decoder layers that it knows, run on plans.

    The model is changed in place, and keeps its classes, parameters and `state_dict`. A module for
    which `filter(name, module)` is false is left, and so is not fused with its neighbours.
    `verbose` prints what was converted and what was left. Without it, a warning says why a module
    that the filter allows was left.
    """
    forwards: dict[str, _Forward] = {}
    notes: dict[str, str] = {}
    left: set[nn.Module] = set()
    unforeseen: list[str] = []
    modules = dict(model.named_modules())
    # Children first: a module is fused only if all its parts are converted too.
    for name, module in reversed(modules.items()):
        if _get_class(module) not in _FORWARDS and not isinstance(module, nn.Linear):
            continue
        try:
            if filter and not filter(name, module):
                raise _Implied("the filter refused it")
            if isinstance(get_own_forward(module), _Forward):
                raise _Implied("it is converted already")
            for path, part in module.named_modules(prefix=name):
                if part in left:
                    raise _Implied(f"{path} is left")
            _require(module, "", _FORWARDS)
            forwards[name] = _FORWARDS[_get_class(module)](module)
            notes[name] = f"converted: {forwards[name].description}"
        except _Unsupported as reason:
            notes[name] = f"left: {reason}"
            left.add(module)
            if not isinstance(reason, _Implied):
                unforeseen.append(f"{name or 'the model'}, since {reason}")
    for name, forward in forwards.items():
        forward.install(modules[name])
        for stage in forward.list_stages():
            stage.follow_loads(modules[name])
    if verbose:
        _print_notes(dict(reversed(notes.items())), forwards)
    elif unforeseen:
        others = f", and {len(unforeseen) - 1} more that verbose=True lists" * (len(unforeseen) > 1)
        warn(f"convert left {unforeseen[-1]}{others}")
    return model


def _print_notes(notes: dict[str, str], converted: Container[str]) -> None:
    """The parts of a fused module go without saying."""
    fused = None
    for name, note in notes.items():
        if fused is None or not name.startswith(fused):
            print(f"{name or 'the model'}: {note}")
            fused = name and f"{name}." if name in converted else None
