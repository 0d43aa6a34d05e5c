"""Times the steps of artifacts that compute the same, in turns, so that all see the same clock."""

import argparse
import statistics
from pathlib import Path

import torch

from bench import measure


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.turns", description=__doc__)
    parser.add_argument("artifacts", nargs="+", type=Path, help="the first is the baseline")
    parser.add_argument("--seconds", type=float, default=1, help="for each artifact")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "bench: there is no CUDA device\n")

    measure.start()
    artifacts = {str(path): path for path in options.artifacts}
    rounds = measure.time_in_turns(artifacts, options.seconds)["ms"]
    baseline = next(iter(rounds.values()))
    for name, times in rounds.items():
        ratio = statistics.median(ours / first for ours, first in zip(times, baseline, strict=True))
        print(f"{statistics.median(times):9.4f} ms {ratio - 1:+7.2%}  {name}")


if __name__ == "__main__":
    main()
