"""FusedSGD: its options, its state, and which tensors each step gives the plan."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from te_mlir.common._sgd import SgdSpec
from te_mlir.pytorch._options import refuse
from te_mlir.pytorch.execution._tensors import get_type_name, make_dense
from te_mlir.pytorch.optimizers._coefficients import check_not_negative, place
from te_mlir.pytorch.optimizers._parameters import (
    allocate,
    check_alike,
    finish_step,
    get_local,
    get_values,
    is_capturing,
)
from te_mlir.pytorch.optimizers._update_plan import UpdatePlan

_BUFFER = "momentum_buffer"


@functools.cache
def find_plan(spec: SgdSpec, device: torch.device) -> UpdatePlan:
    """There are few, and a CUDA graph may hold any of them, so all are kept."""
    return UpdatePlan(spec.describe(), device)


def _check_group(group: dict[str, Any]) -> None:
    # PyTorch's SGD has these, and so may a group that was written for it.
    refuse(**{name: bool(group.get(name)) for name in ("maximize", "differentiable")})
    if group["lr"] is None:
        raise ValueError("FusedSGD needs an lr, of its own or in each group")
    check_not_negative(group, "lr", "momentum", "weight_decay")
    if group["nesterov"] and (not group["momentum"] or group["dampening"]):
        raise ValueError("nesterov needs a momentum, and no dampening")


def _make_scalars(group: dict[str, Any], is_first: bool, device: torch.device) -> list[Tensor]:
    gain = 1 if is_first else 1 - group["dampening"]
    values = group["lr"], group["weight_decay"], group["momentum"], gain
    return [*make_dense([place(each, torch.float32, device) for each in values])[0]]


class FusedSGD(Optimizer):
    """Gradient descent, maybe with momentum. One compiled plan serves parameters of all shapes."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
    ) -> None:
        refuse(
            **{
                "materialize_master_grads=False": not materialize_master_grads,
                "set_grad_none=False": set_grad_none is not None and not set_grad_none,
            }
        )
        self.wd_after_momentum = bool(wd_after_momentum)
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening}
        super().__init__(params, defaults | {"weight_decay": weight_decay, "nesterov": nesterov})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_group(self.defaults | param_group)
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"wd_after_momentum": self.wd_after_momentum}

    def _bind(
        self, group: dict[str, Any], parameter: Tensor, gradient: Tensor
    ) -> tuple[UpdatePlan, Tensor | None]:
        """The plan that updates it, and its buffer if it has one already."""
        check_alike("a gradient", gradient, parameter)
        buffer, buffer_type = None, None
        if group["momentum"]:
            buffer = self.state[parameter].get(_BUFFER)
            if buffer is not None:
                check_alike(_BUFFER, buffer, parameter)
            elif is_capturing(parameter):
                raise RuntimeError("run a step of FusedSGD before capturing it in a CUDA graph")
            buffer_type = get_type_name((parameter if buffer is None else buffer).dtype)
        values = get_local(get_values(parameter))
        types = get_type_name(values.dtype), buffer_type, get_type_name(gradient.dtype)
        spec = SgdSpec(*types, bool(group["nesterov"]), self.wd_after_momentum)
        return find_plan(spec, values.device), buffer

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update()
        return loss

    def _update(self) -> None:
        # All is checked and compiled first, so that an error leaves no step half done.
        work = []
        for group in self.param_groups:
            _check_group(group)
            trained = (each for each in group["params"] if each.grad is not None)
            work.append((group, [(each, *self._bind(group, each, each.grad)) for each in trained]))

        for group, bound in work:
            get_scalars = functools.cache(functools.partial(_make_scalars, group))
            for parameter, plan, buffer in bound:
                if is_first := bool(group["momentum"]) and buffer is None:
                    buffer = self.state[parameter][_BUFFER] = allocate(parameter, parameter.dtype)
                listed = get_values(parameter), buffer, parameter.grad
                tensors = [get_local(each) for each in listed if each is not None]
                plan.run(tensors, get_scalars(is_first, tensors[0].device))
        finish_step([parameter for _, bound in work for parameter, _, _ in bound])
