"""Makes the values around each cast and FP8 GEMM of a trained program into outputs."""

import re
from dataclasses import dataclass

from harness.backends import compile_program
from harness.programs import run

_OP = re.compile(r"\s*(%\w+)(?::\d+)? = te\.(\w+) (.*) : \((.*)\) -> (.*)")
_VALUE = re.compile(r"%\w+(?:#\d+)?")
_TYPE = re.compile(r"!te\.quantized<tensor<\w+>[\w, ]+>|tensor<\w+>")
_QUANTIZED = re.compile(r"!te\.quantized<tensor<((?:\d+x)+)(\w+)>, (\w+)(.*)>")


@dataclass(frozen=True)
class Probe:
    """The output that holds a value. A quantized value is decoded to FP32."""

    name: str
    format: str | None = None
    columnwise: bool = False
    block: str = ""


@dataclass(frozen=True)
class ProbedOp:
    entry: str
    name: str
    text: str
    operands: list[Probe]
    results: list[Probe]
    # Of a cast under delayed scaling.
    slot: int | None


class _Entry:
    def __init__(self, header):
        self.header, self.body = header, []
        self.name = re.search(r"@(\w+)", header)[1]
        self.probes, self.outputs, self.slots = {}, [], {}

    def probe(self, value, type_):
        if value not in self.probes:
            name = f"{self.name}.probe{len(self.probes)}"
            if quantized := _QUANTIZED.fullmatch(type_):
                sizes, format_, direction, block = quantized.groups()
                op, output_type = "dequantize", f"tensor<{sizes}f32>"
                self.probes[value] = Probe(name, format_, direction == "columnwise", block)
            else:
                op, output_type = "copy", type_
                self.probes[value] = Probe(name)
            self.body.append(f"%{name} = te.{op} {value} : ({type_}) -> {output_type}")
            self.outputs.append((name, output_type))
        return self.probes[value]

    def add(self, line):
        """Returns the op on the line if it is one that is probed."""
        self.body.append(line)
        if not (match := _OP.fullmatch(line)):
            return None
        result, name, text, operand_types, result_types = match.groups()
        if name == "read_scale":
            self.slots[result] = int(re.search(r"\[(\d+)\]", text)[1])
        if name not in ("quantize", "block_quantize", "scaled_gemm"):
            return None
        operands, types = _VALUE.findall(text), _TYPE.findall(result_types)
        results = [f"{result}#{index}" for index in range(len(types))] if types[1:] else [result]
        return ProbedOp(
            self.name,
            name,
            text,
            [
                self.probe(*pair)
                for pair in zip(operands, _TYPE.findall(operand_types), strict=True)
            ],
            [self.probe(*pair) for pair in zip(results, types, strict=True)],
            self.slots.get(operands[-1]),
        )

    def finish(self, return_line):
        """The probes come first among the results."""
        if not self.outputs:
            return [self.header, *self.body, return_line]
        ports = "".join(f'{type_} {{te.name = "{name}"}}, ' for name, type_ in self.outputs)
        values = "".join(f"%{name}, " for name, _ in self.outputs)
        types = "".join(f"{type_}, " for _, type_ in self.outputs)
        return [
            self.header.replace(") -> (", f") -> ({ports}", 1),
            *self.body,
            return_line.replace(" : ", f" : {types}", 1).replace("return ", f"return {values}", 1),
        ]


def add_probes(source, folder, *flags):
    """Returns the program to run with --as-is, and its probed ops. Its sizes must be fixed."""
    compile_program(source, folder, "--dump-dir", folder / "dump", *flags)
    (trained,) = (folder / "dump").glob("1-*.mlir")
    lines, ops, entry = [], [], None
    for line in run("te-opt", trained, "--mlir-print-local-scope").stdout.splitlines():
        if line.lstrip().startswith("func.func"):
            entry = _Entry(line)
        elif line.lstrip().startswith("return"):
            lines += entry.finish(line)
            entry = None
        elif not entry:
            lines.append(line)
        elif op := entry.add(line):
            ops.append(op)
    return "\n".join(lines), ops
