"""Attention over ragged, padded and packed sequences, with a reference in PyTorch."""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import torch

from attention_regions import REGIONS, draw_capture
from harness import BF16

TYPES = {"bf16": BF16, "f16": np.float16, "f32": np.float32}


@dataclass(frozen=True)
class Case:
    batch: int = 1
    queries: int = 200
    keys: int = 200
    heads: int = 2
    kv_heads: int = 1
    size: int = 64
    value_size: int = 64
    dtype: str = "bf16"
    window: tuple = (-1, 0)
    bottom_right: bool = False
    dropout: float = 0.0
    # Each is a pair of lists, for the queries and the keys.
    lengths: tuple = ()
    offsets: tuple = ()
    # Whether the log-sum-exp is a result too, and so has a gradient.
    log_sum_exp: bool = False
    regions: str = ""
    # Whether the captures of floats have gradients.
    trained: bool = False
    most_queries: int = 2048

    def list_captures(self):
        return REGIONS[self.regions].list_captures() if self.regions else []

    def list_float_captures(self):
        return [name for name, type_, _ in self.list_captures() if "f" in type_]

    def list_spans(self, side):
        """The first row and the number of tokens of each sequence."""
        length = (self.queries, self.keys)[side]
        ends = (
            self.offsets[side] if self.offsets else range(length, (self.batch + 1) * length, length)
        )
        rooms = [(first, end - first) for first, end in itertools.pairwise([0, *ends])]
        if not self.lengths:
            return rooms
        return [
            (first, min(n, room))
            for (first, room), n in zip(rooms, self.lengths[side], strict=True)
        ]

    def mark_padding(self, side):
        padding = np.ones(self.batch * (self.queries, self.keys)[side], bool)
        for first, count in self.list_spans(side):
            padding[first : first + count] = False
        return padding.reshape(self.batch, -1)

    def list_integers(self):
        pairs = {"lengths": self.lengths, "offsets": self.offsets}
        return {
            f"{side}_{kind}": np.array(numbers, np.int32)
            for kind, pair in pairs.items()
            for side, numbers in zip(("query", "key"), pair, strict=False)
        }

    @property
    def text(self):
        bounds = {"b": "batch: 4", "q": f"queries: {self.most_queries}", "k": "keys: 2048"}

        def tokens(length, columns):
            return f"tensor<?x?x{columns}x{self.dtype}, #te.dims<batch: 4, {bounds[length]}>>"

        arguments = {
            "q": tokens("q", self.heads * self.size),
            "k": tokens("k", self.kv_heads * self.size),
            "v": tokens("k", self.kv_heads * self.value_size),
        }
        operands, types = "%q, %k, %v", [*arguments.values()]
        count = "sequences: 64" if self.offsets else "batch: 4"
        vector = f"tensor<?xi32, #te.dims<{count}>>"
        for keyword, names, type_, is_given in (
            ("lengths", ["query_lengths", "key_lengths"], vector, self.lengths),
            ("seed", ["seed"], "tensor<2xi64>", self.dropout),
            ("offsets", ["query_offsets", "key_offsets"], vector, self.offsets),
        ):
            if is_given:
                arguments |= dict.fromkeys(names, type_)
                operands += f" {keyword} " + ", ".join(f"%{name}" for name in names)
                types += [type_] * len(names)
        captures = [name for name, *_ in self.list_captures()]
        frozen = [] if self.trained else self.list_float_captures()
        for name, type_, axes in self.list_captures():
            sizes = [("?" if a in bounds else self.heads) if a in axes else 1 for a in "bhqk"]
            dims = ", ".join(bounds[axis] for axis in axes if axis in bounds)
            encoding = f", #te.dims<{dims}>" if dims else ""
            arguments[name] = f"tensor<{'x'.join(map(str, sizes))}x{type_}{encoding}>"
            types.append(arguments[name])
        if captures:
            operands += f" captures ({', '.join(f'%{name}' for name in captures)})"
        results = {
            "y": tokens("q", self.heads * self.value_size),
            "lse": f"tensor<?x{self.heads}x?xf32, #te.dims<batch: 4, {bounds['q']}>>",
        }
        returned = dict(list(results.items())[: 1 + self.log_sum_exp])
        config = f"heads = {self.heads}, kv_heads = {self.kv_heads}, dropout = {self.dropout} : f32"
        config += f", window_left = {self.window[0]}, window_right = {self.window[1]}"
        config += ", bottom_right = true" * self.bottom_right
        declared = ", ".join(
            f'%{n}: {t} {{te.name = "{n}"{", te.frozen" * (n in frozen)}}}'
            for n, t in arguments.items()
        )
        named = ", ".join(f'{t} {{te.name = "{n}"}}' for n, t in returned.items())
        return f"""
        func.func @forward({declared}) -> ({named}) {{
          %y, %lse = te.attention {operands} <{config}>
              : ({", ".join(types)}) -> ({", ".join(results.values())})
              {REGIONS[self.regions].text if self.regions else ""}
          return {", ".join(f"%{name}" for name in returned)} : {", ".join(returned.values())}
        }}"""

    def draw(self, rng):
        """Padding is NaN."""
        inputs = self.list_integers()
        for name, side, columns in (
            ("q", 0, self.heads * self.size),
            ("k", 1, self.kv_heads * self.size),
            ("v", 1, self.kv_heads * self.value_size),
            ("grad.y", 0, self.heads * self.value_size),
        ):
            padding = self.mark_padding(side)
            values = rng.standard_normal((*padding.shape, columns))
            if self.trained and "alibi" in self.regions and name in ("v", "grad.y"):
                # A slope's gradient is one sum over all pairs. Without a trend it cancels to noise.
                places = np.arange(padding.size).reshape(*padding.shape, 1)
                values[..., :: self.value_size] = places / 64 if name == "v" else 4
            inputs[name] = np.where(padding[..., None], np.nan, values).astype(TYPES[self.dtype])
        sizes = dict(zip("bhqk", (self.batch, self.heads, self.queries, self.keys), strict=True))
        for name, type_, axes in self.list_captures():
            shape = [size if axis in axes else 1 for axis, size in sizes.items()]
            inputs[name] = draw_capture(rng, shape, type_)
        if self.log_sum_exp:
            inputs["grad.lse"] = rng.standard_normal(
                (self.batch, self.heads, self.queries), np.float32
            )
        return inputs | ({"seed": np.array([7, 3])} if self.dropout else {})

    def attend(self, inputs):
        """What PyTorch makes of each sequence by itself, in FP64 and without dropout."""
        leaves = {
            name: torch.tensor(np.float64(inputs[name]), requires_grad=True)
            for name in [*"qkv", *self.list_float_captures()]
        }
        query, key, value = (
            each.flatten(0, 1).unflatten(1, (heads, -1)).repeat_interleave(self.heads // heads, 1)
            for each, heads in zip(
                leaves.values(), (self.heads, self.kv_heads, self.kv_heads), strict=False
            )
        )
        y = query.new_zeros(len(query), self.heads, self.value_size)
        lse = query.new_zeros(len(query), self.heads)
        spans = zip(self.list_spans(0), self.list_spans(1), strict=True)
        for index, ((first, count), (start, keys)) in enumerate(spans):
            own, seen = slice(first, first + count), slice(start, start + keys)
            places = torch.arange(count)[:, None] + self.bottom_right * (keys - count)
            scores = torch.einsum("qhc,khc->hqk", query[own], key[seen]) / self.size**0.5
            if self.regions:
                captures = [
                    leaves[name] if name in leaves else torch.tensor(inputs[name])
                    for name, *_ in self.list_captures()
                ]
                cut = [each[index % len(each), :, :count, :keys] for each in captures]
                scores = REGIONS[self.regions].modify(scores, places, torch.arange(keys), *cut)
            lag = torch.arange(keys) - places
            left, right = (width if width >= 0 else 1 << 30 for width in self.window)
            visible = (lag >= -left) & (lag <= right) & (scores > -torch.inf)
            is_blind = ~visible.any(2, keepdim=True)
            scores = scores.masked_fill(~visible, -torch.inf).masked_fill(is_blind, 0)
            y[own] = torch.einsum("hqk,khc->qhc", scores.softmax(2) * ~is_blind, value[seen])
            lse[own] = (scores.logsumexp(2) * ~is_blind[..., 0]).T if keys else 0
        results = {"y": y.reshape(self.batch, self.queries, -1)}
        if self.log_sum_exp:
            results["lse"] = lse.reshape(self.batch, self.queries, -1).mT
        grads = [torch.tensor(np.float64(inputs[f"grad.{name}"])) for name in results]
        torch.autograd.backward(list(results.values()), grads)
        return results | {
            f"grad.{name}": leaf.grad
            for name, leaf in leaves.items()
            if self.trained or name in "qkv"
        }


DOCUMENTS = (0, 1, 131, 131, 195, 460, 470)
CASES = {
    "causal": Case(2, 300, 300, 4, 2, 128, 128),
    "small heads": Case(2, 257, 257, dtype="f16"),
    "open": Case(1, 130, 390, 2, 2, window=(-1, -1)),
    "band": Case(1, 420, 420, 1, 1, 128, 128, window=(70, 131)),
    # The first queries see no key.
    "bottom right": Case(1, 400, 150, bottom_right=True),
    "one query": Case(3, 1, 270, size=128, value_size=128, bottom_right=True),
    "padded": Case(4, 270, 200, lengths=((270, 0, 9, 129), (200, 50, 0, 128))),
    # Documents cross from one index of the batch to the next, and padding follows them.
    "packed": Case(2, 250, 250, size=128, value_size=128, offsets=(DOCUMENTS, DOCUMENTS)),
    "packed with gaps": Case(
        1, 500, 400, window=(100, 0), bottom_right=True,
        offsets=((300, 320, 500), (40, 390, 400)), lengths=((20, 20, 150), (40, 200, 0)),
    ),
    "log-sum-exp": Case(2, 140, 140, offsets=((100, 277),) * 2, log_sum_exp=True),
    "heads of 100": Case(1, 150, 150, size=100, value_size=100),
    "unequal heads": Case(1, 150, 150, size=24, value_size=72),
    "dropout": Case(2, 203, 203, dropout=0.25, lengths=((203, 77),) * 2),
    "packed dropout": Case(
        2, 150, 150, size=128, value_size=128, dropout=0.5, offsets=((13, 290),) * 2
    ),
    "soft cap": Case(1, 300, 300, size=128, value_size=128, window=(90, 0), regions="soft cap"),
    "alibi": Case(
        1, 250, 400, bottom_right=True, offsets=((30, 250), (99, 390)), regions="alibi"
    ),
    "bias": Case(2, 150, 140, lengths=((150, 31), (140, 77)), regions="bias"),
    "boolean mask": Case(2, 131, 200, window=(-1, -1), regions="mask and factor"),
    "prefix with dropout": Case(1, 200, 200, window=(-1, -1), dropout=0.1, regions="prefix"),
    "log-n": Case(1, 70, 70, window=(-1, -1), regions="log-n"),
    "documents": Case(2, 333, 333, size=128, value_size=128, regions="documents"),
    "islands": Case(1, 600, 570, window=(-1, 9), regions="islands"),
    "packed islands": Case(
        2, 300, 300, offsets=((40, 590),) * 2, regions="islands with alibi", trained=True
    ),
    "trained bias": Case(
        2, 150, 140, size=128, value_size=128, lengths=((150, 31), (140, 77)), regions="bias",
        trained=True,
    ),
    "mask for each head": Case(
        2, 140, 131, window=(-1, -1), regions="mask for each head", trained=True
    ),
    "192 and 128": Case(2, 150, 150, size=192, value_size=128),
    "256 with dropout": Case(
        1, 200, 200, size=256, value_size=256, dropout=0.1, offsets=((70, 190),) * 2
    ),
    "wide islands": Case(
        1, 270, 270, 1, 1, 40, 136, regions="islands with alibi", trained=True
    ),
    # The backward pass repeats the keys and values, to have more tiles.
    "few KV heads": Case(2, 140, 140, 12, 2, dropout=0.1, lengths=((140, 31),) * 2),
    "one KV head": Case(1, 140, 140, 4, 1, 100, 100, offsets=((70, 130),) * 2),
    "split keys": Case(
        3, 2, 900, bottom_right=True, lengths=((2, 1, 0), (900, 130, 5)), most_queries=2
    ),
    "split islands": Case(
        1, 70, 800, size=128, value_size=128, bottom_right=True, dropout=0.1, regions="islands",
        most_queries=128,
    ),
}  # fmt: skip


def draw_case(seed):
    choose = random.Random(seed)
    batch, queries = choose.randint(1, 3), choose.choice([1, 64, 128, choose.randint(2, 700)])
    keys = choose.choice([queries, queries, choose.randint(1, 700)])
    kv_heads, size = choose.randint(1, 2), choose.choice([64, 128])
    offsets, count = (), batch
    if choose.random() < 0.5:
        count = choose.randint(1, 9)
        offsets = tuple(
            sorted(choose.randint(0, batch * length) for _ in range(count))
            for length in (queries, keys)
        )
    lengths = tuple([choose.randint(0, n) for _ in range(count)] for n in (queries, keys))
    return Case(
        batch, queries, keys, kv_heads * choose.randint(1, 3), kv_heads, size, size,
        dtype=choose.choice(["bf16", "f16"]),
        window=(choose.choice([-1, -1, 0, choose.randint(1, 300)]), choose.choice([-1, 0, 0, 45])),
        bottom_right=choose.random() < 0.5,
        dropout=choose.choice([0.0, 0.0, 0.1]),
        lengths=lengths if choose.random() < 0.4 else (),
        offsets=offsets,
    )  # fmt: skip
