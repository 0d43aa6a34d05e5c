#!/usr/bin/env bash
# Installs what is missing on Debian 12, and says what that is.
#   setup.sh build   what building needs
#   setup.sh all     that, and what the tests, benchmarks and linters need
set -euo pipefail
cd "$(dirname "$0")/.."

build_packages=(
  ccache clang-22 cmake flatbuffers-compiler g++ libboost-context-dev libclang-rt-22-dev
  libeigen3-dev libflatbuffers-dev libgmock-dev libgtest-dev libmlir-22-dev libxxhash-dev
  libzstd-dev lld-22 llvm-22-dev llvm-22-tools mlir-22-tools ninja-build nlohmann-json3-dev
  xz-utils zlib1g-dev
)
lint_packages=(clang-format-22 clang-tidy-22 git)

say() { echo "setup: $*" >&2; }

install_system_packages() {
  if ! command -v apt-get >/dev/null; then
    say "this is not Debian; make sure that it has the equivalents of: $*"
    return
  fi
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      say "there is no sudo; as root, run: apt-get install ${missing[*]}"
      exit 1
    fi
    as_root=(sudo)
  fi
  say "installing with apt: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install --yes -qq --no-install-recommends "${missing[@]}"
}

# Prints the path of a Python 3.12 where there is one or conda can fetch one, else of Debian's own.
find_python() {
  local candidate conda
  for candidate in python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12.*/bin/python3 \
    .python/bin/python3; do
    if "$candidate" -c 'import ensurepip' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  for conda in micromamba mamba conda; do
    command -v "$conda" >/dev/null || continue
    say "installing Python 3.12 from conda-forge into .python/"
    if "$conda" create --yes --quiet --prefix "$PWD/.python" --override-channels \
      --channel conda-forge python=3.12 >&2; then
      echo .python/bin/python3
      return
    fi
  done
  say "there is no Python 3.12; using the system's Python"
  install_system_packages python3-dev python3-venv >&2
  echo /usr/bin/python3
}

create_environment() {
  [[ -x .venv/bin/pip ]] && return
  local python
  python=$(find_python)
  say "creating .venv/ with $("$python" --version)"
  "$python" -m venv .venv
}

# A copy of each list that was installed stays in the environment, so an unchanged list costs nothing.
install_python_packages() {
  local list=scripts/requirements/$1.txt installed=.venv/installed-$1.txt
  cmp --silent "$list" "$installed" && return
  say "installing with pip into .venv/: $(grep -v '^#' "$list" | paste --serial --delimiters=' ')"
  # Few of the frameworks' files are ever imported, and compiling all of them takes over a minute.
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --requirement "$list"
  cp "$list" "$installed"
}

has_cuda_toolkit() {
  local include=${CUDA_HOME:-${CUDA_PATH:-/usr/local/cuda}}/include
  grep -qsE '^#define CUDA_VERSION 13[0-9]{3}' "$include/cuda.h" &&
    grep -qs '^#define CUDNN_MAJOR 9' "$include/cudnn_version.h" &&
    grep -qs ncclCommRevoke "$include/nccl.h" &&
    [[ -f $include/nvrtc.h && -f $include/cublasLt.h && -d $include/nvtx3 ]]
}

case ${1:-} in
build) install_system_packages "${build_packages[@]}" ;;
all) install_system_packages "${build_packages[@]}" "${lint_packages[@]}" ;;
*)
  echo "usage: $0 build|all" >&2
  exit 2
  ;;
esac
create_environment
install_python_packages build
has_cuda_toolkit || install_python_packages cuda
[[ $1 == build ]] || install_python_packages test
