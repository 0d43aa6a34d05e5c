"""One of two ranks that train, of which the second fails after a step. See test_lost_peers.py."""

import datetime
import os
import signal
import sys
import time
from pathlib import Path

RANK, FOLDER, FATE = int(os.environ["RANK"]), Path(sys.argv[2]), signal.Signals[sys.argv[3]]


def lose_the_second_rank():
    (FOLDER / f"{RANK}.done").touch()
    while not (FOLDER / f"{1 - RANK}.done").exists():
        time.sleep(0.01)
    if RANK == 1:
        os.kill(os.getpid(), FATE)


def train_with_pytorch(timeout):
    import torch
    import torch.distributed as dist

    import te_mlir.pytorch as te

    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=RANK, world_size=2)
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    x, witness = torch.ones(64, 64, device="cuda"), torch.zeros(()).pin_memory()
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=int(timeout)))
    layer = te.Linear(128, 64, parallel_mode="row", tp_group=group, device="cuda")
    optimizer = torch.optim.SGD(layer.parameters(), 1e-3)

    def step():
        layer(x).square().sum().backward()
        optimizer.step()
        witness.copy_(x[0, 0], non_blocking=True)

    step()
    torch.cuda.synchronize()
    assert witness.item() == 1
    witness.zero_()
    lose_the_second_rank()
    try:
        step()
        torch.save(layer.state_dict(), FOLDER / "checkpoint")
    except RuntimeError:
        print(f"the step failed, and the work behind it ran {witness.item():.0f} times", flush=True)


def train_with_jax(coordinator):
    import jax_meshes  # isort: skip

    import jax
    import numpy as np

    import te_mlir.jax as te

    jax.distributed.initialize(coordinator, 2, RANK, local_device_ids=[0])
    mesh = jax_meshes.make_mesh({"tpsp": 2}, "cuda")
    layer, *given = jax_meshes.dense_case(mesh, "mxfp8", jax_meshes.GATHER, batch=2, seq=256)
    placed = jax_meshes.place(mesh, *given)
    with jax.set_mesh(mesh), te.autocast(mesh_resource=jax_meshes.get_resource(mesh)):
        step = jax.jit(layer).lower(*placed).compile()
    # The plan's gather is the only transfer. XLA's own would wait until JAX ends the process.
    assert "ranks = 2" in step.as_text()
    assert "all-reduce" not in step.as_text()
    step(*placed).block_until_ready()
    lose_the_second_rank()
    try:
        np.save(FOLDER / "checkpoint", np.asarray(step(*placed).addressable_data(0)))
    except RuntimeError:
        print("the step failed", flush=True)
    # Shutting down would wait for the peer.
    os._exit(0)


{"pytorch": train_with_pytorch, "jax": train_with_jax}[sys.argv[1]](sys.argv[4])
