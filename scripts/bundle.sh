#!/usr/bin/env bash
# Installs what build/ holds into dist/bundle/, and packs that with the tests and the benchmark.
#   bundle.sh [--no-archive]
set -euo pipefail
cd "$(dirname "$0")/.."

if (($# > 1)) || [[ ${1:---no-archive} != --no-archive ]]; then
  echo "usage: $0 [--no-archive]" >&2
  exit 2
fi

rm -rf dist/bundle
cmake --install build --strip --prefix dist/bundle >/dev/null
cmake --install build --strip --prefix dist/bundle --component tests >/dev/null
# Nothing on a GPU machine needs these, and each holds its own copy of MLIR.
rm dist/bundle/bin/{te-lsp-server,te-translate}
echo "dist/bundle: $(du --summarize --apparent-size --block-size=1M dist/bundle | cut -f1) MiB"
(($# == 0)) || exit 0

archive=dist/te-mlir-bundle.tar.xz
contents=(LICENSE Makefile README.md pyproject.toml bench docs examples dist/bundle
  test/{compatibility,golden,models,programs,python})
[[ -d dist/checkpoints ]] && contents+=(dist/checkpoints)
# One dictionary spans the programs, which share most of their code.
tar --create --exclude=__pycache__ --transform='flags=rh;s,^,te-mlir-bundle/,' "${contents[@]}" |
  xz --lzma2=preset=3,dict=64MiB >"$archive.part"
mv "$archive.part" "$archive"
echo "$archive: $(du --apparent-size --block-size=1M "$archive" | cut -f1) MiB"
