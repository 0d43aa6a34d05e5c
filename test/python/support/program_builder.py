"""Writes programs in the te dialect, and draws their inputs."""

from dataclasses import dataclass, replace

import numpy as np

from harness import BF16, E4M3, E5M2, normal

DTYPES = {
    "bf16": BF16,
    "f16": np.float16,
    "f32": np.float32,
    "f8E4M3FN": E4M3,
    "f8E5M2": E5M2,
    "i1": np.bool_,
    "i32": np.int32,
    "i64": np.int64,
}


@dataclass(frozen=True)
class Type:
    """A string in `shape` is a named dimension.

    A quantized type has a `direction`, with its blocks after it, as the IR spells them.
    """

    shape: tuple
    dtype: str
    direction: str = ""

    def of(self, dtype, direction=""):
        return replace(self, dtype=dtype, direction=direction)

    def with_columns(self, columns):
        return replace(self, shape=(*self.shape[:-1], columns))


@dataclass(frozen=True)
class Groups:
    """The type of a table that cuts rows of this `shape` into groups."""

    count: int
    shape: tuple


@dataclass(frozen=True)
class Value:
    name: str
    type: Type | Groups


SCALAR = Type((), "f32")


def get_scalar_type(type_):
    """What the body of a te.map calls an element."""
    return type_.dtype if type_.dtype.startswith("i") else "f32"


class Program:
    """A `@forward` function. `bounds` has the bound of each named dimension."""

    def __init__(self, **bounds):
        self.bounds = bounds
        self._arguments, self._lines, self._results = [], [], {}
        self._drawers, self._derived, self._marks = {}, {}, []

    def input(self, name, shape, dtype, draw=None, *, role="input", scale=1.0):
        """`draw(rng, live shape)` gives its value, which is normal with `scale` by default."""
        value = Value(f"%arg{len(self._arguments)}", Type(tuple(shape), dtype))
        ports = f'te.name = "{name}"' + f", te.role = #te.role<{role}>" * (role != "input")
        self._arguments.append(f"{value.name}: {self._spell(value.type)} {{{ports}}}")
        draw = draw or (lambda rng, live: normal(rng, live, np.float32, scale))
        self._drawers[name] = (value.type, draw)
        return value

    def quantized_input(self, name, type_):
        """An input that `draw` leaves to the caller."""
        value = Value(f"%arg{len(self._arguments)}", type_)
        self._arguments.append(f'{value.name}: {self._spell(type_)} {{te.name = "{name}"}}')
        return value

    def parameter(self, name, shape, dtype, scale=1.0):
        return self.input(name, shape, dtype, role="parameter", scale=scale)

    def constant(self, name, array, dtype):
        """An input that always has this value."""
        return self.input(name, np.shape(array), dtype, lambda rng, live: array)

    def lengths(self, name, values, dimension):
        """The length of each sequence of the batch, cut to the live size of `dimension`."""
        return self.derived(
            name,
            ["batch"],
            "i32",
            lambda live: np.clip(values[: live["batch"]], 0, live[dimension]),
        )

    def derived(self, name, shape, dtype, function):
        """An input whose value is `function(live sizes)`."""
        self._derived[name] = function
        return self.input(name, shape, dtype, lambda rng, live: 0)

    def op(self, syntax, operands, *types):
        """Adds an op in whose `syntax` each `$` is the next operand, and `@` all that remain."""
        names = [operand.name for operand in operands]
        while "$" in syntax:
            syntax = syntax.replace("$", names.pop(0), 1)
        syntax = syntax.replace("@", ", ".join(names))
        results = [Value(f"%v{len(self._lines)}_{index}", t) for index, t in enumerate(types)]
        self._lines.append(
            f"{', '.join(result.name for result in results)} = te.{syntax}"
            f" : ({self._spell_all(operands)}) -> ({self._spell_all(results)})"
        )
        return results[0] if len(results) == 1 else results

    def map(self, operands, types, lines, yielded):
        """Adds a te.map, whose `lines` call its arguments %a0, %a1 and so on. Gives a list."""
        syntax = f"map ({', '.join(f'%a{index} = $' for index in range(len(operands)))})"
        results = self.op(syntax, operands, *types)
        last = f"te.yield {', '.join(yielded)} : {', '.join(map(get_scalar_type, types))}"
        self._lines[-1] += "\n    ".join([" {", *lines, last]) + "\n  }"
        return results if len(types) > 1 else [results]

    def generate(self, syntax, type_):
        """Adds an op without operands, whose `syntax` ends in its result's type."""
        value = Value(f"%v{len(self._lines)}", type_)
        self._lines.append(f"{value.name} = te.{syntax} {self._spell(type_)}")
        return value

    def zeros(self, type_):
        return self.generate("zeros :", type_)

    def output(self, name, value):
        assert name not in self._results
        self._results[name] = value

    def mark(self, name, attribute):
        """Gives the port `name` an attribute."""
        self._marks.append((f'te.name = "{name}"', attribute))

    @property
    def text(self):
        results = self._results.values()
        ports = [f'{self._spell(v.type)} {{te.name = "{n}"}}' for n, v in self._results.items()]
        text = "\n  ".join(
            [
                "func.func @forward(" + ",\n    ".join(self._arguments) + ")",
                "  -> (" + ",\n    ".join(ports) + ") {",
                *self._lines,
                f"return {', '.join(v.name for v in results)} : {self._spell_all(results)}\n}}\n",
            ]
        )
        for port, attribute in self._marks:
            text = text.replace(port, f"{port}, {attribute}")
        return text

    def draw(self, rng, sizes, *, gradients):
        """Every input at the live `sizes`, which default to the bounds."""
        sizes = self.bounds | sizes
        drawers = dict(self._drawers)
        if gradients:
            for name, value in self._results.items():
                if not value.type.dtype.startswith("i"):
                    drawers[f"grad.{name}"] = (value.type, normal)
        inputs = {
            name: np.asarray(draw(rng, [sizes.get(d, d) for d in t.shape])).astype(DTYPES[t.dtype])
            for name, (t, draw) in drawers.items()
        }
        for name, function in self._derived.items():
            inputs[name] = np.asarray(function(sizes)).astype(inputs[name].dtype)
        return inputs

    def _spell(self, type_):
        sizes = "".join("?x" if isinstance(dim, str) else f"{dim}x" for dim in type_.shape)
        named = ", ".join(f"{d}: {self.bounds[d]}" for d in type_.shape if isinstance(d, str))
        dims = f", #te.dims<{named}>" if named else ""
        if isinstance(type_, Groups):
            return f"!te.groups<{type_.count} of {sizes[:-1]}{dims}>"
        tensor = f"tensor<{sizes}{type_.dtype}{dims}>"
        return f"!te.quantized<{tensor}, {type_.direction}>" if type_.direction else tensor

    def _spell_all(self, values):
        return ", ".join(self._spell(value.type) for value in values)
