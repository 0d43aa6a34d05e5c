"""The public checkpoints that tests use. As a program, it saves one layer of each for a bundle."""

import shutil
from pathlib import Path

import pytest

from harness.programs import ROOT
from harness.tensors import BF16, load, save

MODEL_NAMES = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
LAYER = 1
CARRIED = ROOT / "dist" / "checkpoints"


def download(name):
    import huggingface_hub  # slow, and seldom needed

    files = ["config.json", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


def find_checkpoint(name):
    """A folder with config.json and a model.safetensors that has LAYER, or else a skip."""
    if (CARRIED / name).is_dir():
        return CARRIED / name
    try:
        return download(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {type(error).__name__}")


def read_layer(folder):
    """LAYER's tensors, under their full names."""
    return {
        name: tensor.astype(BF16)
        for name, tensor in load(folder / "model.safetensors").items()
        if f".{LAYER}." in name and tensor.ndim <= 2  # GPT-2 also stores its causal mask
    }


def main():
    for name in MODEL_NAMES:
        source, target = download(name), CARRIED / name
        layer = read_layer(source)
        target.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / "config.json", target / "config.json")
        print(save(target / "model.safetensors", layer))


if __name__ == "__main__":
    main()
