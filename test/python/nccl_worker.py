"""One of the four ranks that test_nccl.py starts to try te_mlir.runtime. Takes a shared folder."""

import ctypes
import os
import sys
import time
from pathlib import Path

import torch

from te_mlir.runtime import Communicator, load

RANK, RANKS, FOLDER = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[1])


def share_id(name):
    path = FOLDER / name
    if RANK == 0:
        path.with_suffix(".new").write_bytes(Communicator.unique_id())
        path.with_suffix(".new").rename(path)
    while not path.exists():
        time.sleep(0.01)
    return path.read_bytes()


def run(program, tensors, workspace):
    stream = torch.cuda.current_stream().cuda_stream
    program.run("forward", tensors, workspace=workspace, stream=stream)


def make_workspace(program):
    return torch.empty(program.workspace_bytes, dtype=torch.uint8, device="cuda")


def reduce_amax_in_the_first_stage():
    """The other stage of the pipeline makes no call."""
    program = load(FOLDER / "amax.tem")
    communicator = Communicator(share_id("stage"), RANK, 2)
    program.connect({"stage": communicator})
    x = torch.full((768, 32), [1.0, 4.0][RANK], dtype=torch.bfloat16, device="cuda")
    scale, y = torch.empty((), device="cuda"), torch.empty_like(x)
    run(program, {"x": x, "scale": scale, "y": y}, make_workspace(program))
    torch.cuda.synchronize()
    communicator.check()
    assert scale.item() == 448 / 4
    assert torch.equal(y, x)


def make_nccl_comm():
    """As a framework would, without this package."""

    class UniqueId(ctypes.Structure):
        _fields_ = [("internal", ctypes.c_ubyte * 128)]

    unique_id, comm = UniqueId.from_buffer_copy(share_id("world")), ctypes.c_void_p()
    nccl = ctypes.CDLL("libnccl.so.2")
    assert nccl.ncclCommInitRank(ctypes.byref(comm), RANKS, unique_id, RANK) == 0
    return comm.value


def replay_a_ring_from_a_graph():
    program = load(FOLDER / "ring.tem")
    assert (program.groups, program.max_blocks) == ({"tp": RANKS}, {"tp": 16})
    communicator = Communicator.wrap(make_nccl_comm())
    program.connect({"tp": communicator})

    # Small whole numbers, whose sums are exact in any order.
    torch.manual_seed(0)
    xs, ws = torch.randint(-4, 5, (3, RANKS, 64, 128)), torch.randint(-4, 5, (RANKS, 128, 128))
    x, w = xs[0, RANK].bfloat16().cuda(), ws[RANK].bfloat16().cuda()
    tensors = {"x": x, "w": w, "y": torch.empty(64, 128, device="cuda")}
    workspace, graph = make_workspace(program), torch.cuda.CUDAGraph()
    run(program, tensors, workspace)
    results = [tensors["y"].cpu()]
    with torch.cuda.graph(graph):
        run(program, tensors, workspace)
    for step in (1, 2):
        x.copy_(xs[step, RANK])
        graph.replay()
        results.append(tensors["y"].cpu())
    communicator.check()
    assert torch.equal(torch.stack(results), (xs[:, RANK] @ ws.sum(0).T).float())


torch.cuda.set_device(RANK % torch.cuda.device_count())
torch.zeros(1, device="cuda")
if RANK < 2:
    reduce_amax_in_the_first_stage()
replay_a_ring_from_a_graph()
