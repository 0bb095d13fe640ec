#!/usr/bin/env bash
# Prints the path of a Python that has tests/requirements-all.txt installed, or with `light` only
# tests/requirements.txt. That is HEXPERT_PYTHON if it is set, and otherwise a virtual environment
# in the user's cache, made on first use. Usage: python-env.sh [light]
set -euo pipefail

if [[ -n ${HEXPERT_PYTHON:-} ]]; then
    echo "$HEXPERT_PYTHON"
    exit 0
fi

cd "$(dirname "$0")/../tests"
tools=${XDG_CACHE_HOME:-$HOME/.cache}/hexpert-dev
if [[ ${1:-} == light ]]; then
    requirements=requirements.txt venv=$tools/venv-light size="about 300 MB"
else
    requirements=requirements-all.txt venv=$tools/venv size="about 6 GB, mostly PyTorch"
fi
mkdir -p "$tools"
exec 9>"$venv.lock"
flock 9

# The copy of the requirements is written last, so an interrupted set-up is done again.
if ! cat requirements*.txt | cmp -s - "$venv/installed.txt" || ! "$venv/bin/python" -c ''; then
    echo "Installing the tests' Python packages into $venv ($size)"
    "$venv/bin/python" -m pip --version &>/dev/null || python3 -m venv --clear "$venv"
    pip=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
    "${pip[@]}" uv
    # uv is several times faster, but does not read pip's settings for mirrors and proxies.
    "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" -r "$requirements" ||
        "${pip[@]}" -r "$requirements"
    cat requirements*.txt >"$venv/installed.txt"
fi >&2
echo "$venv/bin/python"
