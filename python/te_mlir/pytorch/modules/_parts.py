"""The submodules of a TransformerLayer that have parameters.

Each is an ordinary module that holds and initializes its parameters. The scaling state and the
quantized weights belong to the layer, which saves them, and a part runs on the layer's runner. So
it makes no difference to them whether the layer runs as one plan or calls its parts.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from te_mlir.common._layer_specs import Norm, Projection, Sublayer
from te_mlir.pytorch._options import Initializer, refuse
from te_mlir.pytorch.execution._runner import Runner
from te_mlir.pytorch.modules._base import GemmModule, PlanModule
from te_mlir.pytorch.modules._layers import (
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    RMSNorm,
    _FeedForward,
)
from te_mlir.pytorch.modules._multihead import MultiheadAttention
from te_mlir.pytorch.quantization._scaling import SLOTS_PER_GEMM
from te_mlir.pytorch.quantization._weight_matrix import WeightMatrix

# The name of each linear part's GEMM, by its path. The keys of saved codes have these names.
_GEMM_NAMES = {
    "self_attention.layernorm_qkv.": "qkv",
    "self_attention.qkv.": "qkv",
    "self_attention.proj.": "proj",
    "inter_attention.layernorm_query.": "inter_query",
    "inter_attention.key_value.": "inter_key_value",
    "inter_attention.proj.": "inter_proj",
}


class Part(PlanModule):
    """Its spec names each parameter by its path in the layer, as the layer's own spec does."""

    _spec: Any

    def __init__(self, path: str, /, *args: Any, **options: Any) -> None:
        self._prefix = f"{path}."
        super().__init__(*args, **options)

    def _get_name(self) -> str:
        return type(self).__bases__[-1].__name__

    def _add_norm(
        self, prefix: str, kind: str, shape: Sequence[int], eps: float, zero_centered: bool
    ) -> Norm:
        return super()._add_norm(self._prefix + prefix, kind, shape, eps, zero_centered)

    def _locate(self, path: str) -> tuple[nn.Module, str]:
        return super()._locate(path.removeprefix(self._prefix))

    def _mark(self, path: str, **marks: object) -> None:
        super()._mark(path.removeprefix(self._prefix), **marks)

    def _get_operands(self, x: Tensor) -> dict[str, Tensor]:
        operands = {"x": x}
        for path in self._paths:
            operands[path] = getattr(self, path.removeprefix(self._prefix))
        return operands


def _no_layer() -> None:
    return None


class GemmPart(Part, _FeedForward):
    # The layer's. Its own `_runner` has no state, and so the part saves nothing but parameters.
    _shared: Runner
    # A part must not keep its layer alive, nor take it along when it is copied.
    _get_layer: Any = staticmethod(_no_layer)
    _is_drawn = False

    def _add_projection(
        self,
        layer: str,
        inputs: int,
        parts: Mapping[str, int],
        init: Initializer | None = None,
        mode: str | None = None,
    ) -> Projection:
        layer = _GEMM_NAMES.get(self._prefix, layer)
        parts = {self._prefix + at: size for at, size in parts.items()}
        return super()._add_projection(layer, inputs, parts, init, mode)

    def _finish(self, save_minimal: bool = False, fp8_results: bool = False) -> None:
        del self._first_group
        self._lent, self._gemms = self._gemms, []
        self._shared = Runner(gemms=0)
        self._start(self._shared)

    def _join(self, layer: GemmModule) -> None:
        """Once the layer has been built, and whenever it has been copied."""
        self._get_layer = weakref.ref(layer)
        self._shared, self._scaling = layer._runner, layer._scaling
        self._keeps_initial = layer._keeps_initial
        self._layers = tuple(gemm.layer for gemm in layer._gemms)
        first = self._layers.index(self._lent[0].layer) * SLOTS_PER_GEMM
        self._slots = slice(first, first + len(self._lent) * SLOTS_PER_GEMM)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: each for name, each in state.items() if name != "_get_layer"}

    def _get_matrices(self) -> list[WeightMatrix]:
        matrices = layer._get_matrices() if (layer := self._get_layer()) else []
        return [each for each in matrices if each.gemm in self._lent]

    def _restore_marks(self) -> None:
        super()._restore_marks()
        self._shared.expire_weights()
        for path, parameter in self.named_parameters():
            if type(parameter) is not nn.Parameter:
                self._note_parameter(path, parameter)

    def _note_parameter(self, path: str, parameter: Tensor) -> None:
        if layer := self._get_layer():
            layer._note_parameter(self._prefix + path, parameter)

    def _reset_scales(self) -> None:
        self._scaling.reset(self._slots)

    def _has_loaded_codes(self, prefix: str) -> bool:
        """The layer has, if the keys are a whole layer's, whatever wrappers have added to them."""
        return self._prefix.partition(".")[0] in prefix.split(".")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        weights = (at.removeprefix(self._prefix) for gemm in self._lent for at in gemm.weights)
        if not self._has_loaded_codes(prefix) and any(prefix + at in state_dict for at in weights):
            self._reset_scales()
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._is_drawn = True
        if layer := self._get_layer():
            parts = (each for each in layer.modules() if isinstance(each, GemmPart))
            if all(part._is_drawn for part in parts):
                layer._quantize_deferred()

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        if layer := self._get_layer():
            layer.set_tensor_parallel_group(tp_group)

    @property
    def fp8_scale(self) -> Tensor:
        return super().fp8_scale[self._slots]

    @property
    def fp8_amax_history(self) -> Tensor:
        return super().fp8_amax_history[self._slots]

    def _get_operands(self, x: Tensor) -> dict[str, Tensor]:
        """A frozen quantized weight is no attribute."""
        found = {at: getattr(self, at.removeprefix(self._prefix), None) for at in self._paths}
        return {"x": x} | {path: each for path, each in found.items() if each is not None}

    def _run(self, spec: Any, inp: Tensor, is_first_microbatch: bool | None) -> Any:
        # The layer's state has no slots for them.
        if getattr(spec, "fp8_results", ()):
            refuse(**{"fp8_output or fp8_grad, in a part of a TransformerLayer,": True})
        sublayer = Sublayer(spec, self._layers)
        outputs = self._shared(sublayer, self._get_operands(inp), is_first_microbatch)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


# transformers takes any class with LayerNorm or RMSNorm in its name for a norm, and fills its
# `weight` with ones.
class NormPart(Part, LayerNorm):
    pass


class RmsPart(Part, RMSNorm):
    pass


class LinearPart(GemmPart, Linear):
    pass


class NormLinearPart(GemmPart, LayerNormLinear):
    pass


class MlpPart(GemmPart, LayerNormMLP):
    pass


PARTS: dict[type[PlanModule], type[Part]] = {
    LayerNorm: NormPart,
    RMSNorm: RmsPart,
    Linear: LinearPart,
    LayerNormLinear: NormLinearPart,
}


class AttentionPart(MultiheadAttention):
    """Its submodules are parts. The layer clears the padding of the hidden states."""

    _clears_padding = False

    def __init__(self, path: str, /, *args: Any, **options: Any) -> None:
        self._prefix = f"{path}."
        super().__init__(*args, **options)

    def _get_name(self) -> str:
        return "MultiheadAttention"

    def _add(self, name: str, kind: type[PlanModule], /, *args: Any, **options: Any) -> None:
        self.add_module(name, PARTS[kind](self._prefix + name, *args, **options))
