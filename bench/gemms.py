"""Times the twelve GEMMs of a block alone: generated, without an epilogue, against cuBLASLt."""

import argparse
import collections
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench import TE_COMPILE
from bench.cases import Json
from bench.tables import format_table
from bench.worker import Worker
from bench.workloads import WORKLOADS, Workload

LIBRARY = "library"


@dataclass(frozen=True)
class Gemm:
    """With the formats and the accumulation that the recipes give its role."""

    layer: str
    role: str
    scales: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.scales} {self.layer}.{self.role}"

    def source(self) -> str:
        """A program that casts both operands once, and whose forward is the GEMM alone."""
        per_tensor = self.scales == "tensor"
        a_format = "f8E5M2" if per_tensor and self.role != "fprop" else "f8E4M3FN"
        b_block = "1x128" if self.role == "wgrad" else "128x128"
        fast = ", fast_accumulation" if per_tensor and self.role == "fprop" else ""

        def declare(name: str, rows: int, codes: str, block: str) -> str:
            scales = "" if per_tensor else f", {block}xf32"
            return f"""
!{name} = tensor<{rows}x{self.k}xbf16>
!q{name} = !te.quantized<tensor<{rows}x{self.k}x{codes}>, rowwise{scales}>"""

        def cast(name: str, codes: str) -> str:
            if not per_tensor:
                return f"%q{name} = te.block_quantize %{name} : (!{name}) -> !q{name}"
            return f"""%m{name} = te.amax %{name} : (!{name}) -> tensor<f32>
  %s{name} = te.compute_scale %m{name} for {codes} : (tensor<f32>) -> tensor<f32>
  %q{name} = te.quantize %{name}, %s{name} : (!{name}, tensor<f32>) -> !q{name}"""

        def port(name: str, role: str) -> str:
            return f'!{name} {{te.name = "{name}", te.role = #te.role<{role}>}}'

        qa, qb = port("qa", "prepared_weight"), port("qb", "prepared_weight")
        return f"""{declare("a", self.m, a_format, "1x128")}
{declare("b", self.n, "f8E4M3FN", b_block)}
!y = tensor<{self.m}x{self.n}xbf16>
func.func @quantize_weights(%a: {port("a", "parameter")}, %b: {port("b", "parameter")})
    -> ({qa}, {qb}) {{
  {cast("a", a_format)}
  {cast("b", "f8E4M3FN")}
  return %qa, %qb : !qa, !qb
}}
func.func @forward(%qa: {qa}, %qb: {qb}) -> (!y {{te.name = "y"}}) {{
  %y = te.scaled_gemm {self.role} %qa, %qb {{layer = "{self.layer}"{fast}}} : (!qa, !qb) -> !y
  return %y : !y
}}
"""

    def compile(self, rules: str, artifact: Path) -> str | None:
        """Returns what went wrong, if anything."""
        report = artifact.with_suffix(".json")
        command = [TE_COMPILE, "-", f"--gemms={rules}", "-o", artifact]
        result = subprocess.run(
            [*map(str, command), f"--report={report}"],
            input=self.source(),
            capture_output=True,
            text=True,
        )
        if result.returncode != 0:
            return f"{rules}: {result.stderr.strip()}"
        remarks = json.loads(report.read_text())["remarks"]
        return f"{rules}: {remarks[0]['message']}" if remarks else None


def list_gemms(block: Workload, scales: str) -> Iterator[Gemm]:
    tokens, width = block.batch * block.seq, block.width
    for layer, inputs, outputs in (
        ("qkv", width, width + 2 * block.kv_heads * (width // block.heads)),
        ("out", width, width),
        ("up", width, block.inner * (2 if block.llama else 1)),
        ("down", block.inner, width),
    ):
        yield Gemm(layer, "fprop", scales, tokens, outputs, inputs)
        yield Gemm(layer, "dgrad", scales, tokens, inputs, outputs)
        yield Gemm(layer, "wgrad", scales, outputs, inputs, tokens)


def format_results(times: dict[Gemm, dict[str, float]], variants: list[str]) -> str:
    """`times` has milliseconds by the rules that a GEMM was compiled with."""

    def compare(rows: list[dict[str, float]]) -> list[str]:
        def total(rules: str) -> float:
            return sum(row[rules] for row in rows)

        cells = [f"{1e3 * total(LIBRARY):.1f}"]
        for rules in variants:
            ran = all(rules in row for row in rows)
            cells.append(f"{total(LIBRARY) / total(rules):.1%}" if ran else "-")
        return cells

    rows = [["scales, GEMM", "M x N x K", "TFLOP/s", "us", *variants]]
    for scales, group in itertools.groupby(times, lambda gemm: gemm.scales):
        gemms = list(group)
        for gemm in gemms:
            rate = 2 * gemm.m * gemm.n * gemm.k / times[gemm][LIBRARY] / 1e9
            sizes = f"{gemm.m} x {gemm.n} x {gemm.k}"
            rows.append([str(gemm), sizes, f"{rate:.0f}", *compare([times[gemm]])])
        rows.append([f"{scales}, together", "", "", *compare([times[gemm] for gemm in gemms])])
    title = "cuBLASLt's rate and time, and the speed of each variant as a share of that."
    return f"{title}\n{format_table(rows, 2)}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.gemms", description=__doc__)
    add = parser.add_argument
    blocks = [name for name, workload in WORKLOADS.items() if workload.kind == "block"]
    add("--workload", choices=blocks, default="llama8b-block")
    add("--scales", choices=("tensor", "block"), action="append", help="default: both")
    add("--only", default="", metavar="TEXT", help="the GEMMs whose name has it, as in up.wgrad")
    add("--variant", action="append", metavar="RULES", help="of te-compile --gemms; default: alone")
    add("--seconds", type=float, default=0.1, help="for each variant of each GEMM")
    add("--compile-only", action="store_true", help="fill the kernel cache, without a GPU")
    options = parser.parse_args()
    options.variant = options.variant or ["alone"]
    options.gemms = [
        gemm
        for scales in options.scales or ("tensor", "block")
        for gemm in list_gemms(WORKLOADS[options.workload], scales)
        if options.only in str(gemm)
    ]
    if not options.gemms:
        parser.error(f"no GEMM has '{options.only}' in its name")
    if not options.seconds > 0:
        parser.error("--seconds must be positive")
    return options


def time_gemms(
    options: argparse.Namespace, artifacts: dict[Gemm, dict[str, Path]], worker: Worker
) -> list[str]:
    """Prints the results, and returns the failures."""
    card = worker.call("describe_card")
    if "error" in card:
        return [card["error"]]
    times, failures = {}, []
    for gemm, variants in artifacts.items():
        outcome: Json = worker.call("time_in_turns", variants, options.seconds)
        if "error" in outcome:
            failures.append(f"{gemm}: {outcome['error']}")
            continue
        times[gemm] = {rules: statistics.median(each) for rules, each in outcome["ms"].items()}
        print(gemm, *(f"{1e3 * ms:.1f} us" for ms in times[gemm].values()), flush=True)
    print(f"\n{card['card']}. {format_results(times, options.variant)}")
    return failures


def main() -> int:
    options = parse_options()
    jobs = list(itertools.product(options.gemms, dict.fromkeys([LIBRARY, *options.variant])))
    worker = Worker("bench.measure", timeout=60)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        paths = [Path(folder, f"{index}.tem") for index in range(len(jobs))]
        errors = pool.map(lambda job, path: job[0].compile(job[1], path), jobs, paths)
        with contextlib.nullcontext() if options.compile_only else worker:
            failures, artifacts = [], collections.defaultdict[Gemm, dict[str, Path]](dict)
            for (gemm, rules), path, error in zip(jobs, paths, errors, strict=True):
                if error:
                    failures.append(f"{gemm}: {error}")
                elif rules == LIBRARY or gemm in artifacts:
                    artifacts[gemm][rules] = path
            if not options.compile_only:
                failures += time_gemms(options, artifacts, worker)
    for failure in failures:
        print(f"FAILED {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
