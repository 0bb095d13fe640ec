#!/usr/bin/env bash
# Runs the C tests and then the Python tests of a finished build, and leaves their reports in
# BUILD/reports. Usage: test.sh BUILD [PYTEST ARGUMENTS]
set -euo pipefail

build=$(realpath "$1")
shift
cd "$(dirname "$0")/.."
rm -rf "$build/reports"
mkdir "$build/reports"
python=$(scripts/python-env.sh)
llama_cpp=$(scripts/llama-cpp.sh)

status=0
ctest --test-dir "$build" --output-on-failure --no-tests=error \
    --output-junit "$build/reports/c.xml" || status=1
HEXPERT_BIN=$build/hexpert LLAMA_CPP_PREFIX=$llama_cpp \
    "$python" -m pytest --quiet --junit-xml "$build/reports/python.xml" "$@" || status=1
exit $status
