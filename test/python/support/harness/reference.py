"""A decoder block as transformers computes it, in FP32. Importing this is slow."""

import contextlib
import copy

import numpy as np
import torch
import transformers

from harness.comparisons import NVFP4_SLOPES, SLOPES, measure
from harness.tensors import BF16

# The most by which a tensor may differ from the FP32 reference: (the output, a gradient).
# BF16 rounds each value by about 0.2%. E4M3 rounds by about 2.7% and E5M2, which gradients pass
# through, by 5.3%; these add in quadrature over the casts upstream of a tensor. E2M1 rounds by
# 10%, which is 3.7 times as much as E4M3, and by 14% when it rounds stochastically.
# GPT-2's error hangs on how a few outliers round. Any scale that is a power of two rounds them
# alike, and gives 0.21 for one gradient, under `current` too.
TOLERANCES = {
    "bf16": (2e-2, 2e-2),
    **dict.fromkeys(("delayed", "current"), (0.12, 0.2)),
    **dict.fromkeys(("block", "mxfp8"), (0.12, 0.25)),
    "nvfp4": (0.4, 0.7),
}


def to_numpy(tensor):
    return tensor.detach().to(torch.bfloat16).view(torch.int16).cpu().numpy().view(BF16)


class ReferenceBlock:
    """Block `layer` of the model that `config` describes, with random BF16 parameters."""

    def __init__(self, config, layer=0, device="cpu"):
        settings = copy.deepcopy(config) | {"vocab_size": 8, "num_hidden_layers": layer + 1}
        settings |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        if settings.get("layer_types"):
            settings["layer_types"] = settings["layer_types"][: layer + 1]
        with torch.device(device):
            parsed = transformers.AutoConfig.for_model(**settings)
            self.model = transformers.AutoModel.from_config(parsed, dtype=torch.float32).eval()
        self.block = (self.model.h if config["model_type"] == "gpt2" else self.model.layers)[layer]
        self.device = device

        # At these sizes attention is far from uniform, and each branch is as large as the input.
        generator = torch.Generator(device).manual_seed(0)
        for name, parameter in self.block.named_parameters():
            mean = float(parameter.ndim == 1 and name.endswith("weight"))
            deviation = 0.2 if parameter.ndim == 1 else parsed.hidden_size**-0.5
            parameter.data.normal_(mean, deviation, generator=generator)
            parameter.data.copy_(parameter.data.bfloat16())

    def _to_torch(self, array):
        return torch.from_numpy(array.astype(np.float32)).to(self.device)

    def get_parameters(self):
        return {name: to_numpy(parameter) for name, parameter in self.block.named_parameters()}

    def set_parameters(self, parameters):
        self.block.load_state_dict({name: self._to_torch(p) for name, p in parameters.items()})

    def _hook(self, x, outputs):
        """Hooks that give the block `x`, and keep its results in `outputs`."""
        yield self.block.register_forward_pre_hook(lambda _, arguments: (x, *arguments[1:]))
        yield self.block.register_forward_hook(lambda _, __, y: outputs.update(y=y))
        if hasattr(self.block.mlp, "experts"):
            yield self.block.mlp.gate.register_forward_hook(
                lambda _, __, out: outputs.update(router_logits=out[0].unflatten(0, x.shape[:2]))
            )

    def step(self, x, grad_y, grad_router_logits=None):
        """`y` and the gradients. The whole model runs, so its masks and positions are its own."""
        x = self._to_torch(x).requires_grad_()
        outputs, given = {}, {"y": grad_y, "router_logits": grad_router_logits}
        with contextlib.ExitStack() as hooks:
            for hook in self._hook(x, outputs):
                hooks.enter_context(hook)
            self.model(inputs_embeds=x.detach(), use_cache=False)
        leaves = {"x": x, **dict(self.block.named_parameters())}
        seeds = [self._to_torch(given[name]) for name in outputs]
        grads = torch.autograd.grad(list(outputs.values()), list(leaves.values()), seeds)
        results = outputs | {f"grad.{name}": grad for name, grad in zip(leaves, grads, strict=True)}
        return {name: result.detach().cpu().numpy() for name, result in results.items()}


def recipe_flags(recipe):
    """Delayed scaling needs earlier steps before its scales suit the data."""
    return ("--recipe", recipe, "--steps", 3 if recipe == "delayed" else 1)


def find_disagreements(actual, expected, recipe, own_slopes=None):
    """Prints how far each tensor is off, and returns what is beyond the recipe's bounds.

    `own_slopes` has other bounds on the slopes of some tensors, by name.
    """
    faults = {}
    for name, tensor in expected.items():
        deviation = measure(actual[name], tensor)
        print(recipe, name, deviation)
        slopes = (own_slopes or {}).get(name, NVFP4_SLOPES if recipe == "nvfp4" else SLOPES)
        if fault := deviation.find_fault(TOLERANCES[recipe][name != "y"], slopes):
            faults[name] = fault
    return faults
