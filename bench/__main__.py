"""Times training steps: forward, backward and the update of the scales, on random BF16 data."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from bench.cases import Case, Json, Variant, parse_list, parse_variant
from bench.recorded import CONTROL_WORKLOAD
from bench.tables import add_comparisons, format_results
from bench.worker import Worker
from bench.workloads import WORKLOADS

RECIPES = ("bf16", "delayed", "current", "block", "mxfp8", "nvfp4")

# A workload and a mode of PyTorch.
Peer = tuple[str, str]


def _read_variants(path: str) -> list[Variant]:
    try:
        lines = [line.strip() for line in Path(path).read_text().splitlines()]
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return [parse_variant(line) for line in lines if line and not line.startswith("#")]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--workloads", type=parse_list(WORKLOADS), default=",".join(WORKLOADS), help="what to time")
    add(
        "--recipes",
        type=parse_list(RECIPES),
        default="delayed,current,block",
        help=", ".join(RECIPES),
    )
    add(
        "--peers",
        type=parse_list(("eager", "compile")),
        default="compile",
        help="PyTorch in BF16: eager, compile or none",
    )
    add("--control", action="store_true", help=f"time compiled {CONTROL_WORKLOAD} in any case")
    add(
        "--measure",
        type=parse_list(("direct", "graph", "launches")),
        default="direct,graph,launches",
        help="a step launched directly, a step as a CUDA graph, each launch",
    )
    add("--seconds", type=float, default=1.0, help="length of each measurement")
    add(
        "--variant",
        type=parse_variant,
        action="append",
        default=[],
        help="'NAME [--only WORKLOAD,RECIPE,WORKLOAD/RECIPE] [te-compile flags]'; "
        "variants take the place of the default one",
    )
    add("--variants", type=_read_variants, default=[], metavar="FILE", help="a variant a line")
    add("--timeout", type=float, default=180, help="seconds after which a measurement has failed")
    add("--json", type=Path, metavar="FILE", help="rewritten after each measurement")
    options = parser.parse_args()
    options.variants = options.variant + options.variants or [Variant("default")]
    for variant in options.variants:
        if not any(variant.applies_to(w, r) for w in options.workloads for r in options.recipes):
            parser.error(f"variant {variant.name} applies to none of these workloads and recipes")
    if not options.seconds > 0:
        parser.error("--seconds must be positive")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"{options.json.parent} is not a folder")
    return options


class Benchmark:
    def __init__(self, options: argparse.Namespace, worker: Worker, card: Json) -> None:
        self.options, self.worker, self.began = options, worker, time.monotonic()
        self.results: Json = card | {"ceilings": {}, "peers": {}, "cases": [], "failures": []}

    def record(self, subject: object, target: Json, outcome: Json) -> None:
        """Adds an outcome to its place in the results, and keeps what there is so far."""
        if "error" in outcome:
            self.results["failures"].append(f"{subject}: {outcome['error']}")
        target |= {key: value for key, value in outcome.items() if key != "error"}
        add_comparisons(self.results)
        if self.options.json:
            self.options.json.write_text(json.dumps(self.results, indent=1))

    def measure(
        self,
        subject: object,
        target: Json,
        function: str,
        *arguments: object,
        worker: Worker | None = None,
    ) -> bool:
        outcome = (worker or self.worker).call(function, *arguments, self.options.seconds)
        self.record(subject, target, outcome)
        figures = [f"{key}={value:.4g}" for key, value in outcome.items() if type(value) is float]
        progress = outcome.get("error") or " ".join(figures) or function
        print(f"[{time.monotonic() - self.began:4.0f} s] {subject}: {progress}", flush=True)
        return "error" not in outcome

    def time_steps(self, case: Case, compiled: Json) -> Json | None:
        """The case's place in the results, unless it cannot run."""
        entry = {"workload": case.workload, "recipe": case.recipe, "variant": case.variant.name}
        self.results["cases"].append(entry)
        self.record(case, entry, compiled)
        if "error" in compiled:
            return None
        if "direct" in self.options.measure and not self.measure(case, entry, "time_direct", case):
            return None
        if "graph" in self.options.measure:
            self.measure(case, entry, "time_graph", case)
        return entry

    def run(self, compiled: dict[Case, Json], peers: dict[Peer, Worker]) -> None:
        options = self.options
        if "launches" in options.measure:
            self.measure("ceilings", self.results["ceilings"], "measure_ceilings")
        entries = {case: self.time_steps(case, outcome) for case, outcome in compiled.items()}
        for (workload, mode), worker in peers.items():
            times = self.results["peers"].setdefault(workload, {})
            self.measure(f"{workload} PyTorch", times, "time_peer", workload, mode, worker=worker)
        # Last, because launches stay slower once the profiler has been attached.
        for case, entry in entries.items():
            if entry and "launches" in options.measure:
                self.measure(case, entry, "time_launches", case, entry["report"]["commands"])


def list_cases(options: argparse.Namespace, folder: Path) -> list[Case]:
    return [
        Case(workload, recipe, variant, folder / f"{workload}-{recipe}-{index}.tem")
        for workload in options.workloads
        for recipe in options.recipes
        for index, variant in enumerate(options.variants)
        if variant.applies_to(workload, recipe)
    ]


def list_peers(options: argparse.Namespace) -> list[Peer]:
    peers = [(workload, mode) for workload in options.workloads for mode in options.peers]
    control = (CONTROL_WORKLOAD, "compile")
    return [*peers, control] if options.control and control not in peers else peers


def main() -> int:
    options = parse_options()
    with contextlib.ExitStack() as stack:

        def start_worker() -> Worker:
            return stack.enter_context(Worker("bench.measure", options.timeout))

        cases = list_cases(options, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        worker = start_worker()
        # Each peer has a process of its own, so that all compile while the cases do.
        peers = {peer: start_worker() for peer in list_peers(options)}
        pool = stack.enter_context(ThreadPoolExecutor((os.cpu_count() or 1) + len(peers)))
        prepared = [pool.submit(each.call, "prepare_peer", *peer) for peer, each in peers.items()]
        outcomes = pool.map(Case.compile, cases)
        card = worker.call("describe_card")
        if "error" in card:
            pool.shutdown(cancel_futures=True)
            print(f"bench: {card['error']}", file=sys.stderr)
            return 1
        compiled = dict(zip(cases, outcomes, strict=True))
        worker.call("load_cases", [case for case in cases if "error" not in compiled[case]])
        wait(prepared)
        benchmark = Benchmark(options, worker, card)
        benchmark.run(compiled, peers)
        wait([pool.submit(each.close) for each in (worker, *peers.values())])
    print(f"\n{format_results(benchmark.results)}")
    return 1 if benchmark.results["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
