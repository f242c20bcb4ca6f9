#!/usr/bin/env bash
# clang-tidy on the C sources and tests, and on the CUDA sources where there is a toolkit. `make lint` runs this.
set -euo pipefail
cd "$(dirname "$0")/.."

find src python tests examples -name '*.c' -not -name neon.c -print0 |
    xargs -0 -n 4 -P "${JOBS:-2}" clang-tidy --quiet -p build/sanitized --extra-arg=-fno-openmp

clang-tidy --quiet src/cpu/simd/neon.c -- --target=aarch64-linux-gnu -std=c11 -Iinclude -Isrc

# The plug-ins and their stand-ins. Torch's headers take most of the time, and give the analyser no end of paths.
torch=$(python -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
find providers tests/standins -name '*.cpp' -print0 | xargs -0 -P "${JOBS:-2}" -I FILE clang-tidy --quiet FILE \
    '--checks=-clang-analyzer-*' -- -std=c++20 -Iinclude -Iproviders -Iproviders/cambricon -Itests/standins/include \
    -Itests/standins/lint -isystem "$torch/include"

# The build checks the C sources for offsets that lose their upper bits, and this the kernels. The analyser does not
# know that a kernel's threads work together.
if nvcc=$(command -v nvcc); then
    find src -name '*.cu' -print0 | xargs -0 -P "${JOBS:-2}" -I FILE clang-tidy --quiet FILE \
        '--checks=-clang-analyzer-*,clang-diagnostic-shorten-64-to-32' -- -x cuda -std=c++17 -Wshorten-64-to-32 \
        --cuda-path="$(dirname "$(dirname "$(realpath "$nvcc")")")" --cuda-host-only -nocudalib \
        -Wno-unknown-cuda-version -Iinclude -Isrc -DRAPT_HOPPER=1 -DRAPT_CUDA_ARCHITECTURES='"sm_90a"'
fi
