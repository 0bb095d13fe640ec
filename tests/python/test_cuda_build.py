"""What the build decides about CUDA, with stand-ins for nvcc and nvidia-smi."""

import re
import shutil
import subprocess

import pytest
from conftest import ROOT

NVCC = """case $1 in
--version) echo "Cuda compilation tools, release {version}, V{version}.76";;
--list-gpu-code) printf 'sm_%s\\n' 75 80 86 87 89 90 {more};;
*) {compiling};;
esac"""
CMAKE = shutil.which("cmake")


def decide(
    folder, cards, version="12.8", more="100 120", compiling="true", smi=None, env=None, **options
):
    """The compute capabilities that are built for, and all that was said."""
    programs = {
        "nvidia-smi": smi or f"printf '%s\\n' {cards}",
        "nvcc": NVCC.format(version=version, more=more, compiling=compiling)
        if version
        else "false",
    }
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    script = folder / "decide.cmake"
    script.write_text(
        f"cmake_minimum_required(VERSION 3.22)\ninclude({ROOT}/cmake/Cuda.cmake)\n"
        'message(STATUS "${HX_CUDA} for ${HX_CUDA_TARGETS}")'
    )
    flags = [f"-D{name}={value}" for name, value in {"HX_CUDA": "AUTO", **options}.items()]
    env = {"PATH": str(folder), **(env or {})}
    result = subprocess.run([CMAKE, *flags, "-P", script], env=env, capture_output=True, text=True)
    targets = re.findall(r"\d+", result.stdout)
    assert result.returncode != 0 or ("ON" in result.stdout) == bool(targets)
    return None if result.returncode else " ".join(targets), " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("machine", "targets", "warning"),
    [
        ({"cards": ""}, "", ""),
        ({"cards": "", "HX_CUDA": "1"}, "80 90", ""),
        ({"cards": "8.9"}, "80 90", ""),
        ({"cards": "12.0 7.5 12.0 10.0"}, "75 80 90 100 120", ""),
        ({"cards": "8.7"}, "80 90 87", ""),
        ({"cards": "12.0", "HX_CUDA_ARCHITECTURES": "89"}, "89", ""),
        ({"cards": "12.0", "HX_CUDA": "OFF"}, "", ""),
        ({"cards": "12.0", "version": "12.4", "more": ""}, "80 90", "no code for the GPU's sm_120"),
        ({"cards": "9.0", "version": "12.0"}, "80 90", "lacks st.async"),
        ({"cards": "8.6", "version": "11.8"}, "", "is version 11.8; install 12.0"),
        ({"cards": "8.6", "version": "11.5", "HX_CUDA": "1"}, None, "is version 11.5"),
        ({"cards": "8.6", "version": None}, "", "nvcc was not found"),
        ({"cards": "8.6", "compiling": "echo unsupported GNU >&2; false"}, "", "unsupported GNU"),
        ({"cards": "7.5"}, "75", ""),
        ({"cards": "6.1", "version": "12.0", "more": "61"}, "61", ""),
        ({"cards": "6.1", "version": "13.0"}, "", "no code for the GPU's sm_61; install CUDA 12"),
        ({"cards": "6.1 8.6", "version": "13.0"}, "80 90", "A card is left out"),
        ({"cards": "6.0", "more": "60"}, "", "need sm_61"),
        ({"cards": "", "smi": "echo NVML 550.54: version mismatch; false"}, "", "mismatch"),
    ],
)
def test_it_builds_what_it_can_and_says_what_it_leaves_out(tmp_path, machine, targets, warning):
    built, said = decide(tmp_path, **machine)
    assert built == targets
    assert warning in said if warning else not said


def test_cudacxx_may_have_options(tmp_path):
    env = {"CUDACXX": f"{tmp_path}/nvcc -allow-unsupported-compiler"}
    needs_option = '[ "$1" = -allow-unsupported-compiler ]'
    assert decide(tmp_path, "8.6", compiling=needs_option, env=env) == ("80 90", "")


def test_nvcc_is_found_through_cuda_path(tmp_path):
    nvcc = tmp_path / "toolkit/bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.symlink_to("../../nvcc")
    smi = tmp_path / "path/nvidia-smi"
    smi.parent.mkdir()
    smi.symlink_to("../nvidia-smi")
    env = {"PATH": str(smi.parent), "CUDA_PATH": str(tmp_path / "toolkit")}
    assert "toolkit/bin/nvcc is version 11.8" in decide(tmp_path, "8.6", "11.8", env=env)[1]
