"""A framework's step that loses a peer is an error, and nothing behind it runs or is saved."""

import datetime
import socket
import sys

import pytest
import torch
import torch.distributed as dist

from harness.programs import SUPPORT
from harness.ranks import TIMEOUT_SECONDS, started
from te_mlir.pytorch.execution._parallel import Link, _get_timeout

PATIENCE = 12


def lose_a_peer(framework, folder, fate, argument, **variables):
    """What the rank that is left prints."""
    worker = SUPPORT / "lost_peer_worker.py"
    command = [sys.executable, worker, framework, folder, fate, argument]
    with started([command] * 2, GLOO_SOCKET_IFNAME="lo", **variables) as processes:
        printed = processes[0].communicate(timeout=TIMEOUT_SECONDS)[0]
    print(printed)
    assert "rank 0 of 2 has lost a peer" in printed
    assert "the step failed" in printed
    assert not list(folder.glob("checkpoint*"))
    return printed


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fate", "queues"), [("SIGKILL", "8"), ("SIGSTOP", "8"), ("SIGSTOP", "1")], ids=str
)
def test_pytorch(tmp_path, fate, queues):
    """With one queue, as Megatron asks for, nothing can overtake the transfer that is stuck."""
    printed = lose_a_peer("pytorch", tmp_path, fate, PATIENCE, CUDA_DEVICE_MAX_CONNECTIONS=queues)
    assert "the work behind it ran 0 times" in printed
    if fate == "SIGSTOP":
        assert f"no answer within {PATIENCE} s" in printed


@pytest.mark.gpu
def test_jax(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    flags = f"--xla_gpu_nccl_termination_timeout_seconds={PATIENCE}"
    printed = lose_a_peer("jax", tmp_path, "SIGSTOP", coordinator, XLA_FLAGS=flags)
    assert f"no answer within {PATIENCE} s" in printed


@pytest.mark.parametrize(
    "backend", ["gloo", "cpu:gloo", pytest.param("nccl", marks=pytest.mark.gpu)]
)
def test_each_group_gives_its_own_timeout(monkeypatch, backend):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    minute = datetime.timedelta(minutes=1)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=minute)
    try:
        for group, seconds in [(dist.group.WORLD, 60), (dist.new_group(timeout=90 * minute), 5400)]:
            link = Link("tp", group.group_name, (0,), 0)
            assert _get_timeout(link, torch.device("cuda", 0)) == seconds
    finally:
        dist.destroy_process_group()
