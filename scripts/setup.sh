#!/usr/bin/env bash
# Installs what is missing on Debian 12 or Ubuntu, and says what that is. What apt does not offer, it
# names before it installs anything.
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

# Prints the version of a package that apt would install, or nothing.
get_offered_version() {
  LC_ALL=C apt-cache policy "$1" | sed -nE 's/^ *Candidate: ([0-9]+:)?([0-9][0-9.]*).*/\2/p'
}

# has_version OLDEST PROGRAM PACKAGE asks the program on the path, or else apt.
has_version() {
  local version
  version=$("$2" --version 2>/dev/null | grep -m 1 -oE '[0-9]+(\.[0-9]+)+') ||
    version=$(get_offered_version "$3")
  dpkg --compare-versions "${version:-0}" ge "$1"
}

# Stops unless apt offers these packages, and the tools are or will be recent enough.
require_offers() {
  local package llvm=() others=() tools=()
  for package; do
    [[ -n $(get_offered_version "$package") ]] && continue
    if [[ $package == *-22* ]]; then llvm+=("$package"); else others+=("$package"); fi
  done
  has_version 3.25 cmake cmake || tools+=("'cmake>=3.25'")
  has_version 2.0.8 flatc flatbuffers-compiler || tools+=("'flatbuffers>=2.0.8'")
  [[ -x .venv/bin/pip || -n $(find_python_312)$(find_conda) ]] ||
    dpkg --compare-versions "$(get_offered_version python3)" ge 3.11 || tools+=(python=3.12)
  ((${#llvm[@]} + ${#others[@]} + ${#tools[@]})) || return 0

  say "apt does not offer all that is needed here, so nothing was installed."
  if ((${#llvm[@]})); then
    say "- From the LLVM project's own apt repository: ${llvm[*]}"
    say "  Fetch llvm.sh from its page \"LLVM Debian/Ubuntu packages\", and run: sudo bash llvm.sh 22"
  fi
  if ((${#others[@]})); then
    say "- From the distribution (on Ubuntu, after: sudo add-apt-repository universe): ${others[*]}"
  fi
  if ((${#tools[@]})); then
    say "- From conda-forge, since the system's are too old. With conda, mamba or micromamba, run:"
    say "  conda create --name te-mlir --channel conda-forge ${tools[*]} && conda activate te-mlir"
  fi
  say "Then run this command again."
  exit 1
}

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
  if ((${#missing[@]} == 0)); then
    require_offers
    return
  fi
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      # Lists that were never fetched offer nothing at all.
      [[ -z $(apt-cache search --names-only '^ninja-build$') ]] || require_offers "${missing[@]}"
      say "there is no sudo; as root, run: apt-get update && apt-get install ${missing[*]}"
      exit 1
    fi
    as_root=(sudo)
  fi
  "${as_root[@]}" apt-get update -qq
  require_offers "${missing[@]}"
  say "installing with apt: ${missing[*]}"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install --yes -qq --no-install-recommends "${missing[@]}"
}

# Ubuntu packs the headers and ensurepip apart from the interpreter.
find_python_312() {
  local candidate check='import ensurepip, os, sysconfig
os.stat(sysconfig.get_path("include") + "/Python.h")'
  for candidate in python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12.*/bin/python3 \
    .python/bin/python3; do
    if "$candidate" -c "$check" 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
}

find_conda() { type -P micromamba mamba conda || true; }

# Prints the path of a Python 3.12 where there is one or conda can fetch one, else of the system's.
find_python() {
  local conda
  find_python_312 | grep . && return
  while read -r conda; do
    say "installing Python 3.12 from conda-forge into .python/"
    if "$conda" create --yes --quiet --prefix "$PWD/.python" --override-channels \
      --channel conda-forge python=3.12 >&2 </dev/null; then
      echo .python/bin/python3
      return
    fi
  done < <(find_conda)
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
