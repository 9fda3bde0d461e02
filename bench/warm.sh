#!/usr/bin/env bash
# Times `fusejit warm` on an empty cache with one worker, and with one per core. Needs no GPU.
set -euo pipefail
fusejit=${1:-$(dirname "$0")/../build/fusejit}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

op="rms_norm hidden=$(seq -s , 512 512 8192) dtype=bf16,fp16 eps=1e-5,1e-6"
for jobs in 1 "$(nproc)"; do
  start=$(date +%s%N)
  result=$(FUSEJIT_CACHE_DIR=$(mktemp -d -p "$scratch") "$fusejit" warm --op "$op" --arch 80,90 -j "$jobs" 2>/dev/null)
  time=$((($(date +%s%N) - start) / 1000000))
  tenths=$((${first:=$time} * 10 / time))
  echo "$jobs worker(s): $time ms, $((tenths / 10)).$((tenths % 10))x ($result)"
done
