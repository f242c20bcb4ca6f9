#!/usr/bin/env bash
# Installs the C library, moves it, and builds against it as users do. Arguments go to cmake; without any, it is a debug build without CUDA.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- -DRAPT_CUDA=OFF -DCMAKE_BUILD_TYPE=Debug
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake -S . -B build/install -G Ninja -DCMAKE_INSTALL_LIBDIR=lib "$@"
cmake --build build/install
cmake --install build/install --prefix "$work/first"
mv "$work/first" "$work/rapt"
lib=$work/rapt/lib

nm -D --defined-only --format=just-symbols "$lib/librapt.so.0" | LC_ALL=C sort | diff tests/installed/symbols.txt -

cmake -S tests/installed -B "$work/user" -G Ninja -DCMAKE_PREFIX_PATH="$work/rapt"
cmake --build "$work/user"
ctest --test-dir "$work/user" --output-on-failure

# The manual's own lines.
lines=$(grep -E '^(export PKG_CONFIG_PATH|cc )' docs/reference/c.md | sed "s#/opt/rapt#$work/rapt#")
cp -r examples "$work"
(cd "$work" && bash -euxc "$lines" && ldd paged | grep librapt && ! ldd paged-static | grep librapt)
