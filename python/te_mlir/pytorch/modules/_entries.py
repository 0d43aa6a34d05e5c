"""Shows a module's saved state to the loaders that look for it in unusual places."""

import functools
import traceback
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from te_mlir.pytorch.modules._state_dict import LENGTH

if TYPE_CHECKING:
    from te_mlir.pytorch.modules._saved import SavedModule


class Buffers(dict[str, Tensor | None]):
    """A module's `_buffers`, in which its saved state can be found by name, but is not listed.

    transformers, Accelerate and functional_call assign parameters and buffers by name. Whatever
    lists buffers must not find the state: `half` would round it, and DDP would broadcast it.
    """

    def __init__(self, module: "SavedModule") -> None:
        self._get_module: Any = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, (self._get_module(),), None, None, iter(self.items())

    def _is_entry(self, name: Any) -> bool:
        return name.startswith(("fp8_", "quantized_")) and name in self._get_module()._get_entries()

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._is_entry(name)

    def __missing__(self, name: str) -> Any:
        return self._get_module()._get_entries()[name]

    def __setitem__(self, name: str, value: Tensor | None) -> None:
        if not self._is_entry(name):
            super().__setitem__(name, value)
        elif value is None:
            raise TypeError(f"{name} must be a tensor")
        else:
            self._get_module()._set_entry(name, value)


def attach_masters(length: Tensor, masters: Mapping[str, Tensor]) -> Tensor:
    """Makes torch.distributed.checkpoint save the masters with that entry, as one object.

    It loads only the keys that the receiving model has, and a new model has no masters. But it
    gives back an object in the place of a tensor. To other savers this is an ordinary tensor.
    """
    carrier = length.detach()
    vars(carrier).update(
        __create_write_items__=_write_as_object,
        __get_tensor_shard__=functools.partial(_get_contents, length, masters),
        __getstate__=dict,
    )
    return carrier


def _write_as_object(key: str, carrier: Tensor) -> list[Any]:
    # It is slow to import, and has been by now.
    from torch.distributed.checkpoint.metadata import MetadataIndex
    from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

    return [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO)]


def _get_contents(length: Tensor, masters: Mapping[str, Tensor], index: Any) -> object:
    if index.offset is not None:
        return length
    # That writer would put the object before the file's header, and not notice.
    formats = (
        frame.f_locals.get("serialization_format") for frame, _ in traceback.walk_stack(None)
    )
    if any(getattr(each, "name", "") == "SAFETENSORS" for each in formats):
        raise NotImplementedError(
            "HuggingFaceStorageWriter cannot save the masters of quantized weights; "
            "use the default writer, save_pretrained or safetensors"
        )
    return {LENGTH: length} | {key: master.cpu() for key, master in masters.items()}
