"""Times grouped MXFP8 requantization against a copy, by the bytes that each reads and writes."""

import argparse
import itertools
import math
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from bench import TE_COMPILE, measure
from bench.runtime import DTYPES, Program
from bench.workloads import uneven_groups

GROUPS, ROUNDS = 8, 6


def write_program(rows: int, columns: int, codes: str, via: str, *, values: bool) -> str:
    tokens = f"!te.quantized<tensor<{rows}x{columns}x{codes}>, rowwise, 1x32xf8E8M0FNU>"
    sizes, table = f"tensor<{GROUPS}xi32>", f"!te.groups<{GROUPS} of {rows}>"
    results = {
        "copy": f"!te.quantized<tensor<{rows}x{columns}xf8E4M3FN>, columnwise, 32x1xf8E8M0FNU,"
        f" swizzled, groups {GROUPS}>",
        "values": f"tensor<{rows}x{columns}xbf16>",
        "scales": f"tensor<{rows + 128 * GROUPS}x{columns // 32}xf8E8M0FNU>",
    }
    if not values:
        del results["values"]
    names, types = ", ".join(f"%{name}" for name in results), ", ".join(results.values())
    ports = ", ".join(f'{type_} {{te.name = "{name}"}}' for name, type_ in results.items())
    return f"""
func.func @forward(%q: {tokens} {{te.name = "q"}}, %sizes: {sizes} {{te.name = "sizes"}})
    -> ({ports}) {{
  %table = te.group_table %sizes : ({sizes}) -> {table}
  {names} = te.requantize %q via {via} groups %table : ({tokens}, {table}) -> ({types})
  return {names} : {types}
}}
"""


def bind(program: Program, rows: int, kept: list[object]) -> Callable[[], None]:
    """The table's kernel and the requantization, on normal values under scales near one.

    What must outlive the calls is added to `kept`.
    """
    tensors = {}
    for name, info in program.tensors.items():
        tensor = torch.empty(info.nbytes, dtype=torch.uint8, device=measure.DEVICE)
        if name == "q.data":
            normal = torch.randn(info.nbytes, dtype=torch.bfloat16, device=measure.DEVICE)
            tensor = normal.mul_(64).to(getattr(torch, DTYPES[info.dtype]))
        elif name == "q.scale_inv":
            tensor.random_(120, 128)
        elif name == "sizes":
            tensor = torch.tensor(uneven_groups(rows, GROUPS)).to(measure.DEVICE, torch.int32)
        tensors[name] = tensor
    workspace = torch.empty(program.workspace_bytes, dtype=torch.uint8, device=measure.DEVICE)
    pointers = [tensor.data_ptr() for tensor in tensors.values()]
    stream = torch.cuda.current_stream().cuda_stream
    kept += program, tensors, workspace
    return program.bind(["forward"], stream, pointers, 0, workspace.data_ptr())


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.requantize",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--rows", type=int, default=32768, help="a multiple of 4096")
    parser.add_argument("--columns", type=int, default=8192, help="a multiple of 128")
    parser.add_argument("--seconds", type=float, default=0.3, help="length of each measurement")
    options = parser.parse_args()
    rows, columns = options.rows, options.columns
    if min(rows, columns, options.seconds) <= 0 or rows % 4096 or columns % 128:
        parser.error("sizes must be positive: rows in steps of 4096, columns in steps of 128")
    if not torch.cuda.is_available():
        parser.exit(1, "bench: there is no CUDA device\n")

    measure.start()
    original = torch.randn(rows, columns, dtype=torch.bfloat16, device=measure.DEVICE)
    target = torch.empty_like(original)

    def copy() -> None:
        target.copy_(original)

    runs: list[Callable[[], None]] = [copy]
    kept: list[object] = []
    variants = list(itertools.product(("f8E4M3FN", "f8E5M2"), ("bf16", "f32"), (False, True)))
    with tempfile.TemporaryDirectory() as folder:
        for index, (codes, via, values) in enumerate(variants):
            source, path = Path(folder, "requantize.mlir"), Path(folder, f"{index}.tem")
            source.write_text(write_program(rows, columns, codes, via, values=values))
            command: list[str | Path] = [TE_COMPILE, source, "--inference", "-o", path]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            runs.append(bind(Program(path), rows, kept))
    calls = math.ceil(1e3 * options.seconds / (ROUNDS + 1) / measure.step_ms(copy, 0.003))
    copy_ms, *times = map(statistics.median, measure.take_turns(runs, min(calls, 200), ROUNDS))

    ceiling = 2 * original.nbytes / copy_ms / 1e9
    print(f"{measure.describe_card()['card']}, {rows} x {columns}; a copy moves {ceiling:.2f} TB/s")
    print("input     via   BF16 values      ms    TB/s  of a copy")
    for (codes, via, values), ms in zip(variants, times, strict=True):
        # Codes in and out, three arrays of scales, and perhaps the values.
        rate = rows * columns * (2 + 3 / 32 + 2 * values) / ms / 1e9
        variant = f"{codes:9} {via:5} {'yes' if values else 'no':11}"
        print(f"{variant} {ms:7.3f} {rate:7.2f} {rate / ceiling:10.0%}")


if __name__ == "__main__":
    main()
