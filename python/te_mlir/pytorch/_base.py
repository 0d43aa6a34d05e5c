"""What the modules share: their options, their parameters and their saved state."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

import torch
from torch import Tensor, nn

from te_mlir.common._blocks import Mlp, Norm, Projection, is_gated
from te_mlir.common._graph import Ranks
from te_mlir.pytorch._context import ambient
from te_mlir.pytorch._parallel import Parallelism, count_ranks, divide
from te_mlir.pytorch._quantized import QuantizedWeight, create_parameters
from te_mlir.pytorch._runner import Runner
from te_mlir.pytorch._scaling import ScalingState
from te_mlir.pytorch._stored import Experts, Gemm, StoredWeights
from te_mlir.pytorch._tensors import Paths

Initializer = Callable[[Tensor], object]

NORM_KINDS = {"LayerNorm": "layer", "RMSNorm": "rms"}
_ACTIVATIONS = (
    *("gelu", "geglu", "glu", "qgelu", "qgeglu", "relu", "reglu"),
    *("srelu", "sreglu", "silu", "swiglu", "clamped_swiglu"),
)
_CLAMP_DEFAULTS = {"limit": 7.0, "alpha": 1.702, "glu_linear_offset": 1.0}
_STATE_KEYS = ("fp8_scale", "fp8_amax_history", "fp8_history_length")
_STORED_PREFIX = "quantized_"


def refuse(**options: object) -> None:
    """Raises for the first of the options that is set."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} is not supported")


def require_one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}")


class Options(TypedDict, total=False):
    """The keyword options that the modules with GEMMs share."""

    bias: bool
    params_dtype: torch.dtype | None
    device: torch.device | str | None
    init_method: Initializer | None
    name: str | None
    get_rng_state_tracker: Callable[[], Any] | None
    rng_tracker_name: str | None
    tp_group: Any
    tp_size: int
    sequence_parallel: bool
    fuse_wgrad_accumulation: bool
    delay_wgrad_compute: bool
    symmetric_ar_type: str | None


def fork_random_state(
    get_tracker: Callable[[], Any] | None, name: str | None = None
) -> contextlib.AbstractContextManager[Any]:
    if get_tracker is None:
        return contextlib.nullcontext()
    return get_tracker().fork(*([name] if name else []))  # type: ignore[no-any-return]


def draw_weight(weight: Tensor) -> None:
    nn.init.normal_(weight, std=0.023)


def drop_extra_state(state_dict: dict[str, Any], prefix: str) -> None:
    foreign = [key for key in state_dict if key.startswith(prefix) and key.endswith("_extra_state")]
    for key in foreign:
        del state_dict[key]
    if foreign:
        warnings.warn(
            "Transformer Engine's _extra_state is not read; delayed scales start afresh",
            stacklevel=1,
        )


def _get_default_device() -> torch.device:
    device = torch.get_default_device()
    return torch.device("cuda") if device.type == "cpu" and torch.cuda.is_available() else device


def _note_new_parameters(module: "BlockModule", incompatible_keys: object = None) -> None:
    """Copying, moving and loading can replace a parameter, and then drop its attributes."""
    module._runner.expire_weights()
    for path, parameter in module.named_parameters():
        for name, value in module._marks.get(path, {}).items():
            vars(parameter).setdefault(name, value)


def _drop_quantized_parameters(
    module: "BlockModule", state_dict: dict[str, Any], prefix: str, metadata: object
) -> None:
    """Their codes have been saved instead."""
    for path in module._get_quantized_parameters():
        del state_dict[prefix + path]


class BlockModule(nn.Module):
    """A module that is one block. The block names each parameter by its path in the module."""

    _runner: Runner

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__()
        known = Options.__annotations__
        if unknown := [key for key in options if key not in known and not key.startswith("ub_")]:
            raise TypeError(f"{type(self).__name__} has no option '{unknown[0]}'")
        refuse(delay_wgrad_compute=options.get("delay_wgrad_compute"))
        self._read_parallelism(options)
        device = options.get("device")
        device = _get_default_device() if device is None else device
        self.name = options.get("name")
        self.use_bias = options.get("bias", True)
        self.fuse_wgrad_accumulation = options.get("fuse_wgrad_accumulation", False)
        self._placement: dict[str, Any] = {"device": device, "dtype": options.get("params_dtype")}
        self._init_method = options.get("init_method")
        self._tracker = options.get("get_rng_state_tracker"), options.get("rng_tracker_name")
        self._initializers: dict[str, Initializer] = {}
        self._marks: dict[str, dict[str, object]] = {}
        self._gemms: list[Gemm] = []
        # Of the parameters that the block reads.
        self._paths: list[str] = []

    def _read_parallelism(self, options: Mapping[str, Any]) -> None:
        self._first_group = options.get("tp_group")
        self.tp_size = count_ranks(self._first_group, options.get("tp_size", 1))
        self._ranks = Ranks("tp", self.tp_size) if self.tp_size > 1 else None
        self.sequence_parallel = bool(self._ranks and options.get("sequence_parallel"))
        self._communicates = False
        switches = (value is True for key, value in options.items() if key.startswith("ub_"))
        # Only gathers and scatters can be cut into rings.
        self._overlaps = self.sequence_parallel and options.get("ub_tp_comm_overlap", any(switches))
        if self._ranks and options.get("symmetric_ar_type"):
            warnings.warn("symmetric_ar_type is not used; NCCL does every all-reduce", stacklevel=1)

    def _locate(self, path: str) -> tuple[nn.Module, str]:
        """The module that holds a parameter, made if need be, and its name there."""
        *parents, name = path.split(".")
        holder: nn.Module = self
        for parent in parents:
            if not hasattr(holder, parent):
                holder.add_module(parent, nn.Module())
            holder = getattr(holder, parent)
        return holder, name

    def _add_parameter(self, path: str, shape: Sequence[int], initialize: Initializer) -> str:
        if any(size < 1 for size in shape):
            raise ValueError(f"{path} would have the shape {list(shape)}")
        holder, name = self._locate(path)
        holder.register_parameter(name, nn.Parameter(torch.empty(shape, **self._placement)))
        self._initializers[path] = initialize
        self._paths.append(path)
        return path

    def _add_ones(self, name: str, size: int) -> str:
        """An operand that is neither trained nor saved."""
        self.register_buffer(name, torch.empty(size, **self._placement), persistent=False)
        self._initializers[name] = nn.init.ones_
        self._paths.append(name)
        return name

    def _add_norm(
        self, prefix: str, kind: str, shape: Sequence[int], eps: float, zero_centered: bool
    ) -> Norm:
        require_one_of("normalization", kind, list(NORM_KINDS))
        gamma = nn.init.zeros_ if zero_centered else nn.init.ones_
        weight, bias = self._add_parameter(f"{prefix}weight", shape, gamma), None
        if kind == "LayerNorm":
            bias = self._add_parameter(f"{prefix}bias", shape, nn.init.zeros_)
        self._mark_partial(weight, bias)
        return Norm(NORM_KINDS[kind], weight, bias, float(eps), zero_centered)

    def _mark(self, path: str, **marks: object) -> None:
        """Attributes of a parameter, for Megatron's optimizer and checkpoints."""
        self._marks.setdefault(path, {}).update(marks)

    def _mark_shard(self, path: str, axis: int) -> None:
        self._mark(path, tensor_model_parallel=True, partition_dim=axis, partition_stride=1)

    def _mark_partial(self, *paths: str | None) -> None:
        """Of parameters that see a rank's own rows. Their gradients are the caller's to sum."""
        for path in filter(None, paths):
            self._mark(path, sequence_parallel=self.sequence_parallel)

    def _add_projection(
        self,
        layer: str,
        inputs: int,
        parts: Mapping[str, int],
        init: Initializer | None = None,
        mode: str | None = None,
    ) -> Projection:
        """`parts` has the outputs of each pair of parameters, by their prefix, over all ranks."""
        init = init or self._init_method or draw_weight
        if mode == "row":
            inputs = divide(f"the number of inputs of {layer}", inputs, self.tp_size)
        elif mode == "column":
            parts = {
                at: divide(f"the size of {at}weight", n, self.tp_size) for at, n in parts.items()
            }
        weights = [self._add_parameter(f"{at}weight", (n, inputs), init) for at, n in parts.items()]
        biases = []
        for prefix, outputs in parts.items():
            if self.use_bias:
                biases.append(self._add_parameter(f"{prefix}bias", (outputs,), nn.init.zeros_))
            else:
                holder, name = self._locate(f"{prefix}bias")
                holder.register_parameter(name, None)
        projection = Projection(layer, tuple(weights), tuple(biases))
        self._gemms.append(projection)
        return self._distribute(projection, mode) if mode else projection

    def _distribute(self, projection: Projection, mode: str) -> Projection:
        if mode == "column":
            for path in projection.weights + projection.biases:
                self._mark_shard(path, 0)
        else:
            for path in projection.weights:
                self._mark_shard(path, 1)
            self._mark_partial(*projection.biases)
        if not self._ranks:
            return projection
        self._communicates = True
        by_rows, whole = (self._ranks, None) if self.sequence_parallel else (None, self._ranks)
        if mode == "column":
            return projection._replace(gather=by_rows, fan_out=whole)
        return projection._replace(scatter=by_rows, reduce=whole)

    def _add_mlp(
        self,
        prefix: str,
        norm: Norm,
        sizes: tuple[int, int],
        activation: str,
        activation_params: Mapping[str, float] | None,
        output_init: Initializer | None,
        is_parallel: bool,
    ) -> Mlp:
        require_one_of("activation", activation, _ACTIVATIONS)
        parameters = None
        if activation_params:
            if activation != "clamped_swiglu" or activation_params.keys() - _CLAMP_DEFAULTS.keys():
                raise ValueError(f"activation_params are clamped_swiglu's {list(_CLAMP_DEFAULTS)}")
            parameters = tuple(map(float, {**_CLAMP_DEFAULTS, **activation_params}.values()))
        hidden, inner = sizes
        wide = 2 * inner if is_gated(activation) else inner
        first, second = ("column", "row") if is_parallel else (None, None)
        up = self._add_projection("fc1", hidden, {f"{prefix}fc1_": wide}, mode=first)
        down = self._add_projection(
            "fc2", inner, {f"{prefix}fc2_": hidden}, output_init or draw_weight, second
        )
        return Mlp(up, activation, down, norm, parameters)

    def _finish(self, save_minimal: bool = False, fp8_results: bool = False) -> None:
        """Ends a constructor."""
        products = sum(gemm.groups if isinstance(gemm, Experts) else 1 for gemm in self._gemms)
        self._runner = runner = Runner(products, save_minimal=save_minimal, fp8_results=fp8_results)
        if self._communicates:
            runner.parallelism = Parallelism(lacks_group=True, overlaps=self._overlaps)
        if self._first_group is not None:
            self.set_tensor_parallel_group(self._first_group)
        # A process group cannot be copied or pickled.
        del self._first_group
        for gemm in self._gemms if self.fuse_wgrad_accumulation else ():
            if isinstance(gemm, Experts):
                runner.fuse("kernel", [self._locate(path) for path in gemm.weights])
            else:
                for path in gemm.weights:
                    runner.fuse(path, [self._locate(path)])
        _note_new_parameters(self)
        self.register_load_state_dict_post_hook(_note_new_parameters)  # type: ignore[no-untyped-call]
        self._initialize()
        if self._gemms and ambient.storage:
            self._quantize_weights(StoredWeights(ambient.storage))
        self._operands = Paths(self._paths)

    def _quantize_weights(self, storage: StoredWeights) -> None:
        is_frozen, keeps_initial = not torch.is_grad_enabled(), ambient.keeps_initial_values
        if is_frozen and (self.fuse_wgrad_accumulation or keeps_initial):
            raise ValueError(
                "quantized weights that are built under no_grad are frozen, and have no use for "
                "fuse_wgrad_accumulation or preserve_high_precision_init_val"
            )
        trained = [] if is_frozen else [path for gemm in self._gemms for path in gemm.weights]
        self._runner.store(storage, [self._locate(path) for path in trained])
        self.register_state_dict_post_hook(_drop_quantized_parameters)  # type: ignore[no-untyped-call]
        for projection in self._gemms:
            values = {path: self.get_parameter(path).detach() for path in projection.weights}
            storage.encode(projection, values)
            dtype = values[projection.weights[0]].dtype
            for path, parameter in create_parameters(storage, projection, dtype).items():
                if is_frozen:
                    delattr(*self._locate(path))
                    del self._initializers[path]
                    self._paths.remove(path)
                else:
                    vars(parameter).update(vars(self.get_parameter(path)))
                    parameter._initial = values[path].cpu() if keeps_initial else None
                    setattr(*self._locate(path), parameter)

    def _get_quantized_parameters(self) -> dict[str, QuantizedWeight]:
        parameters = self.named_parameters() if self._runner.storage else ()
        return {path: each for path, each in parameters if isinstance(each, QuantizedWeight)}

    def reset_parameters(self) -> None:
        """Parameters on the meta device move to the default one."""
        if any(parameter.is_meta for parameter in self.parameters()):
            self.to_empty(device=_get_default_device())
        self._runner.expire_weights()
        self._initialize()

    def _initialize(self) -> None:
        with torch.no_grad(), fork_random_state(*self._tracker):
            for path, initialize in self._initializers.items():
                initialize(getattr(*self._locate(path)))

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        if (ranks := count_ranks(tp_group)) != self.tp_size:
            raise ValueError(f"tp_group has {ranks} ranks, but tp_size was {self.tp_size}")
        if self._communicates:
            self._runner.parallelism = self._runner.parallelism.join("tp", tp_group)

    def _get_operands(self, x: Tensor) -> dict[str, Tensor]:
        return self._operands.collect(self, {"x": x})

    def _get_state(self) -> ScalingState:
        if self._runner.state is None:
            raise AttributeError("a module without a GEMM has no scaling state")
        return self._runner.state

    @property
    def fp8_scale(self) -> Tensor:
        """For each GEMM, the delayed scales of its input, weight and output gradient.

        A module that takes `fp8_output` then has those of its output and its input's gradient.
        """
        return self._get_state().scale

    @property
    def fp8_amax_history(self) -> Tensor:
        """A row for each of `fp8_scale`, which starts with the pending amax."""
        return self._get_state().history

    @property
    def fp8_history_length(self) -> Tensor:
        return torch.tensor(self._get_state().length, device="cpu")

    def _get_stored(self) -> dict[str, str]:
        names = self._runner.storage.tensors if self._runner.storage else ()
        return {_STORED_PREFIX + name.replace(".", "_"): name for name in names}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves the codes of quantized parameters, since `fn` would decode them."""
        self._runner.follow_parameters()
        storage, parameters = self._runner.storage, self._get_quantized_parameters()
        for path in parameters:
            setattr(*self._locate(path), None)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        _note_new_parameters(self)
        if not storage:
            return self
        for name, codes in storage.tensors.items():
            applied = fn(codes)
            # Module.type casts bytes too.
            is_cast = applied.dtype != codes.dtype
            storage.tensors[name] = codes.to(applied.device) if is_cast else applied
        for projection in self._gemms if parameters else ():
            first = parameters[projection.weights[0]]
            probe = fn(torch.empty(0, dtype=first.dtype, device=first.device))
            if (probe.dtype, probe.device) != (first.dtype, first.device):
                for path, moved in create_parameters(storage, projection, probe.dtype).items():
                    vars(moved).update(vars(parameters[path]), _matrix=moved._matrix)
                    moved.requires_grad_(parameters[path].requires_grad)
                    parameters[path] = moved
        for path, parameter in parameters.items():
            setattr(*self._locate(path), parameter)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _note_new_parameters(self)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._runner.follow_parameters()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if state := self._runner.state:
            values = state.scale, state.storage, self.fp8_history_length
            destination.update(zip((prefix + key for key in _STATE_KEYS), values, strict=True))
        if storage := self._runner.storage:
            for key, name in self._get_stored().items():
                destination[prefix + key] = storage.tensors[name]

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
        drop_extra_state(state_dict, prefix)
        self._runner.follow_parameters()
        try:
            self._load_scaling_state(state_dict, prefix)
            self._load_stored_weights(state_dict, prefix, missing_keys)
        except ValueError as error:
            error_msgs.append(str(error))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_scaling_state(self, state_dict: dict[str, Any], prefix: str) -> None:
        if not (state := self._runner.state):
            return
        scale, storage, length = (state_dict.pop(prefix + key, None) for key in _STATE_KEYS)
        if scale is None and storage is None and length is None:
            # Scales that were learnt for other weights are of no use to these.
            if any(prefix + path in state_dict for path in self._paths):
                state.scale.fill_(1)
                state.storage.zero_()
            return
        if any(each is None for each in (scale, storage, length)):
            raise ValueError(f"{prefix}{', '.join(_STATE_KEYS)} go together, and one is missing")
        if scale.shape != state.scale.shape or not 0 <= len(scale) * length <= storage.numel():
            raise ValueError(f"{prefix}fp8_scale and fp8_amax_history are not this module's")
        # They may be this module's own tensors, which a loader has filled.
        history = storage.flatten()[: len(scale) * int(length)].clone()
        state.scale.copy_(scale)
        state.prepare(state.scale.device, int(length))
        state.history.copy_(history.view_as(state.history))

    def _load_stored_weights(
        self, state_dict: dict[str, Any], prefix: str, missing_keys: list[str]
    ) -> None:
        """Takes them in quantized form, or quantizes them."""
        if not (storage := self._runner.storage):
            return
        shapes = storage.shapes
        pending = self._get_stored()
        for projection in self._gemms:
            if all(prefix + path in state_dict for path in projection.weights):
                device = storage.device
                given = {at: state_dict.pop(prefix + at).to(device) for at in projection.weights}
                for path, weight in given.items():
                    if weight.shape != shapes[path]:
                        raise ValueError(f"{prefix}{path} is {weight.shape}, not {shapes[path]}")
                storage.encode(projection, given)
                layer = f"{projection.layer}."
                pending = {key: at for key, at in pending.items() if not at.startswith(layer)}
        for key, name in pending.items():
            codes, own = state_dict.pop(prefix + key, None), storage.tensors[name]
            if codes is None:
                missing_keys.append(prefix + key)
            elif (codes.dtype, codes.shape) != (own.dtype, own.shape):
                raise ValueError(f"{prefix}{key} was stored for another shape or recipe")
            else:
                own.copy_(codes)
        # Module's own loading wants an entry for each parameter.
        for path, parameter in self._get_quantized_parameters().items():
            state_dict.setdefault(prefix + path, parameter)
