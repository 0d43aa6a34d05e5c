"""Measures how compiling and loading grow with a stack of blocks or layers. It needs no GPU."""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import PREFIX, ROOT, TE_COMPILE
from bench.order import shuffle_turns
from te_mlir import _native, ir
from te_mlir.passmanager import PassManager

LLAMA = ROOT / "test" / "models" / "llama-3-8b.json"
RECIPES = ("bf16", "delayed", "current", "block")


def stack_blocks(block: str, count: int) -> str:
    """One program that runs an imported block `count` times, each with parameters of its own."""
    _, signature, *body, ending, _, _ = block.strip().splitlines()
    ports, results = signature.split("@forward(")[1].split(") -> (")
    arguments = re.split(r", (?=%arg)", ports)
    inputs = [each for each in arguments if "#te.role<input>" in each]
    parameters = [each for each in arguments if each not in inputs]
    shared = {each.split(":")[0]: each.split(":")[0] for each in inputs}

    def rename(line: str, layer: int) -> str:
        line = re.sub(r"%\w+", lambda name: shared.get(name[0], f"%l{layer}_{name[0][1:]}"), line)
        return re.sub(r'(te.name|layer) = "', rf'\1 = "layers.{layer}.', line)

    lines = []
    for layer in range(count):
        inputs += [rename(each, layer) for each in parameters]
        lines += [rename(line, layer) for line in body]
        shared["%arg0"] = rename(ending, layer).split()[1].rstrip(",")
    header = f"func.func @forward({', '.join(inputs)}) -> ({results}"
    return "\n".join([header, *lines, rename(ending, count - 1), "}\n"])


def stack_layers(count: int, tokens: int = 4096, width: int = 1024, *, tied: bool = False) -> str:
    """Dense layers with a ReLU after each. If `tied`, they all have one weight."""
    weights = [f"%w{layer}" for layer in range(1 if tied else count)]
    parameters = "".join(f", {each}: !w {{te.role = #te.role<parameter>}}" for each in weights)
    lines = [
        f"!x = tensor<{tokens}x{width}xbf16>",
        f"!w = tensor<{width}x{width}xbf16>",
        f"func.func @forward(%x0: !x{parameters}) -> !x {{",
    ]
    for layer in range(count):
        lines += [
            f"%p{layer} = te.dense %x{layer}, {weights[layer % len(weights)]} contract [1] x [1]"
            f' {{layer = "l{layer}"}} : (!x, !w) -> !x',
            f"%x{layer + 1} = te.activation relu %p{layer} : (!x) -> !x",
        ]
    return "\n".join([*lines, f"return %x{count} : !x", "}\n"])


def time_passes(source: str, recipe: str) -> float:
    """The CPU seconds of all passes and of the verifier between them, on one thread."""
    with ir.Context():
        module = ir.Module.parse(source)
        passes = PassManager.parse(f"builtin.module(te-pipeline{{recipe={recipe}}})")
        start = time.process_time()
        passes.run(module.operation)
        return time.process_time() - start


def report_passes(stacks: dict[str, str], repeats: int) -> None:
    """Each time is the least of several, and is followed by its ratio to the one before."""
    print("| Recipe |", " | ".join(stacks), "|")
    print("| --- " * (len(stacks) + 1) + "|")
    for recipe in RECIPES:
        turns: dict[str, list[float]] = {name: [] for name in stacks}
        for name in shuffle_turns(stacks, repeats):
            turns[name].append(time_passes(stacks[name], recipe))
        times = [min(each) for each in turns.values()]
        cells = [f"{now:.2f} s, {now / before:.1f} x" for before, now in itertools.pairwise(times)]
        print(f"| `{recipe}` | {times[0]:.3f} s |", " | ".join(cells), "|", flush=True)


def measure(command: list[str | Path], cache: str) -> str:
    """The CPU seconds and the peak memory of a command."""
    environment = os.environ | {"TE_MLIR_CACHE_DIR": cache}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    return f"{usage.ru_utime + usage.ru_stime:.2f} s, {usage.ru_maxrss / 1024:.0f} MiB"


def time_opening(artifact: Path) -> str:
    """The CPU time in which the runtime reads and validates an artifact, once it is loaded."""
    _native.Artifact(artifact.read_bytes())
    start = time.process_time()
    _native.Artifact(artifact.read_bytes())
    return f"{(time.process_time() - start) * 1e3:.1f} ms"


def report_compiling(block: str, counts: list[int], flags: list[str]) -> None:
    print("| Blocks | Commands | Kernels | Cold cache | Warm cache | Artifact | Opening it |")
    print("| --- " * 7 + "|")
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            source, artifact, report = (
                Path(folder, name) for name in ("a.mlir", "a.tem", "a.json")
            )
            source.write_text(stack_blocks(block, count))
            command: list[str | Path] = [
                TE_COMPILE,
                source,
                "-o",
                artifact,
                "--report",
                report,
                *flags,
            ]
            cold, warm = measure(command, folder), measure(command, folder)
            commands = json.loads(report.read_text())["commands"]
            kernels = {each["symbol"] for each in commands if "symbol" in each}
            size = f"{artifact.stat().st_size / 2**20:.1f} MiB"
            opening = time_opening(artifact)
            row = count, len(commands), len(kernels), cold, warm, size, opening
            print("|", " | ".join(map(str, row)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to te-compile.", allow_abbrev=False
    )
    stacks = parser.add_mutually_exclusive_group()
    stacks.add_argument("--blocks", type=int, nargs="+", default=[1, 8, 80], help="of Llama 3 8B")
    stacks.add_argument("--layers", type=int, nargs="+", help="dense layers; needs --passes")
    parser.add_argument(
        "--passes",
        type=int,
        nargs="?",
        const=3,
        metavar="REPEATS",
        help="time the passes alone, under each recipe",
    )
    arguments, flags = parser.parse_known_args()
    if arguments.passes is None and arguments.layers:
        parser.error("--layers needs --passes")
    if arguments.passes is not None and (flags or arguments.passes < 1):
        parser.error("--passes takes a positive number, and no flags of te-compile")
    translate = str(PREFIX / "bin" / "te-translate")
    importing = [translate, "--import-hf-config", str(LLAMA), "--batch=2", "--seq=4096"]
    block = subprocess.check_output(importing, text=True)

    if arguments.layers:
        layers = {f"{count} layers": stack_layers(count) for count in arguments.layers}
        report_passes(layers, arguments.passes)
    elif arguments.passes:
        blocks = {f"{count} blocks": stack_blocks(block, count) for count in arguments.blocks}
        report_passes(blocks, arguments.passes)
    else:
        report_compiling(block, arguments.blocks, flags)


if __name__ == "__main__":
    main()
