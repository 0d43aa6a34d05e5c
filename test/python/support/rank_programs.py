"""Programs for the tests of plans on several ranks."""

from dataclasses import replace

from program_builder import Program, Type

RECIPES = ["bf16", "delayed", "current", "block", "mxfp8", "nvfp4"]
SP = "--sequence-parallel"

# Small blocks that eight ranks can share.
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 16,
}
QWEN = LLAMA | {
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}

BLOCK = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
EXPERTS = BLOCK | {"model_type": "mixtral", "num_local_experts": 4}
# Its one head of keys is of a size that the generated kernels take, and no ranks can share it.
WIDE_HEADS = BLOCK | {"num_attention_heads": 2, "num_key_value_heads": 1}
TIED_MODEL = BLOCK | {"vocab_size": 96, "num_hidden_layers": 1, "tie_word_embeddings": True}

# The codes, their arrangement, and the rows of a chunk: the fewest that hold whole blocks, or a
# number that suits no alignment.
LAYOUTS = {
    "rows": ("f8E4M3FN", "rowwise", 5),
    "aligned_rows": ("f8E4M3FN", "rowwise", 16),
    "columns": ("f8E5M2", "columnwise", 5),
    "mx_rows": ("f8E4M3FN", "rowwise, 1x32xf8E8M0FNU", 5),
    "mx_columns": ("f8E4M3FN", "columnwise, 32x1xf8E8M0FNU", 32),
    "vector_rows": ("f8E4M3FN", "rowwise, 1x128xf32", 5),
    "vector_columns": ("f8E4M3FN", "columnwise, 128x1xf32", 128),
    "square_columns": ("f8E4M3FN", "columnwise, 128x128xf32", 128),
    "fp4_rows": ("f4E2M1FN", "rowwise, 1x16xf8E4M3FN", 5),
    "fp4_columns": ("f4E2M1FN", "columnwise, 16x1xf8E4M3FN", 16),
}


class RankProgram(Program):
    """Every input but a scalar, and every output, is split along its first axis."""

    def __init__(self, ranks):
        super().__init__()
        self.ranks = ranks
        self.over = f'over <"tp", {ranks}>'

    @property
    def text(self):
        split = f"te.sharding = [#te.split<axis 0 {self.over}>], "
        text = super().text.replace("{te.name", "{" + split + "te.name")
        return text.replace("tensor<f32> {" + split, "tensor<f32> {")

    def scaled(self, type_, factor):
        return replace(type_, shape=(int(type_.shape[0] * factor), *type_.shape[1:]))

    def wait(self, value):
        return self.op("wait $", [value], value.type)

    def gather(self, value):
        whole = self.scaled(value.type, self.ranks)
        return self.wait(self.op(f"all_gather start $ {self.over}", [value], whole))

    def gather_by_ring(self, value):
        shifts = list(range(1, self.ranks))
        others = [
            self.wait(
                self.op(f"ring_exchange start $ shifts [{i}] {self.over}", [value], value.type)
            )
            for i in shifts
        ]
        whole = self.scaled(value.type, self.ranks)
        return self.op(f"assemble @ {self.over}", [value, *others], whole)


def counted_rows(ranks, room=4):
    """Sends each rank the rows that its two counts say. Rows that did not travel become zeros."""
    p = RankProgram(ranks)
    x = p.input("x", [ranks, room, 8], "f32")
    sent, used = p.input("sent", [2 * ranks], "i32"), p.input("used", [ranks, room], "i32")
    received = p.op(f"all_to_all $ {p.over}", [sent], sent.type)
    arrived = p.op(f"all_to_all_v $ counts $, $ {p.over}", [x, sent, received], x.type)
    p.output("y", p.op("select_rows @", [arrived, used, used], x.type))
    return p.text


def moves_of_codes(ranks, layouts, columns=136):
    """Takes each layout through a gather, a ring, an all-to-all and, where it has them, chunks.

    Nothing is summed, so every device must give the same bits.
    """
    p = RankProgram(ranks)
    scale = p.input("scale", [], "f32")
    for name in layouts:
        codes, arrangement, rows = LAYOUTS[name]
        x = p.input(f"{name}.x", [rows, columns], "bf16")
        type_ = x.type.of(codes, arrangement)
        if "," not in arrangement:
            local = p.op("quantize $, $", [x, scale], type_)
        elif codes == "f4E2M1FN":
            local = p.op("block_quantize $ amax $", [x, scale], type_)
        else:
            local = p.op("block_quantize $", [x], type_)
        gathered = p.gather(local)
        results = {
            "gathered": gathered,
            "traded": p.op(f"all_to_all $ {p.over}", [p.gather_by_ring(local)], gathered.type),
        }
        if arrangement.startswith("rowwise"):
            results["chunk"] = p.op(f"chunk $ shift -1 {p.over}", [gathered], type_)
        for kind, value in results.items():
            p.output(f"{name}.{kind}", p.op("dequantize $", [value], value.type.of("f32")))
    return p.text


def moves_of_floats(ranks):
    """Sums, and chunks that are unaligned, or are results and so need memory of their own."""
    p = RankProgram(ranks)
    x = p.input("x", [ranks, 3], "f32")
    wide = p.input("wide", [2 * ranks, 8], "f32")
    p.output("sum", p.op(f"all_reduce sum $ {p.over}", [x], x.type))
    p.output("max", p.wait(p.op(f"all_reduce start max $ {p.over}", [x], x.type)))
    p.output("scattered", p.op(f"reduce_scatter $ {p.over}", [x], Type((1, 3), "f32")))
    unaligned = p.op(f"chunk $ shift 1 {p.over}", [x], Type((1, 3), "f32"))
    p.output("unaligned", p.gather_by_ring(unaligned))
    p.output("chunk", p.op(f"chunk $ shift 1 {p.over}", [wide], Type((2, 8), "f32")))
    p.output("ring", p.gather_by_ring(wide))
    half = p.op("slice $ axis 1 from 4", [wide], Type((2 * ranks, 4), "f32"))
    p.output("traded", p.op(f"all_to_all $ {p.over}", [half], half.type))
    return p.text


def ring_of_gemms(ranks, rows=64, width=128):
    """The sum over the ranks of their products with all of `x`, whose chunks arrive meanwhile."""
    p = RankProgram(ranks)
    x, w = p.input("x", [rows, width], "bf16"), p.input("w", [width, width], "bf16")
    started = [
        p.op(f"ring_exchange start $ shifts [{shift}] {p.over}", [x], x.type)
        for shift in range(1, ranks)
    ]
    gemm = 'gemm fprop $ rowwise, $ rowwise {layer = "fc"}'
    products = [p.op(gemm, [x, w], x.type.of("f32"))]
    products += [p.op(gemm, [p.wait(chunk), w], x.type.of("f32")) for chunk in started]
    whole = p.op(f"assemble @ {p.over}", products, p.scaled(x.type.of("f32"), ranks))
    p.output("y", p.op(f"reduce_scatter $ {p.over}", [whole], x.type.of("f32")))
    return p.text


def dense_and_mlp(tokens=128, width=128, inner=256):
    """Not sharded: a dense layer, and beside it a norm with a gated MLP."""
    p = Program()

    def dense(name, x, columns):
        weight = p.parameter(f"{name}.weight", [columns, x.type.shape[-1]], "bf16")
        bias = p.parameter(f"{name}.bias", [columns], "bf16")
        syntax = f'dense $, $, $ contract [1] x [1] {{layer = "{name}"}}'
        return p.op(syntax, [x, weight, bias], x.type.with_columns(columns))

    p.output("projected", dense("linear", p.input("z", [tokens, width], "bf16"), inner))
    x = p.input("x", [tokens, width], "bf16")
    normed = p.op("norm rms $, $", [x, p.parameter("norm.weight", [width], "bf16")], x.type)
    up = dense("up", normed, 2 * inner)
    active = p.op("activation swiglu $", [up], x.type.with_columns(inner))
    p.output("y", p.op("add $, $", [x, dense("down", active, width)], x.type))
    return p.text
