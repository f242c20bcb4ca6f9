#!/usr/bin/env bash
# Builds the release in dist/: the sdist, and one wheel for every Python, every torch and every supported GPU.
# It needs nvcc from CUDA 12.8 on. The wheel runs where glibc is at least as new as here.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v nvcc >/dev/null || { echo "wheel.sh: nvcc is not on PATH, and the wheel needs its kernels" >&2; exit 1; }
most_bytes=40000000

python -m pip install -q build auditwheel patchelf
rm -rf dist build/unrepaired
python -m build --no-isolation --sdist
python -m build --no-isolation --wheel --outdir build/unrepaired -C build-dir=build/wheel \
    -C "cmake.define.RAPT_CUDA_ARCHITECTURES=80;90a;100;120"
auditwheel repair --wheel-dir dist build/unrepaired/*.whl
auditwheel show dist/*.whl
[ "$(stat -c %s dist/*.whl)" -lt $most_bytes ] || { echo "wheel.sh: the wheel is over $most_bytes bytes" >&2; exit 1; }
