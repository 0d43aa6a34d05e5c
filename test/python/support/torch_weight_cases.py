"""Weights and checkpoints on two ranks. The workers of test_torch_distributed.py run these."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import te_mlir.pytorch as te
from te_mlir.common import recipe
from torch_support import RECIPES, assert_identical, draw, error


def build(device, seed, is_quantized=True):
    torch.manual_seed(seed)
    with te.quantized_model_init(is_quantized, RECIPES["delayed"]):
        return torch.nn.Sequential(te.Linear(32, 32, parameters_split="ab", device=device))


def train(model, device, gain=1, scaling=RECIPES["delayed"]):
    x = gain * draw(8, 32, device=device, dtype=torch.float32)
    with te.autocast(recipe=scaling):
        y = model(x)
    y.backward(x)
    torch.optim.SGD(model.parameters(), lr=1e-4).step()
    model.zero_grad()
    return model


def check_collectives(device):
    weight, first = (build(device, seed)[0].b_weight.detach() for seed in (dist.get_rank(), 0))
    dist.broadcast(weight, 0)
    assert error(weight, first) < 0.04
    dist.all_reduce(weight, async_op=True).wait()
    assert error(weight, 2 * first) < 0.06


def check_ddp(device):
    model = train(build(device, 0), device)
    before = {key: each.clone() for key, each in model.state_dict().items()}
    DistributedDataParallel(model)
    assert_identical(dict(model.state_dict()), before)

    model, gain = build(device, 0, is_quantized=False), 1 + dist.get_rank()
    wrapped, alone = DistributedDataParallel(model), build(device, 0, is_quantized=False)
    for each in (wrapped, wrapped, alone, alone):
        train(each, device, gain, recipe.DelayedScaling(amax_history_len=4, reduce_amax=False))
    assert_identical(model[0].fp8_amax_history[0], alone[0].fp8_amax_history[0])


def check_checkpoints(mesh, device, folder):
    def shard(model):
        return fully_shard(model, mesh=mesh)

    for index, (wrap, is_quantized) in enumerate(
        [(DistributedDataParallel, False), (DistributedDataParallel, True), (shard, False)]
    ):
        model, new = (wrap(build(device, seed, is_quantized)) for seed in (0, 1))
        dcp.save(get_model_state_dict(train(model, device)), checkpoint_id=f"{folder}/{index}")
        own = get_model_state_dict(new)
        dcp.load(own, checkpoint_id=f"{folder}/{index}")
        set_model_state_dict(new, own, options=StateDictOptions(strict=not is_quantized))
        assert_same_shards(new, model)

    model, new = train(build(device, 0), device), build(device, 1)
    whole = model.state_dict() if dist.get_rank() == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(new, whole, options=options)
    assert_same_shards(new, model)


def assert_same_shards(*models):
    assert_identical(
        *(
            {key: getattr(x, "_local_tensor", x) for key, x in model.state_dict().items()}
            for model in models
        )
    )


def check_all(mesh, device, folder):
    check_collectives(device)
    check_ddp(device)
    check_checkpoints(mesh, device, folder)
