#!/usr/bin/env bash
# Everything that needs a GPU, on the installed package:
#   scripts/gpu-check.sh [tests] [memcheck] [racecheck] [bench]     (default: all four)
# PYTHON names the interpreter, JOBS the number of test processes, and RESULTS the folder for logs and figures.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
results=${RESULTS:-build/gpu-check}
mkdir -p "$results"

pytest=("$python" -m pytest -q --tb=short --maxfail=20 -m "not download" -n "${JOBS:-8}" -p no:cacheprovider)

tests() {
    "$python" -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'" &&
        OMP_NUM_THREADS=1 "${pytest[@]}" -rP -k "not reference and not portable and not cpu"
}

# Without torch's caching allocator every tensor is an allocation of its own, so that an overrun shows.
sanitize() {
    OMP_NUM_THREADS=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 RAPT_TEST_EXAMPLES=40 \
        compute-sanitizer --tool "$1" --target-processes all --kernel-name kns=rapt_ --error-exitcode 1 \
        --print-limit 10 "${pytest[@]}" -k "cuda and not every_time and $2" \
        tests/test_{property,known_traps,bad_values,merge_and_write}.py
}
memcheck() { sanitize memcheck cuda; }
racecheck() { sanitize racecheck "not 65536 and not plain"; }

bench() {
    "$python" -m rapt bench decode decode_bounds prefill prefill_more host --json "$results/bench.json"
}

[ $# -gt 0 ] || set -- tests memcheck racecheck bench
status=0
for step in "$@"; do
    case $step in
    tests | memcheck | racecheck | bench) "$step" 2>&1 | tee "$results/$step.log" || status=1 ;;
    *) echo "gpu-check.sh: no step '$step'; the steps are tests, memcheck, racecheck and bench" >&2 && exit 2 ;;
    esac
done
exit $status
