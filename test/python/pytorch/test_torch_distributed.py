"""Each kind of parallelism on two processes against one, over the loopback interface.

On a GPU both PyTorch's collectives and those of the plans use NCCL.
"""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import te_mlir.pytorch as te
import torch_parallel_cases
import torch_weight_cases
from frontend_recipes import exact_recipe
from harness.ranks import LOCAL_NCCL
from torch_support import RECIPES, assert_identical, descend, draw, error


def build(device):
    torch.manual_seed(0)
    options = {"hidden_dropout": 0, "attention_dropout": 0, "attn_input_format": "bshd"}
    layer = te.TransformerLayer(32, 64, 2, device=device, **options)
    return torch.nn.Sequential(layer, te.Linear(32, 16, device=device))


def gather(gradient):
    if not hasattr(gradient, "to_local"):
        return gradient.cpu()
    shards = [None, None]
    dist.all_gather_object(shards, gradient.to_local().cpu())
    return torch.cat(shards)


def train(model, forward, share, ranks):
    """The ranks' gradients are averaged, so each weighs its own by their number."""
    results, device = [], model[1].weight.device
    for index in range(3):
        x, dy = (draw(4, 8, n, device=device, seed=index, dtype=torch.float32) for n in (32, 16))
        # In a cold slot, each rank would round its rows under a scale of its own.
        with te.autocast(recipe=exact_recipe("delayed")):
            y = forward(x[share])
        y.backward(dy[share])
        gradients = [parameter.grad for parameter in model.parameters()]
        for gradient in gradients:
            gradient *= ranks
        whole = [gather(g) for g in gradients]
        scales = [layer.fp8_scale.cpu() for layer in model]
        results.append([torch.cat([each.flatten() for each in part]) for part in (whole, scales)])
        descend(model)
    return results


def check_quantized_weights(mesh, device):
    """Both ranks have the same batch, so their average is a single model's gradient."""
    x, results = draw(8, 32, device=device, dtype=torch.float32), []
    for wrapper in (None, "ddp", "fsdp2"):
        torch.manual_seed(0)
        with te.quantized_model_init(recipe=RECIPES["current"]):
            forward = model = te.Linear(32, 32, device=device)
        codes = weakref.ref(model._runner.storage)
        if wrapper == "ddp":
            forward = torch.nn.parallel.DistributedDataParallel(model)
        elif wrapper == "fsdp2":
            fully_shard(model, mesh=mesh)
            assert "weight" in model.state_dict()
        y = forward(x)
        y.backward(x)
        results.append((y.detach(), gather(model.weight.grad)))
        gc.collect()
        assert (codes() is None) == (wrapper == "fsdp2")
    torch.testing.assert_close(results[1:], [results[0]] * 2)


def check_fused_adam(mesh, device):
    """On uneven shards, of which one is empty. The last step follows a reload of the state."""
    x, results = draw(8, 32, device=device), []
    for is_sharded in (False, True):
        torch.manual_seed(0)
        layers = [te.Linear(*sizes, device=device) for sizes in ((32, 33), (33, 1))]
        model = torch.nn.Sequential(*layers).bfloat16()
        if is_sharded:
            fully_shard(model, mesh=mesh)
        optimizer = te.optimizers.FusedAdam(model.parameters(), lr=0.01, master_weights=True)
        for index in range(3):
            if index == 2 and is_sharded:
                saved = get_optimizer_state_dict(model, optimizer)
                optimizer = te.optimizers.FusedAdam(model.parameters(), master_weights=True)
                set_optimizer_state_dict(model, optimizer, saved)
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append([gather(each.detach()) for each in model.parameters()])
    assert_identical(*results)


def work(rank, folder, device):
    # Both use the first card, which NCCL allows only to ranks that it takes to be on two machines.
    os.environ.update(LOCAL_NCCL, NCCL_HOSTID=f"rank-{rank}")
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    share, results = slice(2 * rank, 2 * rank + 2), {}
    model = build(device)
    results["ddp"] = train(model, torch.nn.parallel.DistributedDataParallel(model), share, 2)
    model, mesh = build(device), DeviceMesh.from_group(dist.group.WORLD, device)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    results["fsdp2"] = train(model, model, share, 2)
    check_quantized_weights(mesh, device)
    check_fused_adam(mesh, device)
    torch_weight_cases.check_all(mesh, device, folder)
    torch_parallel_cases.check_all(device)
    torch.save(results, f"{folder}/{rank}.pt")
    # gloo's threads need the GIL to free a collective's tensors, and abort if Python is exiting.
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_match_one(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    workers = [
        subprocess.Popen([sys.executable, __file__, rank, tmp_path, device]) for rank in "01"
    ]
    try:
        model = build(device)
        expected = train(model, model, slice(None), 1)
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_identical(first, second)
    for wrapper in ("ddp", "fsdp2"):
        for (gradient, scales), (its_gradient, its_scales) in zip(
            first[wrapper], expected, strict=True
        ):
            assert error(gradient, its_gradient) < 2e-3, wrapper
            torch.testing.assert_close(scales, its_scales, rtol=2e-3, atol=0)


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
    gc.collect()  # The wrapped models keep the group, and so its threads, until they are collected.
