#!/usr/bin/env bash
# Installs hexpert outside the checkout in one of the ways that users do, and has it generate text.
# Usage: check-install.sh wheel|git|deb|tarball BUILD
#
# The last two take what `make package` left in BUILD. The first two compile everything, which costs
# little if ccache holds a build with the same flags in a folder just below the checkout.
set -euo pipefail

way=$1
build=$(realpath "$2")
root=$(realpath "$(dirname "$0")/..")
python=$("$root/scripts/python-env.sh")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# The first run downloads the model, with the program that it installed.
export HEXPERT_CACHE=$build/models HF_HUB_CACHE=$work/empty
model=HuggingFaceTB/SmolLM2-135M-Instruct:q8_0
question="What is the capital of France?"

expect_answer() {
    local answer
    answer=$("$@")
    echo "$answer"
    [[ $answer == *Paris* ]]
}

check_program() {
    expect_answer "$1" run $model -p "$question" -n 32 --temp 0
}

check_shared_files() {
    grep -q 'temp' "$1/man/man1/hexpert-run.1"
    ls "$1"/{bash-completion/completions/hexpert,zsh/vendor-completions/_hexpert} \
        "$1/fish/vendor_completions.d/hexpert.fish"
}

# Builds one level below the sources, so that ccache sees the same relative paths as in BUILD.
pip_build() {
    CC=cc HEXPERT_CUDA=OFF TMPDIR=$work venv/bin/pip "$@" --quiet -C build-dir=build-wheel
}

check_python() {
    check_program venv/bin/hexpert
    expect_answer venv/bin/python - $model "$question" <<'END'
import sys, hexpert
greedy = hexpert.Sampling(temperature=0)
print("".join(hexpert.Model(sys.argv[1]).chat(sys.argv[2], max_tokens=32, sampling=greedy)))
END
}

case $way in
wheel)
    "$python" -m venv venv
    CCACHE_BASEDIR=$root pip_build wheel --no-deps "$root"
    venv/bin/pip install --quiet hexpert-*.whl
    check_python
    ;;
git)
    "$python" -m venv venv
    CCACHE_BASEDIR=$work pip_build install "git+file://$root"
    check_python
    ;;
deb)
    deb=$(echo "$build"/hexpert_*.deb)
    dpkg --extract "$deb" . # a slim system's dpkg leaves man pages out when it installs
    check_shared_files usr/share
    if ((EUID == 0)) && ! dpkg --status hexpert &>/dev/null; then
        trap 'dpkg --purge hexpert; rm -rf "$work"' EXIT
        apt-get install -qq -y --no-remove "$deb"
        check_program /usr/bin/hexpert
        read -ra flags < <(pkg-config --cflags --libs hexpert-engine)
        cc /usr/share/doc/hexpert/examples/chat.c "${flags[@]}"
        expect_answer ./a.out "$(/usr/bin/hexpert download $model)"
    else
        echo "Not root, or hexpert is installed already, so the .deb is only unpacked"
        apt-get install -qq --simulate "$deb"
        check_program usr/bin/hexpert
    fi
    ;;
tarball)
    tar -xf "$build"/hexpert-*.tar.gz --strip-components 1
    check_shared_files share
    check_program bin/hexpert
    ;;
*)
    echo "$way is none of wheel, git, deb and tarball" >&2
    exit 2
    ;;
esac
