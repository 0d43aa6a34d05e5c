"""How a module's constructor makes its parameters, and describes the layer spec that reads them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack, cast

import torch
from torch import Tensor, nn

from te_mlir.common._activations import ACTIVATIONS
from te_mlir.common._graph import Ranks
from te_mlir.common._layer_specs import Mlp, Norm, Projection, is_gated
from te_mlir.pytorch._options import Initializer, Options, check_names, require_one_of, warn
from te_mlir.pytorch.execution._parallel import Parallelism, count_ranks, divide
from te_mlir.pytorch.execution._runner import Runner
from te_mlir.pytorch.modules._delayed_wgrad import DelayingRunner
from te_mlir.pytorch.modules._saved import SavedModule
from te_mlir.pytorch.modules._stateful import get_default_device
from te_mlir.pytorch.quantization._scaling import ScalingState
from te_mlir.pytorch.quantization._stored_weights import Experts

NORM_KINDS = {"LayerNorm": "layer", "RMSNorm": "rms"}
_CLAMP_DEFAULTS = {"limit": 7.0, "alpha": 1.702, "glu_linear_offset": 1.0}


def draw_weight(weight: Tensor) -> None:
    nn.init.normal_(weight, std=0.023)


class PlanModule(SavedModule):
    """A module that one layer spec describes."""

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__((options.get("get_rng_state_tracker"), options.get("rng_tracker_name")))
        device = options.get("device")
        device = get_default_device() if device is None else device
        self._placement: dict[str, Any] = {"device": device, "dtype": options.get("params_dtype")}
        self.sequence_parallel = bool(options.get("sequence_parallel"))

    def _add_parameter(self, path: str, shape: Sequence[int], initialize: Initializer) -> str:
        if any(size < 1 for size in shape):
            raise ValueError(f"{path} would have the shape {list(shape)}")
        holder, name = self._locate(path)
        holder.register_parameter(name, nn.Parameter(torch.empty(shape, **self._placement)))
        self._initializers[path] = initialize
        self._paths.append(path)
        return path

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

    def _mark_partial(self, *paths: str | None) -> None:
        """Of parameters that see a rank's own rows. Their gradients are the caller's to sum."""
        for path in filter(None, paths):
            self._mark(path, sequence_parallel=self.sequence_parallel)


class GemmModule(PlanModule):
    """One with GEMMs, and so with scales, and with weights that ranks can share."""

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        check_names(type(self).__name__, options)
        self.delay_wgrad_compute = bool(options.get("delay_wgrad_compute"))
        self._read_parallelism(options)
        self.name = options.get("name")
        self.ub_name = options.get("ub_name")
        self.use_bias = options.get("bias", True)
        self.fuse_wgrad_accumulation = options.get("fuse_wgrad_accumulation", False)
        self._init_method = options.get("init_method")

    def _read_parallelism(self, options: Mapping[str, Any]) -> None:
        self._first_group = options.get("tp_group")
        self.tp_size = count_ranks(self._first_group, options.get("tp_size", 1))
        self._ranks = Ranks("tp", self.tp_size) if self.tp_size > 1 else None
        self.sequence_parallel &= self.tp_size > 1
        self._communicates = False
        switches = (value is True for key, value in options.items() if key.startswith("ub_"))
        wants_overlap = options.get("ub_tp_comm_overlap", any(switches))
        self._overlaps = self.sequence_parallel and wants_overlap
        if self._ranks and wants_overlap and not self.sequence_parallel:
            warn("the ub_* options overlap only the gathers and scatters of sequence_parallel")
        if self._ranks and options.get("symmetric_ar_type"):
            warn("symmetric_ar_type is not used; NCCL does every all-reduce")

    def _mark_shard(self, path: str, axis: int) -> None:
        self._mark(path, tensor_model_parallel=True, partition_dim=axis, partition_stride=1)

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
        norm: Norm,
        sizes: tuple[int, int],
        activation: str,
        activation_params: Mapping[str, float] | None,
        output_init: Initializer | None,
        is_parallel: bool,
    ) -> Mlp:
        require_one_of("activation", activation, ACTIVATIONS)
        parameters = None
        if activation_params:
            if activation != "clamped_swiglu" or activation_params.keys() - _CLAMP_DEFAULTS.keys():
                raise ValueError(f"activation_params are clamped_swiglu's {list(_CLAMP_DEFAULTS)}")
            parameters = tuple(map(float, {**_CLAMP_DEFAULTS, **activation_params}.values()))
        hidden, inner = sizes
        wide = 2 * inner if is_gated(activation) else inner
        first, second = ("column", "row") if is_parallel else (None, None)
        up = self._add_projection("fc1", hidden, {"fc1_": wide}, mode=first)
        down = self._add_projection(
            "fc2", inner, {"fc2_": hidden}, output_init or draw_weight, second
        )
        return Mlp(up, activation, down, norm, parameters)

    def _finish(self, save_minimal: bool = False, fp8_results: bool = False) -> None:
        """Ends a constructor."""
        products = sum(gemm.groups if isinstance(gemm, Experts) else 1 for gemm in self._gemms)
        kind = DelayingRunner if self.delay_wgrad_compute else Runner
        for path in self._list_weights() if self.delay_wgrad_compute else ():
            self._mark(path, skip_backward_post_hook=True)
        self._runner = runner = kind(products, save_minimal=save_minimal, fp8_results=fp8_results)
        self._scaling = cast(ScalingState, runner.state)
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
        self._start(runner)

    def __setattr__(self, name: str, value: Any) -> None:
        """With this method, FSDP2 assigns its shards, and does not write them past the module."""
        super().__setattr__(name, value)
        if isinstance(value, nn.Parameter):
            self._note_parameter(name, value)

    def _note_parameter(self, path: str, parameter: Tensor) -> None:
        if gather := self._fsdp_gather:
            if type(parameter) is nn.Parameter:
                gather.replaced.add(path)
            gather.note(path, parameter)

    def need_backward_dw(self) -> bool:
        return self.delay_wgrad_compute

    def backward_dw(self) -> None:
        """Under delay_wgrad_compute, gives the weights the oldest gradients that are still due."""
        if isinstance(self._runner, DelayingRunner):
            self._runner.run_queued()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], object]) -> None:
        """It is called after `backward_dw` has computed something."""
        if isinstance(self._runner, DelayingRunner):
            self._runner.hooks.append(hook)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        if (ranks := count_ranks(tp_group)) != self.tp_size:
            raise ValueError(f"tp_group has {ranks} ranks, but tp_size was {self.tp_size}")
        if self._communicates:
            self._runner.parallelism = self._runner.parallelism.join("tp", tp_group)

    @property
    def fp8_scale(self) -> Tensor:
        """For each GEMM, the delayed scales of its input, weight and output gradient.

        A module that takes `fp8_output` then has those of its output and its input's gradient.
        """
        return self._scaling.scale

    @property
    def fp8_amax_history(self) -> Tensor:
        """A row for each of `fp8_scale`, which starts with the pending amax."""
        # A new module's has the shape of the saved entry, which loaders compare it with.
        return self._scaling.expose_history()

    @property
    def fp8_history_length(self) -> Tensor:
        self._scaling.adopt_written_history()
        return torch.tensor(self._scaling.length, device="cpu")
