#!/usr/bin/env bash
# Compiles a Llama 3 8B block for Hopper, then trains a small language model in FP8 on the manual.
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
10.*) device+=(--target sm_100f) ;;
12.*) device+=(--target sm_120f) ;;
*) device=(--device cpu) ;;
esac

mkdir -p build/demo
show te-compile test/models/llama-3-8b.json --batch 2 --seq 4096 --recipe delayed --target sm_90a \
  -o build/demo/llama-3-8b.tem
[[ ${device[1]} == cuda ]] || printf '\nThere is no supported GPU here, so the interpreter trains.\n'
printf '\nThe text is the manual, and each of its bytes is a token.\n'
.venv/bin/python examples/tokenize_text.py docs/*.md -o build/demo/train.bin
.venv/bin/python examples/tokenize_text.py README.md -o build/demo/validation.bin
# Otherwise the run would resume from the last demo's checkpoint.
rm -rf build/demo/run
show te-run examples/byte-llama.json --whole-model --batch 8 --seq 64 --recipe delayed \
  "${device[@]}" --optimizer adamw --data build/demo/train.bin --steps 200 --print-every 25 \
  --learning-rate 0.003 --warmup-steps 10 --decay cosine \
  --validation-data build/demo/validation.bin --validate-every 50 \
  --checkpoints build/demo/run --log build/demo/run/log.jsonl
