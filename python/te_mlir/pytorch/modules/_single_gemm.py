"""What Megatron needs of the modules with one GEMM, which it subclasses."""

from typing import Any

from te_mlir.pytorch.modules._extra_state import EXTRA_STATE, read_extra_state, write_extra_state
from te_mlir.pytorch.modules._fp8_meta import TransformerEngineBaseModule


class SingleGemmModule(TransformerEngineBaseModule):
    """A subclass with Megatron's `sharded_state_dict` has the keys of Transformer Engine's modules.

    Megatron saves no other keys of experts, and knows how to shard no others.
    """

    num_gemms = 1

    @property
    def save_original_input(self) -> bool:
        return self._runner.save_minimal

    @save_original_input.setter
    def save_original_input(self, value: bool) -> None:
        self._runner.save_minimal = bool(value)
        self._runner.forget_call()

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """While it loads, Megatron writes the checkpoint's recipe here and reads it back."""
        return vars(self).get("_meta") or super().fp8_meta

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Megatron calls it before it loads. Until the load ends, `fp8_meta` keeps its recipe."""
        if num_gemms != self.num_gemms:
            raise ValueError(f"the module has {self.num_gemms} GEMMs, and not {num_gemms}")
        vars(self)["_meta"] = self.fp8_meta

    def _is_in_megatron(self) -> bool:
        return hasattr(type(self), "sharded_state_dict")

    def _save_entries(self, destination: Any, prefix: str) -> None:
        if self._is_in_megatron():
            destination[prefix + EXTRA_STATE] = write_extra_state(self._scaling, self.num_gemms)
        else:
            super()._save_entries(destination, prefix)

    def _saves_codes(self) -> bool:
        return not self._is_in_megatron()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if not self._is_in_megatron():
            super()._load_from_state_dict(state_dict, prefix, *rest)
            return
        # Module would run them last, but Megatron's join the experts' entries, which come first.
        hooks, self._load_state_dict_pre_hooks = self._load_state_dict_pre_hooks, {}
        try:
            for hook in hooks.values():
                hook(state_dict, prefix, *rest)
            saved, slots = state_dict.pop(prefix + EXTRA_STATE, None), len(self._scaling.scale)
            entries = read_extra_state(saved, slots, self.num_gemms)
            state_dict.update({prefix + key: each for key, each in entries.items()})
            super()._load_from_state_dict(state_dict, prefix, *rest)
        finally:
            self._load_state_dict_pre_hooks = hooks
            vars(self).pop("_meta", None)
