"""Whether a module of quantized_model_init still has the parameters that stand for its codes."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from te_mlir.pytorch._context import Setting
from te_mlir.pytorch._options import warn
from te_mlir.pytorch.quantization._stored_weights import StoredWeights


def _refer(target: object) -> Any:
    return type(None) if target is None else weakref.ref(target)


class QuantizedWeightTracker:
    """It refers weakly to the codes, which FSDP2 thus frees when it replaces the parameters."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        # None before the weights are quantized, and while they are replaced.
        self.storage: StoredWeights | None = None
        self.get_codes = _refer(None)
        self._parameter_slots: list[tuple[Mapping[str, Any], str]] = []
        self._tokens: list[object] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"get_codes": self.get_codes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.get_codes = _refer(state["get_codes"])

    def take(
        self, storage: StoredWeights, parameter_slots: Sequence[tuple[nn.Module, str]]
    ) -> None:
        """The slots hold the parameters that stand for those weights. Frozen weights have none."""
        slots: list[Any] = [(holder._parameters, name) for holder, name in parameter_slots]
        self.expect(storage, slots, [own[name]._token for own, name in slots])
        self.storage = storage

    def expect(
        self,
        storage: StoredWeights,
        slots: list[tuple[Mapping[str, Any], str]],
        tokens: list[object],
    ) -> None:
        """The module runs on those codes whenever the slots hold parameters with those tokens."""
        self.storage, self.get_codes = None, _refer(storage)
        self._parameter_slots, self._tokens = slots, tokens

    def follow(self) -> None:
        """Lets go of the codes while a parameter is replaced."""
        for (own, name), token in zip(self._parameter_slots, self._tokens, strict=True):
            if getattr(own.get(name), "_token", None) is not token:
                self.storage = None
                return
        if self.storage is None:
            self.storage = self.get_codes()
        if self.storage and self.storage.arrivals:
            self.storage.receive_arrivals()

    def check(self, setting: Setting) -> None:
        """Before a call."""
        # No option of delayed scaling has a bearing on how a weight is stored.
        are_delayed = setting.history_length and self.setting.history_length
        if setting.attribute != self.setting.attribute and not are_delayed:
            raise ValueError(
                f"the weights are stored for {self.setting.attribute}, "
                f"and cannot run under {setting.attribute}"
            )
        self.follow()
        if self.storage is None:
            warn(
                "a module of quantized_model_init has ordinary weights, and casts them at each "
                "call: they were replaced, or not made by reset_parameters, or FSDP2 could not "
                "gather them as codes"
            )
        elif not torch.compiler.is_compiling():
            self.storage.drafts.clear()
