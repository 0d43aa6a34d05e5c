#!/usr/bin/env bash
# Runs every linter, or those named, and fails if any does. clang-tidy needs a finished build.
#   lint.sh [clang-format] [ruff] [mypy] [clang-tidy]
set -uo pipefail
cd "$(dirname "$0")/.." || exit

sources() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

lint() {
  case $1 in
  clang-format)
    sources '*.c' '*.cpp' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format-22 --dry-run --Werror
    ;;
  ruff) .venv/bin/ruff check && .venv/bin/ruff format --check ;;
  mypy) .venv/bin/mypy ;;
  clang-tidy)
    sources '*.c' '*.cpp' ':!examples' | xargs -0 -n 1 -P "$(nproc)" clang-tidy-22 -p build --quiet
    local status=$?
    # The examples are no part of the build, which so has no commands for them.
    sources 'examples/*.c' | xargs -0 -I {} clang-tidy-22 --quiet {} -- -std=c11 -Iinclude \
      -Iruntime/include && return $status
    ;;
  *) echo "lint: there is no linter '$1'" >&2 && false ;;
  esac
}

(($#)) || set -- clang-format ruff mypy clang-tidy
failed=()
for linter; do
  echo "lint: $linter"
  lint "$linter" || failed+=("$linter")
done
if ((${#failed[@]})); then
  echo "lint: failed: ${failed[*]}" >&2
  exit 1
fi
