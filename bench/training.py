"""Times whole training steps of language models: forward, the loss, backward and AdamW.

Tokens and weights are random, and parameters and the optimizer's state are BF16. The peers are
models of transformers with PyTorch's fused AdamW, and do not clip their gradients:

  bf16             each block under torch.compile
  torchao          the same with torchao's per-tensor float8
  convert          after te_mlir's convert, under delayed scaling
  convert-compile  the same, with each block under torch.compile
  convert-fused    the converted model with its fused loss and te_mlir's FusedAdam
  lora-bf16        bf16, but only PEFT's adapters of rank 16 are trained
  lora-convert     the same after convert, and not compiled
  lora-codes       the same, with the frozen weights stored as codes

A variant is the model as te-compile makes it with --whole-model, under delayed scaling.
"""

import argparse
import collections
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from bench import TE_COMPILE
from bench.cases import Json, Variant, parse_list, parse_variant
from bench.launches import kind_of
from bench.models import MODELS
from bench.order import shuffle_turns
from bench.worker import Worker

PEERS: tuple[str, ...] = ("bf16", "torchao", "convert", "convert-compile", "convert-fused")
PEERS += ("lora-bf16", "lora-convert", "lora-codes")
VARIANTS = [Variant("whole"), Variant("whole-fp8-head", ("--quantize-head",))]
FLAGS = {"--recipe": "delayed", "--optimizer": "adamw", "--optimizer-state": "bf16"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench.training",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    models = [name for name in MODELS if name != "tiny"]
    peers = ["bf16", *["torchao"] * bool(importlib.util.find_spec("torchao")), "convert"]
    add("--models", type=parse_list(MODELS), default=models, help=", ".join(MODELS))
    add("--peers", type=parse_list(PEERS), default=peers, help=f"or none ({','.join(peers)})")
    add(
        "--variant",
        type=parse_variant,
        action="append",
        help="'NAME [--only MODEL,...] [te-compile flags]'; they replace the two default ones",
    )
    add("--rounds", type=int, default=3, help="turns for each peer and variant (3)")
    add("--seconds", type=float, default=0.5, help="length of a turn (0.5)")
    add("--launches", action="store_true", help="also time each launch of the variants")
    add("--timeout", type=float, default=180, help="seconds after which a peer has failed (180)")
    add("--json", type=Path, metavar="FILE", help="rewritten after each model")
    options = parser.parse_args()
    options.variants = options.variant or VARIANTS
    names = [*options.peers, *(variant.name for variant in options.variants)]
    if len(set(names)) < len(names):
        parser.error("each peer and variant needs a name of its own")
    if not (options.seconds > 0 and options.rounds > 0):
        parser.error("--seconds and --rounds must be positive")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"{options.json.parent} is not a folder")
    return options


def compile_model(model: str, variant: Variant, artifact: Path) -> Json:
    """The `artifact` with its `commands`, or an `error`."""
    batch, seq, config, _ = MODELS[model]
    source, report = artifact.with_suffix(".config.json"), artifact.with_suffix(".json")
    source.write_text(json.dumps(config))
    replaced = {flag.partition("=")[0] for flag in variant.compile_flags}
    command = [
        *(TE_COMPILE, str(source), "--whole-model", f"--batch={batch}", f"--seq={seq}"),
        *(f"{flag}={value}" for flag, value in FLAGS.items() if flag not in replaced),
        *variant.compile_flags,
        *("-o", str(artifact), "--report", str(report)),
    ]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        return {"error": f"te-compile: {result.stderr.strip() or result.returncode}"}
    return {"artifact": artifact, "commands": json.loads(report.read_text())["commands"]}


def time_model(
    model: str,
    peers: Mapping[str, Worker],
    plans: Worker,
    variants: Mapping[str, Mapping[str, Future[Json]]],
    options: argparse.Namespace,
) -> dict[str, Json]:
    """For each peer and variant, the `ms` of each turn, or an `error`."""
    with ThreadPoolExecutor() as pool:
        prepared = {name: pool.submit(peers[name].call, "prepare", model, name) for name in peers}
        compiled = {name: future.result() for name, future in variants[model].items()}
        plans.call(
            "prepare", [each["artifact"] for each in compiled.values() if "artifact" in each]
        )
    # A compiler that is still at work would slow the peers' hosts down.
    wait(future for each in variants.values() for future in each.values())
    results = {name: future.result() for name, future in prepared.items()}
    results |= {name: each if "error" in each else {} for name, each in compiled.items()}

    for name in shuffle_turns(results, options.rounds):
        if "error" in (result := results[name]):
            continue
        if name in peers:
            turn = peers[name].call("take_turn", model, name, options.seconds)
        else:
            turn = plans.call("take_turn", compiled[name]["artifact"], options.seconds)
        result |= turn | ({"ms": [*result.get("ms", ()), turn["ms"]]} if "ms" in turn else {})
    with ThreadPoolExecutor() as pool:
        for worker in peers.values():
            pool.submit(worker.call, "forget")

    for name, each in compiled.items():
        if options.launches and "error" not in results[name]:
            results[name] |= plans.call("time_launches", each["artifact"], each["commands"])
    plans.call("forget")
    tokens = MODELS[model].batch * MODELS[model].seq
    for result in results.values():
        if "ms" in result:
            result["tokens_per_second"] = 1e3 * tokens / statistics.median(result["ms"])
    return results


def format_model(model: str, results: Mapping[str, Json]) -> str:
    lines = [f"| `{model}` | ms | Tokens/s | Over `bf16` | Peak GiB | Loss |", "| --- " * 6 + "|"]
    for name, result in results.items():
        peer = "lora-bf16" if name.startswith("lora") else "bf16"
        control = results.get(peer, {}).get("tokens_per_second")
        if speed := result.get("tokens_per_second"):
            cells = (
                *(name, f"{statistics.median(result['ms']):.1f}", f"{speed:,.0f}"),
                f"{speed / control:.2f}" if control else "",
                f"{result['peak_gib']:.1f}" if result["peak_gib"] else "",
                f"{result['loss']:.2f}",
            )
            lines.append(f"| {' | '.join(cells)} |")
    lines += [
        f"{name} failed: {each['error']}" for name, each in results.items() if "error" in each
    ]
    return "\n".join(lines)


def format_launches(name: str, launches: list[Json], copy_tbps: float) -> str:
    """Their sums for each entry point and kind."""
    groups = collections.defaultdict(list)
    for launch in launches:
        groups[launch["entry"], kind_of(launch)].append(launch)
    lines = [f"| {name} | Kind | Launches | ms | Of a copy |", "| --- " * 5 + "|"]
    for (entry, kind), members in groups.items():
        us, moved = (sum(launch[key] for launch in members) for key in ("us", "bytes"))
        share = f"{moved / us / 1e6 / copy_tbps:.0%}" if kind == "kernel" and us else ""
        lines.append(f"| {entry} | {kind} | {len(members)} | {us / 1e3:.2f} | {share} |")
    return "\n".join(lines)


def main() -> None:
    options, began = parse_options(), time.monotonic()
    os.environ["HF_HUB_OFFLINE"] = "1"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        plans = stack.enter_context(Worker("bench.training_plans", options.timeout))
        peers = {
            name: stack.enter_context(Worker("bench.training_peers", options.timeout))
            for name in options.peers
        }
        compilers = stack.enter_context(ThreadPoolExecutor(os.cpu_count()))
        variants = {
            model: {
                each.name: compilers.submit(compile_model, model, each, folder / f"{row}-{at}.tem")
                for at, each in enumerate(options.variants)
                if MODELS[model].has_artifact and (not each.only or model in each.only)
            }
            for row, model in enumerate(options.models)
        }
        results: Json = plans.call("describe_card") | {"models": {}}
        if "error" in results:
            sys.exit(f"bench: {results['error']}")
        if results["card"] == "CPU" and (options.launches or options.models != ["tiny"]):
            compilers.shutdown(cancel_futures=True)
            sys.exit("bench: there is no CUDA device; only --models tiny runs without one")
        if options.launches:
            results |= plans.call("time_copy")
        for model in options.models:
            timed = time_model(model, peers, plans, variants, options)
            results["models"][model] = timed
            print(f"[{time.monotonic() - began:.0f} s] {results['card']}\n")
            print(format_model(model, timed), end="\n\n", flush=True)
            for name, result in timed.items():
                if "launches" in result:
                    table = format_launches(name, result["launches"], results["copy_tbps"])
                    print(table, end="\n\n", flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    sys.exit(
        any("error" in each for timed in results["models"].values() for each in timed.values())
    )


if __name__ == "__main__":
    main()
