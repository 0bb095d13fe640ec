#!/usr/bin/env bash
# Checks every source file, and goes on past a failure. Usage: lint.sh BUILD
# shellcheck disable=SC2317 # the functions are called through `check`
set -euo pipefail

build=$(realpath "$1")
cd "$(dirname "$0")/.."
python=$(scripts/python-env.sh)

# Runs a command on the files whose paths match a pattern.
on_files() {
    local pattern=$1
    shift
    find . \( -path './build' -o -path './build-*' -o -path './.*' -o -path ./shared \
        -o -path ./tests/released \) -prune -o -type f -print |
        grep -P "$pattern" | sort | xargs -d '\n' "$@"
}

status=0
check() {
    echo "lint: $1"
    shift
    "$@" || status=1
}

# clang-tidy counts the warnings that it hides in system headers; that line is dropped. The tiers
# of another architecture can't be parsed here.
tidy() {
    local foreign=neon
    [[ $(uname -m) == x86_64 ]] || foreign='avx|amx'
    on_files "^(?!.*/cpu/($foreign)).*\\.c$" -P "$(nproc)" -n 4 clang-tidy --quiet -p "$build" 2>&1 |
        sed -E '/^[0-9]+ warnings? generated\.$/d'
}

check clang-format on_files '\.(c|h|cu|cuh)$' clang-format --dry-run --Werror
check clang-tidy tidy
check ruff "$python" -m ruff check --quiet .
check 'ruff format' "$python" -m ruff format --quiet --diff .
check mypy on_files '^\./(bench|examples|python|scripts|tests/fuzz|tools)/.*\.py$' "$python" -m mypy
check shellcheck shellcheck scripts/*.sh .ci/run tools/completion/*.bash
exit $status
