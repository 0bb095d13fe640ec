#!/usr/bin/env bash
# Prints the path of a Python that has tests/requirements.txt installed. That is HEXPERT_PYTHON if
# it is set, and otherwise a virtual environment in the user's cache, made on first use.
set -euo pipefail

if [[ -n ${HEXPERT_PYTHON:-} ]]; then
    echo "$HEXPERT_PYTHON"
    exit 0
fi

requirements=$(dirname "$0")/../tests/requirements.txt
venv=${XDG_CACHE_HOME:-$HOME/.cache}/hexpert-dev/venv
mkdir -p "$(dirname "$venv")"
exec 9>"$venv.lock"
flock 9

# The copy of the requirements is written last, so an interrupted set-up is done again.
if ! cmp -s "$requirements" "$venv/installed.txt" || ! "$venv/bin/python" -c ''; then
    echo "Installing the tests' Python packages into $venv (about 6 GB, mostly PyTorch)"
    "$venv/bin/python" -m pip --version &>/dev/null || python3 -m venv --clear "$venv"
    pip=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
    "${pip[@]}" uv
    # uv is several times faster, but does not read pip's settings for mirrors and proxies.
    "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" -r "$requirements" ||
        "${pip[@]}" -r "$requirements"
    cp "$requirements" "$venv/installed.txt"
fi >&2
echo "$venv/bin/python"
