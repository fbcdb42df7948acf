#!/usr/bin/env bash
# On a machine with a GPU: builds, runs the GPU tests, compute-sanitizer and the benchmarks.
# It installs nothing and needs no network. Steps have time limits that add up to under 10 minutes.
# Logs go to $OUT (default out/gpu). PYTHON names an interpreter with torch, pytest and hypothesis.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-out/gpu}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} MYLIB_BACKEND=native

if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "gpu_check: $python has no torch that sees a CUDA device" >&2
  exit 2
fi
mkdir -p "$out"

# step NAME SECONDS COMMAND...
step() {
  local name=$1 seconds=$2 started=$SECONDS
  shift 2
  timeout "$seconds" "$@" >"$out/$name.log" 2>&1
  local status=$?
  case $status in
    0) echo "passed     $name ($((SECONDS - started)) s)" ;;
    124) echo "TIMED OUT  $name, see $out/$name.log" ;;
    *) echo "FAILED     $name, see $out/$name.log" ;;
  esac | tee -a "$out/summary.txt"
  return $status
}

: >"$out/summary.txt"
step build 130 "$python" -m mylib build || exit 1

# These are judged by results and not by time, so they share the GPU.
step tests 210 "$python" -m pytest -q -m 'gpu and not long' &
for tool in memcheck racecheck synccheck initcheck; do
  # Without torch's allocator every tensor is its own block, so that an overrun leaves it.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 step "$tool" 210 compute-sanitizer --tool "$tool" \
    --error-exitcode 1 "$python" -m mylib check &
done
wait

step correlation 70 "$python" benchmarks/correlation.py --device cuda --rounds 3 --table peers \
  --only FlowNetC "PWC-Net 3" "PWC-Net 2"
step correlation_floors 25 "$python" benchmarks/correlation.py --device cuda --rounds 3 \
  --table ceilings --batch 8
step cost_volumes 30 "$python" benchmarks/cost_volumes.py --device cuda --largest 135
step activations 25 "$python" benchmarks/activations.py --device cuda --rounds 3 --no-compile \
  --tables large small
step quantization 20 "$python" benchmarks/quantization.py --device cuda --rounds 3
step lstm 60 "$python" benchmarks/lstm.py --device cuda --rounds 3
step pruning 20 "$python" benchmarks/pruning.py --device cuda --rounds 3 --only widening

! grep -qv '^passed' "$out/summary.txt"
