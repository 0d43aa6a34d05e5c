#!/usr/bin/env bash
# Compiles a Llama 3 8B block for Hopper, then trains a small block in FP8.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=${TE_PREFIX:-$PWD/build}/bin:$PATH

show() {
  printf '\n$ %s\n' "$*"
  "$@"
}

device=(--device cuda)
case $(nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) in
8.0 | 8.6) device+=(--target sm_80) ;;
8.9) device+=(--target sm_89) ;;
9.0) device+=(--target sm_90a) ;;
10.0) device+=(--target sm_100a) ;;
12.0) device+=(--target sm_120a) ;;
*) device=(--device cpu) ;;
esac

mkdir -p build/demo
show te-compile test/models/llama-3-8b.json --batch 2 --seq 4096 --recipe delayed --target sm_90a \
  -o build/demo/llama-3-8b.tem
[[ ${device[1]} == cuda ]] || printf '\nThere is no supported GPU here, so the interpreter trains.\n'
show te-run examples/small-llama.json --batch 2 --seq 32 --recipe delayed "${device[@]}" \
  --steps 10 --learning-rate 1
