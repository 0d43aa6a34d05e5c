#!/usr/bin/env bash
# Runs each fuzzer, or those named, for so many seconds. What they learn stays in build/, and so
# does an input that fails.
#   fuzz.sh SECONDS [artifact] [safetensors] [config] [model-files]
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! ${1:-} =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 SECONDS [artifact] [safetensors] [config] [model-files]" >&2
  exit 2
fi
seconds=$1
shift
(($#)) || set -- artifact safetensors config model-files

folder=build/test/fuzz
build/bin/te-fuzz-seeds $folder/seeds
# The importer's tests have a config for each model type and each refusal.
for test in $(grep --files-with-matches split-file test/lit/Import/*.test); do
  /usr/lib/llvm-22/bin/split-file "$test" "$folder/seeds/config/$(basename "$test" .test)"
done
# Keys and values are the one-word strings of the readers.
grep --no-filename --only-matching --extended-regexp '"\w+"' lib/Import/*.cpp \
  lib/Runner/Safetensors.cpp | sort --unique >$folder/words.dict

# MLIR's libraries are not instrumented, and so would use what our copies of its allocators poison.
export ASAN_OPTIONS=allow_user_poisoning=0 UBSAN_OPTIONS=print_stacktrace=1
for fuzzer; do
  mkdir -p "$folder/corpus/$fuzzer"
  words=(-dict="$folder/words.dict")
  [[ $fuzzer == artifact ]] && words=()
  "build/bin/te-fuzz-$fuzzer" -max_total_time="$seconds" -timeout=20 -print_final_stats=1 \
    -artifact_prefix="$folder/$fuzzer-" "${words[@]}" "$folder/corpus/$fuzzer" "$folder/seeds/$fuzzer"
done
