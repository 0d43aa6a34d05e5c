"""Hands the groups of torch.distributed to the plans that communicate."""

import contextlib
import functools
import hashlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as collectives

from te_mlir.runtime import Communicator, Program


def find_group(name: str) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type, attr-defined]


def count_ranks(group: Any, default: int = 1) -> int:
    return default if group is None else dist.get_world_size(group)


def divide(what: str, size: int, ranks: int) -> int:
    if size % ranks:
        raise ValueError(f"{what} is {size}, which {ranks} ranks cannot share")
    return size // ranks


class Link(NamedTuple):
    """A process group, in a form that can be hashed, pickled and traced."""

    # The plan's name for it: "tp" or "cp".
    role: str
    name: str
    members: tuple[int, ...]
    rank: int


class Parallelism(NamedTuple):
    """The groups of a module. A plan that has any is compiled for one shape."""

    links: tuple[Link, ...] = ()
    # The module was given a tp_size, and not yet its group.
    lacks_group: bool = False
    # Overlap was asked for. Otherwise the compiler decides where it pays.
    overlaps: bool = False

    def join(self, role: str, group: Any) -> "Parallelism":
        """With `group`, which may be None, in that role."""
        links = tuple(link for link in self.links if link.role != role)
        if count_ranks(group) > 1:
            members = tuple(dist.get_process_group_ranks(group))
            links += (Link(role, group.group_name, members, dist.get_rank(group)),)
        return self._replace(links=links, lacks_group=self.lacks_group and role != "tp")


def find_link(parallelism: Parallelism, role: str) -> Link | None:
    return next((link for link in parallelism.links if link.role == role), None)


def is_true_on_all_ranks(marks: Tensor, link: Link) -> Tensor:
    least: Tensor = collectives.all_reduce(marks.int(), "min", link.name)  # type: ignore[arg-type]
    return least.bool()


def _gather_bytes(link: Link, own: bytes) -> bytes:
    if not own:
        return own
    gathered = bytearray(len(own) * len(link.members))
    parts = torch.frombuffer(gathered, dtype=torch.uint8).chunk(len(link.members))
    sent = torch.frombuffer(bytearray(own), dtype=torch.uint8)
    dist.all_gather(list(parts), sent, find_group(link.name))
    return bytes(gathered)


def _require_same_program(program: Program, link: Link) -> None:
    """On a GPU the runtime sees to this."""
    own = hashlib.sha256(program.ir.encode()).digest()
    if _gather_bytes(link, own) != own * len(link.members):
        raise RuntimeError(
            f"the ranks of group '{link.role}' hold different programs; "
            "call the same module on each, with the same sizes and options"
        )


def _get_timeout(link: Link, device: torch.device) -> float:
    """In seconds. A group whose backends do not tell has PyTorch's default."""
    group = find_group(link.name)
    for kind in sorted(group._device_types, key=lambda kind: kind.type != device.type):
        if options := getattr(group._get_backend(kind), "options", None):
            return float(options._timeout.total_seconds())
    return dist.constants.default_pg_timeout.total_seconds()


@functools.cache
def _open_communicator(
    link: Link, device: torch.device, max_blocks: int, timeout: float
) -> Communicator:
    """One of our own, so that the group may have any backend, and NCCL the plan's limit."""
    identifier: list[Any] = [Communicator.unique_id() if link.rank == 0 else None]
    dist.broadcast_object_list(identifier, link.members[0], find_group(link.name))
    communicator = Communicator(
        identifier[0], link.rank, len(link.members), max_blocks=max_blocks, timeout=timeout
    )
    # Nothing waits between a plan and the optimizer's kernels, or the copies of a save.
    communicator.make_loss_fatal()
    return communicator


def connect(program: Program, links: tuple[Link, ...], device: torch.device) -> None:
    """All ranks of the program's groups call it, with `device` current."""
    by_role = {link.role: link for link in links}
    used = {role: by_role[role] for role in program.groups}
    if device.type == "cpu":
        interpreter: Any = program._runnable
        for role, link in used.items():
            _require_same_program(program, link)
            interpreter.connect(role, link.rank, functools.partial(_gather_bytes, link))
    elif used:
        program.connect(
            {
                role: _open_communicator(
                    link, device, program.max_blocks[role], _get_timeout(link, device)
                )
                for role, link in used.items()
            }
        )


def distribute_when_saved(tensor: Tensor, group: Any) -> contextlib.AbstractContextManager[Any]:
    """Each rank keeps only its share of a `tensor` that all hold, and backward gathers it."""
    ranks, identity = count_ranks(group), id(tensor)
    share = divide("the size of the first argument", tensor.numel(), ranks)

    def pack(saved: Tensor) -> tuple[Tensor, torch.Size | None]:
        if id(saved) != identity:
            return saved.detach(), None
        return saved.detach().reshape(ranks, share)[dist.get_rank(group)].clone(), saved.shape

    def unpack(packed: tuple[Tensor, torch.Size | None]) -> Tensor:
        kept, shape = packed
        if shape is None:
            return kept
        whole = kept.new_empty(ranks, share)
        dist.all_gather(list(whole), kept, group)
        return whole.view(shape)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
