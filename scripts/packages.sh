#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that are missing, and says so first.
# Usage: packages.sh build|hip|package|test|browser|lint|ci|arm|fuzz...
#
# If it cannot install, it names what is missing and lets the build try anyway.
set -euo pipefail

# Each line is a group, a package, and a test of whether something already provides it.
needs() {
    cat <<'END'
build gcc                  has_command cc
build libc6-dev            has_header stdio.h
build cmake                has_command cmake
build ninja-build          has_command ninja
build libpcre2-dev         has_header pcre2.h
build libutf8proc-dev      has_header utf8proc.h
build libjansson-dev       has_header jansson.h
build libevent-dev         has_header event2/http.h
build libedit-dev          has_header histedit.h
build libcurl4-openssl-dev has_header curl/curl.h
build libssl-dev           has_header openssl/evp.h
build ca-certificates      test -d /etc/ssl/certs -a -n "$(ls /etc/ssl/certs 2>/dev/null)"
hip   hipcc                has_hipcc
hip   libamdhip64-dev      has_hipcc
hip   rocm-device-libs     has_hipcc
package dpkg-dev           has_command dpkg-shlibdeps
package file               has_command file
test  libcmocka-dev        has_header cmocka.h
test  pkgconf              has_command pkg-config
test  abigail-tools        has_command abidiff
test  python3-venv         python3 -c 'import ensurepip, venv'
browser chromium           has_command chromium
lint  clang-format         has_command clang-format
lint  clang-tidy           has_command clang-tidy
lint  shellcheck           has_command shellcheck
ci    ccache               has_command ccache
ci    g++                  has_command c++
ci    git                  has_command git
ci    groff-base           has_command groff
ci    openmpi-bin          has_command mpirun
ci    libopenmpi-dev       pkg-config --exists ompi-c
ci    haproxy              test -x /usr/sbin/haproxy
ci    zsh                  has_command zsh
ci    fish                 has_command fish
arm   gcc-aarch64-linux-gnu has_command aarch64-linux-gnu-gcc
arm   libc6-dev-arm64-cross test -e /usr/aarch64-linux-gnu/lib/libc.a
arm   qemu-user            has_command qemu-aarch64
fuzz  clang                has_command clang
fuzz  libclang-rt-dev      compgen -G "$(clang -print-resource-dir)/lib/*/libclang_rt.fuzzer*"
END
}

has_command() { command -v "$1"; }
has_hipcc() { PATH=$PATH:${ROCM_PATH:-/opt/rocm}/bin has_command hipcc; }
has_header() { cc -M -x c -DPCRE2_CODE_UNIT_WIDTH=8 -include "$1" /dev/null; }

missing=()
while read -r group package probe; do
    if [[ " $* " == *" $group "* ]] && ! eval "$probe" >/dev/null 2>&1; then
        missing+=("$package")
    fi
done < <(needs)
((${#missing[@]})) || exit 0

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
((EUID == 0)) || apt=(sudo "${apt[@]}")
if has_command apt-get >/dev/null && has_command "${apt[0]}" >/dev/null; then
    echo "Installing missing packages with apt-get: ${missing[*]}" >&2
    # One broken source fails the update, though the others may have all that is needed.
    "${apt[@]}" update >&2 || true
    "${apt[@]}" install -y --no-install-recommends --no-remove "${missing[@]}" >&2 && exit 0
fi
echo "Could not install these Debian packages; install them or their like: ${missing[*]}" >&2
