"""A model of transformers and PyTorch's fused AdamW, as one peer of bench.training.

All peers but `convert-fused` have the same compiled output layer and loss, so they differ in their
blocks alone. Those whose names start with `lora` train only low-rank adapters.
"""

import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.cases import Json
from bench.models import MODELS
from bench.training_turns import LEARNING_RATE, check_device, get_device, start, time_turn

__all__ = ["check_device", "forget", "prepare", "start", "take_turn"]

_ATTENTION = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
]


def _compute_loss(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy((x @ weight.T).flatten(0, 1).float(), labels.flatten())


def add_adapters(model: Any) -> Any:
    """Of rank 16 and in BF16, to each linear layer of the blocks."""
    import peft

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False).get_base_model()


class _Trainer:
    def __init__(self, name: str, peer: str, **overrides: Any) -> None:
        (batch, seq, settings, _), device = MODELS[name], get_device()
        config = transformers.AutoConfig.for_model(
            **settings | overrides, max_position_embeddings=seq, use_cache=False
        )
        torch.manual_seed(0)
        with torch.device(device):
            self._model = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                config, dtype=torch.bfloat16
            )
        if peer.startswith("lora"):
            self._model = add_adapters(self._model)
        is_converted = peer.startswith("convert") or peer in ("lora-convert", "lora-codes")
        if is_converted:
            import te_mlir.pytorch as te
            from te_mlir.common.recipe import DelayedScaling

            te.convert(self._model, recipe=DelayedScaling(), store_frozen=peer == "lora-codes")
        elif peer == "torchao":
            from torchao.float8 import convert_to_float8_training  # type: ignore[import-not-found]

            convert_to_float8_training(self._model.model.layers)

        self._compute_loss: Callable[..., torch.Tensor] = _compute_loss
        # Compiling for the CPU would take far longer than a trial there.
        if device == "cuda":
            self._compute_loss = torch.compile(_compute_loss, dynamic=False)
            if not is_converted or peer == "convert-compile":
                for layer in self._model.model.layers:
                    layer.compile(dynamic=False)
        self._is_fused = peer == "convert-fused"
        parameters = [each for each in self._model.parameters() if each.requires_grad]
        self.optimizer: torch.optim.Optimizer
        if self._is_fused:
            self.optimizer = te.optimizers.FusedAdam(
                parameters,
                LEARNING_RATE,
                weight_decay=0.01,
                exp_avg_dtype=torch.bfloat16,
                exp_avg_sq_dtype=torch.bfloat16,
            )
        else:
            self.optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, fused=True)
        self._tokens, self._labels = torch.randint(
            config.vocab_size, (2, batch, seq), device=device
        )

    def differentiate(self) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss: torch.Tensor
        if self._is_fused:
            loss = self._model(self._tokens, labels=self._labels).loss
        else:
            with sdpa_kernel(_ATTENTION, set_priority=True):
                x = self._model.model(self._tokens).last_hidden_state
            loss = self._compute_loss(x, self._model.lm_head.weight, self._labels)
        loss.backward()  # type: ignore[no-untyped-call]
        return loss.detach()

    def step(self) -> torch.Tensor:
        loss = self.differentiate()
        self.optimizer.step()
        return loss


_get_trainer = functools.cache(_Trainer)


def prepare(model: str, peer: str) -> Json:
    """Compiles on two blocks, so that all peers can do so at once."""
    begin = time.perf_counter()
    _Trainer(model, peer, num_hidden_layers=2).step().item()
    seconds = time.perf_counter() - begin
    gc.collect()
    torch.cuda.empty_cache()
    return {"first_step_seconds": seconds}


def take_turn(model: str, peer: str, seconds: float) -> Json:
    """Between its turns, a peer holds only its parameters and the optimizer's state."""
    trainer = _get_trainer(model, peer)
    try:
        return time_turn(trainer.step, seconds)
    finally:
        trainer.optimizer.zero_grad()
        torch.cuda.empty_cache()


def forget() -> Json:
    _get_trainer.cache_clear()
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    return {}
