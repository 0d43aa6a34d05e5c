"""linear_cross_entropy: an output layer and its loss, whose logits never exist whole."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from te_mlir import ir
from te_mlir.common import recipe as recipes
from te_mlir.common._graph import Graph, Value
from te_mlir.dialects import te
from te_mlir.pytorch._options import require_one_of
from te_mlir.pytorch.execution._runner import Runner

# The others need state or random bits, which only a module has.
_RECIPES = recipes.Float8CurrentScaling, recipes.Float8BlockScaling, recipes.MXFP8BlockScaling
_LARGEST_LABEL = 2**31 - 1

_runner = Runner(gemms=0)


class LinearCrossEntropy(NamedTuple):
    """Takes the matrices `x` and `weight`, and `labels`. The fields are those of the op."""

    ignore_index: int
    sum: bool
    label_smoothing: float
    softcap: float
    z_loss: float
    chunk_rows: int
    recipe: str | None

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return ("labels",) if operand in ("x", "labels") else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        recipe = te.RecipeAttr.parse(self.recipe) if self.recipe else None
        loss = te.linear_cross_entropy(
            te.tensor_type([], ir.F32Type.get()),
            *(graph.get("x"), graph.get("weight"), graph.get_raw("labels")),
            layer="head",
            **self._asdict() | {"recipe": recipe},
        )
        return {"y": loss}


def _check_tensors(input: Tensor, weight: Tensor, target: Tensor) -> None:
    if weight.dim() != 2 or input.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"weight is {list(weight.shape)}, but must be [classes, features] for an input of "
            f"{list(input.shape)}"
        )
    if target.shape != input.shape[:-1]:
        raise ValueError(f"target is {list(target.shape)}, but must be {list(input.shape[:-1])}")
    if target.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"target is {target.dtype}, but must hold classes in int32 or int64")


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    chunk_tokens: int = 4096,
    recipe: recipes.Recipe | None = None,
) -> Tensor:
    """The cross-entropy of the logits `input @ weight.T`, as an FP32 scalar.

    The logits of at most `chunk_tokens` tokens exist at a time. The products are quantized only
    under the `recipe` that is given here, and not by `autocast`. A target that is neither a class
    nor `ignore_index` makes the loss NaN.
    """
    _check_tensors(input, weight, target)
    require_one_of("reduction", reduction, ("mean", "sum"))
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}, but must be from 0 to 1")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}, but must be positive and finite, or None")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss is {z_loss}, but must be finite and not negative")
    if chunk_tokens < 1:
        raise ValueError(f"chunk_tokens is {chunk_tokens}, but must be positive")
    if abs(ignore_index) >= _LARGEST_LABEL:
        raise ValueError(f"ignore_index is {ignore_index}, but must be below 2^31 - 1 in size")
    if recipe is not None and not isinstance(recipe, _RECIPES):
        names = ", ".join(each.__name__ for each in _RECIPES)
        raise TypeError(f"recipe is a {type(recipe).__name__}, but must be one of {names}")

    spec = LinearCrossEntropy(
        ignore_index,
        reduction == "sum",
        float(label_smoothing),
        float(softcap or 0),
        float(z_loss),
        chunk_tokens,
        None if recipe is None else recipe._attribute,
    )
    operands = {
        "x": input.reshape(-1, input.shape[-1]),
        "weight": weight,
        # Cut to 32 bits, a bad target could become a class.
        "labels": target.reshape(-1).clamp(-_LARGEST_LABEL, _LARGEST_LABEL).int(),
        # Nothing reads them, since the plan's only indices are its own.
        "error_flags": input.new_empty(1, dtype=torch.int32),
    }
    return _runner(spec, operands)[0]
