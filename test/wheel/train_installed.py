"""Converts and trains a model with the te_mlir that pip installed. It needs PyTorch alone."""

import argparse
import os
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import te_mlir
import te_mlir.pytorch as te
from te_mlir.common.recipe import DelayedScaling

WIDTH, HEADS, VOCABULARY = 64, 2, 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.first_norm(x)).chunk(3, -1)
        q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in parts)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second_norm(x))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def train(device: str) -> list[float]:
    torch.manual_seed(0)
    model = Model().to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    # The embedding and the output layer could learn the text without any help from a plan.
    model.embedding.requires_grad_(False)
    model.head.requires_grad_(False)
    tokens = torch.randint(VOCABULARY, (2, 17), device=device)
    te.convert(model, recipe=DelayedScaling())
    optimizer = torch.optim.AdamW(model.layers.parameters(), lr=3e-3)
    losses = []
    for _ in range(20):
        logits = model(tokens[:, :-1]).flatten(0, 1).float()
        loss = nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert te.explain(model).quantized_share > 0.8
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--glibc", help="the version that this process must run on")
    options = parser.parse_args()
    glibc = os.confstr("CS_GNU_LIBC_VERSION")
    assert options.glibc is None or glibc == f"glibc {options.glibc}", glibc
    assert Path(te_mlir.__file__).with_name("_prefix").is_dir(), f"{te_mlir.__file__} is no wheel's"

    losses = train(options.device)
    print(
        f"Python {sys.version.split()[0]}, PyTorch {torch.__version__}, {glibc}: "
        f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f}"
    )
    assert losses[-1] < losses[0] / 4, losses


if __name__ == "__main__":
    main()
