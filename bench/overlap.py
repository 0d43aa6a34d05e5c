"""What cutting a sharded block's GEMMs into chunks costs one rank, and what it should hide.

Kernels are timed on one GPU without peers. The transfers are modelled.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from bench import ROOT, TE_COMPILE, measure
from bench.cases import Json
from bench.runtime import Program
from bench.step import Step
from bench.tables import format_table

BLOCK = (
    f"{shlex.quote(str(ROOT / 'test/models/llama-3-70b.json'))} --seq 8192 --recipe delayed "
    "--tp 8 --sequence-parallel"
)
# The first is the baseline. With --nccl-sms-always, every GEMM leaves the same SMs free.
VARIANTS = {
    "plain": "--overlap never --nccl-sms-always",
    "chunked": "--nccl-sms-always",
    "plain, all SMs": "--overlap never",
    "chunked, as compiled": "",
}
ROUNDS, STEPS = 5, 10


@dataclass
class Variant:
    command: list[str]
    folder: Path

    def compile(self, *flags: str | Path) -> Json:
        outputs: list[str | Path] = [
            "-o",
            self.folder / "block.tem",
            "--report",
            self.folder / "report.json",
        ]
        self.folder.mkdir(exist_ok=True)
        subprocess.run([*self.command, *outputs, *flags], check=True, stdout=subprocess.DEVNULL)
        report: Json = json.loads((self.folder / "report.json").read_text())
        return report

    def model(self, launches: list[Json]) -> Json:
        times: dict[str, dict[str, float]] = {}
        for launch in launches:
            times.setdefault(launch["entry"], {})[launch["label"]] = launch["us"]
        (self.folder / "times.json").write_text(json.dumps(times))
        timeline: Json = self.compile("--kernel-times", self.folder / "times.json")["timeline"]
        return timeline


def time_kernels(step: Step, commands: list[Json]) -> list[Json]:
    """On one stream, with copies in place of transfers, so that GEMMs see real data."""
    profiled = measure.profile_commands(step, commands, lead_in=3 * STEPS, steps=STEPS)
    if "error" in profiled:
        raise RuntimeError(profiled["error"])
    step.result_norms()
    return [each for each in profiled["launches"] if each["kind"] != "collective"]


def time_steps(steps: list[Step]) -> list[float]:
    """In turns, on the plan's own streams. Nothing arrives, so GEMMs read stale bytes."""
    runs = [step.bind(step.entries, skip_transfers=True) for step in steps]
    return [statistics.median(times) for times in measure.take_turns(runs, STEPS, ROUNDS)]


def format_results(results: dict[str, Json]) -> str:
    titles = ["kernels", "cost", "step", "cost", "transfers", "exposed", "hidden", "modelled step"]
    rows, base = [["milliseconds", *titles]], next(iter(results.values()))
    for name, result in results.items():
        row = [name]
        for key in ("kernels_ms", "step_ms"):
            row += [f"{result[key]:.3f}", f"{result[key] / base[key] - 1:+.1%}"]
        total, exposed, step = (
            result["timeline"][key] / 1e3 for key in ("communication_us", "exposed_us", "step_us")
        )
        rows.append(
            [
                *row,
                f"{total:.3f}",
                f"{exposed:.3f}",
                f"{max(1 - exposed / total, 0):.1%}",
                f"{step:.3f}",
            ]
        )
    return format_table(rows, 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overlap", description=__doc__)
    parser.add_argument("--block", default=BLOCK, help="te-compile's arguments for all variants")
    parser.add_argument(
        "--variant",
        action="append",
        default=[],
        help="more flags to try, as in --variant='--gemms library'",
    )
    parser.add_argument("--json", type=Path, help="write the results, with each launch's time")
    options = parser.parse_args()

    flags = VARIANTS | {each: each for each in options.variant}
    command = [TE_COMPILE, *shlex.split(options.block)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        variants = [
            Variant(command + shlex.split(own), Path(folder, str(index)))
            for index, own in enumerate(flags.values())
        ]
        reports = list(pool.map(Variant.compile, variants))
        measure.start()
        artifacts = [each.folder / "block.tem" for each in variants]
        steps = [Step(program, measure.DEVICE) for program in pool.map(Program, artifacts)]
        launches = [time_kernels(s, r["commands"]) for s, r in zip(steps, reports, strict=True)]
        results = {
            name: {
                "launches": each,
                "kernels_ms": sum(one["us"] for one in each) / 1e3,
                "step_ms": ms,
            }
            for name, each, ms in zip(flags, launches, time_steps(steps), strict=True)
        }
        for result, timeline in zip(
            results.values(), pool.map(Variant.model, variants, launches), strict=True
        ):
            result["timeline"] = timeline
    if options.json:
        options.json.write_text(json.dumps(results))
    print(f"{torch.cuda.get_device_name()}. The last four columns are modelled.")
    print(format_results(results))


if __name__ == "__main__":
    main()
