#!/usr/bin/env bash
# Prints the install prefix of llama.cpp, which some tests compare results with. That is
# LLAMA_CPP_PREFIX if it is set, and otherwise conda-forge's build in the user's cache. Without
# micromamba it prints nothing, and those tests skip, or fail in CI.
set -euo pipefail

if [[ -n ${LLAMA_CPP_PREFIX:-} ]]; then
    echo "$LLAMA_CPP_PREFIX"
    exit 0
fi

# Pinned, because its accuracy and its programs' output change from build to build.
version=9222
tools=${XDG_CACHE_HOME:-$HOME/.cache}/hexpert-dev
prefix=$tools/llama-cpp
mkdir -p "$tools"
exec 9>"$prefix.lock"
flock 9

if [[ $(cat "$prefix/installed" 2>/dev/null) != "$version" ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "There is no micromamba to install llama.cpp with" >&2
        exit 0
    fi
    echo "Installing llama.cpp $version from conda-forge into $prefix" >&2
    rm -rf "$prefix"
    micromamba create --yes --quiet --root-prefix "$tools/mamba" --prefix "$prefix" \
        --override-channels --channel conda-forge "llama.cpp=$version=cpu*" >&2
    echo $version >"$prefix/installed"
fi
echo "$prefix"
