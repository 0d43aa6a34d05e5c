"""`python -m te_mlir SCRIPT` runs a script for Transformer Engine on this package."""

import argparse
import runpy
import sys
from pathlib import Path

from te_mlir._alias import alias_transformer_engine


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m te_mlir",
        description="Runs a Python program in which `transformer_engine` is TE-MLIR.",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="it names a module")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not (options.is_module or Path(options.script).exists()):
        parser.error(f"there is no file '{options.script}'")
    # argparse would drop a `--` that is the script's.
    sys.argv = sys.argv[sys.argv.index(options.script, 1) :]
    if not (options.is_module or sys.flags.safe_path):
        sys.path[0] = str(Path(options.script).resolve().parent)
    alias_transformer_engine()
    if options.is_module:
        runpy.run_module(options.script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(options.script, run_name="__main__")


if __name__ == "__main__":
    main()
