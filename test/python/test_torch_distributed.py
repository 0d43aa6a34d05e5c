"""DDP and FSDP2 on two processes against one, with gloo on the loopback interface."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import te_mlir.pytorch as te
from torch_support import assert_identical, autocast, descend, draw, error


def build():
    torch.manual_seed(0)
    options = {"hidden_dropout": 0, "attention_dropout": 0, "attn_input_format": "bshd"}
    layer = te.TransformerLayer(32, 64, 2, device="cpu", **options)
    return torch.nn.Sequential(layer, te.Linear(32, 16, device="cpu"))


def train(model, forward, share, ranks):
    """The ranks' gradients are averaged, so each weighs its own by their number."""
    results = []
    for index in range(3):
        x, dy = (draw(4, 8, n, device="cpu", seed=index, dtype=torch.float32) for n in (32, 16))
        with autocast("delayed"):
            y = forward(x[share])
        y.backward(dy[share])
        gradients = [parameter.grad for parameter in model.parameters()]
        for gradient in gradients:
            gradient *= ranks
        whole = [g.full_tensor() if hasattr(g, "full_tensor") else g for g in gradients]
        scales = [layer.fp8_scale for layer in model]
        results.append([torch.cat([each.flatten() for each in part]) for part in (whole, scales)])
        descend(model)
    return results


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    share, results = slice(2 * rank, 2 * rank + 2), {}
    model = build()
    results["ddp"] = train(model, torch.nn.parallel.DistributedDataParallel(model), share, 2)
    model, mesh = build(), init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    results["fsdp2"] = train(model, model, share, 2)
    with pytest.raises(NotImplementedError, match="tp_group"):
        te.Linear(8, 8, tp_group=dist.group.WORLD)
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    workers = [subprocess.Popen([sys.executable, __file__, rank, tmp_path]) for rank in "01"]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    model = build()
    expected = train(model, model, slice(None), 1)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_identical(first, second)
    for wrapper in ("ddp", "fsdp2"):
        for (gradient, scales), (its_gradient, its_scales) in zip(
            first[wrapper], expected, strict=True
        ):
            assert error(gradient, its_gradient) < 2e-3, wrapper
            torch.testing.assert_close(scales, its_scales, rtol=2e-3, atol=0)


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
