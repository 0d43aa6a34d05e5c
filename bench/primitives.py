"""Times each kernel of the examples that are written in primitives against a copy."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch

from bench import ROOT, TE_COMPILE, measure
from bench.cases import Json
from bench.runtime import Program
from bench.step import Step

EXAMPLES = [ROOT / "examples" / f"{name}.mlir" for name in ("softmax", "cross_entropy", "adamw")]


def time_kernels(artifact: Path, report: Path) -> list[Json]:
    step = Step(Program(artifact), measure.DEVICE)
    timed = measure.profile_commands(step, json.loads(report.read_text())["commands"], lead_in=50)
    if "error" in timed:
        raise RuntimeError(timed["error"])
    return [launch for launch in timed["launches"] if launch["kind"] == "kernel"]


def print_kernels(launches: list[Json], copy_tbps: float) -> None:
    for launch in launches:
        share = launch["bytes"] / launch["us"] / 1e6 / copy_tbps
        figures = f"{launch['bytes'] / 1e6:8.1f} {launch['us']:8.1f} {share:10.0%}"
        print(f"{figures}  {launch['label']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.primitives",
        description=f"{__doc__} Other options go to te-compile.",
        allow_abbrev=False,
    )
    parser.add_argument("--source", type=Path, action="append", help="instead of the examples")
    options, flags = parser.parse_known_args()
    if not torch.cuda.is_available():
        parser.exit(1, "bench: there is no CUDA device\n")

    measure.start()
    copy = measure.measure_ceilings(seconds=0.3)["copy_tbps"]
    print(f"{measure.describe_card()['card']}; a copy moves {copy:.2f} TB/s")
    print("      MB       us  of a copy")
    with tempfile.TemporaryDirectory() as folder:
        artifact, report = Path(folder, "program.tem"), Path(folder, "report.json")
        for source in options.source or EXAMPLES:
            command = [TE_COMPILE, source, *flags, "-o", artifact, "--report", report]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            print_kernels(time_kernels(artifact, report), copy)


if __name__ == "__main__":
    main()
