"""Times a Llama model in Megatron-Core under delayed scaling, and its layers beside our own.

python -m bench.megatron_step [--layers N]
"""

import argparse
import functools
import gc
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

import te_mlir
import te_mlir.pytorch as te
from bench import ROOT
from bench.modules import RECIPES, ROUNDS, build_layer, measure_in_turns
from bench.workloads import Workload

te_mlir.alias_transformer_engine()

from megatron.core import distributed, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.full_cuda_graph import FullCudaGraphWrapper  # noqa: E402
from megatron.core.models.common.embeddings import RotaryEmbedding  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from megatron.core.transformer.transformer_block import TransformerBlock  # noqa: E402

DEFAULT, FUSED = "Megatron's defaults", "with the op fuser and fused_single_qkv_rope"
SWITCHES = {"use_transformer_engine_op_fuser": True, "fused_single_qkv_rope": True}
_Step = Callable[[], None]
# Those of each whole model.
_Losses = list[list[Tensor]]
# About 75 ms.
_HEAD_START_CYCLES = 150_000_000


def _configure(block: Workload, layers: int, **options: Any) -> Any:
    """The fusions are those that Megatron's training script turns on by default."""
    fusions = ("apply_rope", "bias_activation", "bias_dropout", "gradient_accumulation")
    defaults = {f"{name}_fusion": True for name in fusions}
    return TransformerConfig(
        num_layers=layers,
        hidden_size=block.width,
        ffn_hidden_size=block.inner,
        num_attention_heads=block.heads,
        num_query_groups=block.kv_heads,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=functional.silu,
        add_bias_linear=False,
        hidden_dropout=0,
        attention_dropout=0,
        bf16=True,
        params_dtype=torch.bfloat16,
        fp8="hybrid",
        fp8_recipe="delayed",
        fp8_amax_history_len=1024,
        **defaults | options,
    )


def _get_spec(config: Any) -> Any:
    return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        use_te_op_fuser=config.use_transformer_engine_op_fuser,
        use_te_activation_func=config.use_te_activation_func,
    )


def _differentiate(
    module: torch.nn.Module, forward: Callable[[Tensor], Tensor], shape: list[int], device: str
) -> _Step:
    x, grad_y = torch.randn(2, *shape, device=device, dtype=torch.bfloat16)
    leaves = [x.requires_grad_(), *module.parameters()]
    # As under Megatron's DDP.
    for weight in module.parameters():
        main_grad = torch.zeros_like(weight, dtype=torch.float32)
        vars(weight).update(main_grad=main_grad, grad_added_to_main_grad=False)

    def step() -> None:
        for leaf in leaves:
            leaf.grad = None
        forward(x).backward(grad_y)  # type: ignore[no-untyped-call]

    return step


def build_our_layers(block: Workload, layers: int, device: str) -> _Step:
    built = [build_layer(block, fuse_wgrad_accumulation=True) for _ in range(layers)]

    def forward(x: Tensor) -> Tensor:
        with te.autocast(recipe=RECIPES["delayed"]):
            for layer, options in built:
                x = layer(x, **options)
        return x

    stack = torch.nn.ModuleList(layer for layer, _ in built)
    return _differentiate(stack, forward, [block.batch, block.seq, block.width], device)


def build_its_layers(block: Workload, layers: int, device: str, **options: Any) -> _Step:
    """As ours do, they quantize their weights at each step, and add to an FP32 main_grad."""
    config = _configure(block, layers, disable_parameter_transpose_cache=True, **options)
    stack = TransformerBlock(config, _get_spec(config), post_layer_norm=False).to(device)
    angles = RotaryEmbedding(block.width // block.heads, rotary_percent=1.0)(block.seq)
    forward = functools.partial(stack, attention_mask=None, rotary_pos_emb=angles)
    return _differentiate(stack, forward, [block.seq, block.batch, block.width], device)


def capture_iteration(step: _Step) -> _Step:
    """As cuda_graph_impl="full_iteration" does. Megatron has one such graph for each process."""
    wrapped = FullCudaGraphWrapper(lambda **_: step(), cuda_graph_warmup_steps=3)
    options = dict.fromkeys(("model", "data_iterator", "seq_length"))
    return functools.partial(wrapped, num_microbatches=1, forward_only=False, **options)


def list_stacks(block: Workload, layers: int, device: str) -> dict[str, Callable[[], _Step]]:
    """What builds each way of running the layers."""
    its = functools.partial(build_its_layers, block, layers, device)
    stacks: dict[str, Callable[[], _Step]] = {
        "our TransformerLayers": functools.partial(build_our_layers, block, layers, device),
        DEFAULT: its,
        "with the op fuser": functools.partial(its, use_transformer_engine_op_fuser=True),
        FUSED: functools.partial(its, **SWITCHES),
    }
    if device == "cuda":
        stacks["defaults, in a full_iteration graph"] = lambda: capture_iteration(its())
    return stacks


def measure_busy(step: _Step) -> float:
    """The milliseconds that the card takes if it never waits, since the host has a head start."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    torch.cuda._sleep(_HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)  # type: ignore[no-any-return]


def build_whole_step(
    block: Workload, layers: int, vocabulary: int, device: str, losses: _Losses, **options: Any
) -> _Step:
    """One microbatch under Megatron's DDP, schedule and distributed optimizer."""
    config = _configure(
        block,
        layers,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te",
        finalize_model_grads_func=distributed.finalize_model_grads,
        **options,
    )
    # Only Megatron's own output layer needs Apex for that fusion, so that layer does without.
    tensor_parallel.layers._grad_accum_fusion_available = True
    model = GPTModel(
        *(config, _get_spec(config), vocabulary, block.seq),
        position_embedding_type="rope",
        share_embeddings_and_output_weights=True,
    ).to(device, torch.bfloat16)
    # Local graphs change the stream while the model is built.
    torch.cuda.synchronize()
    model.output_layer.gradient_accumulation_fusion = False
    buffers = distributed.DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=True
    )
    wrapped = distributed.DistributedDataParallel(config, buffers, model)
    adam = OptimizerConfig(
        lr=1e-5, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
    )
    optimizer = get_megatron_optimizer(adam, [wrapped], use_gloo_process_groups=False)
    own: list[Tensor] = []
    losses.append(own)
    inputs, labels = torch.randint(vocabulary, (2, block.batch, block.seq), device=device)

    def forward(batches: object, module: Any) -> tuple[Tensor, Any]:
        each = module(inputs, None, None, labels=labels)
        return each, lambda each: (each.mean(), {"loss": each.mean().detach()})

    def step() -> None:
        wrapped.zero_grad_buffer()
        optimizer.zero_grad()
        model.set_is_first_microbatch()
        (result,) = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=None,
            model=wrapped,
            num_microbatches=1,
            seq_length=block.seq,
            micro_batch_size=block.batch,
        )
        optimizer.step()
        own.append(result["loss"])

    return step


def list_turns(
    config: dict[str, Any], batch: int, seq: int, device: str, losses: _Losses
) -> list[dict[str, Callable[[], _Step]]]:
    """What builds the steps that take turns. Two whole models would need too much memory for that.

    `config` is a Llama's config.json. Each whole model adds a list of its own to `losses`.
    """
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(
        0, use_cudagraphable_rng=device == "cuda", force_reset_rng=True
    )
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    block = Workload("", "block", batch, seq, *(config[key] for key in keys))
    layers = config["num_hidden_layers"]
    whole = functools.partial(build_whole_step, block, layers, config["vocab_size"], device, losses)
    wholes: dict[str, dict[str, Any]] = {DEFAULT: {}, FUSED: SWITCHES}
    if device == "cuda":
        wholes["with both, in local graphs"] = SWITCHES | {"cuda_graph_impl": "local"}
    turns = [list_stacks(block, layers, device)]
    for label, options in wholes.items():
        turns.append({f"whole step, {label}": functools.partial(whole, **options)})
    return turns


def print_rows(steps: dict[str, _Step], rounds: int) -> None:
    times = measure_in_turns(steps, rounds)
    ours = next(iter(times.values()))[1]
    for label, (host, total) in times.items():
        busy = min(map(measure_busy, [steps[label]] * 3))
        ratio = f"{total / ours:.3f}" if len(steps) > 1 else ""
        print(f"| {label} | {host:.2f} | {total:.2f} | {busy:.2f} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=ROOT / "test/models/llama-3.2-1b.json")
    parser.add_argument("--layers", type=int, help="by default, as many as the config has")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--seq", type=int, default=2048)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    config = json.loads(options.config.read_text())
    config["num_hidden_layers"] = options.layers or config["num_hidden_layers"]

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, median of {ROUNDS} rounds")
    print(f"{config['num_hidden_layers']} layers, {options.batch} x {options.seq} tokens")
    print("| what | host ms | total ms | GPU ms | against ours |\n" + "| --- " * 5 + "|")
    losses: _Losses = []
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        for rows in list_turns(config, options.batch, options.seq, "cuda", losses):
            print_rows({label: build() for label, build in rows.items()}, ROUNDS)
            gc.collect()
        dist.destroy_process_group()
    for first, *_, last in losses:
        if not 0 < last < first:
            raise RuntimeError(f"the loss went from {first} to {last}")


if __name__ == "__main__":
    main()
