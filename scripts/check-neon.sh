#!/usr/bin/env bash
# Cross-compiles the kernels for 64-bit Arm, and checks both NEON tiers under qemu-user.
# Usage: check-neon.sh [HARNESS ARGUMENTS]
#
# Emulation is slow, so without arguments it takes a part of the quick cases of every family.
set -euo pipefail

cd "$(dirname "$0")/.."
build="build-neon"
scripts/packages.sh build arm
cmake -B $build -G Ninja --log-level=WARNING -DHX_KERNELS_ONLY=ON -DHX_TESTS=ON -DHX_WERROR=ON \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_EXE_LINKER_FLAGS=-static
cmake --build $build -j "${JOBS:-$(nproc)}"

harness() {
    local processor=$1
    shift
    echo "$processor: $*"
    qemu-aarch64 -cpu "$processor" $build/hexpert_harness "$@"
}

# A processor must be offered only the tiers that it can run.
expect_best_tier() {
    local report
    report=$(harness "$1" --bench --tier none 2>&1) || true
    grep -q "use one of: reference, $2," <<<"$report," || {
        echo "the best tier on $1 should be $2: $report" >&2
        return 1
    }
}

expect_best_tier cortex-a72 portable
expect_best_tier neoverse-n1 neon
expect_best_tier max neon-i8mm
if (($#)); then
    harness neoverse-n1 --tier neon "$@"
    harness max --tier neon-i8mm "$@"
    exit
fi
for cases in closed-form/ small/delta rope/ sample/logits attention/{F16+F16,BF16+BF16,Q4_0+Q4_0} \
    attention/Q8_0+Q8_0 matmul/; do
    harness neoverse-n1 --tier neon --quick --filter "$cases"
done
# This tier adds only the products of unpacked weights: one format for each of their arithmetics.
for format in Q4_0 Q8_0 Q4_K Q6_K IQ4_XS NVFP4; do
    harness max --tier neon-i8mm --quick --filter matmul/$format
done
