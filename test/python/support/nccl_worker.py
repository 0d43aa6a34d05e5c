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


def run(program, tensors, workspace, entry="forward", saved=None):
    stream = torch.cuda.current_stream().cuda_stream
    program.run(entry, tensors, saved=saved, workspace=workspace, stream=stream)


def make_workspace(program):
    return torch.empty(program.workspace_bytes, dtype=torch.uint8, device="cuda")


def reduce_amax_in_the_first_stage(communicator):
    """The other stage of the pipeline makes no call."""
    program = load(FOLDER / "amax.tem")
    program.connect({"stage": communicator})
    x = torch.full((768, 32), [1.0, 4.0][RANK], dtype=torch.bfloat16, device="cuda")
    scale, y = torch.empty((), device="cuda"), torch.empty_like(x)
    run(program, {"x": x, "scale": scale, "y": y}, make_workspace(program))
    torch.cuda.synchronize()
    communicator.check()
    assert scale.item() == 448 / 4
    assert torch.equal(y, x)


def step_linear_layer(name, communicator):
    """On small whole numbers, whose sums are exact in any order."""
    program = load(FOLDER / name)
    program.connect({"tp": communicator})
    tensors = {}
    for key, info in sorted(program.tensors.items()):
        torch.manual_seed(len(tensors) * RANKS + RANK)
        tensors[key] = torch.randint(-2, 3, info.shape).bfloat16().cuda()
    saved = torch.empty(program.saved_bytes, dtype=torch.uint8, device="cuda")
    for entry in ("forward", "backward"):
        run(program, tensors, make_workspace(program), entry, saved)
    return {key: tensor.cpu() for key, tensor in tensors.items()}


def overlap_with_nothing_but_the_communicator(communicator):
    plain = step_linear_layer("never.tem", communicator)
    overlapped = step_linear_layer("always.tem", communicator)
    communicator.check()
    assert plain["y"].abs().max() > 2
    torch.testing.assert_close(overlapped, plain, rtol=0, atol=0)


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


def replay_counted_rows_from_a_graph():
    """The counts change after the capture."""
    program, communicator = load(FOLDER / "rows.tem"), Communicator(share_id("counts"), RANK, RANKS)
    program.connect({"tp": communicator})
    torch.manual_seed(0)
    xs, places = torch.randn(RANKS, RANKS, 4, 8), torch.arange(4 * RANKS).view(RANKS, 4)
    tensors = {"x": xs[RANK].cuda(), "y": xs[RANK].cuda(), "used": places.int().cuda()}
    tensors["sent"] = torch.zeros(2 * RANKS, dtype=torch.int32, device="cuda")
    workspace, graph = make_workspace(program), torch.cuda.CUDAGraph()
    for step in range(3):
        counts = torch.randint(3, (RANKS, RANKS, 2))
        is_used = torch.arange(4) < counts[:, RANK].sum(1, keepdim=True)
        tensors["sent"].copy_(counts[RANK].flatten())
        tensors["used"].copy_(places.where(is_used, -1))
        if step == 0:
            run(program, tensors, workspace)
            with torch.cuda.graph(graph):
                run(program, tensors, workspace)
        else:
            graph.replay()
        assert torch.equal(tensors["y"].cpu(), xs[:, RANK] * is_used[..., None])
    communicator.check()
    # NCCL keeps a communicator for as long as a graph has its calls.
    graph.reset()


torch.cuda.set_device(RANK % torch.cuda.device_count())
torch.zeros(1, device="cuda")
if RANK < 2:
    stage = Communicator(share_id("stage"), RANK, 2)
    reduce_amax_in_the_first_stage(stage)
    overlap_with_nothing_but_the_communicator(stage)
replay_a_ring_from_a_graph()
replay_counted_rows_from_a_graph()
