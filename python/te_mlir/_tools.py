"""The entry point of the command-line programs that a wheel holds."""

import os
import sys
from pathlib import Path

from te_mlir._libraries import list_wheel_folders


def main() -> None:
    program = Path(__file__).parent / "_prefix" / "bin" / Path(sys.argv[0]).name
    folders = [os.environ.get("LD_LIBRARY_PATH"), *map(str, list_wheel_folders())]
    environment = os.environ | {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}
    os.execve(program, sys.argv, environment)
