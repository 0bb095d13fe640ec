"""When a command that generates text downloads its model's MTP head."""
# ruff: noqa: F401, F811 (imported fixtures)

import pytest
import tiny_models
from hub_support import answer, downloaded, env, hub, models, run
from mock_hub import REPOSITORY, Handler
from test_heads import convert_with_head, cut_to_head, make_head
from test_huggingface_cache import fetch

MODEL, HEAD = "m-F32.gguf", "MTP/mtp-m-F32.gguf"


@pytest.fixture(scope="module")
def files(hexpert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen35")
    model = tiny_models.build("qwen35", folder)
    hexpert("convert", folder, folder / MODEL, "--quant", "f32")
    whole = convert_with_head(hexpert, folder, model, make_head(model))
    head = cut_to_head(whole, folder / "head.gguf", model.config.num_hidden_layers)
    return {MODEL: (folder / MODEL).read_bytes(), HEAD: head.read_bytes()}


@pytest.fixture
def complete(hub, run, files):
    """What the command says on stderr."""
    hub.files = dict(files)
    words = ["complete", REPOSITORY, "-p", "a", "-n", 4, "--device", "cpu"]
    return lambda *options, **extra: run(*words, *options, **extra).stderr


def test_a_head_comes_with_its_model(hub, complete):
    assert "warning" not in complete()
    assert downloaded(hub) == [HEAD, MODEL]
    hub.requests.clear()
    assert "drafts: " in complete("--draft-tokens", 1)
    assert hub.requests == []


@pytest.mark.parametrize("cache", ["hexpert", "huggingface"])
def test_a_cached_model_starts_without_the_network(hub, run, fetch, complete, cache):
    """`download` leaves what release 0.1.0 left: the whole listing, and the model alone."""
    if cache == "hexpert":
        run("download", REPOSITORY)
    else:
        fetch(MODEL)
    hub.requests.clear()
    hub.downloads.clear()
    said = complete("--draft-tokens", 1) + complete(HF_HUB_OFFLINE="1")
    assert "warning" not in said
    assert "drafts: " not in said
    assert hub.requests == []
    complete("--draft", "mtp")
    assert downloaded(hub) == [HEAD]
    assert "drafts: " in complete("--draft-tokens", 1, HF_HUB_OFFLINE="1")


def test_a_model_runs_without_a_head_that_cannot_be_had(hub, complete):
    hub.faults = [Handler.send_file, answer(404), answer(404)]
    message = complete()
    assert "warning: cannot get the MTP head of owner/model" in message
    assert "decode: " in message
    assert "warning" not in complete()
    assert "HTTP 404" in complete("--draft", "mtp", status=1).splitlines()[-1]
