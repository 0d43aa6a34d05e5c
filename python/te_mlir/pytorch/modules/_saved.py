"""How a module saves and loads its scaling state and its quantized weights."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from te_mlir.pytorch._options import fork_random_state
from te_mlir.pytorch.execution._runner import Runner
from te_mlir.pytorch.execution._tensors import is_dense
from te_mlir.pytorch.modules import _state_dict
from te_mlir.pytorch.modules._entries import Buffers, attach_masters
from te_mlir.pytorch.modules._state_dict import LENGTH, SCALE, SCALING_KEYS, ScalingLoader
from te_mlir.pytorch.modules._stateful import StatefulModule
from te_mlir.pytorch.quantization._quantized_weight import (
    QuantizedWeight,
    convert,
    follow_codes,
    move_weights,
)
from te_mlir.pytorch.quantization._scaling import ScalingState
from te_mlir.pytorch.quantization._stored_weights import StoredWeights

# transformers sets it on each tensor that it has read, and at last on each module.
_IS_READ = "_is_hf_initialized"
# On what `named_buffers` gives, the id of the module.
_LISTED_BY = "_te_listed_by"


def _replace_quantized_parameters(
    module: "SavedModule", state_dict: dict[str, Any], prefix: str, metadata: object
) -> None:
    """A module saves its own as codes, and any other as an ordinary tensor."""
    own = module._get_matrices() if module._saves_codes() else []
    # A part's codes are saved by its layer, unless the part is saved without that layer.
    codes = next(iter(own[0].storage.tensors.values())) if own else None
    if own and not any(each is codes for each in reversed(state_dict.values())):
        own = []
    for path, parameter in module._get_quantized_parameters().items():
        if parameter._matrix in own:
            state_dict.pop(prefix + path, None)
            continue
        weight = state_dict.get(prefix + path)
        # Megatron asks for the parameter itself, and finds its optimizer's state by it.
        stays = weight is parameter and not module._saves_codes()
        if isinstance(weight, QuantizedWeight) and not stays:
            state_dict[prefix + path] = weight.detach().clone()


class SavedModule(StatefulModule):
    """Its entries are the tensors of its state_dict that are not parameters."""

    # The codes of deferred weights, until all of them have been loaded.
    _incoming: StoredWeights | None = None
    # The weights that did not come with the last loaded scales, and a copy of those.
    _awaited: tuple[frozenset[str], Tensor] | None = None
    # It was built for from_pretrained, or on the meta device, and has not been filled yet.
    _is_blank = False

    def _start(self, runner: Runner) -> None:
        super()._start(runner)
        if runner.state:
            self._buffers = Buffers(self)
            self._is_blank = torch.get_default_device().type == "meta"
        self.register_state_dict_post_hook(_replace_quantized_parameters)  # type: ignore[no-untyped-call]

    @functools.cached_property
    def _scaling_loader(self) -> ScalingLoader:
        assert self._runner.state
        return ScalingLoader(self._runner.state)

    def _reset_scales(self) -> None:
        super()._reset_scales()
        self._is_blank = False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._is_blank = False
        return super()._apply(fn, recurse)

    def _get_incoming(self) -> StoredWeights | None:
        if not (weights := self._get_deferred()):
            return None
        if self._incoming is None:
            outlines = {at: torch.empty_like(each, device="meta") for at, each in weights.items()}
            self._incoming = self._make_storage(outlines)
        return self._incoming

    def _install(self, storage: StoredWeights) -> None:
        super()._install(storage)
        self._incoming = None

    def _install_incoming(self) -> None:
        if (storage := self._incoming) and not any(x.is_meta for x in storage.tensors.values()):
            self._install(storage)

    def _is_empty(self) -> bool:
        is_meta = self._get_device().type == "meta"
        return is_meta or self._is_blank or any(x.is_meta for x in self._get_deferred().values())

    def _get_entries(self) -> dict[str, Tensor]:
        """All that it can load. They keep their values when an entry is assigned."""
        if (state := self._runner.state) is None:
            return {}
        device = self._get_device()
        entries = _state_dict.save_scaling(state, device)
        entries[SCALE] = entries[SCALE].clone()
        storage = self._get_storage() or (self._get_incoming() if self._is_empty() else None)
        if storage is None:
            return entries
        # NaN stands for a master that has not been made.
        absent = torch.full((), torch.nan, dtype=torch.float32, device=device)
        quantized = _state_dict.save_codes(storage) | {
            _state_dict.name_master(gemm.layer): absent.expand(storage.count_elements(gemm))
            for gemm in self._gemms
        }
        for each in quantized.values() if storage is self._incoming else ():
            # A checkpoint has either these or the weights, and the weights are reported as missing.
            setattr(each, _IS_READ, True)
        masters = {_state_dict.name_master(at): each.values for at, each in storage.masters.items()}
        return entries | quantized | masters

    def _set_entry(self, key: str, value: Tensor) -> None:
        """As for a buffer, the tensors of codes and masters are taken and not copied."""
        if key in SCALING_KEYS:
            if not value.is_meta:
                self._scaling_loader.load({key: value})
            return
        storage = self._get_storage() or self._get_incoming()
        assert storage
        if name := _state_dict.name_codes(storage).get(key):
            _state_dict.check_codes(key, value, storage.tensors[name])
            storage.tensors[name] = value if is_dense(value) else value.clone()
            storage.drafts.clear()
        else:
            (gemm,) = (each for each in self._gemms if _state_dict.name_master(each.layer) == key)
            _state_dict.check_shape(key, value, (storage.count_elements(gemm),))
            if value.is_meta or value[0].isnan():
                storage.set_master(gemm.layer, None)
            elif value is not self._get_entries()[key]:
                master = value.detach().float().contiguous()
                master = master.clone() if master.storage_offset() else master
                storage.set_master(gemm.layer, master, awaits_codes=True)
        if storage is not self._incoming:
            if len({each.device for each in storage.tensors.values()}) == 1:
                for weight in self._get_quantized_parameters().values():
                    follow_codes(weight, weight.dtype)
        elif getattr(value, _IS_READ, False) and not value.is_meta:
            # transformers wants the ordinary weights until it has finished.
            for ordinary in self._get_deferred().values():
                setattr(ordinary, _IS_READ, True)
        else:
            self._install_incoming()

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        # from_pretrained assigns uninitialized memory for each key that its checkpoint lacks.
        is_filler = self._is_blank and not getattr(tensor, _IS_READ, False)
        if not (is_filler and name in self._get_entries()):
            super().register_buffer(name, tensor, persistent)

    @property
    def _is_hf_initialized(self) -> bool:
        return bool(vars(self).get(_IS_READ))

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        """from_pretrained does not call load_state_dict, so this is how it is known to be over."""
        vars(self)[_IS_READ] = value
        if "Norm" in type(self).__name__:
            self._undo_norm_initialization()
        self._install_incoming()
        self._note_loaded()

    @torch.no_grad()
    def _undo_norm_initialization(self) -> None:
        """transformers takes the `weight` of a class with such a name for a plain norm's gamma."""
        weight, initialize = self._parameters.get("weight"), self._initializers.get("weight")
        if weight is None or not initialize or weight.is_meta or getattr(weight, _IS_READ, False):
            return
        # Codes stand for one only roughly.
        if (weight - 1).abs().max() < 0.01:
            with fork_random_state(*self._tracker):
                initialize(weight)

    def _note_loaded(self) -> None:
        super()._note_loaded()
        self._is_blank = False

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Without `recurse`, the entries too. That is how set_model_state_dict looks for keys."""
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        for key, entry in () if recurse else self._get_entries().items():
            listed = entry.detach()
            setattr(listed, _LISTED_BY, id(self))
            yield f"{prefix}.{key}" if prefix else key, listed

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._save_entries(destination, prefix)

    def _saves_codes(self) -> bool:
        return True

    def _save_entries(self, destination: Any, prefix: str) -> None:
        if (state := self._runner.state) is None:
            return
        if self._is_empty():
            # Loaders ask such a module which keys it takes.
            entries = self._get_entries()
        else:
            entries = _state_dict.save_scaling(state, self._get_device())
            if storage := self._get_storage():
                masters = _state_dict.save_masters(storage)
                entries |= _state_dict.save_codes(storage) | masters
                if masters:
                    entries[LENGTH] = attach_masters(entries[LENGTH], masters)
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
        if state := self._runner.state:
            if isinstance(attached := state_dict.get(prefix + LENGTH), Mapping):
                state_dict.update({prefix + key: each for key, each in attached.items()})
            assigns = local_metadata.get("assign_to_params_buffers", False)
            try:
                missing = self._load_scales(state, state_dict, prefix)
                missing += self._load_quantized(state_dict, prefix, assigns)
                missing_keys += [prefix + key for key in missing]
            except ValueError as error:
                error_msgs.append(str(error))
        self._stand_in_for_codes(state_dict, prefix)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _has_loaded_codes(self, prefix: str) -> bool:
        return True

    def _stand_in_for_codes(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Module wants an entry for each parameter. A tied one must not be rounded again."""
        own = self._get_matrices() if self._has_loaded_codes(prefix) else []
        for path, parameter in self._get_quantized_parameters().items():
            holder, given = self._locate(path)[0], state_dict.get(prefix + path)
            # A part does this itself, since a wrapper around it may change its keys.
            if holder is not self and isinstance(holder, SavedModule):
                continue
            if (given is None and parameter._matrix in own) or _are_equal(given, parameter):
                state_dict[prefix + path] = parameter

    def _find(
        self, state_dict: dict[str, Any], prefix: str, keys: Iterable[str]
    ) -> dict[str, Tensor]:
        """Those that hold values. set_model_state_dict fills gaps with the module's own tensors."""
        parameters, found = dict(self.named_parameters(remove_duplicate=False)), {}
        for key in keys:
            if (value := state_dict.get(prefix + key)) is None:
                continue
            if not isinstance(value, Tensor):
                raise ValueError(f"{prefix}{key} is a {type(value).__name__}, and not a tensor")
            is_own = value is parameters.get(key) or getattr(value, _LISTED_BY, 0) == id(self)
            if not (is_own or value.is_meta):
                found[key] = value
        return found

    def _load_scales(
        self, state: ScalingState, state_dict: dict[str, Any], prefix: str
    ) -> list[str]:
        entries = self._find(state_dict, prefix, SCALING_KEYS)
        missing = [key for key in SCALING_KEYS if state_dict.pop(prefix + key, None) is None]
        weights = frozenset(self._find(state_dict, prefix, self._list_weights()))
        if entries:
            self._scaling_loader.load(entries, prefix)
            others = frozenset(() if self._get_storage() else self._list_weights()) - weights
            self._awaited = (others, state.scale.to("cpu", copy=True)) if others else None
        elif weights:
            # Scales that were learnt for other weights are of no use to these. But a checkpoint's
            # weights can follow its scales, from another file.
            paths, scale = self._awaited or (frozenset(), state.scale)
            if weights <= paths and torch.equal(scale, state.scale.cpu()):
                self._awaited = paths - weights, scale
            else:
                self._reset_scales()
        return missing if entries else []

    def _load_quantized(self, state_dict: dict[str, Any], prefix: str, assigns: bool) -> list[str]:
        if (storage := self._get_storage() or self._get_incoming()) is None:
            return []
        masters = [_state_dict.name_master(gemm.layer) for gemm in self._gemms]
        keys = [*_state_dict.name_codes(storage), *masters]
        entries = self._find(state_dict, prefix, keys)
        weights = self._find(state_dict, prefix, self._list_weights())
        for key in keys:
            state_dict.pop(prefix + key, None)
        if storage is self._incoming:
            if not entries:
                # They are loaded as ordinary weights, and then quantized in place.
                state_dict.update({prefix + path: each.detach() for path, each in weights.items()})
                return []
            if (device := self._get_device()).type != "meta":
                storage.move(lambda each: convert(each, device))
            self._install(storage)
        # A part that was taken from another layer loads its own.
        own, parameters = self._get_matrices(), self._get_quantized_parameters()
        for path in self._list_weights():
            if path not in parameters or parameters[path]._matrix in own:
                state_dict.pop(prefix + path, None)
        if (given := weights or entries) and (assigns or storage.device.type == "meta"):
            self._place_like(next(iter(given.values())), has_type=assigns and bool(weights))
        return [
            key
            for x in self._get_matrices()
            for key in _state_dict.load_matrix(x, entries | weights, prefix)
        ]

    def _place_like(self, given: Tensor, has_type: bool) -> None:
        """Quantized parameters stay the same objects, even under `assign`."""
        dtype = given.dtype if has_type else None
        weights = [*self._get_quantized_parameters().values()]
        move_weights(weights, lambda each: convert(each, given.device, dtype), self._get_storage())


def _are_equal(given: object, weight: Tensor) -> bool:
    if not isinstance(given, Tensor) or given.is_meta or weight.is_meta:
        return False
    return given.dtype == weight.dtype and torch.equal(given.to(weight.device), weight)
