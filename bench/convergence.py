"""Trains one model on real text under several recipes, and compares the validation losses.

All runs have the same initial weights and the same batches. They share the GPU at the same time,
so their speeds mean nothing. Files of tokens may be compressed with xz.
"""

import argparse
import json
import lzma
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import PREFIX, ROOT
from bench.cases import Json, parse_list

RUNS = {
    "bf16": ["--recipe=bf16"],
    **{
        recipe + suffix: [f"--recipe={recipe}", *flags]
        for recipe in ("delayed", "current", "block")
        for suffix, flags in {"": [], "+head": ["--quantize-head"]}.items()
    },
    # It shows how far two runs differ by chance.
    "bf16-reseeded": ["--recipe=bf16", "--seed=1"],
}
# As GPT-2 is usually trained.
SETTINGS = [
    *("--whole-model", "--dropout=0", "--optimizer=adamw", "--adam-beta2=0.95"),
    *("--weight-decay=0.1", "--learning-rate=6e-4", "--decay=cosine", "--min-learning-rate=6e-5"),
]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.convergence", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser(
        "train", help="trains", formatter_class=argparse.ArgumentDefaultsHelpFormatter
    ).add_argument
    add("data", type=Path, help="tokens to train on")
    add("validation", type=Path, help="tokens to validate on")
    add("results", type=Path, help="the JSON file to write")
    add("--model", type=Path, default=ROOT / "test" / "models" / "gpt2.json", help="a config")
    add("--runs", type=parse_list(RUNS), default=",".join([*RUNS][:-1]), help=", ".join(RUNS))
    add("--steps", type=int, default=2000, help="of which a twentieth warm up")
    add("--batch", type=int, default=4, help="sequences in a step")
    add("--seq", type=int, default=1024, help="tokens in a sequence")
    add("--device", default="cuda", help="or cpu")
    add = commands.add_parser("plot", help="draws the curves, with matplotlib").add_argument
    add("results", type=Path, help="what train wrote")
    add("picture", type=Path, help="such as curves.svg")
    options = parser.parse_args()
    if not options.results.parent.is_dir():
        parser.error(f"{options.results.parent} is not a folder")
    return options


def unpack(path: Path, target: Path) -> Path:
    if path.suffix != ".xz":
        return path
    target.write_bytes(lzma.decompress(path.read_bytes()))
    return target


def train_once(name: str, command: list[str], log: Path) -> Json:
    done = subprocess.run([*command, *RUNS[name], f"--log={log}"], capture_output=True, text=True)
    if done.returncode != 0:
        return {"error": done.stderr.strip() or f"te-run ended with {done.returncode}"}
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    return {
        "loss": [line["loss"] for line in lines if "loss" in line],
        "skipped": sum(line.get("skipped", False) for line in lines),
        "validation": {
            str(line["step"]): line["validation_loss"] for line in lines if "loss" not in line
        },
    }


def train(options: argparse.Namespace) -> dict[str, Json]:
    steps = options.steps
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(RUNS)) as pool:
        folder = Path(name)
        command = [
            *(str(PREFIX / "bin" / "te-run"), str(options.model), *SETTINGS),
            *(f"--batch={options.batch}", f"--seq={options.seq}", f"--device={options.device}"),
            *(f"--steps={steps}", f"--warmup-steps={steps // 20}"),
            f"--data={unpack(options.data, folder / 'train.bin')}",
            f"--validation-data={unpack(options.validation, folder / 'validation.bin')}",
            f"--validate-every={max(steps // 10, 1)}",
        ]
        runs = {run: pool.submit(train_once, run, command, folder / run) for run in options.runs}
        return {run: future.result() for run, future in runs.items()}


def format_table(runs: Mapping[str, Json]) -> str:
    """The validation losses, and by how much the last is above that of `bf16`."""
    ended = {name: run for name, run in runs.items() if "error" not in run}
    steps = [*next(iter(ended.values()), {}).get("validation", ())]
    rows = [["Step", *steps, "Over `bf16`", "Skipped steps"], ["---"] * (len(steps) + 3)]
    for name, run in ended.items():
        losses = [*run["validation"].values()]
        control = ended["bf16"]["validation"][steps[-1]] if "bf16" in ended else None
        excess = f"{losses[-1] / control - 1:+.2%}" if control and losses[-1] else ""
        cells = ["NaN" if loss is None else f"{loss:.3f}" for loss in losses]
        rows.append([f"`{name}`", *cells, excess, str(run["skipped"])])
    failures = [f"{name} failed: {runs[name]['error']}" for name in runs if name not in ended]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), *failures])


def plot(runs: Mapping[str, Json], picture: Path) -> None:
    from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

    figure = Figure((10, 4), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    control = runs.get("bf16", {}).get("validation", {})
    for name, run in runs.items():
        points = {step: loss for step, loss in run.get("validation", {}).items() if loss}
        absolute.plot([*map(int, points)], [*points.values()], label=name)
        excess = {at: 100 * (points[at] / control[at] - 1) for at in points if control.get(at)}
        relative.plot([*map(int, excess)], [*excess.values()])
    absolute.set(xlabel="Step", ylabel="Validation loss")
    relative.set(xlabel="Step", ylabel="Percent over bf16")
    absolute.legend()
    figure.savefig(picture)


def main() -> None:
    options = parse_options()
    try:
        if options.command == "plot":
            plot(json.loads(options.results.read_text()), options.picture)
            return
        runs = train(options)
    except (ImportError, OSError, ValueError, lzma.LZMAError) as error:
        sys.exit(f"bench: {error}")
    print(format_table(runs))
    if any("error" not in run for run in runs.values()):
        options.results.write_text(json.dumps(runs))
    sys.exit(any("error" in run for run in runs.values()))


if __name__ == "__main__":
    main()
