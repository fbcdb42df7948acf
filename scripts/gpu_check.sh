#!/usr/bin/env bash
# On a machine with a GPU: `gpu_check.sh [STAGE...]`, or `all`. The default is the first stage.
# No stage may take more than eight minutes. It installs nothing and needs no network.
# Logs go to $OUT (default out/gpu). PYTHON names the interpreter. DEVICE=cpu rehearses a stage.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-out/gpu}
device=${DEVICE:-cuda}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

# The most valuable first.
stages=(first routes memcheck contract racecheck correlation lstm others synccheck initcheck
  time_correlation time_others)
readonly stage_seconds=480

# step NAME COMMAND... gets what is left of its stage's time.
step() {
  local name=$1 started=$SECONDS
  shift
  timeout -k 10 $((deadline > SECONDS ? deadline - SECONDS : 1)) "$@" >"$out/$name.log" 2>"$out/$name.err"
  local status=$?
  case $status in
    0) echo "passed     $name ($((SECONDS - started)) s)" ;;
    124) echo "TIMED OUT  $name, see $out/$name.log and .err" ;;
    *) echo "FAILED     $name, see $out/$name.log and .err" ;;
  esac | tee -a "$out/summary.txt"
  ((status == 0)) || failed=1
  return $status
}

# A rehearsal collects the GPU tests, which then skip.
run_tests() {
  step "$1" "$python" -m pytest -q -m 'gpu and not long' "${@:2}"
}

sanitize() {
  local tool=(compute-sanitizer --tool "$1" --error-exitcode 1)
  # initcheck must see torch's kernels write. Few of them run, since the reference is on the CPU.
  [ "$1" = initcheck ] || tool+=(--kernel-name kns=mylib)
  [ "$device" = cuda ] || tool=() # A rehearsal has no driver for it.
  # Without torch's allocator every tensor is its own block, so that an overrun leaves it.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 step "$1" "${tool[@]}" "$python" -m mylib check &&
    step "$1_ran" grep -c "^$device.*: ok$" "$out/$1.log"
}

benchmark() {
  MYLIB_BACKEND=native step "time_$1" "$python" "benchmarks/$2.py" --device "$device" --rounds 3 "${@:3}"
}

run_stage() {
  deadline=$((SECONDS + stage_seconds))
  step build "$python" -m mylib build || return
  case $1 in
    first)
      step first "$python" scripts/first_look.py --device "$device"
      cat "$out/first.log"
      ;;
    routes)
      [ "$device" != cuda ] || step tune "$python" -m mylib tune
      step doctor "$python" -m mylib doctor
      cat "$out/doctor.log"
      ;;
    *check) sanitize "$1" ;;
    contract) run_tests contract tests/contract tests/cuda ;;
    correlation | lstm) run_tests "$1" "tests/$1" ;;
    others) run_tests others --ignore=tests/{contract,cuda,correlation,lstm} ;;
    time_correlation)
      benchmark sampler correlation --table peers --only FlowNetC "PWC-Net 3" "PWC-Net 2"
      benchmark ceilings correlation --table ceilings --batch 8
      benchmark cost_volumes cost_volumes
      ;;
    time_others)
      benchmark host host_time
      benchmark lstm lstm
      benchmark activations activations --no-compile --tables large small
      benchmark quantization quantization
      benchmark pruning pruning --only widening
      ;;
  esac
}

[ $# -gt 0 ] || set -- first
[ "$1" != all ] || set -- "${stages[@]}"
for stage; do
  if [[ " ${stages[*]} " != *" $stage "* ]]; then
    echo "gpu_check: there is no stage '$stage'. Name all, or some of: ${stages[*]}" >&2
    exit 2
  fi
done
if [ "$device" = cuda ] && ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "gpu_check: $python has no torch that sees a CUDA device" >&2
  exit 2
fi
mkdir -p "$out"
failed=0
for stage; do run_stage "$stage"; done
exit $failed
