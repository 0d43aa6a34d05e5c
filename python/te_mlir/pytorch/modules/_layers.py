"""The linear layers and the norms."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from te_mlir.common._layer_specs import Dense, Norm, Projection
from te_mlir.pytorch._options import Initializer, Options, require_one_of, warn
from te_mlir.pytorch._positional import takes_in_order
from te_mlir.pytorch.execution._runner import Runner
from te_mlir.pytorch.modules._base import PlanModule
from te_mlir.pytorch.modules._fp8_meta import TransformerEngineBaseModule
from te_mlir.pytorch.modules._single_gemm import SingleGemmModule

Split = Sequence[str] | Mapping[str, int] | None


def _get_parts(split: Split, outputs: int) -> dict[str, int]:
    if split is None:
        return {"": outputs}
    if not isinstance(split, Mapping):
        split = {name: outputs // len(split) for name in split}
    if sum(split.values()) != outputs:
        raise ValueError(f"parameters_split gives {dict(split)}, which is not {outputs} outputs")
    return {f"{name.rstrip('_')}_": size for name, size in split.items()}


class _FeedForward(TransformerEngineBaseModule):
    """Its results are the output, the last bias if `return_bias`, and the norm's if asked for."""

    _spec: Any
    _returned_biases: tuple[str, ...] | None = None

    def _withhold_bias(self, projection: Projection, return_bias: bool) -> Projection:
        self.return_bias = return_bias
        if not return_bias:
            return projection
        self._returned_biases = projection.biases
        for name in projection.biases:
            self._paths.remove(name)
        return projection._replace(biases=())

    def _run(self, spec: Any, inp: Tensor, is_first_microbatch: bool | None) -> Any:
        outputs = self._runner(spec, self._get_operands(inp), is_first_microbatch)
        if self._returned_biases is None:
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        y, biases = outputs[0], [getattr(self, name) for name in self._returned_biases]
        return y, torch.cat(biases).to(y.dtype) if biases else y.new_empty(0), *outputs[1:]


class _Normalized:
    """The options of a module's norm, which Megatron reads to build `ops` that share it."""

    _spec: Any

    def _get_norm(self) -> Norm:
        norm: Norm = self._spec if isinstance(self._spec, Norm) else self._spec.norm
        return norm

    @property
    def eps(self) -> float:
        return self._get_norm().epsilon

    @eps.setter
    def eps(self, value: float) -> None:
        norm = self._get_norm()._replace(epsilon=float(value))
        self._spec = norm if isinstance(self._spec, Norm) else self._spec._replace(norm=norm)

    @property
    def normalization(self) -> str:
        return "RMSNorm" if self._get_norm().kind == "rms" else "LayerNorm"

    @property
    def zero_centered_gamma(self) -> bool:
        return self._get_norm().zero_centered


class _DenseModule(_FeedForward, SingleGemmModule):
    def _add_dense(
        self, inputs: int, outputs: int, mode: str | None, split: Split, return_bias: bool
    ) -> Projection:
        require_one_of("parallel_mode", mode, (None, "column", "row"))
        projection = self._add_projection("linear", inputs, _get_parts(split, outputs), mode=mode)
        self.parallel_mode = mode
        self.in_features = inputs // self.tp_size if mode == "row" else inputs
        self.out_features = outputs // self.tp_size if mode == "column" else outputs
        return self._withhold_bias(projection, return_bias)

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        spec = self._spec
        if fp8_output or fp8_grad:
            ports = (("y",) if fp8_output else ()) + (("x",) if fp8_grad else ())
            spec = spec._replace(fp8_results=ports)
        return self._run(spec, inp, is_first_microbatch)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.use_bias}"


class Linear(_DenseModule):
    """`inp @ weight.T + bias`."""

    @takes_in_order(
        "sequence_parallel fuse_wgrad_accumulation tp_group tp_size get_rng_state_tracker "
        "rng_tracker_name init_method bias return_bias params_dtype parallel_mode "
        "parameters_split device ub_overlap_ag ub_overlap_rs ub_overlap_rs_dgrad ub_bulk_dgrad "
        "ub_bulk_wgrad ub_name delay_wgrad_compute symmetric_ar_type save_original_input name"
    )
    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        return_bias: bool = False,
        parallel_mode: str | None = None,
        parameters_split: Split = None,
        save_original_input: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self._spec = Dense(
            self._add_dense(in_features, out_features, parallel_mode, parameters_split, return_bias)
        )
        self._finish(save_minimal=save_original_input, fp8_results=True)


class LayerNormLinear(_Normalized, _DenseModule):
    """A norm, then a `Linear`."""

    @takes_in_order(
        "sequence_parallel fuse_wgrad_accumulation tp_group tp_size get_rng_state_tracker "
        "init_method bias normalization return_bias params_dtype parallel_mode "
        "return_layernorm_output return_layernorm_output_gathered parameters_split "
        "zero_centered_gamma device ub_overlap_ag ub_overlap_rs ub_overlap_rs_dgrad ub_bulk_wgrad "
        "ub_bulk_dgrad ub_name delay_wgrad_compute symmetric_ar_type name"
    )
    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_bias: bool = False,
        parallel_mode: str | None = None,
        parameters_split: Split = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        norm = self._add_norm("layer_norm_", normalization, [in_features], eps, zero_centered_gamma)
        projection = self._add_dense(
            in_features, out_features, parallel_mode, parameters_split, return_bias
        )
        gathers = return_layernorm_output and return_layernorm_output_gathered
        self._spec = Dense(
            projection, norm, return_layernorm_output, projection.gather if gathers else None
        )
        self._finish(fp8_results=True)


class LayerNormMLP(_Normalized, _FeedForward):
    """A norm, a linear layer, an activation and another linear layer."""

    @takes_in_order(
        "sequence_parallel return_bias get_rng_state_tracker tp_group tp_size init_method bias "
        "normalization activation activation_params output_layer_init_method "
        "fuse_wgrad_accumulation params_dtype return_layernorm_output "
        "return_layernorm_output_gathered seq_length micro_batch_size set_parallel_mode "
        "zero_centered_gamma device ub_overlap_ag name ub_overlap_rs ub_overlap_rs_dgrad "
        "ub_bulk_dgrad ub_bulk_wgrad delay_wgrad_compute symmetric_ar_type checkpoint"
    )
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        *,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        output_layer_init_method: Initializer | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        set_parallel_mode: bool = False,
        checkpoint: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        self.hidden_size, self.ffn_hidden_size = sizes = hidden_size, ffn_hidden_size
        norm = self._add_norm("layer_norm_", normalization, [hidden_size], eps, zero_centered_gamma)
        mlp = self._add_mlp(
            norm, sizes, activation, activation_params, output_layer_init_method, set_parallel_mode
        )
        gathers = return_layernorm_output and return_layernorm_output_gathered
        self._spec = mlp._replace(
            gather_norm=mlp.up.gather if gathers else None,
            down=self._withhold_bias(mlp.down, return_bias),
            return_norm=return_layernorm_output,
        )
        self._finish(save_minimal=checkpoint)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        return self._run(self._spec, inp, is_first_microbatch)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.ffn_hidden_size}, activation={self._spec.activation}"


class _NormModule(_Normalized, PlanModule):
    _normalization: str

    @takes_in_order("sequence_parallel params_dtype zero_centered_gamma hidden_size")
    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        eps: float = 1e-5,
        *,
        zero_centered_gamma: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        sm_margin: int = 0,
        hidden_size: int | None = None,
        params_dtype: torch.dtype | None = None,
        sequence_parallel: bool = False,
    ) -> None:
        super().__init__(
            params_dtype=dtype or params_dtype, device=device, sequence_parallel=sequence_parallel
        )
        if sm_margin:
            warn(
                "sm_margin reserves nothing: a norm's blocks are not persistent, so the kernels "
                "of other streams get multiprocessors as they finish"
            )
        shape = hidden_size if normalized_shape is None else normalized_shape
        if shape is None or None not in (hidden_size, normalized_shape) or (dtype and params_dtype):
            raise TypeError("give one of normalized_shape and hidden_size, and at most one dtype")
        self.normalized_shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self._spec: Norm = self._add_norm(
            "", self._normalization, self.normalized_shape, eps, zero_centered_gamma
        )
        self._start(Runner(gemms=0))

    def forward(self, inp: Tensor) -> Tensor:
        rank = len(self.normalized_shape)
        if inp.shape[-rank:] != self.normalized_shape:
            raise ValueError(
                f"the input is {list(inp.shape)}; it must end in {self.normalized_shape}"
            )
        operands = self._get_operands(inp)
        if rank == 1:
            return self._runner(self._spec, operands)[0]
        flat = {name: tensor.flatten(-rank) for name, tensor in operands.items()}
        return self._runner(self._spec, flat)[0].view(inp.shape)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_NormModule):
    _normalization = "LayerNorm"


class RMSNorm(_NormModule):
    _normalization = "RMSNorm"
