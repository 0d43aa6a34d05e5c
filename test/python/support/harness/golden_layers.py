"""The two layers of the golden files as programs, with the sizes of the files' tensors."""


def tensor_type(shape, element="bf16"):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


class _Function:
    """Writes @forward, keeping track of each value's type. Values are named as their ports."""

    def __init__(self, inputs):
        self.shapes = {name: tensor.shape for name, tensor in inputs.items() if name != "grad.y"}
        self.types = {name: tensor_type(shape) for name, shape in self.shapes.items()}
        self.arguments = [
            f'%{name}: {type_} {{te.name = "{name}", '
            f"te.role = #te.role<{'input' if name == 'x' else 'parameter'}>}}"
            for name, type_ in self.types.items()
        ]
        self.tokens = inputs["x"].shape[:-1]
        self.lines = []

    def add_positions(self):
        self.types["positions"] = tensor_type(self.tokens, "i32")
        self.arguments.append(f'%positions: {self.types["positions"]} {{te.name = "positions"}}')

    def op(self, name, operands, rest="", shape=None, extra_result=None):
        """The result has the shape of the first operand unless it is given."""
        result = f"v{len(self.lines)}"
        self.shapes[result] = shape or self.shapes[operands[0]]
        self.types[result] = tensor_type(self.shapes[result])
        results, types = f"%{result}", self.types[result]
        if extra_result:
            results, types = f"{results}, %{result}_extra", f"({types}, {extra_result})"
        self.lines.append(
            f"  {results} = te.{name} {', '.join(f'%{operand}' for operand in operands)} {rest}"
            f" : ({', '.join(self.types[operand] for operand in operands)}) -> {types}"
        )
        return result

    def dense(self, layer, x, weight, *bias):
        rest = f'contract [{len(self.tokens)}] x [1] {{layer = "{layer}"}}'
        return self.op("dense", [x, weight, *bias], rest, (*self.tokens, self.shapes[weight][0]))

    def finish(self, y):
        return "\n".join(
            [
                f"func.func @forward({', '.join(self.arguments)})",
                f'    -> ({self.types[y]} {{te.name = "y"}}) {{',
                *self.lines,
                f"  return %{y} : {self.types[y]}",
                "}",
            ]
        )


def linear(inputs):
    function = _Function(inputs)
    return function.finish(function.dense("linear", "x", "weight"))


def gelu_mlp(inputs):
    function = _Function(inputs)
    normed = function.op("norm layer", ["x", "layer_norm_weight", "layer_norm_bias"])
    wide = function.dense("fc1", normed, "fc1_weight", "fc1_bias")
    active = function.op("activation gelu", [wide])
    return function.finish(function.dense("fc2", active, "fc2_weight", "fc2_bias"))


def llama_block(inputs):
    """It has one key and value head, so the key's width is the size of a head."""
    function = _Function(inputs)
    function.add_positions()
    op, (batch, seq) = function.op, function.tokens
    prefix = "self_attention.layernorm_qkv"
    weights = [f"{prefix}.{part}_weight" for part in ("query", "key", "value")]
    (query_width, width), (head_dim, _) = inputs[weights[0]].shape, inputs[weights[1]].shape
    heads = query_width // head_dim

    normed = op("norm rms", ["x", f"{prefix}.layer_norm_weight"])
    joined = op("concat", weights, "axis 0", (query_width + 2 * head_dim, width))
    qkv = function.dense("qkv", normed, joined)
    q, k, v = (
        op("slice", [qkv], f"axis 2 from {offset}", (batch, seq, size))
        for offset, size in (
            (0, query_width),
            (query_width, head_dim),
            (query_width + head_dim, head_dim),
        )
    )
    q, k = (op("rope", [each, "positions"], f"{{head_dim = {head_dim}}}") for each in (q, k))
    mixed = op(
        "attention",
        [q, k, v],
        f"<heads = {heads}, kv_heads = 1, causal = true>",
        extra_result=tensor_type((batch, heads, seq), "f32"),
    )
    attended = op("add", ["x", function.dense("proj", mixed, "self_attention.proj.weight")])

    normed = op("norm rms", [attended, "layernorm_mlp.layer_norm_weight"])
    wide = function.dense("fc1", normed, "layernorm_mlp.fc1_weight")
    active = op("activation swiglu", [wide], shape=(batch, seq, function.shapes[wide][-1] // 2))
    y = op("add", [attended, function.dense("fc2", active, "layernorm_mlp.fc2_weight")])
    return function.finish(y)
