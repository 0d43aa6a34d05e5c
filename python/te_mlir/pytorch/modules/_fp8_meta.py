"""What libraries read of the scaling of a module with GEMMs."""

import types
from typing import Any

from te_mlir.common.recipe import DelayedScaling
from te_mlir.pytorch._context import find_recipe, has_recipe
from te_mlir.pytorch.modules._base import GemmModule
from te_mlir.pytorch.quantization._scaling import SLOTS_PER_GEMM
from te_mlir.pytorch.quantization._stored_weights import Experts


class TransformerEngineBaseModule(GemmModule):
    """The base of Linear, LayerNormLinear, LayerNormMLP and GroupedLinear."""

    @property
    def fp8(self) -> bool:
        """Whether its last call was quantized."""
        setting = self._runner._last_setting
        return setting is not None and not setting.calibrating

    @property
    def fp8_calibration(self) -> bool:
        setting = self._runner._last_setting
        return setting is not None and setting.calibrating

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """Its scaling state, the recipe that describes that, and whether there is any to save."""
        state, tracker = self._scaling, self._runner.weight_tracker
        setting = self._runner._last_setting or (tracker.setting if tracker else None)
        recipe = find_recipe(setting) if setting and has_recipe(setting) else None
        if state.length and getattr(recipe, "amax_history_len", 0) != state.length:
            recipe = DelayedScaling(amax_history_len=state.length)
        return {
            "recipe": recipe,
            "fp8_checkpoint": state.length > 0,
            "num_gemms": len(state.scale) // SLOTS_PER_GEMM,
            "state": state,
        }

    @property
    def primary_weights_in_fp8(self) -> bool:
        """Whether it was built under `quantized_model_init`."""
        return self._runner.weight_tracker is not None

    @property
    def param_init_meta(self) -> dict[str, Any]:
        """Each parameter's `fp8_meta_index` is its row of `fp8_scale`, or None if it has none."""
        rows = {
            path: SLOTS_PER_GEMM * index + 1
            for index, gemm in enumerate(self._gemms)
            for path in gemm.weights
        }
        if isinstance(experts := next(iter(self._gemms), None), Experts):
            rows = {path: experts.groups + at for at, path in enumerate(experts.weights)}
        return {at: types.SimpleNamespace(fp8_meta_index=rows.get(at)) for at in self._parameters}
