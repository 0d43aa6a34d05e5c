"""The recipes that the tests of both frontends use."""

import dataclasses

from harness.golden import delayed_flags
from te_mlir.common import recipe

RECIPES = {
    "bf16": None,
    "delayed": recipe.DelayedScaling(amax_history_len=4),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
}
# Of one GEMM against unquantized FP32. Rounding an operand to m mantissa bits errs by about
# 0.2 * 2^-m of its norm: 5% for E5M2, and at most twice 10% for FP4 when it is stochastic.
TOLERANCES = {"bf16": 1e-2, "nvfp4": 0.25} | dict.fromkeys(
    ("delayed", "current", "block", "mxfp8"), 8e-2
)


def recorded_recipe(case, recorded):
    """That of a case of the golden file `delayed`."""
    words = delayed_flags(case)
    flags = dict(zip(words[::2], words[1::2], strict=True))
    return recipe.DelayedScaling(
        margin=int(flags.get("--margin", 0)),
        fp8_format=recipe.Format[flags.get("--fp8-format", "hybrid").upper()],
        amax_history_len=recorded["amax_history"].shape[1],
        amax_compute_algo=flags.get("--amax-algorithm", "max"),
        te_exact=True,
    )


def exact_recipe(case):
    """That of a case of the golden layers."""
    return RECIPES[case] and dataclasses.replace(RECIPES[case], te_exact=True)
