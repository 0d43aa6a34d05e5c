"""Small language models, and what transformers computes for them in FP32."""

import copy

import numpy as np

from harness.comparisons import SLOPES, measure

BATCH, SEQ, VOCABULARY = 2, 12, 101
WHOLE = ("--whole-model", "--batch", BATCH, "--seq", SEQ)
ADAMW = (*WHOLE, "--optimizer=adamw")
TOKENS = BATCH * SEQ
IGNORED = -100

_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
}
_BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 2}
CONFIGS = {
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": VOCABULARY,
        "n_embd": 64,
        "n_head": 2,
        "n_layer": 2,
        "n_positions": 16,
        "scale_attn_by_inverse_layer_idx": True,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    },
    "llama": _SMALL | {"model_type": "llama", "tie_word_embeddings": True, "pad_token_id": 3},
    "mistral": _SMALL | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": _SMALL
    | {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
    },
    "qwen3": _SMALL | {"model_type": "qwen3", "head_dim": 32},
    "mixtral": _SMALL | _BALANCED | {"model_type": "mixtral", "num_local_experts": 4},
    "qwen3_moe": _SMALL
    | _BALANCED
    | {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "moe_intermediate_size": 40,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
}
TINY = CONFIGS["llama"] | {"num_hidden_layers": 1}


def write_tokens(path, tokens, magic=None, dtype=np.uint16):
    header = np.array([magic, 1, len(tokens), *[0] * 253] if magic else [], np.int32)
    path.write_bytes(header.tobytes() + np.asarray(tokens, dtype).tobytes())
    return path


def make_optimizer(parameters, weight_decay=0.01, **settings):
    from harness.reference import torch

    groups = [
        {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in parameters.values() if p.ndim == 1], "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, **settings)


def draw_batch(rng, shape=(BATCH, SEQ), vocabulary=VOCABULARY):
    """Some tokens repeat, the padding token is among them, and some labels are ignored."""
    tokens, labels = rng.integers(vocabulary, size=(2, *shape), dtype=np.int32)
    tokens[:, 1::5] = 3
    labels[0, 2::4] = IGNORED
    return {"tokens": tokens, "labels": labels}


class ReferenceModel:
    """A model of transformers whose parameters are BF16 numbers. Making the first is slow."""

    def __init__(self, model):
        self.model = model.eval()
        for parameter in model.parameters():
            parameter.data.copy_(parameter.data.bfloat16())

    @classmethod
    def draw(cls, config):
        from harness.reference import torch, transformers

        unused = dict.fromkeys(("bos_token_id", "eos_token_id"))
        parsed = transformers.AutoConfig.for_model(**unused, **copy.deepcopy(config))
        model = transformers.AutoModelForCausalLM.from_config(parsed, dtype=torch.float32)
        generator = torch.Generator().manual_seed(0)
        for name, parameter in model.named_parameters():
            mean = float(parameter.ndim == 1 and name.endswith("weight"))
            deviation = 0.2 if parameter.ndim == 1 else parsed.hidden_size**-0.5
            parameter.data.normal_(mean, deviation, generator=generator)
        return cls(model)

    @classmethod
    def load(cls, folder):
        from harness.reference import torch, transformers

        return cls(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))

    def named_parameters(self):
        """Under the names of the checkpoint."""
        module = ".block_sparse_moe." if self.model.config.model_type == "mixtral" else ".mlp."
        return {name.replace(".mlp.", module): p for name, p in self.model.named_parameters()}

    def get_parameters(self):
        from harness.reference import to_numpy

        return {name: to_numpy(parameter) for name, parameter in self.named_parameters().items()}

    def forward(self, tokens, labels, mask=None):
        from harness.reference import torch

        tokens, labels = torch.tensor(tokens).long(), torch.tensor(labels).long()
        mask = None if mask is None else torch.tensor(mask).long()
        return self.model(tokens, attention_mask=mask, labels=labels, shift_labels=labels)

    def step(self, **batch):
        self.model.zero_grad()
        loss = self.forward(**batch).loss
        loss.backward()
        gradients = {f"grad.{name}": p.grad.numpy() for name, p in self.named_parameters().items()}
        return {"loss": loss.detach().numpy()} | gradients

    def routes_clearly(self, **batch):
        """Whether no token's choice of experts is so close that rounding could change it."""
        for logits in getattr(self.forward(**batch), "router_logits", None) or ():
            best = logits.topk(self.model.config.num_experts_per_tok + 1).values
            if (best[:, -2] - best[:, -1]).min() < 0.03:
                return False
        return True


def assert_agree(actual, expected, loss_error=2e-3, gradient_error=6e-2, slopes=SLOPES):
    """Prints the error of the loss and of the worst gradient, and returns the median error."""
    assert {name for name in actual if name.startswith("grad.")} == expected.keys() - {"loss"}
    deviations = {name: measure(actual[name], tensor) for name, tensor in expected.items()}
    worst = max(expected.keys() - {"loss"}, key=lambda name: deviations[name].error)
    print(f"loss: {deviations['loss']}; {worst}: {deviations[worst]}")
    faults = {
        name: deviation.find_fault(loss_error if name == "loss" else gradient_error, slopes)
        for name, deviation in deviations.items()
    }
    assert not any(faults.values()), {name: fault for name, fault in faults.items() if fault}
    return np.median([deviation.error for deviation in deviations.values()])
