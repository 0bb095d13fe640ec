"""The Python package as a whole: its copy of the C interface, its needs, and its manual."""

import ctypes
import re
import subprocess
import sys

import pytest
from conftest import PYTHON_ENVIRONMENT, ROOT
from serving import write_scripted_model
from test_formats import FORMATS
from tiny_models import DEVICE

from hexpert import Type, _library, _structs

pytestmark = pytest.mark.slow
C_TYPES = {ctypes.c_bool: "bool", ctypes.c_float: "float", ctypes.c_double: "double"}
HEADERS = "".join(path.read_text() for path in (ROOT / "include/hexpert").glob("*.h"))


def layout_claims(struct):
    """A struct with a size may end early, since the library takes older callers' too."""
    name = struct.__name__
    yield f"sizeof({name}) {'>=' if hasattr(struct, 'size') else '=='} {ctypes.sizeof(struct)}"
    for field, kind in struct._fields_:
        member = f"(({name} *)0)->{field}"
        yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
        yield f"sizeof {member} == {ctypes.sizeof(kind)}"
        choices = ", ".join(f"{c}: {int(kind is python)}" for python, c in C_TYPES.items())
        yield f"_Generic({member}, {choices}, default: {int(kind not in C_TYPES)})"


def test_structs_and_types_match_the_headers():
    structs = [value for name, value in vars(_structs).items() if name.startswith("hx_")]
    assert len(structs) > 20 and {kind.name for kind in Type} == set(FORMATS)
    claims = [claim for struct in structs for claim in layout_claims(struct)]
    claims += [f"HX_{kind.name} == {kind.value}" for kind in Type]
    source = "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    command = [
        "cc",
        "-fsyntax-only",
        f"-I{ROOT}/include",
        "-include",
        "hexpert/generate.h",
        "-xc",
        "-",
    ]
    subprocess.run(command, input=source, text=True, check=True)


def test_functions_match_the_headers():
    def size_of(declaration):
        if "*" in declaration or re.match("u?int64_t|size_t", declaration):
            return 8
        return {"void": None, "bool": 1}.get(declaration.split()[0], 4)

    for name, kinds in (_library.KERNEL_FUNCTIONS | _library.ENGINE_FUNCTIONS).items():
        result, parameters = re.search(
            rf"HX_API ([^(;\n]*)\b{name}\((.*?)\)", HEADERS, re.S
        ).groups()
        declared = [result, *(p.strip() for p in parameters.split(",") if p != "void")]
        assert [kind and ctypes.sizeof(kind) for kind in kinds] == list(map(size_of, declared)), (
            name
        )


def test_it_works_without_pytorch(tmp_path):
    model = write_scripted_model(tmp_path / "model.gguf", {"hi": [b"Hello"]}, "@hi@")
    script = """
import sys
sys.modules["torch"] = None
import hexpert
print(hexpert.version(), *hexpert.Model(sys.argv[1], context=64).chat("Hi"), "numpy" in sys.modules)
import numpy
print(hexpert.ops.sample_top_p(numpy.eye(3, dtype="float32"), 0.5))"""
    command = [sys.executable, "-c", script, model]
    output = subprocess.check_output(command, env=PYTHON_ENVIRONMENT, text=True)
    assert re.fullmatch(r"\d+\.\d+\.\d+ Hello False\n\[0 1 2\]\n", output)


def manual_examples():
    text = (ROOT / "docs/python.md").read_text()
    examples = re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)
    assert len(examples) == text.count("```python") > 4
    return examples


@pytest.mark.heavy
def test_the_manuals_operator_examples():
    """They build on each other, and check their own results."""
    names = {}
    for example in manual_examples():
        if "Model" not in example and "model." not in example:
            exec(example.replace('device = "cpu"', f'device = "{DEVICE}"'), names)


def test_the_manuals_model_examples(smollm, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HEXPERT_CACHE", str(tmp_path))
    names = {}
    for example in manual_examples():
        if "Model" in example or "model." in example:
            exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(smollm)), names)
    assert "Paris" in capsys.readouterr().out
