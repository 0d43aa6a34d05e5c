"""FSDP2's quantized gathers, DTensor's styles and the sharded functions, on each of two ranks.

Four ranks try only the gathers and the rings.
Run it as `python torch_sharding_cases.py FOLDER DEVICE styles|others`.
"""

import contextlib
import copy
import gc
import itertools
import os
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, parallel

import te_mlir.pytorch as te
from te_mlir.pytorch import ops, tensor_parallel
from te_mlir.pytorch.tensor import utils
from torch_parallel_cases import share
from torch_ring_cases import check_rings
from torch_support import RECIPES, assert_identical, autocast, draw

SPLITS = [3, 13]


class Model(nn.Module):
    """Its GEMMs have joined weights, stacked ones, and blocks that the ranks' shards cut."""

    def __init__(self, device):
        super().__init__()
        options = {"device": device, "bias": False}
        drops = {"hidden_dropout": 0, "attention_dropout": 0}
        self.layer = te.TransformerLayer(32, 144, 2, **drops, **options)
        self.experts = te.GroupedLinear(2, 32, 16, **options)

    def forward(self, x):
        return self.experts(self.layer(x).flatten(0, 1), SPLITS)


@contextlib.contextmanager
def count_gathered_bytes():
    counts, gather = [], dist.all_gather_into_tensor

    def count(output_tensor, *args, **kwargs):
        counts.append(output_tensor.nbytes)
        return gather(output_tensor, *args, **kwargs)

    with mock.patch.object(dist, "all_gather_into_tensor", count):
        yield counts


def join_shards(sharded):
    """Through the host, since a GPU's ranks may have a backend for each device."""
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, sharded.to_local().cpu())
    return torch.cat(shards).to(sharded.device)


def check_quantized_gathers(mesh, device):
    """The results are those of one process that keeps the same weights quantized."""
    x = draw(8, 2, 32, device=device)
    for name in ("delayed", "current", "block") if device == "cpu" else ("delayed",):
        with te.quantized_model_init(recipe=RECIPES[name]):
            single, sharded = Model(device).bfloat16(), Model(device if name == "block" else "meta")
        for module in (sharded.layer, sharded):
            policy = MixedPrecisionPolicy(torch.bfloat16)
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        sharded.to_empty(device=device)
        for seed in range(2):
            for index, (own, shard) in enumerate(
                zip(single.parameters(), sharded.parameters(), strict=True)
            ):
                values = draw(*own.shape, device=device, seed=10 * seed + index) * (index + 1) / 50
                own.detach().copy_(values)
                shard.to_local().detach().copy_(share(values))
            with count_gathered_bytes() as counts, warnings.catch_warnings():
                warnings.filterwarnings("error", ".*ordinary weights")
                for model in (single, sharded):
                    model.zero_grad()
                    with autocast(name):
                        model.y = model(x)
                    model.y.backward(model.y.detach())
            assert_identical(sharded.y, single.y)
            gradients = [join_shards(each.grad).bfloat16() for each in sharded.parameters()]
            # On a GPU attention adds up a gradient in no fixed order.
            slack = {"rtol": 0, "atol": 0} if device == "cpu" else {"rtol": 0.3, "atol": 0.3}
            for ours, its in zip(gradients, single.parameters(), strict=True):
                torch.testing.assert_close(
                    ours / its.grad.max(), its.grad / its.grad.max(), **slack
                )
            # One byte for each element of a weight and two for a norm's, forward and backward.
            sizes = [each.numel() * (3 - each.dim()) for each in single.parameters()]
            assert sum(counts) == 2 * sum(sizes)
        assert not any(
            each.untyped_storage().nbytes()
            for each in sharded.layer._fsdp_gather._storage.tensors.values()
        )


def check_unquantized_gathers(mesh, device):
    """Uneven shards, tied weights and MXFP8 are gathered as they are."""
    for name, outputs, is_tied in (
        ("current", 33, False),
        ("current", 32, True),
        ("mxfp8", 32, False),
    ):
        with te.quantized_model_init(recipe=RECIPES[name]):
            model = te.Linear(32, outputs, device=device)
        if is_tied:
            model.weight = nn.Parameter(torch.ones_like(model.weight))
        fully_shard(model, mesh=mesh)
        with warnings.catch_warnings(record=True, action="always") as caught:
            model(torch.ones(4, 32, device=device)).sum().backward()
        assert any("ordinary weights" in str(each.message) for each in caught)


def check_master_slices(device):
    """Without post_all_gather_processing. One rank has no part of the second weight."""
    rank = dist.get_rank()
    with te.quantized_model_init(recipe=RECIPES["current"]):
        model, expected = (te.GroupedLinear(2, 32, 16, device=device).bfloat16() for _ in range(2))
    weights, buffer = (
        [model.weight0, model.weight1],
        torch.empty(1024, dtype=torch.uint8, device=device),
    )
    for weight, part in zip(weights, buffer.chunk(2), strict=True):
        utils.replace_raw_data(weight, part)
    masters = draw(1024, device=device, dtype=torch.float32)
    slices = (
        ([masters[:100], None], [0, None])
        if rank
        else ([masters[100:512], masters[512:]], [100, 0])
    )
    utils.cast_master_weights_to_fp8(weights, *slices, dist.group.WORLD)
    dist.broadcast(buffer[:100], 1)
    dist.broadcast(buffer[100:], 0)
    for weight, values in zip(
        (expected.weight0, expected.weight1), masters.view(2, 16, 32), strict=True
    ):
        weight.detach().copy_(values)
    x = draw(16, 32, device=device)
    assert_identical(model(x, SPLITS), expected(x, SPLITS))


def differentiate(model, x, rows=slice(None)):
    x = x[rows].clone().requires_grad_()
    y = model(x)
    y.sin().sum().backward()
    return y.detach(), x.grad


def check_styles(mesh, device):
    """On our modules and on a converted model, with and without sharded sequences."""
    torch.manual_seed(0)
    ours = nn.Sequential(te.RMSNorm(16), te.LayerNormLinear(16, 32), nn.Tanh(), te.Linear(32, 16))
    theirs = nn.Sequential(nn.RMSNorm(16), nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
    x, own = (
        draw(4, 6, 16, device=device, dtype=torch.float32),
        slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2),
    )
    for single, styles in ((ours.to(device), tensor_parallel), (theirs.to(device), parallel)):
        for parameter in single.parameters():
            nn.init.normal_(parameter, std=0.3)
        models = [copy.deepcopy(single) for _ in range(2)]
        expected = differentiate(single, x)
        plans = [
            {"1": styles.ColwiseParallel(), "3": styles.RowwiseParallel()},
            {
                "0": parallel.SequenceParallel(sequence_dim=0),
                "1": styles.ColwiseParallel(input_layouts=Shard(0)),
                "3": styles.RowwiseParallel(output_layouts=Shard(0)),
            },
        ]
        for model, plan, rows in zip(models, plans, (slice(None), own), strict=True):
            parallel.parallelize_module(
                te.convert(model) if single is theirs else model, mesh, plan
            )
            torch.testing.assert_close(
                differentiate(model, x, rows), [each[rows] for each in expected]
            )
            for sharded, whole in zip(model.parameters(), single.parameters(), strict=True):
                gradient = getattr(sharded.grad, "full_tensor", sharded.grad.clone)()
                torch.testing.assert_close(gradient, whole.grad)
            with autocast("current"):
                error = (model(x[rows]) - expected[0][rows]).norm() / expected[0][rows].norm()
            assert 1e-3 < error < 0.1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def check_styles_inside_layers(mesh, device):
    torch.manual_seed(0)
    single = nn.Sequential(Block(), Block()).to(device)
    model, x = te.convert(copy.deepcopy(single)), draw(4, 16, device=device, dtype=torch.float32)
    plan = {"*.up": parallel.ColwiseParallel(), "*.down": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh, plan)
    expected = differentiate(single, x)
    torch.testing.assert_close(differentiate(model, x), expected)
    with autocast("current"):
        assert 1e-3 < (model(x) - expected[0]).norm() / expected[0].norm() < 0.1


def check_cross_entropy(device):
    logits = 9 * draw(6, 2, 40, device=device, dtype=torch.float32)
    target, own = (
        torch.arange(12, device=device).view(6, 2) * 3,
        slice(20 * dist.get_rank(), 20 * dist.get_rank() + 20),
    )
    target[2, 0] = -100
    loss, gradient = differentiate(lambda x: te.parallel_cross_entropy(x, target, 0.1), logits)
    group = dist.group.WORLD
    ours = differentiate(
        lambda x: te.parallel_cross_entropy(x, target, 0.1, False, group), logits[..., own]
    )
    torch.testing.assert_close(ours, (loss, gradient[..., own]), rtol=1e-4, atol=1e-4)


def check_operations(device):
    """Collectives in a Sequential, a shared amax, and weight gradients that gather later."""
    x, rank = draw(8, 2, 32, device=device, dtype=torch.float32), dist.get_rank()
    chain = ops.Sequential(
        ops.AllGather(), ops.ConstantScale(1.5), ops.ReduceScatter(), ops.AllReduce()
    )
    with pytest.raises(RuntimeError, match="different programs"):
        ops.Sequential(ops.ConstantScale(rank + 2), ops.AllReduce())(x)
    torch.testing.assert_close(chain(x.chunk(2)[rank]), 3 * sum(x.chunk(2)))
    quantizer = te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3)
    expected, quantizer.with_amax_reduction = quantizer(x).dequantize().chunk(2)[rank], True
    assert_identical(quantizer(x.chunk(2)[rank]).dequantize(), expected)
    gradients, options = (
        [],
        {"set_parallel_mode": True, "sequence_parallel": True, "device": device},
    )
    for delays in (False, True):
        torch.manual_seed(0)
        model = te.LayerNormMLP(
            32, 64, tp_group=dist.group.WORLD, delay_wgrad_compute=delays, **options
        )
        with autocast("current"):
            differentiate(model, x.chunk(2)[rank])
        model.backward_dw()
        gradients.append([each.grad for each in model.parameters()])
    assert_identical(*gradients)


def check_linear_functions(device):
    """They communicate as the operation does."""
    for mode, by_rows in itertools.product(("column", "row"), (False, True)):
        options = {"tensor_parallel_mode": mode, "sequence_parallel": by_rows}
        torch.manual_seed(dist.get_rank())
        linear = ops.BasicLinear(16, 8, device=device, **options)
        x = torch.randn(4, linear.in_features, device=device, requires_grad=True)
        expected = linear(x)
        expected.backward(seed := torch.randn_like(expected))
        y, *saved = linear._functional_forward(x, linear.weight, **options)
        gradients = linear._functional_backward(seed, *saved, **options)
        torch.testing.assert_close((y, *gradients), (expected, x.grad, linear.weight.grad))


def check_others(mesh, device):
    ranks = dist.get_world_size()
    check_quantized_gathers(mesh, device)
    check_rings(device)
    if ranks == 2:
        check_master_slices(device)
        check_cross_entropy(device)
    # These do nothing on a GPU that they do not do here, and each plan costs a GPU test seconds.
    if ranks == 2 and device == "cpu":
        check_unquantized_gathers(mesh, device)
        check_operations(device)
        check_linear_functions(device)


def work(folder, device, cases):
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    if cases == "styles":
        check_styles(mesh, device)
        check_styles_inside_layers(mesh, device)
    else:
        check_others(mesh, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    work(*sys.argv[1:])
    gc.collect()  # The wrapped models keep the group, and so its threads, until they are collected.
