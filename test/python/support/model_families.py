"""Small random models of many families, and a batch for each."""

import math

import torch
import transformers
from torch import nn
from torch.nn import functional

SIZES = {"vocab_size": 96, "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
DENSE = {"num_key_value_heads": 2, "intermediate_size": 96}
HEADS = DENSE | {"head_dim": 16}
LOCAL = HEADS | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FINE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# The settings of each, by its name in transformers.
FAMILIES = {
    "llama": DENSE,
    "llama4_text": HEADS
    | {"num_local_experts": 4, "intermediate_size_mlp": 96, "no_rope_layers": [1, 0]}
    | {"attention_chunk_size": 4},
    "qwen2": DENSE,
    "qwen3": DENSE | {"head_dim": 32},
    "qwen3_moe": HEADS | FINE | {"norm_topk_prob": True},
    "mixtral": HEADS | EXPERTS,
    "gemma2": LOCAL | {"attn_implementation": "eager", "attn_logit_softcapping": 1.0},
    "gemma3_text": LOCAL,
    "phi3": DENSE,
    "olmo2": DENSE,
    "granite": DENSE | {"residual_multiplier": 0.5, "attention_multiplier": 0.1},
    "deepseek_v3": {"num_key_value_heads": 4, "intermediate_size": 96, "first_k_dense_replace": 1}
    | {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
    | {"v_head_dim": 16, "n_routed_experts": 4, "n_group": 2, "topk_group": 1}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": LOCAL | EXPERTS,
    "gpt2": {},
    "bert": {"intermediate_size": 96},
    "vit": {"intermediate_size": 96, "image_size": 12, "patch_size": 4},
    "t5": {"d_ff": 96, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "nanogpt": {},
    "mistral": DENSE | {"sliding_window": 4},
    "qwen2_moe": DENSE | FINE | {"shared_expert_intermediate_size": 32},
    "gpt_neox": {"intermediate_size": 96},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "cohere": DENSE,
    "starcoder2": DENSE,
    "jetmoe": {"num_key_value_heads": 2, "kv_channels": 16, "intermediate_size": 32} | EXPERTS,
}
_TASKS = {"bert": "MaskedLM", "vit": "ImageClassification", "t5": "Seq2SeqLM"}


class NanoBlock(nn.Module):
    def __init__(self, width, heads, length):
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width, bias=False)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 96), nn.GELU(), nn.Linear(96, width))
        self.register_buffer("seen", torch.ones(1, 1, length, length).tril())

    def forward(self, x):
        batch, length, width = x.size()
        q, k, v = (
            each.view(batch, length, self.heads, width // self.heads).transpose(1, 2)
            for each in self.qkv(self.ln_1(x)).split(width, dim=2)
        )
        scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.seen[:, :, :length, :length] == 0, float("-inf"))
        mixed = functional.softmax(scores, dim=-1) @ v
        x = x + self.out(mixed.transpose(1, 2).contiguous().view(batch, length, width))
        return x + self.mlp(self.ln_2(x))


class NanoGpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(96, 64), nn.Embedding(32, 64)
        self.layers = nn.ModuleList(NanoBlock(64, 4, 32) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(64), nn.Linear(64, 96, bias=False)

    def forward(self, input_ids, labels):
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        x = self.tokens(input_ids) + self.positions(positions)
        for layer in self.layers:
            x = layer(x)
        logits = self.head(self.norm(x))
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}


def build_model(family, device="cpu", dtype=torch.float32, **settings):
    """In evaluation mode, with no norm or bias left at its neutral value."""
    torch.manual_seed(0)
    if family == "nanogpt":
        model = NanoGpt()
    else:
        settings = SIZES | TOKENS | {"initializer_range": 0.1} | FAMILIES.get(family, {}) | settings
        config = transformers.AutoConfig.for_model(family, **settings)
        model = getattr(transformers, f"AutoModelFor{_TASKS.get(family, 'CausalLM')}").from_config(
            config
        )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) if parameter.ndim == 1 else 0
    return model.to(device, dtype).eval()


def make_batch(family, device="cpu", padding=3, length=9):
    """The second sequence is padded on the left."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(1, 96, (2, length), generator=generator)
    ids[1, :padding] = 0
    batch = {"input_ids": ids, "labels": ids.masked_fill((ids == 0) | (ids == 0).roll(1, 1), -100)}
    if family == "vit":
        pixels = torch.randn(2, 3, 12, 12, generator=generator)
        batch = {"pixel_values": pixels, "labels": torch.tensor([0, 1])}
    elif family != "nanogpt" and padding:
        batch["attention_mask"] = ids != 0
    return {name: tensor.to(device) for name, tensor in batch.items()}


def differentiate(model, batch, **options):
    """The logits, and the gradient of each parameter that has one."""
    model.zero_grad()
    outputs = model(**batch, **options)
    outputs["loss"].backward()
    named = model.named_parameters()
    gradients = {
        name.removeprefix("_orig_mod."): each.grad for name, each in named if each.grad is not None
    }
    return {"logits": outputs["logits"].detach(), **gradients}
