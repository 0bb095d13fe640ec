"""What the tests of downloads and caches share."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
from mock_hub import REPOSITORY, MockHub
from vocabularies import write_gguf


def model_bytes(folder, number):
    """A GGUF file of about 300 kB, in which the text "a" is token `number`."""
    tokens = [f"filler {i}" for i in range(15_000)]
    tokens[number] = "a"
    keys = {"model": "llama", "add_space_prefix": False, "add_bos_token": False}
    return write_gguf(folder / "made.gguf", tokens=tokens, **keys).read_bytes()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [model_bytes(tmp_path_factory.mktemp("model"), number) for number in range(4)]


@pytest.fixture
def hub(models):
    with MockHub() as server:
        server.files = {"m-Q4_K_M.gguf": models[1]}
        yield server


@pytest.fixture
def env(hub, tmp_path):
    caches = {"HEXPERT_CACHE": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "hf")}
    return {"HF_ENDPOINT": hub.url + "/", "no_proxy": "*", **caches}


@pytest.fixture
def get(hexpert, env):
    """The number of the model that a name leads to, or the message if `status` is 1."""

    def run(name=REPOSITORY, status=0, **extra):
        result = hexpert("tokenize", name, "-p", "a", env={**env, **extra}, status=status)
        return result.stderr if status else json.loads(result.stdout)[0]

    return run


@pytest.fixture
def run(hexpert, env):
    """Runs a command with the test's hub and cache. Capitals name further variables."""

    def command(*arguments, status=0, cwd=None, **extra):
        return hexpert(*arguments, env={**env, **extra}, status=status, cwd=cwd)

    return command


@pytest.fixture
def paths(run):
    """What `hexpert download` prints."""
    return lambda *words, **extra: [
        *map(Path, run("download", *words, **extra).stdout.splitlines())
    ]


@pytest.fixture
def listed(run):
    """The rows of `hexpert list`, with the given columns."""

    def rows(*columns):
        entries = json.loads(run("list", "--json").stdout)
        return [tuple(entry[column] for column in columns) for entry in entries]

    return rows


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def sized(sizes):
    """Files of the given sizes, each with content of its own."""
    return {name: (name.encode() * size)[:size] for name, size in sizes.items()}


def downloaded(hub):
    """The names of the files asked for since the last call."""
    names = sorted(name for name, _ in hub.downloads)
    hub.downloads.clear()
    return names


def cached(tmp_path, pattern="*.gguf"):
    return sorted(tmp_path.glob(f"cache/v1/**/{pattern}"))


def answer(code, body=b"", **headers):
    return lambda handler, *_: handler.reply(code, body, **headers)


def checkpoint(model_type="llama", fill=0.5):
    """The files of a one-layer model, whose tokenizer has 2 of its 8 tokens."""
    config = {
        "model_type": model_type,
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        "num_hidden_layers": 1,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 1,
        "vocab_size": 8,
        "max_position_embeddings": 64,
        "tie_word_embeddings": True,
    }
    tokenizer = {
        "pre_tokenizer": {"type": "ByteLevel"},
        "model": {"vocab": {"b": 0, "a": 1}, "merges": []},
    }
    matrices = [f"self_attn.{x}" for x in "qkvo"] + [f"mlp.{x}" for x in ["gate", "up", "down"]]
    shapes = {"embed_tokens": (8, 64), "norm": 64}
    shapes |= {f"layers.0.{name}_proj": (64, 64) for name in matrices}
    shapes |= {f"layers.0.{name}_layernorm": 64 for name in ["input", "post_attention"]}
    tensors = {f"model.{k}.weight": np.full(shape, fill, np.float32) for k, shape in shapes.items()}
    return {
        "model.safetensors": safetensors.numpy.save(tensors),
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
    }


def embedding(path):
    return next(t for t in gguf.GGUFReader(path).tensors if t.name == "token_embd.weight")
