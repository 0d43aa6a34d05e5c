#!/usr/bin/env bash
# The wheel for Python 3.12 and later on glibc 2.28 and later.
#   wheel.sh build                  writes it into dist/
#   wheel.sh test [REQUIREMENT...]  trains with it on glibc 2.28, beside each of these PyTorches
set -euo pipefail
cd "$(dirname "$0")/.."

tools=$PWD/build-wheel/tools
sysroot=$tools/x86_64-conda-linux-gnu/sysroot
platform=manylinux_2_28_x86_64

# conda-forge has the old glibc, and a Python that runs on it.
create_tools() {
  local conda list=scripts/requirements/wheel.txt
  if [[ ! -d $sysroot ]]; then
    if ! conda=$(type -P micromamba || type -P mamba || type -P conda); then
      echo "wheel: glibc 2.28 comes from conda-forge; install micromamba, mamba or conda" >&2
      exit 1
    fi
    "$conda" create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
      sysroot_linux-64=2.28 python=3.12 pip libstdcxx
  fi
  cmp --silent $list "$tools/installed.txt" && return
  "$tools/bin/python" -m pip install --quiet --no-compile --requirement $list
  cp $list "$tools/installed.txt"
}

build() {
  rm -rf build-wheel/untagged dist/te_mlir-*.whl
  # Without isolation, the headers are those that setup.sh found, and the next build is incremental.
  CC=clang-22 CXX=clang++-22 "$tools/bin/python" -m pip wheel --verbose --no-deps \
    --no-build-isolation --wheel-dir build-wheel/untagged --config-settings build-dir=build-wheel \
    --config-settings "cmake.define.TE_LINK_SYSROOT=$sysroot" .
  PATH=$tools/bin:$PATH auditwheel repair --plat $platform --only-plat --wheel-dir dist \
    build-wheel/untagged/*.whl
  "$tools/bin/abi3audit" --strict dist/te_mlir-*.whl
}

# A program that this starts has the sysroot's glibc and no other.
on_old_glibc() {
  "$sysroot/lib64/ld-linux-x86-64.so.2" --inhibit-cache \
    --library-path "$sysroot/lib64:$tools/lib" "$@"
}

test_beside() (
  project=$PWD scratch=$(mktemp --directory)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch"
  unset PYTHONPATH
  export XDG_CACHE_HOME=$scratch/cache
  "$tools/bin/python" -m venv env
  env/bin/pip install --quiet --no-compile "$project"/dist/te_mlir-*.whl numpy "$1"
  for program in env/lib/python3*/site-packages/te_mlir/_prefix/bin/*; do
    LD_BIND_NOW=1 on_old_glibc "$program" --help >/dev/null
  done
  on_old_glibc env/bin/python "$project/test/wheel/train_installed.py" --glibc 2.28
)

case ${1:-} in
build)
  create_tools
  build
  ;;
test)
  shift
  (($#)) || set -- 'torch==2.11.*' torch
  create_tools
  for requirement; do test_beside "$requirement"; done
  ;;
*)
  echo "usage: $0 build | test [REQUIREMENT...]" >&2
  exit 2
  ;;
esac
