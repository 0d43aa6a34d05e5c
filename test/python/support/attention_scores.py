"""Regions that change attention's scores, each with what it means in PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch


class Scores(NamedTuple):
    # Computes `%new` from `%score`, `%query`, `%key` and an `%element0`, ... of each capture.
    body: str
    modify: Callable
    # The element type of each, and which of batch, heads, queries and keys it has.
    captures: tuple = ()

    def list_captures(self):
        return [(f"capture{index}", *each) for index, each in enumerate(self.captures)]

    @property
    def text(self):
        own = "".join(
            f", %element{index}: {type_}" for index, (type_, _) in enumerate(self.captures)
        )
        return f"""scores {{
        ^bb0(%score: f32, %query: i32, %key: i32{own}):
          {self.body}
          te.yield %new : f32
        }}"""


def draw_capture(rng, shape, type_):
    if type_ == "i1":
        # A long side has places that see nothing.
        return (rng.random(shape) < 0.7) & (rng.random((*shape[:3], 1)) < 0.95)
    return np.float32(rng.random(shape) * (0.1 if shape[3] == 1 else 3))


HIDE = """%hidden = arith.constant 0xFF800000 : f32
          %new = arith.select %seen, %kept, %hidden : f32"""
SCORES = {
    "soft cap": Scores(
        """%cap = arith.constant 1.5 : f32
          %share = arith.divf %score, %cap : f32
          %bent = math.tanh %share : f32
          %new = arith.mulf %bent, %cap : f32""",
        lambda score, query, key: 1.5 * torch.tanh(score / 1.5),
    ),
    "alibi": Scores(
        """%lag = arith.subi %key, %query : i32
          %distance = arith.sitofp %lag : i32 to f32
          %new = math.fma %element0, %distance, %score : f32""",
        lambda score, query, key, slope: score + slope * (key - query),
        (("f32", "h"),),
    ),
    "bias": Scores(
        "%new = arith.addf %score, %element0 : f32",
        lambda score, query, key, bias: score + bias,
        (("f32", "hqk"),),
    ),
    "mask and factor": Scores(
        "%kept = arith.mulf %score, %element1 : f32\n" + HIDE.replace("%seen", "%element0"),
        lambda score, query, key, seen, factor: torch.where(seen, score * factor, -torch.inf),
        (("i1", "bqk"), ("f32", "bk")),
    ),
    "prefix": Scores(
        """%prefix = arith.constant 40 : i32
          %last = arith.maxsi %query, %prefix : i32
          %seen = arith.cmpi sle, %key, %last : i32
          """
        + HIDE.replace("%kept", "%score"),
        lambda score, query, key: torch.where(key <= query.clamp(min=40), score, -torch.inf),
    ),
}
