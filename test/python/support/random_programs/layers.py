"""Graphs of layers, as a frontend writes them. The compiler differentiates and quantizes them."""

import math

import numpy as np

from kernel_cases import FLOATS
from program_builder import Type
from random_programs.graph import resized
from random_programs.primitives import PrimitiveGraph
from random_programs.recipes import draw_recipe_attribute


class LayerGraph(PrimitiveGraph):
    """`attention_dropout` may be turned off without changing anything else."""

    def __init__(self, random, ranks, is_large, *, has_experts, attention_dropout):
        super().__init__(random, ranks, is_large)
        self.attention_dropout = attention_dropout
        # By name, the attributes of each layer and the form of its weight.
        self.layers, self.weights = {}, []
        # The layer that made each result of a plain te.dense.
        self.layer_of = {}
        self.has_own_recipes = self.chance(0.25)
        self.ops += [self.dense] * 6 + [self.norm, self.activation, self.attention] * 2
        self.ops += [self.rope, self.mlp, self.new_input] + [self.experts] * 3 * has_experts
        if self.is_free:
            self.ops += [self.general_dense, self.column_sum] + [self.grouped] * 3 * has_experts
        self.values.append(self.new_input(None))
        first = self.experts if has_experts and ranks > 1 else self.dense
        self.values.append(first(self.values[0]) or self.values[0])

    def new_input(self, x):
        shape = x.type.shape if x and self.is_free else (*self.rows, self.width())
        return self.argument("x", shape, self.dtype)

    def _weight(self, shape, dtype, depth):
        """A parameter, or a weight that is made of some."""
        fitting = [w for w in self.weights if w.type == Type(tuple(shape), dtype)]
        if fitting and self.is_free and self.chance(0.6):
            return self.random.choice(fitting)

        def parameter(type_):
            return self.parameter("w", type_.shape, type_.dtype, depth**-0.5)

        type_, axis = Type(tuple(shape), dtype), self.random.choice([0, len(shape) - 1])
        size, form = shape[axis], self.random.randrange(12)
        if form == 0 and size % (2 * self.ranks) == 0:
            halves = [parameter(resized(type_, axis, size // 2)) for _ in range(2)]
            weight = self.op(f"concat @ axis {axis}", halves, type_)
        elif form == 1:
            master = parameter(type_.of(self.random.choice(FLOATS)))
            weight = self.op("convert $", [master], type_)
        elif form == 2 and self.is_free:
            offset = self.random.choice([0, 3, 16])
            whole = parameter(resized(type_, axis, size + 16))
            weight = self.op(f"slice $ axis {axis} from {offset}", [whole], type_)
        elif form == 3:
            order = list(range(len(shape)))[::-1]
            turned = parameter(Type(type_.shape[::-1], dtype))
            weight = self.op(f"transpose $ {order}", [turned], type_)
        elif form == 4 and self.is_free:
            weight = self.op("activation silu $", [parameter(type_)], type_)
        else:
            weight = parameter(type_)
        self.weights.append(weight)
        return weight

    def _layer(self, form):
        """The attributes of a new layer, or of one that is applied again."""
        same = [attributes for attributes, other in self.layers.values() if other == form]
        if same and self.chance(0.2):
            return self.random.choice(same)
        name = self.name("layer")
        attributes = [f'layer = "{name}"']
        if self.has_own_recipes and self.chance(0.5):
            attributes.append(f"recipe = {draw_recipe_attribute(self.random)}")
        self.layers[name] = (attributes, form)
        return attributes

    def _features(self, x):
        """Often a width that exists already, so that values can be added and weights shared."""
        columns = self.random.choice(self.values).type.shape[-1]
        features = columns if self.chance(0.4) else self.width()
        return features if self.fits((*x.type.shape[:-1], features)) else 8 * self.ranks

    def dense(self, x, features=None):
        columns, axis = x.type.shape[-1], self.random.randrange(2)
        features = features or self._features(x)
        shape = [features, columns] if axis else [columns, features]
        operands = [x, self._weight(shape, x.type.dtype, columns)]
        if self.chance(0.5):
            operands.append(self.parameter("bias", [features], x.type.dtype))
        attributes = self._layer(axis) + self.some("quantized_output", probability=0.2)
        syntax = (
            f"dense @ contract [{len(x.type.shape) - 1}] x [{axis}] {{{', '.join(attributes)}}}"
        )
        y = self.op(syntax, operands, x.type.with_columns(features))
        self.layer_of[y] = attributes[0].split('"')[1]
        return y

    def general_dense(self, x):
        """Sums over any fixed dimensions, with a kernel of any rank or another value for one."""
        shape = x.type.shape
        fixed = [axis for axis, dim in enumerate(shape) if not isinstance(dim, str)]
        summed = self.random.sample(fixed, self.random.randint(1, min(2, len(fixed))))
        if len(fixed) == len(shape) > len(summed) and self.chance(0.5):
            kernel, places = self.like(x), summed
        else:
            dims = [shape[axis] for axis in summed] + self.some(2) + [self.width()]
            order = self.random.sample(range(len(dims)), len(dims))
            if not self.fits(dims):
                return None
            depth = math.prod(dims[: len(summed)])
            kernel = self._weight([dims[i] for i in order], x.type.dtype, depth)
            places = [order.index(i) for i in range(len(summed))]
        free = [dim for axis, dim in enumerate(kernel.type.shape) if axis not in places]
        result = (*(dim for axis, dim in enumerate(shape) if axis not in summed), *free)
        if len(result) > 4 or not self.fits(result):
            return None
        bias = [self.parameter("bias", free, x.type.dtype)] if self.chance(0.5) else []
        syntax = f"dense @ contract {summed} x {places}"
        return self.op(syntax, [x, kernel, *bias], Type(result, x.type.dtype))

    def mlp(self, x):
        """The chain that has rounding points of its own."""
        return self.dense(self.activation(self.dense(self.norm(x))), x.type.shape[-1])

    def column_sum(self, x):
        if self.chance(0.6):
            return None
        result = Type((self.divisor(x.type.shape[-1], least=8),), self.result_dtype(x))
        return self.op("column_sum $", [x], result)

    def attention(self, x):
        if len(x.type.shape) != 3:
            return None
        batch, length, columns = x.type.shape
        heads = self.heads(columns, self.random.choice([2, 8, 8]))
        kv_heads = self.divisor(heads // self.ranks) * self.ranks if heads > 1 else 1
        size = columns // heads
        if size > 144:
            return None
        source = x
        if self.is_free and self.chance(0.25):
            source = self.argument("memory", [batch, self.length(), self.width()], x.type.dtype)
        if source is x and kv_heads == heads and self.chance(0.5):
            key, value = self.like(x), self.like(x)
        else:
            value_size = self.random.choice([size, size, size, 8])
            key, value = (self.dense(source, kv_heads * n) for n in (size, value_size))

        syntax, operands = "attention $, $, $", [x, key, value]
        if self.chance(0.3):
            syntax += " lengths $, $"
            operands += [self._lengths(batch, n) for n in (length, source.type.shape[1])]
        config = [f"heads = {heads}", f"kv_heads = {kv_heads}"]
        config += self.random.choice([[], ["causal = true"], ["window_right = 2"]])
        config += self.some("bottom_right = true", "window_left = 5")
        # Sharp probabilities would blow up the rounding errors of the scores.
        config.append(f"scale = {0.25 / size:.6f} : f32")
        if self.chance(0.2):
            syntax += " seed $"
            operands.append(self.seed)
            config += ["dropout = 0.25 : f32"] * self.attention_dropout
        result = x.type.with_columns(value.type.shape[-1] // kv_heads * heads)
        statistics = Type((batch, heads, length), "f32")
        return self.op(f"{syntax} <{', '.join(config)}>", operands, result, statistics)[0]

    def _lengths(self, batch, length):
        bound = self.program.bounds.get(batch, batch)
        shares = np.array([self.random.choice([0, 0.3, 0.7, 1, 1]) for _ in range(bound)])
        return self.program.derived(
            self.name("lengths"),
            [batch],
            "i32",
            lambda live: np.ceil(shares[: live.get(batch, batch)] * live.get(length, length)),
        )

    def _grouped_dense(self, x, groups, features):
        columns, transposed = x.type.shape[-1], self.chance(0.5)
        count = groups[0].type.shape[0]
        shape = [count, features, columns] if transposed else [count, columns, features]
        if self.is_free:
            operands = [x, self._weight(shape, x.type.dtype, columns)]
        else:
            operands = [x, self.parameter("w", shape, x.type.dtype, columns**-0.5)]
        if self.chance(0.5):
            operands.append(self.parameter("bias", [count, features], x.type.dtype))
        attributes = self._layer((count, transposed)) + ["transposed"] * transposed
        syntax = f"grouped_dense {', '.join('$' * len(operands))} groups $"
        syntax += " at $" * (len(groups) - 1) + f" {{{', '.join(attributes)}}}"
        return self.op(syntax, operands + groups, x.type.with_columns(features))

    def _grouped_layers(self, x, groups):
        y = self._grouped_dense(x, groups, self._features(x))
        if self.chance(0.5):
            y = self.random.choice([self.activation] * 3 + [self.norm, self.convert])(y)
            y = self._grouped_dense(y, groups, self._features(y))
        return y

    def grouped(self, x):
        if len(x.type.shape) < 2:
            return None
        return self._grouped_layers(x, self.draw_groups(x, self.random.choice([1, 2, 3, 5])))

    def experts(self, x):
        *rows, columns = x.type.shape
        count = self.random.choice([1, 2, 3, 4]) * self.ranks
        chosen = Type((*rows, self.random.randint(1, min(count, 3))), "i32")
        if not 0 < len(rows) < 3 or not self.fits((*chosen.shape, columns)):
            return None
        logits = self.dense(x, count) if self.chance(0.5) else None
        logits = logits or self.argument("logits", [*rows, count], self.result_dtype(x))
        route = f"route {self.random.choice(['softmax', 'sigmoid'])} $"
        route += "".join(self.some(" {renormalize}"))
        weights, experts = self.op(route, [logits], chosen.of(self.random.choice(FLOATS)), chosen)
        places, sizes = self.op("sort_by_expert $", [experts], chosen, Type((count,), "i32"))

        early = self.chance(0.3)
        permuted = Type((*chosen.shape, columns), x.type.dtype)
        y = self.op("permute @", [x, places] + [weights] * early, permuted)
        y = self._grouped_layers(y, [sizes])
        result = Type((*rows, y.type.shape[-1]), self.result_dtype(y))
        return self.op("unpermute @", [y, places] + [weights] * (not early), result)
