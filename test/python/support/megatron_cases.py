"""Trains Megatron-Core's GPTModel on one of several ranks, and checks the results.

Run it as `python -m te_mlir megatron_cases.py FOLDER DEVICE CASE...`. It calls nothing of te_mlir.
"""

import contextlib
import functools
import logging
import os
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

FOLDER, DEVICE = Path(sys.argv[1]), sys.argv[2]
if DEVICE == "cpu":
    import cuda_on_cpu
    import graphs_on_cpu

    cuda_on_cpu.install()
    graphs_on_cpu.install()

from megatron.core import dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core import distributed as data_parallel  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.num_microbatches_calculator import (  # noqa: E402
    reconfigure_num_microbatches_calculator,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.packed_seq_params import PackedSeqParams  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import TransformerConfig, cuda_graphs  # noqa: E402

# Without Apex, Megatron's own output layer refuses the option. Each model turns it off there.
tensor_parallel.layers._grad_accum_fusion_available = True

LENGTH, BATCH, MICROBATCHES, VOCABULARY = 16, 2, 2, 64
COMMON = {
    **{"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2},
    **{"ffn_hidden_size": 48, "gated_linear_unit": True, "activation_func": functional.silu},
    **{"normalization": "RMSNorm", "hidden_dropout": 0, "attention_dropout": 0},
    **{"init_method_std": 0.1, "add_bias_linear": False, "add_qkv_bias": True},
}
MOE = {
    **{"num_moe_experts": 4, "moe_router_topk": 2, "moe_grouped_gemm": True},
    **{"moe_token_dispatcher_type": "alltoall", "moe_aux_loss_coeff": 0.01},
}
FUSIONS = {
    **{"apply_rope_fusion": True, "gradient_accumulation_fusion": True},
    **{"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"},
    **{"moe_permute_fusion": True, "moe_router_fusion": True, "fused_residual_rmsnorm": True},
}
JOINED_ROPE = {"apply_rope_fusion": True, "fused_single_qkv_rope": True}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
RECIPES = {
    name: BF16 | {"fp8": "hybrid", "fp8_recipe": name, "fp8_amax_history_len": 4}
    for name in ("delayed", "tensorwise", "blockwise")
}
RECOMPUTATION = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTATION["recompute_num_layers"] = 1
# Between two runs that do the same. On a GPU some sums have no fixed order.
REPEATED = 0 if DEVICE == "cpu" else 1e-2
SIZES = [
    f"{kind}_parallel_size"
    for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
]


@functools.cache
def find_group(ranks, create=dist.new_group):
    return create(list(ranks))


# Each model makes dozens of groups, which are slow to open and whose threads never rest.
dist.new_group = lambda ranks, *args, **options: find_group(tuple(ranks))


class Run:
    """A model under Megatron's DDP and distributed optimizer."""

    def __init__(
        self,
        *,
        own_layers=False,
        op_fuser=False,
        weights=None,
        optimizer=None,
        layout="dp_reshardable",
        positions="rope",
        **options,
    ):
        self.layout = layout
        parallel_state.destroy_model_parallel()
        sizes = {name: options.get(name, 1) for name in SIZES}
        parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
        # A router's weight is drawn on the CPU.
        torch.manual_seed(1)
        is_ours = options.get("use_te_rng_tracker", False)
        tensor_parallel.model_parallel_cuda_manual_seed(1, is_ours, force_reset_rng=True)
        dtype = options.get("params_dtype", torch.float32)
        self.config = config = TransformerConfig(**COMMON | options, pipeline_dtype=dtype)
        config.finalize_model_grads_func = data_parallel.finalize_model_grads
        experts = config.num_moe_experts
        if own_layers:
            spec = gpt_layer_specs.get_gpt_layer_local_spec(experts, normalization="RMSNorm")
        else:
            spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
                experts, config.moe_grouped_gemm, use_te_op_fuser=op_fuser
            )
        self.model = GPTModel(
            *(config, spec, VOCABULARY, LENGTH),
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            position_embedding_type=positions,
        ).to(DEVICE)
        if config.bf16:
            self.model.bfloat16()
        if self.model.post_process:
            self.model.output_layer.gradient_accumulation_fusion = False
        if weights:
            self.load(weights)
        shared = {"use_distributed_optimizer": True}
        ddp_config = data_parallel.DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=True,
            fp8_param_gather=config.fp8_param,
            delay_wgrad_compute=config.delay_wgrad_compute,
            **shared,
        )
        self.wrapped = data_parallel.DistributedDataParallel(config, ddp_config, self.model)
        config.no_sync_func = self.wrapped.no_sync
        optimizer_config = OptimizerConfig(
            lr=0.01,
            bf16=config.bf16,
            params_dtype=dtype,
            fp8_recipe=config.fp8 and config.fp8_recipe,
            **shared,
            **(optimizer or {}),
        )
        self.optimizer = get_megatron_optimizer(
            optimizer_config, [self.wrapped], use_gloo_process_groups=False
        )

    def _describe(self, with_optimizer, is_loading):
        state = {"model": self.model.sharded_state_dict()}
        if with_optimizer:
            metadata = {"distrib_optim_sharding_type": self.layout}
            state["optimizer"] = self.optimizer.sharded_state_dict(
                state["model"], is_loading=is_loading, metadata=metadata
            )
        return state

    def save(self, name, with_optimizer=False):
        (FOLDER / name).mkdir(exist_ok=True)
        state = self._describe(with_optimizer, is_loading=False)
        if DEVICE == "cpu":
            # On a GPU, the copy to the host decodes quantized weights.
            dist_checkpointing.utils.force_all_tensors_to_non_fp8(state)
        dist_checkpointing.save(state, str(FOLDER / name))
        return name

    def load(self, name, with_optimizer=False):
        state = self._describe(with_optimizer, is_loading=True)
        loaded = dist_checkpointing.load(state, str(FOLDER / name))
        self.model.load_state_dict(loaded["model"])
        if with_optimizer:
            self.optimizer.load_state_dict(loaded["optimizer"])

    def _forward(self, batches, model):
        tokens, packed = next(batches)
        inputs, labels, options = tokens[:, :-1], tokens[:, 1:], {}
        if (ranks := self.config.context_parallel_size) > 1:
            rank = parallel_state.get_context_parallel_rank()
            runs = [each.chunk(2 * ranks, 1) for each in (inputs, labels)]
            inputs, labels = (torch.cat([each[rank], each[-1 - rank]], 1) for each in runs)
        if packed:
            sums = torch.arange(BATCH + 1, dtype=torch.int32, device=DEVICE) * LENGTH
            options["packed_seq_params"] = PackedSeqParams(
                "thd", sums, sums, None, None, LENGTH, LENGTH
            )
            inputs, labels = inputs.reshape(1, -1), labels.reshape(1, -1)
        losses = model(inputs.contiguous(), None, None, labels=labels.contiguous(), **options)
        count = torch.tensor(labels.numel(), dtype=torch.int32, device=DEVICE)
        return losses, lambda losses: (losses.sum(), count, {"loss": losses.mean().detach()})

    def differentiate(self, packed=False):
        """The mean loss. All ranks have the same tokens."""
        shape, generator = (MICROBATCHES, BATCH, LENGTH + 1), torch.Generator().manual_seed(2)
        tokens = torch.randint(VOCABULARY, shape, generator=generator).to(DEVICE)
        self.wrapped.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.model.set_is_first_microbatch()
        results = get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=((each, packed) for each in tokens),
            model=self.wrapped,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        sums = torch.tensor(
            [sum(float(each["loss"]) for each in results), len(results) + 0.0], device=DEVICE
        )
        dist.all_reduce(sums)
        return float(sums[0] / sums[1])

    def train(self, steps, **options):
        """Each step's loss, and the norm of its gradient."""
        history = []
        for _ in range(steps):
            loss = self.differentiate(**options)
            succeeded, norm, _ = self.optimizer.step()
            assert succeeded
            history.append((loss, float(norm)))
        return torch.tensor(history)

    def list_scales(self):
        """By each module's place in the whole model. Experts have a column each."""
        return {
            name: torch.cat([each.fp8_scale[:, None], each.fp8_amax_history], 1).cpu()
            for name, each in self.model.named_modules()
            if hasattr(each, "fp8_scale")
        }


def name_gradients(run):
    """Under the names that Megatron's own layers have."""
    renames = (
        (r"self_attention.linear_qkv.layer_norm_", "input_layernorm."),
        (r"mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."),
        (r"experts.(linear_fc\d).weight(\d)", r"experts.local_experts.\2.\1.weight"),
    )
    named = {}
    for name, parameter in run.model.named_parameters():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        named[name] = parameter
    return named


def assert_close(ours, expected, tolerance):
    torch.testing.assert_close(ours, expected, rtol=tolerance, atol=0)


def own_layers():
    """Unquantized, each gradient is that of Megatron's own layers."""
    for kind in ({}, MOE):
        theirs = Run(own_layers=True, **kind | {"moe_grouped_gemm": False})
        parameters = name_gradients(theirs)
        loss = theirs.differentiate()
        variants = [({}, False), (FUSIONS | RECOMPUTATION, False), (FUSIONS, True)]
        variants += [] if kind else [({"op_fuser": True} | JOINED_ROPE, False)]
        for options, packed in variants:
            ours = Run(**kind, **options)
            assert name_gradients(ours).keys() == parameters.keys()
            for name, parameter in name_gradients(ours).items():
                parameter.data.copy_(parameters[name])
            assert abs(ours.differentiate(packed) - loss) < 1e-4
            for name, parameter in name_gradients(ours).items():
                expected = parameters[name].main_grad
                error = (parameter.main_grad - expected).norm() / expected.norm()
                assert error < (1e-4 if DEVICE == "cpu" else 1e-2), (name, options, packed, error)


def recipes():
    """Each follows BF16, also on packed sequences, and recomputation changes no bit."""
    for kind in ({}, MOE):
        reference = Run(**kind, **BF16).train(3)
        assert reference[-1, 0] < 0.9 * reference[0, 0]
        for options in RECIPES.values():
            history = Run(**kind, **options, **FUSIONS).train(3)
            assert_close(history[:, 0], reference[:, 0], 0.03)
            assert not torch.equal(history, reference)
            again = Run(**kind, **options, **FUSIONS, **RECOMPUTATION)
            assert_close(again.train(3), history, REPEATED)
            # Tokens are then in another order, in sums and in blocks.
            packed = Run(**kind, **options, **FUSIONS).train(3, packed=True)
            assert_close(packed[:, 0], history[:, 0], 0.02)


def selective_recomputation():
    """Megatron frees the results of norms and activations, and repeats those in a hook."""
    options = MOE | RECIPES["tensorwise"]
    selective = {
        "recompute_granularity": "selective",
        "recompute_modules": ["layernorm", "moe_act"],
    }

    def refill(freed, recomputed):
        freed.untyped_storage().resize_(recomputed.untyped_storage().nbytes())
        freed.untyped_storage().copy_(recomputed.untyped_storage())

    # Megatron's own function for this is C++, which it would compile for a minute.
    with mock.patch.object(tensor_parallel.random, "_get_share_storage", return_value=refill):
        history = Run(**options, **selective).train(2)
    assert_close(history, Run(**options).train(2), REPEATED)


def direct_calls():
    """Megatron's router takes general_gemm, which asks PyTorch for no more than it would itself."""
    from megatron.core.tensor_parallel import generalized_tensor_parallelism, inference_layers
    from megatron.core.transformer.moe import moe_utils
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += not op.is_view
            return op(*args, **kwargs or {})

    def route(tensors, dtype):
        leaves = [each.detach().requires_grad_() for each in tensors]
        with Counter() as counter:
            y = moe_utils.router_gating_linear(*[*leaves, None][:3], dtype)
            results = y, *torch.autograd.grad(y, leaves, y.detach())
        return results, counter.count

    # These need more of the extension than there is, and must go on saying so.
    assert not inference_layers.HAVE_TE
    assert not generalized_tensor_parallelism.HAVE_TE
    assert moe_utils.te_general_gemm
    torch.manual_seed(0)
    tensors = [torch.randn(shape).bfloat16().to(DEVICE) for shape in ((5, 2, 32), (4, 32), (4,))]
    for dtype in (torch.bfloat16, torch.float32):
        for given in (tensors, tensors[:2]):
            ours, count = route(given, dtype)
            with mock.patch.object(moe_utils, "te_general_gemm", None):
                expected, own_count = route(given, dtype)
            torch.testing.assert_close(ours, expected)
            assert count <= own_count, (dtype, count, own_count)


def packed_batches():
    """Megatron cuts each document of a batch for context parallelism."""
    from megatron.core import utils

    tokens = torch.arange(12, device=DEVICE)[None]
    sums = torch.tensor([[0, 4, 12]], dtype=torch.int32, device=DEVICE)
    batch = {"tokens": tokens, "cu_seqlens": sums, "cu_seqlens_padded": None}
    own = utils._get_batch_on_this_cp_rank_per_document_balancing(batch, dist.group.WORLD)
    assert own["tokens"].tolist() == [[[0, 3, 4, 5, 10, 11], [1, 2, 6, 7, 8, 9]][dist.get_rank()]]


def offloading():
    offloaded = Run(**BF16, cpu_offloading=True, cpu_offloading_num_layers=1).train(2)
    assert_close(offloaded, Run(**BF16).train(2), REPEATED)


def delayed_weight_gradients():
    """Megatron's hooks must hear of the experts' gradients, whether or not those are fused."""
    for fusions in ({}, FUSIONS):
        options = MOE | RECIPES["delayed"] | fusions
        delayed = Run(overlap_dispatch_backward_with_experts_wgrad=True, **options).train(2)
        assert_close(delayed, Run(**options).train(2), REPEATED)


def dropout():
    """With LayerNorm, biases and GELU. A recomputed layer draws the same masks."""
    options = RECIPES["delayed"] | {"hidden_dropout": 0.1, "attention_dropout": 0.1}
    options |= {"normalization": "LayerNorm", "add_bias_linear": True}
    options |= {"gated_linear_unit": False, "activation_func": functional.gelu}
    history = Run(**options).train(2)
    assert history[1, 0] < 0.9 * history[0, 0]
    assert_close(Run(**options, **RECOMPUTATION).train(2), history, REPEATED)


def train_in_graphs(kind, **options):
    """The run, and the history of one step before the capture and of two after it."""
    cuda_graphs.delete_cuda_graphs()
    # As Megatron's script does. A capture cannot involve the default stream.
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())
    run = Run(cuda_graph_impl=kind, cuda_graph_warmup_steps=1, use_te_rng_tracker=True, **options)
    before = run.train(1)
    if kind == "transformer_engine":
        batches = {"global_batch_size": MICROBATCHES * BATCH, "micro_batch_size": BATCH}
        reconfigure_num_microbatches_calculator(0, **batches, data_parallel_size=1)
        cuda_graphs.TECudaGraphHelper(
            [run.wrapped], run.config, LENGTH, BATCH, [run.optimizer]
        ).create_cudagraphs()
    calls = []
    for layer in run.model.decoder.layers:
        layer.self_attention.linear_qkv.register_forward_hook(lambda *_: calls.append(None))
    history = torch.cat([before, run.train(2)])
    assert bool(calls) == (kind == "none"), "a replay runs no module"
    return run, history


def compare_graphs(variants):
    """A graph casts the weights for each microbatch, so delayed scaling does the same without."""
    if DEVICE == "cpu":
        # The CPU's generators lack the methods that it calls.
        cuda_graphs._ensure_generator_state_is_cudagraph_safe = lambda generator: generator
    # Two runs then agree in every bit on a GPU too.
    torch.use_deterministic_algorithms(True, warn_only=True)
    for options in variants:
        uncached = {"disable_parameter_transpose_cache": options.get("fp8_recipe") == "delayed"}
        eager, expected = train_in_graphs("none", **options | uncached)
        scales, kinds = eager.list_scales(), ("transformer_engine", "local")
        if "num_moe_experts" in options:
            # The experts stay outside the graphs.
            scopes = {"cuda_graph_modules": ["attn", "moe_router", "moe_preprocess"]}
            options, kinds = options | uncached | scopes, kinds[:1]
        if options.get("hidden_dropout"):
            # Megatron's own warming up advances the generators, so later masks are others.
            kinds = kinds[:1]
        for kind in kinds:
            run, history = train_in_graphs(kind, **options)
            assert_close(history, expected, 0)
            assert_close(run.list_scales(), scales, 0)
    torch.use_deterministic_algorithms(False)


def graphs():
    """Both kinds of graphs for each layer change no loss, no gradient's norm and no scale."""
    delayed = RECIPES["delayed"] | FUSIONS
    compare_graphs([delayed, delayed | {"op_fuser": True}, RECIPES["tensorwise"]])


def more_graphs():
    """For a GPU. The CPU's stand-in for graphs cannot replay random numbers."""
    drops = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
    others = [RECIPES["delayed"] | FUSIONS | each for each in (MOE, {"fp8_param": True}, drops)]
    compare_graphs([BF16 | FUSIONS, *others])


def parallel_graphs():
    delayed = RECIPES["delayed"] | FUSIONS
    # Megatron's local graphs fail on a table of angles that a pipeline's microbatches share.
    pipeline = delayed | {"pipeline_model_parallel_size": 2, "positions": "none"}
    compare_graphs([pipeline] if DEVICE == "cpu" else [delayed, pipeline])


def benchmark():
    from bench import megatron_step

    parallel_state.destroy_model_parallel()
    config = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": VOCABULARY}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    losses = []
    for rows in megatron_step.list_turns(config, BATCH, LENGTH, DEVICE, losses):
        # A graph of the whole iteration is captured in the fourth step.
        for step in [build() for build in rows.values()] * (5 if DEVICE == "cuda" else 3):
            step()
    assert len(losses) > 1
    assert all(0 < each[-1] < each[0] for each in losses), losses


def parallelism():
    """Each kind trains as data parallelism does, from a checkpoint that it reshards."""
    for kind, layouts in (({}, SIZES[:3]), (MOE, SIZES[3:])):
        reference = Run(**kind)
        name = reference.save(f"start-{len(kind)}")
        expected = reference.train(2)
        for size in layouts:
            layout = {size: 2, "sequence_parallel": size == SIZES[0], **kind, **FUSIONS}
            assert_close(
                Run(weights=name, **layout).train(2), expected, 1e-3 if DEVICE == "cpu" else 2e-2
            )
            quantized = Run(weights=name, **layout, **RECIPES["delayed"]).train(2)
            assert_close(quantized[:, 0], expected[:, 0], 0.03)
        if not kind:
            for comm_type, packed in ((None, True), ("all_gather", False), ("a2a", False)):
                run = Run(weights=name, context_parallel_size=2, cp_comm_type=comm_type, **FUSIONS)
                assert_close(
                    run.train(2, packed=packed), expected, 1e-3 if DEVICE == "cpu" else 2e-2
                )


def checkpoints():
    """A run resumes with its scales, and each expert's go to the rank that gets that expert."""
    options = MOE | RECIPES["delayed"]
    first = Run(**options)
    first.train(2)
    scales, name = first.list_scales(), first.save("trained", with_optimizer=True)
    assert all((each[:3, 0] != 1).all() for each in scales.values())
    history = first.train(2)
    second = Run(**options)
    second.load(name, with_optimizer=True)
    assert_close(second.list_scales(), scales, 0)
    assert_close(second.train(2), history, REPEATED)
    spread = Run(weights=name, expert_model_parallel_size=2, **options)
    for path, own in spread.list_scales().items():
        whole = scales[path]
        if "experts" in path:
            whole = whole.unflatten(0, (3, 2, 2))[:, dist.get_rank()].flatten(0, 1)
        assert_close(own, whole, 0)


def precision_aware_optimizer():
    """By default it keeps the low half of each master. Its checkpoints resume."""
    aware, halves = {"use_precision_aware_optimizer": True}, {"exp_avg_sq_dtype": torch.float16}
    narrow, wide = Run(**BF16).train(4), Run().train(4)
    for at, (options, optimizer, layout) in enumerate(
        (
            (BF16, {}, "dp_reshardable"),
            # This layout has everything in FP32, the remainders too.
            (BF16, halves, "fully_reshardable"),
            (BF16, {"main_params_dtype": torch.float16}, "dp_reshardable"),
            ({}, halves, "dp_reshardable"),
        )
    ):
        first, second = (Run(**options, optimizer=aware | optimizer, layout=layout) for _ in "12")
        start, name = first.train(2), first.save(f"aware-{at}", with_optimizer=True)
        history = first.train(2)
        assert_close(torch.cat([start, history])[:, 0], (narrow if options else wide)[:, 0], 2e-3)
        second.load(name, with_optimizer=True)
        assert_close(second.train(2), history, REPEATED)

    # Under this recipe Megatron saves and loads the codes of the moments without their scales.
    run = Run(**RECIPES["tensorwise"], optimizer=aware | halves)
    run.train(1)
    run.load(run.save("codes", with_optimizer=True), with_optimizer=True)
    with pytest.raises(RuntimeError, match="without their scale"):
        run.train(1)
    with pytest.raises(NotImplementedError, match="gathered as codes"):
        Run(**RECIPES["delayed"], fp8_param=True, optimizer=aware).train(1)


@contextlib.contextmanager
def count_gathered_bytes():
    from megatron.core.distributed import param_and_grad_buffer as buffers

    counts, gather = [], buffers.dist_all_gather_func

    def count(whole, *args, **kwargs):
        counts.append(whole.nbytes)
        return gather(whole, *args, **kwargs)

    with mock.patch.object(buffers, "dist_all_gather_func", count):
        yield counts


def quantized_gathers():
    """fp8_param_gather saves a byte for each weight, and multiplies by the same codes."""
    for name, recipe in RECIPES.items():
        histories, sent = [], []
        for is_quantized in (False, True):
            run = Run(fp8_param=is_quantized, **MOE, **recipe)
            with count_gathered_bytes() as counts:
                histories.append(run.train(3))
            sent.append(sum(counts) // 3)
        weights = [
            p for at, p in run.model.named_parameters() if re.search(r"linear_\w+\.weight", at)
        ]
        assert sent[0] - sent[1] == sum(map(torch.numel, weights)), sent
        is_exact = name != "delayed" and DEVICE == "cpu"
        assert_close(*[each[:, 0] for each in histories], 0 if is_exact else 0.03)
    trained, saved = [each.dequantize() for each in weights], run.save("quantized")
    run.train(1)
    run.load(saved)
    # This must not bring back the codes from before the load.
    run.wrapped.start_param_sync(force_sync=True)
    assert_close([each.dequantize() for each in weights], trained, 0)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    backend = "cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo"
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group(backend, f"file://{FOLDER}/store", **place)
    for case in sys.argv[3:]:
        globals()[case]()
    dist.barrier()
    dist.destroy_process_group()
