#!/usr/bin/env bash
# Everything that needs a GPU, on the installed package and the C test that `make c` builds:
#   scripts/gpu-check.sh [kernels] [tests] [memcheck] [racecheck] [bench]     (default: all five)
# PYTHON names the interpreter, JOBS the number of test processes, and RESULTS the folder for logs and figures.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
results=${RESULTS:-build/gpu-check}
c_test=${C_TEST:-build/c/tests/c/test_providers_cuda}
mkdir -p "$results"

pytest=("$python" -m pytest -q --tb=short --maxfail=20 -m "not download" -p no:cacheprovider -p no:benchmark)
export OMP_NUM_THREADS=1

"$python" -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'" || exit 1

kernels() {
    "${pytest[@]}" -n "${JOBS:-8}" --dist worksteal tests/test_kernels.py -k "cuda or recipe"
}

tests() {
    "${pytest[@]}" -n "${JOBS:-8}" --dist worksteal --ignore tests/test_kernels.py \
        -k "not reference and not portable and not cpu and (not vendors or gpu)" &&
        "$c_test" 300
}

# Runs a command into a log of its own, and prints its last lines.
logged() {
    local log=$results/$1.${2//[^A-Za-z0-9]/_}.log status=0
    "${@:3}" >"$log" 2>&1 || status=$?
    printf '%s: status %s\n%s\n' "$2" $status "$(tail -n 2 "$log")"
    return $status
}

# The C test and slices of the suite, each under a sanitizer of its own: one sanitizer runs its processes in turn.
# Without torch's caching allocator every tensor is an allocation of its own, so that an overrun shows.
# A graph cannot capture such allocations.
sanitize() {
    local tool=$1 calls=$2 failed=0 jobs=() slice
    local sanitizer=(compute-sanitizer --tool "$tool" --kernel-name kns=rapt_ --error-exitcode 1 --print-limit 10)
    shift 2
    logged "$tool" "C test" "${sanitizer[@]}" "$c_test" "$calls" &
    jobs+=($!)
    for slice in "$@"; do
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 RAPT_TEST_EXAMPLES=40 logged "$tool" "$slice" "${sanitizer[@]}" "${pytest[@]}" \
            -k "cuda and not graph and not replay and $slice" tests/test_{property,known_traps,bad_values,merge_and_write,lightning,delta_rule,fp8,serving,bias,shared_prefix,sparse,token_scales,small_caches,layer,invariance,recurrent_layer,compressed}.py &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do wait "$job" || failed=1; done
    return $failed
}

memcheck() {
    sanitize memcheck 200 "test_any_case" "both_sides and not plain" "(split_keys or test_many_heads) and not plain" \
        "known_traps and not every_time" "bad_values" "merge_and_write" "lightning and not slow_decay and not many_heads" \
        "shared_prefix and not more_sequences" "delta_rule and not plain and not k_tokens" "test_fp8 and not 128k" \
        "test_sparse and not million and not compile" "(test_bias or beside_prefill)" "test_token_scales and not plain" \
        "any_small_cache" "test_small_caches and not compiled" "any_layer" "test_layer and not compiled and not one_kernel" \
        "test_invariance and not plain and not far_into" "any_steps and not mma" "test_recurrent_layer and not any_steps and not compiled and not mma" \
        "test_compressed and not compiles"
}

# Under RAPT_RACECHECK some kernels keep to barriers that the tool can follow; see where src/cuda reads it.
# test_compressed's `whole` cases take it minutes each, so `few_keys` stands in for them.
racecheck() {
    export RAPT_RACECHECK=1
    sanitize racecheck 100 "test_any_case and not plain and not mma" "test_any_case and mma" \
        "split_keys and not plain and not mma" "bad_values and not plain" "any_requests and not plain" \
        "shared_prefix and not more_sequences" "test_fp8 and not 128k and not plain" "test_bias and not plain" \
        "(any_selection or in_fp8 or bad_block) and not plain" "test_token_scales and not plain" "any_small_cache" \
        "test_small_caches and not compiled and not plain" "any_layer and not plain" \
        "(others_append or bytes_of_a_prompt) and not plain" "test_invariance and (usual or int8 or 64) and not plain" \
        "any_steps and not mma" "test_recurrent_layer and not any_steps and not compiled and not mma and not plain" \
        "test_compressed and not compiles and not plain and not whole"
}

bench() {
    unset OMP_NUM_THREADS
    "$python" -m rapt bench {random_,}{decode,prefix,latent,wide,sparse,select,blocks} {decode,prefill}_features decode_bounds \
        {prefill,layer,low_bits,compressed,delta_layer}{,_more} {sparse,select,prefix}_more {select,delta_layer}_prompts \
        compressed_{fp4,decodes} low_bits_append trees bias scales lightning delta{,_pool} host model \
        --batch-invariant --json "$results/bench.json"
}

[ $# -gt 0 ] || set -- kernels tests memcheck racecheck bench
status=0
for step in "$@"; do
    case $step in
    kernels | tests | memcheck | racecheck | bench) "$step" 2>&1 | tee "$results/$step.log" || status=1 ;;
    *) echo "gpu-check.sh: no step '$step'; the steps are kernels, tests, memcheck, racecheck and bench" >&2 && exit 2 ;;
    esac
done
exit $status
