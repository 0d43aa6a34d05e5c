"""What happens to a module's parameters and state: initializing, moving, saving and loading."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from te_mlir.pytorch import _state_dict
from te_mlir.pytorch._context import ambient
from te_mlir.pytorch._custody import Custody
from te_mlir.pytorch._options import Initializer, fork_random_state
from te_mlir.pytorch._quantized import QuantizedWeight, create_parameters, move_parameters
from te_mlir.pytorch._runner import Runner
from te_mlir.pytorch._stored import Gemm, StoredWeights
from te_mlir.pytorch._tensors import Paths


def get_default_device() -> torch.device:
    device = torch.get_default_device()
    return torch.device("cuda") if device.type == "cpu" and torch.cuda.is_available() else device


def _note_new_parameters(module: "StatefulModule", incompatible_keys: object = None) -> None:
    """Copying, moving and loading can replace a parameter, and then drop its attributes."""
    module._runner.expire_weights()
    for path, parameter in module.named_parameters():
        for name, value in module._marks.get(path, {}).items():
            vars(parameter).setdefault(name, value)


def _drop_quantized_parameters(
    module: "StatefulModule", state_dict: dict[str, Any], prefix: str, metadata: object
) -> None:
    """Their codes have been saved instead."""
    for path in module._get_quantized_parameters():
        del state_dict[prefix + path]


class StatefulModule(nn.Module):
    """It names each parameter by its path. A constructor lists them, and ends with `_start`."""

    _runner: Runner

    def __init__(self, tracker: tuple[Callable[[], Any] | None, str | None]) -> None:
        super().__init__()
        self._tracker = tracker
        self._initializers: dict[str, Initializer] = {}
        self._marks: dict[str, dict[str, object]] = {}
        self._gemms: list[Gemm] = []
        # Of the parameters that the block reads.
        self._paths: list[str] = []
        # Whether weights that are yet to be quantized are frozen, and keep their first values.
        self._deferred: tuple[bool, bool] | None = None

    def _start(self, runner: Runner) -> None:
        self._runner = runner
        self.register_load_state_dict_post_hook(_note_new_parameters)  # type: ignore[no-untyped-call]
        self._operands = Paths(self._paths)
        if self._gemms and ambient.storage:
            is_frozen, keeps_initial = not torch.is_grad_enabled(), ambient.keeps_initial_values
            if is_frozen and (runner.fused or keeps_initial):
                raise ValueError(
                    "quantized weights that are built under no_grad are frozen, and have no use "
                    "for fuse_wgrad_accumulation or preserve_high_precision_init_val"
                )
            runner.custody, self._deferred = Custody(ambient.storage), (is_frozen, keeps_initial)
            self.register_state_dict_post_hook(_drop_quantized_parameters)  # type: ignore[no-untyped-call]
        self._initialize()

    def _locate(self, path: str) -> tuple[nn.Module, str]:
        """The module that holds a parameter, made if need be, and its name there."""
        *parents, name = path.split(".")
        holder: nn.Module = self
        for parent in parents:
            if not hasattr(holder, parent):
                holder.add_module(parent, nn.Module())
            holder = getattr(holder, parent)
        return holder, name

    def _get_operands(self, x: Tensor) -> dict[str, Tensor]:
        return self._operands.collect(self, {"x": x})

    def reset_parameters(self) -> None:
        """Parameters on the meta device move to the default one."""
        if any(parameter.is_meta for parameter in self.parameters()):
            self.to_empty(device=get_default_device())
        self._initialize()

    def _initialize(self) -> None:
        _note_new_parameters(self)
        with torch.no_grad(), fork_random_state(*self._tracker):
            for path, initialize in self._initializers.items():
                initialize(getattr(*self._locate(path)))
        if self._runner.custody and self._deferred:
            weights = map(self.get_parameter, self._list_weights())
            if all(type(each) is nn.Parameter and not each.is_meta for each in weights):
                self._quantize_weights(self._runner.custody, *self._deferred)

    def _list_weights(self) -> list[str]:
        return [path for gemm in self._gemms for path in gemm.weights]

    def _quantize_weights(self, custody: Custody, is_frozen: bool, keeps_initial: bool) -> None:
        storage, self._deferred = StoredWeights(custody.setting), None
        for gemm in self._gemms:
            values = {path: self.get_parameter(path).detach() for path in gemm.weights}
            storage.encode(gemm, values)
            dtype = values[gemm.weights[0]].dtype
            for path, parameter in create_parameters(storage, gemm, dtype).items():
                if is_frozen:
                    delattr(*self._locate(path))
                    del self._initializers[path]
                    self._paths.remove(path)
                else:
                    former = self.get_parameter(path)
                    vars(parameter).update(vars(former))
                    parameter.requires_grad_(former.requires_grad)
                    parameter._initial = values[path].cpu() if keeps_initial else None
                    setattr(*self._locate(path), parameter)
        custody.take(storage, [] if is_frozen else [*map(self._locate, self._list_weights())])
        self._operands = Paths(self._paths)

    def _get_storage(self) -> StoredWeights | None:
        if self._runner.custody:
            self._runner.custody.follow()
        return self._runner.storage

    def _get_quantized_parameters(self) -> dict[str, QuantizedWeight]:
        parameters = self.named_parameters() if self._get_storage() else ()
        return {path: each for path, each in parameters if isinstance(each, QuantizedWeight)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        storage, parameters = self._get_storage(), self._get_quantized_parameters()
        for path in parameters:
            setattr(*self._locate(path), None)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        _note_new_parameters(self)
        if storage and self._runner.custody:
            for path, moved in move_parameters(storage, self._gemms, parameters, fn).items():
                setattr(*self._locate(path), moved)
                self._runner.custody.note_move(parameters[path], moved)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _note_new_parameters(self)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        state, storage = self._runner.state, self._get_storage()
        entries: dict[str, Tensor] = {}
        if state:
            # The state moves only when it is used, and loaders want all tensors on one device.
            device = (storage or next(self.parameters())).device
            entries |= _state_dict.save_scaling(state, device)
        if storage:
            entries |= _state_dict.save_codes(storage)
        destination.update({prefix + key: tensor for key, tensor in entries.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        _state_dict.drop_extra_state(state_dict, prefix)
        state = self._runner.state
        try:
            # Scales that were learnt for other weights are of no use to these.
            has_weights = any(prefix + path in state_dict for path in self._list_weights())
            if state and not _state_dict.load_scaling(state, state_dict, prefix) and has_weights:
                state.scale.fill_(1)
                state.storage.zero_()
            if storage := self._get_storage():
                missing_keys += _state_dict.load_codes(storage, self._gemms, state_dict, prefix)
        except ValueError as error:
            error_msgs.append(str(error))
        # Module's own loading wants an entry for each parameter.
        for path, parameter in self._get_quantized_parameters().items():
            state_dict.setdefault(prefix + path, parameter)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
