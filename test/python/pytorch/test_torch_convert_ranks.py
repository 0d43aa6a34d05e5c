"""A converted model under DDP and FSDP2 on two processes, against one process."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import te_mlir.pytorch as te
from frontend_recipes import exact_recipe
from model_families import build_model, make_batch

CASES = {"llama": ("ddp that searches", "fsdp2 before converting"), "qwen3_moe": ("ddp", "fsdp2")}


def convert(model):
    # In a cold slot, each rank would round its rows under a scale of its own.
    return te.convert(model, recipe=exact_recipe("delayed"))


def wrap(model, wrapper):
    if wrapper.startswith("ddp"):
        searches = wrapper != "ddp"
        return torch.nn.parallel.DistributedDataParallel(
            convert(model), find_unused_parameters=searches
        )
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    convert(model) if wrapper == "fsdp2" else None
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model if wrapper == "fsdp2" else convert(model)


def train(model, share, ranks):
    """The gradients of the last of three steps, and the scales after it."""
    for index in range(3):
        model.zero_grad()
        batch = make_batch("llama", padding=0, length=6 + index)
        model(
            **{name: each[share] for name, each in batch.items()}, num_items_in_batch=1
        ).loss.backward()
    gradients = [each.grad for each in model.parameters()]
    gradients = [each.full_tensor() if hasattr(each, "to_local") else each for each in gradients]
    scales = [each for key, each in te.get_scaling_state(model).items() if key.endswith("scale")]
    return ranks * torch.cat([each.flatten() for each in gradients]), torch.cat(scales)


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = {
        (family, wrapper): train(wrap(build_model(family), wrapper), slice(rank, rank + 1), 2)
        for family, wrappers in CASES.items()
        for wrapper in wrappers
    }
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    workers = [subprocess.Popen([sys.executable, __file__, rank, tmp_path]) for rank in "01"]
    try:
        expected = {each: train(convert(build_model(each)), slice(None), 1) for each in CASES}
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in range(2):
        for (family, wrapper), (gradient, scales) in torch.load(tmp_path / f"{rank}.pt").items():
            its_gradient, its_scales = expected[family]
            assert (gradient - its_gradient).norm() < 2e-3 * its_gradient.norm(), (family, wrapper)
            torch.testing.assert_close(scales, its_scales, rtol=2e-3, atol=0)


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
    gc.collect()  # The wrapped models keep the group, and so its threads, until they are collected.
