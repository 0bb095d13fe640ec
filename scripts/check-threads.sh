#!/usr/bin/env bash
# Runs the thread pool's tests under ThreadSanitizer. With --kernels, the quick harness follows.
# Usage: check-threads.sh [--kernels]
set -euo pipefail

cd "$(dirname "$0")/.."
build="build-threads"
scripts/packages.sh build test

# ThreadSanitizer can't cope with the wide address randomization of newer kernels.
sanitized() {
    local unrandomized=(setarch --addr-no-randomize)
    "${unrandomized[@]}" true 2>/dev/null || unrandomized=()
    TSAN_OPTIONS=halt_on_error=1 "${unrandomized[@]}" "$@"
}

# The pool needs nothing above src/base, which spares building the rest.
mkdir -p $build
cc -std=c11 -O1 -g -fsanitize=thread -D_GNU_SOURCE -DHX_VERSION='"0"' -Iinclude -Isrc \
    src/base/*.c tests/unit/test_pool.c -lcmocka -pthread -o $build/test_pool
sanitized $build/test_pool

if [[ ${1:-} == --kernels ]]; then
    cmake -B $build -G Ninja --log-level=WARNING -DHX_KERNELS_ONLY=ON -DHX_TESTS=ON \
        -DHX_SANITIZE=thread
    cmake --build $build -j "${JOBS:-$(nproc)}"
    sanitized $build/hexpert_harness --device cpu --quick
fi
