"""The language models whose whole training steps are timed."""

from typing import NamedTuple

from bench.cases import Json


class Model(NamedTuple):
    batch: int
    seq: int
    config: Json
    # te-compile can import it, so that there are variants beside the peers.
    has_artifact: bool = True


def _describe(family: str, vocabulary: int, layers: int, *sizes: int, **others: object) -> Json:
    keys = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    shared = {"model_type": family, "vocab_size": vocabulary, "num_hidden_layers": layers}
    return shared | dict(zip(keys, sizes, strict=True)) | others


# Those that end in `-Nl` are cut to N layers, so that they fit one card.
MODELS = {
    "llama1b": Model(
        4, 2048, _describe("llama", 128256, 16, 2048, 8192, 32, 8, tie_word_embeddings=True)
    ),
    "llama8b-8l": Model(2, 4096, _describe("llama", 128256, 8, 4096, 14336, 32, 8)),
    "qwen3-0.6b": Model(
        2,
        4096,
        _describe("qwen3", 151936, 28, 1024, 3072, 16, 8, head_dim=128, tie_word_embeddings=True),
    ),
    "qwen3-moe-4l": Model(
        2,
        4096,
        _describe("qwen3_moe", 151936, 4, 2048, 6144, 32, 4, head_dim=128)
        | {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
        | {"norm_topk_prob": True},
    ),
    "olmo2-1b": Model(
        2, 4096, _describe("olmo2", 100352, 16, 2048, 8192, 16, 16), has_artifact=False
    ),
    # It is for trying the benchmark out, also without a GPU.
    "tiny": Model(2, 32, _describe("llama", 256, 1, 128, 128, 2, 1)),
}
