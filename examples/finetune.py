"""Trains a converted Hugging Face model on the sources of Python's standard library.

With --model it fine-tunes that checkpoint. Otherwise it trains a new Llama on bytes, with
25 million parameters by default. Each recipe starts from the same weights and sees the same text.
The final loss is the mean over the last tenth of the steps.
"""

import argparse
import copy
import json
import statistics
import sysconfig
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import te_mlir.pytorch as te
from te_mlir.common import recipe

RECIPES = {
    # Unconverted. Its distance from "bf16" shows how far two runs drift by rounding alone.
    "pytorch": None,
    "bf16": None,
    "delayed": recipe.DelayedScaling(),
    # Attention is in 8 bits too.
    "delayed+attention": recipe.DelayedScaling(fp8_dpa=True),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
}


def load(options: argparse.Namespace) -> tuple[Any, torch.Tensor]:
    """The model, in FP32, and the text as tokens."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(file.read_bytes() for file in files)
    if options.model:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32
        )
        return model, torch.tensor(tokenizer.encode(text.decode(errors="replace"), verbose=False))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=256,
        hidden_size=options.width,
        intermediate_size=4 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=max(options.width // 64, 1),
    )
    model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    return model, torch.frombuffer(bytearray(text), dtype=torch.uint8).long()


def train(model: Any, tokens: torch.Tensor, name: str, options: argparse.Namespace) -> list[float]:
    if name != "pytorch":
        te.convert(model, recipe=RECIPES[name])
    model.to(tokens.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), options.rate, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1), options.steps - step) / options.steps
    )
    windows = tokens.unfold(0, options.seq, 1)
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(windows), (options.steps, options.batch), generator=generator)
    losses = []
    for rows in starts.to(tokens.device):
        batch = windows[rows]
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a checkpoint's folder or name")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["bf16", "delayed"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rate", type=float, default=5e-4)
    parser.add_argument("--curves", type=Path, help="write each step's loss there, as JSON")
    for name, default in {"steps": 500, "batch": 16, "seq": 256, "width": 512, "layers": 6}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    model, tokens = load(options)
    print(f"{model.num_parameters() / 1e6:.1f} million parameters, {len(tokens)} tokens")
    curves = {}
    for name in options.recipes:
        start = time.perf_counter()
        curves[name] = train(copy.deepcopy(model), tokens.to(options.device), name, options)
        last = statistics.mean(curves[name][-max(options.steps // 10, 1) :])
        seconds = time.perf_counter() - start
        print(f"{name}: loss {curves[name][0]:.4f} to {last:.4f} in {seconds:.0f} s", flush=True)
        if options.curves:
            options.curves.write_text(json.dumps(curves))


if __name__ == "__main__":
    main()
