"""What release 0.1.0 offered works unchanged: the files of tests/released, on today's build."""

import inspect
import json
import pkgutil
import re
import shlex
import subprocess
import sys

import pytest
from conftest import PROGRAM, PYTHON_ENVIRONMENT, ROOT, WITHOUT_HUGGING_FACE
from mock_hub import MockHub
from serving import CHAT, TEXT, serving

RELEASED = ROOT / "tests/released"
ENGINE = (
    "--device cpu --threads 2 --ctx 1024 --kv q8_0 --batch 64 --gpu-memory 8G --experts auto"
    " --stream-from 9 --cpu-tier portable --exact --no-graphs"
)


def lines_of(name):
    return [line for line in (RELEASED / name).read_text().splitlines() if line[0] != "#"]


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def hub():
    with MockHub() as empty:
        yield empty


@pytest.fixture
def offline(hub, tmp_path):
    """The environment of a user who has the release's cache. No request may reach the hub."""
    output_of("tar", "-xf", RELEASED / "cache.tar.gz", "-C", tmp_path)
    (tmp_path / "model.gguf").symlink_to(next(tmp_path.glob("v1/hub/owner/gguf/*/files/*.gguf")))
    hub.requests.clear()
    settings = {"HEXPERT_CACHE": str(tmp_path), "HF_ENDPOINT": hub.url, "no_proxy": "*"}
    yield WITHOUT_HUGGING_FACE | settings
    assert hub.requests == []


# ---- The program ----


@pytest.mark.parametrize("line", lines_of("commands.txt"), ids=lambda line: line.split(" =>")[0])
def test_a_command_line(hexpert, offline, tmp_path, line):
    (tmp_path / "text.txt").write_text("xyz" * 100 + ":")
    (tmp_path / "other.jinja").write_text("{{ messages[0].content }}")
    commands, pattern = line.replace("$ENGINE", ENGINE).split(" => ")
    for command in commands.split(" && "):
        result = hexpert(*shlex.split(command), env=offline, cwd=tmp_path)
    assert re.search(pattern, result.stdout, re.MULTILINE | re.DOTALL), result.stdout


def test_the_servers_options_and_routes(hexpert, offline):
    options = (
        "--host 127.0.0.1 --cors app://a --name tiny --parallel 2 --cache-tokens 2048 --chunk 8"
        f" --max-body 1 --max-connections 9 --max-queue 9 --idle-timeout 60 {ENGINE}"
    )
    with serving(hexpert, "owner/gguf", *options.split(), env=offline) as server:
        messages = [{"role": "user", "content": "Hi"}]
        assert server.post(CHAT, messages=messages)["choices"][0]["message"]["content"] == "Paris"
        assert server.post(TEXT, prompt="b", max_tokens=4)["choices"][0]["text"] == "xyzx"
        assert server.post("/tokenize", prompt="xy")["count"] == 3
        assert json.loads(server.ask("/v1/models").data)["data"][0]["id"] == "tiny"
        assert json.loads(server.ask("/v1/models/tiny").data)["id"] == "tiny"
        assert json.loads(server.ask("/health").data) == {"status": "ok"}
        assert server.metric("processed_tokens_total") > 0
    with serving(hexpert, "owner/gguf", "--api-key", "k", env=offline) as server:
        assert server.ask("/v1/models").status == 401


# ---- C programs ----


def functions_of(library):
    header = (RELEASED / f"include/hexpert/{library}.h").read_text()
    return re.findall(r"^HX_API [^(]*?(\w+)\(", header, re.MULTILINE)


@pytest.fixture(scope="module")
def compile_as_released(tmp_path_factory):
    """Makes the same program that a user of the release has. A linker takes only names, symbol
    versions and the soname from a shared library, so empty functions can stand in for those."""
    folder = tmp_path_factory.mktemp("released")
    for library in ("kernels", "engine"):
        source = "".join(f"void {name}(void) {{}}\n" for name in functions_of(library))
        (folder / "symbols").write_text("HEXPERT_0 { global: hx_*; local: *; };")
        flags = f"-shared -fPIC -Wl,--version-script=symbols,-soname=libhexpert_{library}.so.0"
        output_of("cc", *flags.split(), "-xc", "-", "-o", f"{library}.so", input=source, cwd=folder)

    def compile_program(source):
        program = folder / source.stem
        libraries = ["engine.so", "kernels.so"]
        output_of("cc", "-I", RELEASED / "include", source, *libraries, "-o", program, cwd=folder)
        return program

    return compile_program


def run_with_todays_libraries(program, *arguments, **options):
    environment = {"LD_LIBRARY_PATH": str(PROGRAM.parent / "src"), "LD_BIND_NOW": "1"}
    return output_of(program, *arguments, env=PYTHON_ENVIRONMENT | environment, **options)


C_OUTPUTS = {
    "examples/chat.c": r"Paris\n",
    "examples/moe_layer.c": r"token 0: experts 0 and 1 give 4\.89\n.* 17\.3\d\n.* 45\.[23]\d\n",
    "manual.c": r"drew token 2\n(xyz){5}x\nnext come tokens (\d+) and \2\n",
    "feeds.c": r"P77, 2 rows of logits\n",
}


@pytest.mark.slow  # a sanitized library can't go into a plain program
@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("name", C_OUTPUTS)
def test_a_c_program(compile_as_released, tmp_path, name):
    program = compile_as_released(RELEASED / name)
    printed = run_with_todays_libraries(program, "model.gguf", cwd=tmp_path)
    assert re.fullmatch(C_OUTPUTS[name], printed), printed


@pytest.mark.slow
def test_the_loader_finds_every_function(compile_as_released, tmp_path):
    names = functions_of("kernels") + functions_of("engine")
    assert len(names) == 60
    source = tmp_path / "every_function.c"
    source.write_text(
        f"#include <hexpert/engine.h>\nvoid *all[] = {{{', '.join(names)}}};\nint main(void) {{}}"
    )
    run_with_todays_libraries(compile_as_released(source))


# ---- Python ----


def run_python(environment, *arguments, **options):
    return output_of(sys.executable, *arguments, env=PYTHON_ENVIRONMENT | environment, **options)


@pytest.mark.slow
def test_the_manuals_model(offline):
    code = (RELEASED / "manual_model.py").read_text()
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "owner/checkpoint")
    assert run_python(offline, "-c", code) == "xyz" * 6 + "xyParis stop\n"


@pytest.mark.slow
def test_what_models_and_replies_give(offline, tmp_path):
    from hexpert import Model, Piece, Sampling

    with Model(tmp_path / "model.gguf", device="cpu", context=64, cache_type="bf16") as model:
        assert (model.device, model.context, model.info.width) == ("cpu", 64, 32)
        reply = model.generate(model.tokenize("b"), stop=["zx"], sampling=Sampling(0.5, 3, seed=1))
        assert (list(reply), reply.finish_reason) == (["x", "y"], "stop")
        assert model.detokenize(reply.prompt_tokens + reply.tokens) == "bxyzx"
        assert next(model.chat("Hi").pieces()) == Piece("content", "P")
        assert model.chat("Hi", max_tokens=3).message() == {"role": "assistant", "content": "Par"}


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("line", "pattern"),
    [
        ("manual_operators.py", ""),  # it checks its own results
        ("examples/flashinfer_bench_top_p.py", r"\[\d+(, \d+){7}\]\n"),
        ("examples/expert_parallel.py --init-method file://{}/store", r"1 ranks .* 0\.0e\+00\n"),
    ],
)
def test_a_pytorch_program(tmp_path, line, pattern):
    rank = {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    printed = run_python(rank, *line.format(tmp_path).split(), cwd=RELEASED)
    assert re.search(pattern, printed), printed


@pytest.mark.slow
@pytest.mark.heavy
def test_every_python_call_is_still_accepted():
    """With all arguments by position or by name, and with only the required ones."""
    for name, *words in map(str.split, lines_of("signatures.txt")):
        signature = inspect.signature(pkgutil.resolve_name(name))
        words = ["self", *words] if "." in name.partition(":")[2] else words
        cut = words.index("*") if "*" in words else len(words)
        names = [word.removesuffix("?") for word in words]
        assert list(signature.parameters)[:cut] == names[:cut], name
        signature.bind(*names[:cut], **dict.fromkeys(names[cut + 1 :]))
        signature.bind(**{word: None for word in words if word[-1] not in "?*"})
