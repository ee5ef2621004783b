#!/usr/bin/env bash
# Checks and times jaxops on a machine with an NVIDIA GPU, offline, within ten minutes. What users get by default
# comes first. It writes eight files, each as its results come.
# It needs cmake, ninja, nvcc, and a $PYTHON (default python3) with JAX, Flax, Optax, pytest and PyTorch.
set -uo pipefail
if [ $# != 1 ] || [[ $1 == -* ]]; then
  echo "usage: bench/gpu.sh FOLDER, for the logs and the tuning file; got '$*'" >&2
  exit 2
fi
mkdir -p "$1" && out=$(realpath "$1") || exit 2
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)') || exit 2
cd "$(dirname "$0")/.." || exit 2
build=$PWD/build/gpu
rm -f "$out"/{summary.txt,tuning.json} "$out"/{attention,steps,build,check,ops,tune}.log
unset JAXOPS_TUNING
export PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false # Several processes share the card.

# step LOG NAME DEADLINE COMMAND...: the deadline is in seconds from the script's start, so time saved carries over.
step() {
  local log=$out/$1.log name=$2 allowed=$(($3 - SECONDS)) start=$SECONDS verdict
  shift 3
  timeout --kill-after=3 $((allowed > 0 ? allowed : 1)) "$@" >>"$log" 2>&1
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
  step build "build $1" 90 bash -c 'cmake -S ffi -B "$0" -G Ninja "${@:2}" && ninja -C "$0" "$1"' \
    "$build/$1" "jaxops_$1" -DPython_EXECUTABLE="$python" "${@:2}"
}

# The default needs neither library, so they build meanwhile.
architecture=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | sed -nE '1{s/\.//; s/^90$/90a/; /^[0-9]+a?$/p}')
library cpu &
library cuda -DJAXOPS_CUDA=ON -DJAXOPS_CUDA_ARCHITECTURES="${architecture:-90a}" &
step attention attention 90 env JAX_PLATFORMS=cuda,cpu "$python" -m bench.attention
wait

# Timings have the card to themselves. A model that fails doesn't stop the next.
for model in llama-padded gpt fp8 encoder gpt-dropout llama-scanned; do
  step steps "$model" 340 "$python" -m bench.h100 --timed --models $model
done

export JAXOPS_LIBRARY=$build/cpu/libjaxops_cpu.so JAXOPS_CUDA_LIBRARY=$build/cuda/libjaxops_cuda.so
[ -f "$JAXOPS_CUDA_LIBRARY" ] || unset JAXOPS_CUDA_LIBRARY
step check check 440 "$python" -m jaxops check &
# The shared numerics tests, the shapes of many tiles, and the CUDA call.
step check tests 440 "$python" -m pytest -v -n 10 --dist worksteal -m "not long" -k "pallas_gpu or ffi-cuda" --cover=values \
  --hypothesis-profile=few tests/backends/pallas/test_tiles.py tests/ops &
wait

step ops ops 490 "$python" -m bench --seconds 0.2 --dtypes bfloat16 --no-compile --rounds 3 \
  --shapes 16384x768x3072 16384x4096 8x2048x9x64 --ops linear+gelu swiglu dropout cross-entropy causal-attention
step tune tune 580 "$python" -m jaxops tune --output "$out/tuning.json" --dtypes bfloat16 \
  --seconds $((SECONDS < 555 ? 565 - SECONDS : 10))

cat "$out"/{attention,steps}.log "$out/summary.txt"
! grep -q FAILED "$out/summary.txt"
