"""Puts an existing model on compiled plans by giving its modules another `forward`."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from te_mlir.common._activations import ACTIVATION_PAIRS
from te_mlir.common._blocks import AfterAttention, Block, Dense, Heads, Mlp, Norm, Projection
from te_mlir.pytorch._runner import Runner
from te_mlir.pytorch._tensors import Paths

_Model = TypeVar("_Model", bound=nn.Module)

_LLAMA_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
# By the class of the module that computes them: the plain function, and the gated one.
_ACTIVATIONS = {
    "SiLU": ("silu", "swiglu"),
    "SiLUActivation": ("silu", "swiglu"),
    "GELUActivation": ("erf_gelu", "erf_geglu"),
    "NewGELUActivation": ("gelu", "geglu"),
    "FastGELUActivation": ("gelu", "geglu"),
    "GELUTanh": ("gelu", "geglu"),
    "QuickGELUActivation": ("qgelu", "qgeglu"),
    "ReLU": ("relu", "reglu"),
    "ReLUSquaredActivation": ("srelu", "sreglu"),
    "Sigmoid": (None, "glu"),
}


class _Unsupported(Exception):
    """Why a module is left as it is."""


def _get_transformers_class(module: nn.Module) -> str:
    kind = type(module)
    return kind.__name__ if kind.__module__.startswith("transformers.") else ""


def _is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or _get_transformers_class(module) == "Conv1D"


class _Stage:
    """One plan, and the parameters that it reads."""

    def __init__(self, block: Block, *parts: Projection | Norm | None) -> None:
        self.block = block
        self.runner = Runner(sum(isinstance(part, Projection) for part in parts))
        paths: list[str] = []
        for part in filter(None, parts):
            is_norm = isinstance(part, Norm)
            names = (part.weight, part.bias) if is_norm else part.weights + part.biases  # type: ignore[union-attr]
            paths += filter(None, names)
        self.parameters = Paths(paths)

    def __call__(self, module: nn.Module, x: Tensor) -> Sequence[Tensor]:
        return self.runner(self.block, self.parameters.collect(module, {"x": x}))


def _describe_projection(root: nn.Module, layer: str, *prefixes: str) -> Projection:
    parts = [root.get_submodule(prefix.rstrip(".")) for prefix in prefixes]
    for prefix, part in zip(prefixes, parts, strict=True):
        if not _is_linear(part):
            raise _Unsupported(f"{prefix.rstrip('.')} is a {type(part).__name__}")
    if len({part.bias is None for part in parts}) > 1:
        raise _Unsupported(f"only some parts of {layer} have a bias")
    return Projection(
        layer,
        tuple(f"{prefix}weight" for prefix in prefixes),
        tuple(f"{prefix}bias" for prefix in prefixes if parts[0].bias is not None),
        input_axis=1 if isinstance(parts[0], nn.Linear) else 0,
    )


def _describe_norm(root: nn.Module, path: str) -> Norm:
    norm: Any = root.get_submodule(path)
    if type(norm) is nn.LayerNorm and norm.bias is not None:
        return Norm("layer", f"{path}.weight", f"{path}.bias", float(norm.eps))
    if _get_transformers_class(norm).removesuffix("RMSNorm") in _LLAMA_FAMILIES:
        return Norm("rms", f"{path}.weight", None, float(norm.variance_epsilon))
    raise _Unsupported(f"{path} is a {type(norm).__name__}")


def _describe_mlp(root: nn.Module, prefix: str, norm: Norm | None) -> Mlp:
    mlp: Any = root.get_submodule(prefix.rstrip("."))
    family = _get_transformers_class(mlp).removesuffix("MLP")
    if family not in (*_LLAMA_FAMILIES, "GPT2"):
        raise _Unsupported(f"its MLP is a {type(mlp).__name__}")
    gated = family != "GPT2"
    function = type(mlp.act_fn if gated else mlp.act).__name__
    named = ACTIVATION_PAIRS.get(function.removesuffix("Activation").lower(), (None, None))
    if not (activation := _ACTIVATIONS.get(function, named)[gated]):
        raise _Unsupported(f"its activation is a {function}")
    *ups, down = ("gate_proj", "up_proj", "down_proj") if gated else ("c_fc", "c_proj")
    return Mlp(
        _describe_projection(root, "up", *(f"{prefix}{name}." for name in ups)),
        activation,
        _describe_projection(root, "down", f"{prefix}{down}."),
        norm,
    )


def _is_hooked(module: nn.Module) -> bool:
    """Some libraries hook a module by giving it another `forward`."""
    own = module.__dict__.get("forward")
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or not (own is None or isinstance(own, _Forward))
    )


class _Forward:
    """Stands for a module's `forward`, as long as the modules inside it are those that it saw."""

    description: str

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self._children = [
            (parent, name, child)
            for parent in module.modules()
            for name, child in parent.named_children()
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for parent, name, child in self._children:
            if _is_hooked(child) or parent._modules.get(name) is not child:
                warnings.warn(
                    f"a {type(self.module).__name__} runs its parts one by one, since its "
                    f"'{name}' has a hook or was replaced after convert",
                    stacklevel=1,
                )
                return type(self.module).forward(self.module, *args, **kwargs)
        return self.run(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class _LinearForward(_Forward):
    description = "a linear layer"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        projection = _describe_projection(module, "linear", "")
        self._stage = _Stage(Dense(projection), projection)

    def run(self, input: Tensor) -> Tensor:
        return self._stage(self.module, input)[0]


class _MlpForward(_Forward):
    description = "an MLP, in one plan"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        mlp = _describe_mlp(module, "", None)
        self._stage = _Stage(mlp, mlp.up, mlp.down)

    def run(self, x: Tensor) -> Tensor:
        y = self._stage(self.module, x)[0]
        return self.module.dropout(y) if hasattr(self.module, "dropout") else y


class _Attending:
    """An attention module whose projections and norms have been, or will be, computed elsewhere."""

    def __init__(self, attention: nn.Module, results: dict[str, Tensor]) -> None:
        self._attention, self._results = attention, results

    def _give(self, name: str, x: Tensor) -> Tensor:
        return self._results.get(name, x)

    def __getattr__(self, name: str) -> Any:
        if name in self._attention._modules and name != "attn_dropout":
            return functools.partial(self._give, name)
        return getattr(self._attention, name)


class _DecoderForward(_Forward):
    """Two plans, around the model's own attention with its masks, positions and cache."""

    description = "a decoder layer, in two plans"
    _before: _Stage

    def _describe_rest(self, projection: str, norm: str) -> None:
        output = _describe_projection(self.module, "output", projection)
        mlp = _describe_mlp(self.module, "mlp.", _describe_norm(self.module, norm))
        self._rest = AfterAttention(output, mlp)
        self._after = _Stage(self._rest, output, mlp.norm, mlp.up, mlp.down)

    def _finish(self, x: Tensor, mixed: Tensor, dropout: float) -> Tensor:
        operands = self._after.parameters.collect(self.module, {"x": x, "mixed": mixed})
        block = AfterAttention(self._rest.projection, self._rest.mlp, dropout)
        return self._after.runner(block, operands, drops=dropout > 0)[0]


class _LlamaForward(_DecoderForward):
    _PROJECTIONS = ("q_proj", "k_proj", "v_proj")

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        attention = module.self_attn
        if not _get_transformers_class(attention):
            raise _Unsupported(f"self_attn is a {type(attention).__name__}")
        norm = _describe_norm(module, "input_layernorm")
        prefixes = (f"self_attn.{name}." for name in self._PROJECTIONS)
        qkv = _describe_projection(module, "qkv", *prefixes)
        head_norms = [
            _describe_norm(module, f"self_attn.{name}")
            for name in ("q_norm", "k_norm")
            if hasattr(attention, name)
        ]
        size = attention.head_dim
        counts = attention.q_proj.out_features // size, attention.k_proj.out_features // size
        heads = Heads(norm, qkv, *counts, size, False, *head_norms)
        self._before = _Stage(heads, norm, qkv, *head_norms)
        self._describe_rest("self_attn.o_proj.", "post_attention_layernorm")

    def run(self, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Tensor:
        attention = self.module.self_attn
        heads = dict(zip(self._PROJECTIONS, self._before(self.module, hidden_states), strict=True))
        mixed, _ = type(attention).forward(
            _Attending(attention, heads), hidden_states, attention_mask=attention_mask, **kwargs
        )
        return self._finish(hidden_states, mixed, 0.0)


class _Gpt2Forward(_DecoderForward):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        if hasattr(module, "crossattention") or not _get_transformers_class(module.attn):
            raise _Unsupported("it has cross-attention, or attention of another class")
        if module.attn.resid_dropout.p != module.mlp.dropout.p:
            raise _Unsupported("its two residual branches have different dropout rates")
        norm = _describe_norm(module, "ln_1")
        qkv = _describe_projection(module, "qkv", "attn.c_attn.")
        self._before = _Stage(Dense(qkv, norm), norm, qkv)
        self._describe_rest("attn.c_proj.", "ln_2")

    def run(
        self,
        hidden_states: Tensor,
        past_key_values: Any = None,
        attention_mask: Any = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if encoder_hidden_states is not None:
            raise ValueError("encoder_hidden_states needs a model with cross-attention")
        attention, dropout = self.module.attn, self.module.mlp.dropout
        mixed, _ = type(attention).forward(
            _Attending(attention, {"c_attn": self._before(self.module, hidden_states)[0]}),
            hidden_states,
            past_key_values=past_key_values,
            attention_mask=attention_mask,
            **kwargs,
        )
        return self._finish(hidden_states, mixed, float(dropout.p) if dropout.training else 0.0)


_FORWARDS: dict[str, type[_Forward]] = {
    **{f"{family}DecoderLayer": _LlamaForward for family in _LLAMA_FAMILIES},
    **{f"{family}MLP": _MlpForward for family in (*_LLAMA_FAMILIES, "GPT2")},
    "GPT2Block": _Gpt2Forward,
}


def convert(
    model: _Model, filter: Callable[[str, nn.Module], bool] | None = None, *, verbose: bool = False
) -> _Model:
    """Makes `model`'s linear layers, and the MLPs and decoder layers that it knows, run on plans.

    The model is changed in place, and keeps its classes, parameters and `state_dict`. A module for
    which `filter(name, module)` is false is left, and so is not fused with its neighbours.
    `verbose` prints what was converted and what was left.
    """
    forwards: dict[str, _Forward] = {}
    notes: dict[str, str] = {}
    left: set[str] = set()
    modules = dict(model.named_modules())
    # Children first: a module is fused only if all its parts are converted too.
    for name, module in reversed(modules.items()):
        kind = _LinearForward if _is_linear(module) else None
        kind = kind or _FORWARDS.get(_get_transformers_class(module))  # type: ignore[assignment]
        try:
            if kind is None:
                if isinstance(module, nn.Linear):
                    raise _Unsupported(f"it is a {type(module).__name__}")
                continue
            if filter and not filter(name, module):
                raise _Unsupported("the filter refused it")
            if any("forward" in vars(each) for each in module.modules()):
                raise _Unsupported("a forward of its own has been replaced already")
            if part := next(
                (at for at, _ in module.named_modules(prefix=name) if at in left), None
            ):
                raise _Unsupported(f"{part} is left")
            forwards[name] = kind(module)
            notes[name] = f"converted: {kind.description}"
        except _Unsupported as reason:
            notes[name] = f"left: {reason}"
            left.add(name)
    for name, forward in forwards.items():
        modules[name].forward = forward
    if verbose:
        _print_notes(dict(reversed(notes.items())), left)
    return model


def _print_notes(notes: dict[str, str], left: set[str]) -> None:
    """The parts of a fused module go without saying."""
    fused = None
    for name, note in notes.items():
        if fused is None or not name.startswith(fused):
            print(f"{name or 'the model'}: {note}")
            fused = None if name in left else name and f"{name}."
