"""State that is kept in fewer bits than a plan takes. It is in FP32 only while it is updated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from te_mlir.common._adam import Coefficients

# By the type that holds them: the format of the codes, and the exponent that their amax is to have.
SCALED = {torch.float16: (torch.float16, 15), torch.uint8: (torch.float8_e4m3fn, 8)}


@dataclass
class Scaled:
    """The scale is a power of two, so packing what was unpacked changes no value."""

    codes: Tensor
    scale: Tensor
    # Of a second moment. One that became zero would leave only `eps` to divide the first by.
    stays_positive: bool = False

    def unpack(self) -> Tensor:
        return self.codes.view(SCALED[self.codes.dtype][0]).float().mul_(self.scale)

    def pack(self, values: Tensor) -> None:
        if not values.numel():
            return
        dtype, exponent = SCALED[self.codes.dtype]
        amax = values.abs().nan_to_num_(0, 0).max()
        # Rounding may take the amax up to a power of two, which must then get the same scale.
        own = torch.frexp(amax.nextafter(torch.zeros_like(amax))).exponent
        self.scale.view(torch.int32).copy_((own - exponent + 127).clamp_(min=1) << 23)
        scaled = values / self.scale
        if self.stays_positive:
            least = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
            scaled = torch.where(values > 0, scaled.clamp(min=least), scaled)
        self.codes.view(dtype).copy_(scaled)


@dataclass
class Split:
    """A master as its BF16 parameter, and as a signed count of FP32 steps from there."""

    parameter: Tensor
    remainder: Tensor

    def unpack(self) -> Tensor:
        high = self.parameter.float()
        # A step back from a zero that the caller has written would give a NaN.
        steps = self.remainder.masked_fill((self.parameter == 0) & (self.remainder < 0), 0)
        return high.view(torch.int32).add_(steps).view(torch.float32)

    def pack(self, values: Tensor) -> None:
        # A GPU's NaN has all bits set, and would round to zero.
        bits = values.masked_fill(values.isnan(), torch.nan).view(torch.int32)
        self.remainder.copy_(bits)
        self.parameter.copy_((bits - self.remainder).view(torch.float32))


def are_remainders(values: Tensor, parameter: Tensor) -> bool:
    """Some of Megatron's checkpoints widen them to FP32. A master is seldom all whole numbers."""
    return torch.equal(values, values.short().to(values.dtype)) and not torch.equal(
        values, parameter.to(values)
    )


State = Tensor | Scaled | Split


def unpack(state: State) -> Tensor:
    return state if isinstance(state, Tensor) else state.unpack()


def run_unpacked(
    run: Callable[[Sequence[Tensor], Coefficients[Tensor]], None],
    states: Sequence[State],
    coefficients: Coefficients[Tensor],
) -> None:
    tensors = [*map(unpack, states)]
    run(tensors, coefficients)
    for state, tensor in zip(states, tensors, strict=True):
        if not isinstance(state, Tensor):
            state.pack(tensor)
