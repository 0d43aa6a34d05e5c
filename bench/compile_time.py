"""Measures how compiling and loading grow with a stack of blocks. It needs no GPU."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import PREFIX, ROOT, TE_COMPILE
from te_mlir import _native

LLAMA = ROOT / "test" / "models" / "llama-3-8b.json"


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


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to te-compile.", allow_abbrev=False
    )
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 8, 80])
    arguments, flags = parser.parse_known_args()
    translate = str(PREFIX / "bin" / "te-translate")
    importing = [translate, "--import-hf-config", str(LLAMA), "--batch=2", "--seq=4096"]
    block = subprocess.check_output(importing, text=True)

    print("| Blocks | Commands | Kernels | Cold cache | Warm cache | Artifact | Opening it |")
    print("| --- " * 7 + "|")
    for count in arguments.blocks:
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


if __name__ == "__main__":
    main()
