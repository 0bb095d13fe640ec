"""What Hugging Face's own tools have stored, as huggingface_hub writes it from the mock hub."""
# ruff: noqa: F401, F811 (imported fixtures)

import shutil

import huggingface_hub
import pytest
from hub_support import (
    answer,
    checkpoint,
    downloaded,
    embedding,
    env,
    get,
    hub,
    listed,
    models,
    paths,
    run,
    sized,
    write_files,
)
from mock_hub import REPOSITORY

TEMPLATE = {"chat_template.jinja": b"{{ messages[0].content }}"}


def state_of(folder):
    facts = {path: path.lstat() for path in folder.rglob("*")}
    return {path: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in facts.items()}


@pytest.fixture
def fetch(hub, tmp_path, monkeypatch):
    """Downloads single files, or else a snapshot. hexpert must leave the cache as that left it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "*")
    huggingface_hub.close_session()
    cache = tmp_path / "hf/hub"
    options = {"cache_dir": cache, "endpoint": hub.url, "token": False}
    state = {}

    def download(*names, **patterns):
        for name in names:
            huggingface_hub.hf_hub_download(REPOSITORY, name, **options)
        if not names:
            huggingface_hub.snapshot_download(REPOSITORY, **options, **patterns)
        hub.requests.clear()
        hub.downloads.clear()
        state.update(state_of(cache))
        return cache / "models--owner--model/snapshots" / hub.commit

    yield download
    huggingface_hub.close_session()
    assert not cache.exists() or state_of(cache) == state


def test_a_gguf_file_is_used_where_it_lies(hub, models, fetch, get, paths, run, listed, tmp_path):
    hub.files["sub/m-Q8_0.gguf"] = models[2]
    snapshot = fetch("sub/m-Q8_0.gguf")
    assert paths(REPOSITORY + ":q8_0") == paths(REPOSITORY) == [snapshot / "sub/m-Q8_0.gguf"]
    assert get() == 2
    assert listed("name", "bytes", "cache") == [("owner/model:Q8_0", len(models[2]), "huggingface")]
    assert "hf cache rm model/owner/model" in run("rm", REPOSITORY, status=1).stderr
    assert hub.requests == []
    assert not (tmp_path / "cache").exists()
    assert get(REPOSITORY + ":q4_k_m") == 1


def test_only_missing_shards_are_downloaded(hub, fetch, paths, run, listed):
    first, second = (f"m-Q8_0-0000{shard}-of-00002.gguf" for shard in (1, 2))
    hub.files = sized({first: 900, second: 100})
    snapshot = fetch(first)
    hub.commit = "2" * 40
    (path,) = paths(REPOSITORY)
    assert path.samefile(snapshot / first)
    assert downloaded(hub) == [second]
    assert listed("name", "bytes") == [("owner/model:Q8_0", 1000)]
    run("rm", REPOSITORY)
    assert not path.exists()


@pytest.mark.parametrize("fetched", [["m-Q8_0.gguf"], ["m-Q8_0.gguf", "MTP/mtp-m-Q8_0.gguf"], []])
def test_the_head_of_a_model_in_that_cache(hub, fetch, paths, fetched):
    hub.files = sized({"m-Q8_0.gguf": 900, "MTP/mtp-m-Q8_0.gguf": 100})
    snapshot = fetch(*fetched, allow_patterns="m-*")
    model, head = paths(REPOSITORY, "--mtp")
    assert model == snapshot / "m-Q8_0.gguf"
    assert head.read_bytes() == hub.files["MTP/mtp-m-Q8_0.gguf"]
    assert downloaded(hub) == ([] if len(fetched) == 2 else ["MTP/mtp-m-Q8_0.gguf"])
    assert paths(REPOSITORY, "--mtp", HF_HUB_OFFLINE="1") == [model, head]


def test_the_server_is_asked_once_whether_there_is_a_head(hub, fetch, paths):
    model = fetch("m-Q4_K_M.gguf") / "m-Q4_K_M.gguf"
    assert paths(REPOSITORY, "--mtp", HF_HUB_OFFLINE="1") == paths(REPOSITORY, "--mtp") == [model]
    hub.requests.clear()
    assert paths(REPOSITORY, "--mtp") == [model]
    assert hub.requests == []


def test_a_lone_head_is_not_taken_for_the_model(hub, fetch, paths):
    hub.files = sized({"m-Q8_0.gguf": 900, "MTP/m-Q8_0-MTP.gguf": 100})
    fetch("MTP/m-Q8_0-MTP.gguf")
    assert [path.name for path in paths(REPOSITORY, "--mtp")] == ["m-Q8_0.gguf", "m-Q8_0-MTP.gguf"]
    assert downloaded(hub) == ["m-Q8_0.gguf"]


def test_safetensors_are_converted_from_there(hub, fetch, paths, run, listed, tmp_path):
    hub.files = checkpoint()
    fetch()
    (path,) = paths(REPOSITORY + ":q8_0", HF_HUB_OFFLINE="1")
    assert embedding(path).tensor_type.name == "Q8_0"
    run("convert", REPOSITORY, tmp_path / "out.gguf")
    assert listed("name", "format", "cache") == [
        ("owner/model", "safetensors", "huggingface"),
        ("owner/model:q8_0", "Q8_0", "hexpert"),
    ]
    shutil.rmtree(tmp_path / "hf")
    assert embedding(paths(REPOSITORY + ":q8_0")[0]).tensor_type.name == "Q8_0"
    assert downloaded(hub) == []


@pytest.mark.parametrize("names", [list(checkpoint()), []], ids=["files", "snapshot"])
def test_a_checkpoints_missing_files_are_added(hub, fetch, paths, listed, names):
    hub.files = checkpoint() | TEMPLATE
    fetch(*names, ignore_patterns="*.jinja")
    (template,) = TEMPLATE.values()
    assert template not in paths(REPOSITORY, HF_HUB_OFFLINE="1")[0].read_bytes()
    assert hub.requests == []
    assert template in paths(REPOSITORY)[0].read_bytes()
    assert downloaded(hub) == list(TEMPLATE)
    assert listed("name", "format", "cache").count((REPOSITORY, "safetensors", "huggingface")) == 1


def test_without_the_server_what_is_there_will_do(hub, fetch, run):
    hub.files = checkpoint() | TEMPLATE
    fetch(*checkpoint())
    hub.api_fault = answer(404)
    assert "which may not be all" in run("info", REPOSITORY).stderr


def test_a_link_to_what_is_gone_is_replaced(hub, fetch, get, tmp_path):
    fetch("m-Q4_K_M.gguf")
    hub.commit = "2" * 40
    get(REPOSITORY)
    hub.files["m-Q8_0.gguf"] = hub.files["m-Q4_K_M.gguf"]
    assert get(REPOSITORY + ":q8_0") == 1
    assert downloaded(hub) == []
    shutil.rmtree(tmp_path / "hf")
    assert get(REPOSITORY + ":q8_0") == 1
    assert downloaded(hub) == ["m-Q8_0.gguf"]


def test_an_update_replaces_a_model_in_that_cache(hub, models, fetch, get, run):
    fetch("m-Q4_K_M.gguf")
    assert "up to date" in run("download", REPOSITORY, "--update").stderr
    hub.commit, hub.files = "2" * 40, {"m-Q4_K_M.gguf": models[2]}
    run("download", REPOSITORY, "--update")
    assert get() == 2


def test_other_kinds_of_model_are_not_listed(hub, fetch, listed):
    hub.files = checkpoint("bert")
    fetch()
    assert listed("name") == []


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"HF_HOME": ""}, ".cache/huggingface/hub"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": "{}/x"}, "x/huggingface/hub"),
        ({"HF_HOME": "~/y", "XDG_CACHE_HOME": "{}/x"}, "y/hub"),
        ({"HUGGINGFACE_HUB_CACHE": "{}/old"}, "old"),
        (
            {"HF_HUB_CACHE": "$HOME/${{A}}$UNSET/$", "HUGGINGFACE_HUB_CACHE": "/", "A": "a"},
            "a$UNSET/$",
        ),
    ],
)
def test_where_the_cache_is(fetch, paths, tmp_path, variables, folder):
    fetch("m-Q4_K_M.gguf")
    home = tmp_path / "home"
    (home / folder).parent.mkdir(parents=True)
    (tmp_path / "hf/hub").rename(home / folder)
    settings = {name: value.format(home) for name, value in variables.items()}
    (path,) = paths(REPOSITORY, **{"HOME": str(home), "XDG_CACHE_HOME": "", **settings})
    assert home / folder in path.parents


@pytest.mark.parametrize(
    ("variables", "token"),
    [
        ({}, "hf_login"),
        ({"HF_TOKEN_PATH": "other"}, "hf_other"),
        ({"HF_TOKEN_PATH": "absent"}, None),
        ({"HF_TOKEN": "hf_new", "HUGGING_FACE_HUB_TOKEN": "hf_old"}, "hf_new"),
        ({"HUGGING_FACE_HUB_TOKEN": "hf_old"}, "hf_old"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
    ],
)
def test_which_token_is_sent(hub, run, tmp_path, variables, token):
    write_files(tmp_path, {"hf/token": b"hf_login", "other": b"hf_other\r\n"})
    run("download", REPOSITORY, cwd=tmp_path, **variables)
    assert {request.authorization for request in hub.requests} == {token and f"Bearer {token}"}


def test_an_expired_login_still_gets_public_models(hub, get, tmp_path):
    write_files(tmp_path, {"hf/token": b"hf_expired"})
    hub.faults = [answer(401)] * 3
    assert "`hf auth login` is still valid" in get(status=1)
    assert get() == 1
    assert [request.authorization for request in hub.requests[-2:]] == ["Bearer hf_expired", None]


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline_mode(hub, get, run, variable):
    for value in ["1", "on", "Yes", "TRUE"]:
        assert f"{variable} forbids" in get(status=1, **{variable: value})
    assert hub.requests == []
    assert get(**{variable: "0"}) == get(**{variable: "1"}) == 1
    assert "forbids" in run("download", REPOSITORY, "--update", status=1, **{variable: "1"}).stderr
