#!/usr/bin/env bash
# Builds, checks and benchmarks everything on a machine with an NVIDIA GPU, offline, within eight minutes.
# It needs cmake, ninja, nvcc, and a $PYTHON (default python3) with JAX, pytest and PyTorch.
set -uo pipefail
if [ $# != 1 ] || [[ $1 == -* ]]; then
  echo "usage: bench/gpu.sh FOLDER, for the logs and JSON; got '$*'" >&2
  exit 2
fi
mkdir -p "$1" && out=$(realpath "$1") || exit 2
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)') || exit 2
cd "$(dirname "$0")/.." || exit 2
build=$PWD/build/gpu
: >"$out/summary.txt"
export PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false # Several processes share the card.

# step NAME DEADLINE COMMAND...: the deadline is in seconds from the script's start, so time saved carries over.
step() {
  local name=$1 allowed=$(($2 - SECONDS)) start=$SECONDS verdict
  shift 2
  timeout --kill-after=3 $((allowed > 0 ? allowed : 1)) "$@" >"$out/$name.log" 2>&1
  case $? in
    0) verdict=passed ;;
    124 | 137) verdict="FAILED: out of time" ;;
    *) verdict=FAILED ;;
  esac
  echo "$name: $verdict, $((SECONDS - start)) s" | tee -a "$out/summary.txt"
}

# library NAME CMAKE_OPTIONS...: each has its own folder, so that one can fail without the other.
library() {
  rm -f "$build/$1/libjaxops_$1.so"
  # shellcheck disable=SC2016
  step "build-$1" 90 bash -c 'cmake -S ffi -B "$0" -G Ninja "${@:2}" && ninja -C "$0" "$1"' \
    "$build/$1" "jaxops_$1" -DPython_EXECUTABLE="$python" "${@:2}"
}

architecture=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | sed -nE '1{s/\.//; s/^90$/90a/; /^[0-9]+a?$/p}')
step device 90 "$python" -c 'import jax; jax.print_environment_info(); print(jax.devices("cuda"))' &
library cpu &
library cuda -DJAXOPS_CUDA=ON -DJAXOPS_CUDA_ARCHITECTURES="${architecture:-90a}" &
wait
export JAXOPS_LIBRARY=$build/cpu/libjaxops_cpu.so JAXOPS_CUDA_LIBRARY=$build/cuda/libjaxops_cuda.so
[ -f "$JAXOPS_CUDA_LIBRARY" ] || unset JAXOPS_CUDA_LIBRARY

step check 190 "$python" -m jaxops check &
# The shared numerics tests, the shapes of many tiles, and the CUDA call.
step tests 190 "$python" -m pytest -v -n 10 --dist worksteal -m "not long" -k "pallas_gpu or ffi-cuda" --cover=values \
  --hypothesis-profile=few tests/backends/pallas/test_tiles.py tests/ops &
wait

# Timings have the card to themselves. Each writes its JSON row by row, so one that runs out of time keeps some.
step tune 300 "$python" -m jaxops tune --output "$out/tuning.json" --dtypes bfloat16 --seconds 95
[ -f "$out/tuning.json" ] && export JAXOPS_TUNING=$out/tuning.json
bench() { step "$1" "$2" "$python" -m bench --json "$out/$1.json" --seconds 0.2 "${@:3}"; }
bench smollm2 420 --parts smollm2
bench table 475 --dtypes bfloat16 --no-compile --rounds 3 --shapes 16384x768x3072 16384x4096 8x2048x9x64 \
  --ops linear+gelu swiglu multiply-row dropout rms_norm cross-entropy causal-attention

cat "$out"/{check,tune,smollm2,table}.log "$out/summary.txt"
! grep -q FAILED "$out/summary.txt"
