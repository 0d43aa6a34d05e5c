"""Regions that change attention's scores or mask them, each with what it means in PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from harness import BF16


class Regions(NamedTuple):
    # Computes `%new` from `%score`, `%query`, `%key` and an `%element0`, ... of each capture.
    scores: str
    # Gives minus infinity where the mask hides a key.
    modify: Callable
    # The element type of each, and which of batch, heads, queries and keys it has.
    captures: tuple = ()
    # Computes `%seen` from the same, but for the score.
    mask: str = ""

    def list_captures(self):
        return [(f"capture{index}", *each) for index, each in enumerate(self.captures)]

    @property
    def text(self):
        own = "%query: i32, %key: i32" + "".join(
            f", %element{index}: {'f32' if type_ == 'bf16' else type_}"
            for index, (type_, _) in enumerate(self.captures)
        )
        scores = f"scores {{ ^bb0(%score: f32, {own}):\n{self.scores}\nte.yield %new : f32 }}"
        mask = f" mask {{ ^bb0({own}):\n{self.mask}\nte.yield %seen : i1 }}"
        return scores * bool(self.scores) + mask * bool(self.mask)


def draw_capture(rng, shape, type_):
    if type_ == "i1":
        # A long side has places that see nothing.
        return (rng.random(shape) < 0.7) & (rng.random((*shape[:3], 1)) < 0.95)
    if type_ == "i32":
        # The number of each token's document.
        documents = np.arange(max(shape[2:])) // 150 * (1 + np.arange(shape[0])[:, None])
        return np.int32(documents).reshape(shape)
    values = rng.random(shape) * (0.1 if shape[3] == 1 else 3)
    return values.astype(BF16 if type_ == "bf16" else np.float32)


HIDE = """%hidden = arith.constant 0xFF800000 : f32
          %new = arith.select %seen, %kept, %hidden : f32"""
ISLANDS = """%lag = arith.subi %query, %key : i32
          %near = arith.constant 30 : i32
          %is_near = arith.cmpi ult, %lag, %near : i32
          %is_sink = arith.cmpi slt, %key, %near : i32
          %seen = arith.ori %is_near, %is_sink : i1"""


def keep_islands(score, query, key):
    return torch.where((key <= query) & (key > query - 30) | (key < 30), score, -torch.inf)


REGIONS = {
    "soft cap": Regions(
        """%cap = arith.constant 1.5 : f32
          %share = arith.divf %score, %cap : f32
          %bent = math.tanh %share : f32
          %new = arith.mulf %bent, %cap : f32""",
        lambda score, query, key: 1.5 * torch.tanh(score / 1.5),
    ),
    "alibi": Regions(
        """%lag = arith.subi %key, %query : i32
          %distance = arith.sitofp %lag : i32 to f32
          %new = math.fma %element0, %distance, %score : f32""",
        lambda score, query, key, slope: score + slope * (key - query),
        (("f32", "h"),),
    ),
    "bias": Regions(
        "%new = arith.addf %score, %element0 : f32",
        lambda score, query, key, bias: score + bias,
        (("bf16", "hqk"),),
    ),
    "mask and factor": Regions(
        "%kept = arith.mulf %score, %element1 : f32\n" + HIDE.replace("%seen", "%element0"),
        lambda score, query, key, seen, factor: torch.where(seen, score * factor, -torch.inf),
        (("i1", "bqk"), ("f32", "bk")),
    ),
    "prefix": Regions(
        """%prefix = arith.constant 40 : i32
          %last = arith.maxsi %query, %prefix : i32
          %seen = arith.cmpi sle, %key, %last : i32
          """
        + HIDE.replace("%kept", "%score"),
        lambda score, query, key: torch.where(key <= query.clamp(min=40), score, -torch.inf),
    ),
    # It is a NaN for a position that no query has.
    "log-n": Regions(
        """%place = arith.sitofp %query : i32 to f32
          %factor = math.log1p %place : f32
          %new = arith.mulf %score, %factor : f32""",
        lambda score, query, key: score * query.double().log1p(),
    ),
    "documents": Regions(
        "",
        lambda score, query, key, own, other: torch.where(own == other, score, -torch.inf),
        (("i32", "bq"), ("i32", "bk")),
        mask="%seen = arith.cmpi eq, %element0, %element1 : i32",
    ),
    # Whole tiles between the first keys and the diagonal are hidden.
    "islands": Regions("", keep_islands, mask=ISLANDS),
    "islands with alibi": Regions(
        """%lag = arith.subi %key, %query : i32
          %distance = arith.sitofp %lag : i32 to f32
          %new = math.fma %element0, %distance, %score : f32""",
        lambda score, query, key, slope: keep_islands(score + slope * (key - query), query, key),
        (("f32", "h"),),
        mask=ISLANDS,
    ),
    "mask for each head": Regions(
        """%sum = arith.addf %score, %element1 : f32
          %new = arith.mulf %sum, %element2 : f32""",
        lambda score, query, key, seen, bias, factor: torch.where(
            seen, (score + bias) * factor, -torch.inf
        ),
        (("i1", "hqk"), ("f32", "bqk"), ("f32", "q")),
        mask="%seen = arith.andi %element0, %element0 : i1",
    ),
}
