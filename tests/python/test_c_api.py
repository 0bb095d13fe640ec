"""The installed C libraries, the examples, docs/c-api.md and the recorded interface."""

import math
import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, unavailable

pytestmark = pytest.mark.slow  # a sanitized library can't go into a plain program
WAYS = ["{}", "{}_static", "build/{}", "build/{}_static"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def documented(language):
    page = (ROOT / "docs/c-api.md").read_text()
    return "".join(re.findall(f"```{language}\n(.*?)```", page, re.DOTALL))


@pytest.fixture(scope="module")
def prefix(hexpert, tmp_path_factory):
    """An installed tree that has been moved."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", hexpert.path.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def libraries(prefix):
    return next(prefix.rglob("libhexpert_kernels.so")).parent


@pytest.fixture(scope="module")
def environment(prefix, libraries):
    return os.environ | {
        "PKG_CONFIG_PATH": str(libraries / "pkgconfig"),
        "LD_LIBRARY_PATH": str(libraries),
        "CMAKE_PREFIX_PATH": str(prefix),
    }


@pytest.fixture(scope="module")
def examples(prefix, environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("user") / "examples"
    shutil.copytree(prefix / "share/doc/hexpert/examples", folder)
    run("sh", "-ec", documented("sh"), cwd=folder, env=environment)
    return folder


@pytest.fixture(scope="module")
def model(hexpert, smollm, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    hexpert("convert", smollm, path, "--quant", "q8_0")
    yield path
    path.unlink()


def run_example(program, environment, *arguments):
    is_shared = "libhexpert" in run("readelf", "-d", program)
    assert is_shared != program.name.endswith("_static")
    return run(program, *arguments, env=environment)


@pytest.mark.parametrize("way", WAYS)
def test_the_kernel_example(examples, environment, way):
    lines = run_example(examples / way.format("moe_layer"), environment).splitlines()
    assert len(lines) == 3
    for token, line in enumerate(lines):
        words, value = line.rsplit(" ", 1)
        assert words == f"token {token}: experts {token} and {token + 1} give"
        halves = [n**3 / (1 + math.exp(-n)) / 2 for n in (token + 1, token + 2)]
        assert float(value) == pytest.approx(1 + sum(halves), abs=0.01, rel=0.001)


@pytest.mark.parametrize("way", WAYS)
def test_the_engine_example(examples, environment, model, way):
    assert "Paris" in run_example(examples / way.format("chat"), environment, model)


def test_the_documented_fragments(hexpert, environment, model):
    includes = "".join(f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "hexpert/generate"))
    (model.parent / "page.c").write_text(f"{includes}int main(void) {{\n{documented('c')}}}\n")
    script = (
        "cc -std=c99 -pedantic -Wall -Werror page.c $(pkg-config --cflags --libs hexpert-engine)"
    )
    printed = run("sh", "-ec", f"{script}; ./a.out", cwd=model.parent, env=environment)
    text = hexpert("complete", model, "-p", "Once upon a time", "-n", 16, "--temp", 0).stdout
    assert len(text.split()) > 8
    assert printed.startswith(f"drew token 2\n{text}{text}next come tokens ")


def test_the_headers_compile_as_cpp(prefix):
    if not shutil.which("c++"):
        unavailable("no C++ compiler")
    flags = ["-std=c++11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-xc++"]
    run("c++", *flags, "-I", prefix / "include", prefix / "include/hexpert/generate.h")


@pytest.mark.parametrize("name", ["kernels", "engine"])
def test_what_a_shared_library_exports_and_needs(prefix, libraries, name):
    library = libraries / f"libhexpert_{name}.so"
    parts = [name, "generate"] if name == "engine" else [name]
    header = "".join((prefix / f"include/hexpert/{part}.h").read_text() for part in parts)
    symbols = set(run("nm", "-Dj", "--defined-only", library).split())
    versions = {symbol for symbol in symbols if symbol.startswith("HEXPERT_")}
    private = {symbol for symbol in symbols if re.match(r"hx_\w+@@HEXPERT_PRIVATE_", symbol)}
    declared = re.findall(r"^HX_API [^(]*?(\w+)\(", header, re.MULTILINE)
    assert symbols - versions - private == {f"{function}@@HEXPERT_0" for function in declared}

    wanted = run("nm", "-Dj", "--undefined-only", libraries / "libhexpert_engine.so").split()
    assert {symbol.replace("@@", "@") for symbol in private} <= set(wanted)
    for needed in re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", library)):
        assert re.match(r"(lib(c|m|dl|rt|pthread|hexpert_kernels)\.so|ld-linux)", needed)


def compare_interface(libraries, headers):
    command = [sys.executable, ROOT / "scripts/interface.py", "check", libraries, headers]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def compare_edited(prefix, libraries, tmp_path, edits):
    shutil.copytree(prefix / "include", tmp_path / "include")
    for pattern, replacement in edits:
        count = 0
        for header in (tmp_path / "include/hexpert").iterdir():
            text, found = re.subn(pattern, replacement, header.read_text())
            header.write_text(text)
            count += found
        assert count > 0, pattern
    return compare_interface(libraries, tmp_path / "include")


def appended(struct, fields):
    return (f"}} {struct};", f"{fields} }} {struct};")


def test_the_interface_is_the_recorded_one(prefix, libraries):
    result = compare_interface(libraries, prefix / "include")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_interface_may_grow(prefix, libraries, tmp_path):
    edits = [
        appended("hx_gather_args", "const float *more;"),
        appended("hx_feed", "int64_t more; hx_type kind; float amount;"),
        appended("hx_status", "HX_ERROR_NEW = 99,"),
        (r"(HX_MAX_STOPS \d+)", r"\g<1>0"),
    ]
    result = compare_edited(prefix, libraries, tmp_path, edits)
    assert result.returncode == 0, result.stdout + result.stderr
    for name in ("hx_gather_args.more", "hx_feed.amount", "HX_ERROR_NEW", "HX_MAX_STOPS"):
        assert name in result.stdout


SWAP = (r"(int64_t q_heads;)(.*\n\s*)(int64_t k_heads;)", r"\3\2\1")
BREAKS = {
    "two fields swapped": ("q_heads", [SWAP]),
    "the same beside growth": ("q_heads", [SWAP, appended("hx_rope_args", "int64_t more;")]),
    "a field renamed": ("gpu_index", [("gpu_index", "card")]),
    "a field retyped": ("seed", [("uint64_t seed", "double seed")]),
    "a field in old padding": ("more", [appended("hx_gather_args", "int32_t more;")]),
    "new padding": ("more", [appended("hx_queue_args", "bool more;")]),
    "a view grown": ("hx_token_bias", [appended("hx_token_bias", "int64_t more;")]),
    "a value renumbered": ("HX_ROPE_NEOX", [("HX_ROPE_NEOX = 1", "HX_ROPE_NEOX = 5")]),
    "a parameter narrowed": ("hx_sequence_cost", [(r"(_cost\(.*)int64_t", r"\1int32_t")]),
    "a limit lowered": ("HX_MAX_STOPS", [(r"HX_MAX_STOPS \d+", "HX_MAX_STOPS 1")]),
}


@pytest.mark.parametrize("change", BREAKS)
def test_a_break_is_caught(prefix, libraries, tmp_path, change):
    culprit, edits = BREAKS[change]
    result = compare_edited(prefix, libraries, tmp_path, edits)
    assert result.returncode == 1 and culprit in result.stdout, result.stdout + result.stderr


def test_a_lost_function_is_caught(prefix, libraries, tmp_path):
    for name in ("kernels", "engine"):
        (tmp_path / f"libhexpert_{name}.so").symlink_to(libraries / "libhexpert_kernels.so")
    result = compare_interface(tmp_path, prefix / "include")
    assert result.returncode == 1 and "hx_model_open" in result.stdout
