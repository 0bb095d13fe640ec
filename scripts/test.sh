#!/usr/bin/env bash
# Runs the tests of a finished build, and leaves their reports in BUILD/reports.
# Usage: test.sh light|heavy|all BUILD [PYTEST ARGUMENTS]
#
# The light part is the C tests, and the Python tests that need no PyTorch, llama.cpp or large
# download. The heavy part is the rest.
set -euo pipefail

part=$1
build=$(realpath "$2")
shift 2
cd "$(dirname "$0")/.."
rm -rf "$build/reports"
mkdir "$build/reports"

c_tests() {
    [[ $part == heavy ]] || exec ctest --test-dir "$build" --output-on-failure --no-tests=error \
        --parallel "$(nproc)" --output-junit "$build/reports/c.xml"
}

python_tests() {
    local python llama_cpp=
    python=$(scripts/python-env.sh "$part") || return
    [[ $part == light ]] || llama_cpp=$(scripts/llama-cpp.sh) || return
    HEXPERT_BIN=$build/hexpert LLAMA_CPP_PREFIX=$llama_cpp "$python" -m pytest --quiet \
        --part="$part" --junit-xml "$build/reports/python.xml" "$@"
}

# The Python tests mostly wait, for downloads and servers, so the C tests run beside them.
status=0
c_tests >"$build/reports/c.log" 2>&1 &
trap 'kill $!' INT TERM
python_tests "$@" || status=1
wait $! || status=1
cat "$build/reports/c.log"
exit $status
