#!/usr/bin/env bash
# Prints the install prefix of llama.cpp, which some tests compare results with. That is
# LLAMA_CPP_PREFIX if it is set, and otherwise conda-forge's build in the user's cache. Without
# micromamba it prints nothing, and those tests skip.
set -euo pipefail

if [[ -n ${LLAMA_CPP_PREFIX:-} ]]; then
    echo "$LLAMA_CPP_PREFIX"
    exit 0
fi

tools=${XDG_CACHE_HOME:-$HOME/.cache}/hexpert-dev
prefix=$tools/llama-cpp
mkdir -p "$tools"
exec 9>"$prefix.lock"
flock 9

if [[ ! -e $prefix/installed ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "There is no micromamba to install llama.cpp with; the tests against it will skip" >&2
        exit 0
    fi
    echo "Installing llama.cpp from conda-forge into $prefix" >&2
    rm -rf "$prefix"
    micromamba create --yes --quiet --root-prefix "$tools/mamba" --prefix "$prefix" \
        --override-channels --channel conda-forge 'llama.cpp=*=cpu*' >&2
    touch "$prefix/installed"
fi
echo "$prefix"
