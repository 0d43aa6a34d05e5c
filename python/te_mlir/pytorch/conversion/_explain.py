"""Tells what became of a converted or compiled model."""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from te_mlir._importers.fx import Note, Use
from te_mlir.pytorch._options import warn
from te_mlir.pytorch.conversion._program import Report
from te_mlir.pytorch.conversion._weights import Weight, list_weights


class Finding(NamedTuple):
    """One op of a forward pass."""

    # The module that was called, and the weight of a product.
    module: str
    weight: str | None
    op: str
    # The plans of a module count from 0. It is None for an op that PyTorch ran.
    plan: int | None
    flops: int
    # A recipe applies to it.
    is_quantized: bool
    reason: str


class Explanation(NamedTuple):
    findings: list[Finding]
    has_recipe: bool

    @property
    def quantized_share(self) -> float:
        """Of the FLOPs of the forward pass, when it runs under a recipe."""
        return self._find_share([each for each in self.findings if each.is_quantized])

    @property
    def left(self) -> list[Finding]:
        return [each for each in self.findings if each.plan is None]

    def _find_share(self, part: list[Finding]) -> float:
        return sum(each.flops for each in part) / max(sum(each.flops for each in self.findings), 1)

    def _list_plans(self) -> Iterator[str]:
        plans: dict[tuple[str, int], list[str]] = {}
        for each in self.findings:
            if each.plan is not None:
                plans.setdefault((each.module, each.plan), []).append(each.op)
        alike = collections.Counter((_blur(at[0]), *ops) for at, ops in plans.items())
        for (module, *ops), count in alike.items():
            counts = collections.Counter(ops).items()
            listed = ", ".join(op if times == 1 else f"{op} x{times}" for op, times in counts)
            yield f"  {module} ({_count(count)}): {listed}"

    def _list_reasons(self, findings: list[Finding]) -> Iterator[str]:
        groups: dict[tuple[str, str, str], list[Finding]] = {}
        for each in findings:
            groups.setdefault((_blur(each.weight or each.module), each.op, each.reason), []).append(
                each
            )
        for (name, op, reason), group in groups.items():
            share = self._find_share(group)
            size = _count(len(group)) + (f", {share:.1%} of the FLOPs" if share else "")
            yield f"  {name}: {op} ({size}): {reason}"

    def __str__(self) -> str:
        in_plans = [each for each in self.findings if each.plan is not None]
        plain = [each for each in in_plans if each.flops and not each.is_quantized]
        verb = "run quantized" if self.has_recipe else "would run quantized under a recipe"
        lines = [
            f"{self.quantized_share:.1%} of the forward pass's FLOPs {verb}, "
            f"and {self._find_share(in_plans):.1%} run in plans."
        ]
        sections = {
            "Plans:": self._list_plans(),
            "In plans, but not quantized:": self._list_reasons(plain),
            "Left to PyTorch:": self._list_reasons(self.left),
        }
        for title, section in sections.items():
            lines += [title, *listed] if (listed := [*section]) else []
        return "\n".join(lines)


def _blur(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "the model"


def _count(times: int) -> str:
    return "once" if times == 1 else f"{times} times"


def _read(module: str, reports: list[Report], names: Mapping[Weight, str]) -> Iterator[Finding]:
    plans: dict[tuple[int, int], int] = {}
    for index, report in enumerate(reports):
        for note in report.notes:
            weight = None if note.weight is None else report.weights[note.weight]
            plan = None if note.plan is None else plans.setdefault((index, note.plan), len(plans))
            name = names.get(weight) if weight else None
            reason = _get_reason(note, weight)
            yield Finding(module, name, note.op, plan, note.flops, note.is_quantized, reason)


def _get_reason(note: Note, weight: Weight | None) -> str:
    if weight and weight.use is (Use.LEFT if note.plan is None else Use.UNQUANTIZED):
        return weight.reason
    return note.reason or ("a recipe covers only products with weights" if note.flops else "")


def _collect(model: nn.Module) -> Explanation:
    names = {weight: name for name, weight in list_weights(model)}
    runs = [
        (path, list(forward.reports))
        for path, module in model.named_modules()
        if (forward := vars(module).get("_te_mlir_forward"))
    ]
    runs += [("", [weight.report]) for weight in names if weight.report]
    findings = [each for path, reports in runs for each in _read(path, reports, names)]
    return Explanation(findings, any(each.has_recipe for _, reports in runs for each in reports))


def warn_of_unreached_products(model: nn.Module) -> None:
    """For weights that `convert` has counted on, but that the code does not read as such."""
    products = [
        each
        for each in _collect(model).findings
        if each.op in ("dense", "experts") and each.reason != "it is the output layer"
    ]
    share = Explanation(products, True).quantized_share
    if products and share < 0.5:
        warn(
            f"convert reaches only {share:.0%} of the FLOPs of the model's products, going by its "
            "first call; te_mlir.pytorch.explain says why"
        )


def explain(model: nn.Module, *args: Any, **kwargs: Any) -> Explanation:
    """Prints and returns what ran in plans, what was quantized, and why the rest was not.

    It describes the last forward pass of a converted or compiled model. Given inputs, it first runs
    one on them, without gradients. A language model of transformers that has not run needs none.
    """
    if not (args or kwargs or _collect(model).findings):
        kwargs = getattr(model, "dummy_inputs", {})
        if getattr(model, "main_input_name", None) not in kwargs:
            raise ValueError(
                "the model has run no converted or compiled layer; pass its inputs too"
            )
        device = next(model.parameters()).device
        kwargs = {name: tensor.to(device) for name, tensor in kwargs.items()}
    if args or kwargs:
        with torch.no_grad():
            model(*args, **kwargs)
    explanation = _collect(model)
    print(explanation)
    return explanation
