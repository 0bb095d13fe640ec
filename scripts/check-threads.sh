#!/usr/bin/env bash
# Runs the tests of the thread pool, the generation loop and the server under ThreadSanitizer. With
# --kernels, the quick harness follows. Usage: check-threads.sh [--kernels]
set -euo pipefail
shopt -s nullglob

cd "$(dirname "$0")/.."
build="build-threads"
scripts/packages.sh build test

# ThreadSanitizer can't cope with the wide address randomization of newer kernels. A report ends the
# program with a status that no test accepts.
sanitized() {
    local unrandomized=(setarch --addr-no-randomize)
    "${unrandomized[@]}" true 2>/dev/null || unrandomized=()
    TSAN_OPTIONS=halt_on_error=1 "${unrandomized[@]}" "$@"
}

configure() {
    cmake -G Ninja --log-level=WARNING -DHX_TESTS=ON -DHX_SANITIZE=thread "$@"
}

mapfile -t units < <(basename -s .c tests/unit/test_pool.c tests/unit/test_generat*.c)
configure -B $build
cmake --build $build -j "${JOBS:-$(nproc)}" --target hexpert chat_driver "${units[@]}"
for unit in "${units[@]}"; do
    sanitized "$build/$unit"
done
HEXPERT_BIN=$build/hexpert sanitized "$(scripts/python-env.sh light)" -m pytest --quiet \
    --part=light -m "not slow" tests/python/test_server*.py

if [[ ${1:-} == --kernels ]]; then
    configure -B $build-kernels -DHX_KERNELS_ONLY=ON
    cmake --build $build-kernels -j "${JOBS:-$(nproc)}"
    sanitized $build-kernels/hexpert_harness --device cpu --quick
fi
