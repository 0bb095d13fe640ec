"""Which file a name leads to: among side files, in a folder, and behind an address."""
# ruff: noqa: F401, F811 (imported fixtures)

import json
import os

import pytest
import safetensors.numpy
from hub_support import (
    checkpoint,
    downloaded,
    embedding,
    env,
    hub,
    models,
    paths,
    run,
    sized,
    write_files,
)
from mock_hub import REPOSITORY

# Repositories as their publishers lay them out, with a byte for each megabyte or so. Each has its
# files, then those of the model that its bare name means, and that model's head.
LAYOUTS = {
    "eagle3": (
        {"eagle3-oss-BF16.gguf": 1700, "eagle3-oss-Q8_0.gguf": 900, "oss-MXFP4.gguf": 12_100},
        ["oss-MXFP4.gguf"],
        None,
    ),
    "heads in a folder": (
        {
            "MTP/mtp-q-27B-Q4_0.gguf": 1300,
            "MTP/mtp-q-27B-Q8_0.gguf": 2400,
            "MTP/mtp-q-27B-shared-Q4_0.gguf": 300,
            "imatrix_maker.gguf": 13,
            "mmproj-F16.gguf": 900,
            "q-27B-UD-Q2_K_XL.gguf": 11_000,
            "q-27B-UD-Q4_K_XL.gguf": 17_600,
            "BF16/q-27B-BF16.gguf": 54_000,
        },
        ["q-27B-UD-Q4_K_XL.gguf"],
        "MTP/mtp-q-27B-Q4_0.gguf",
    ),
    "heads named at the end": (
        {"MTP/g-4-Q4_0-MTP.gguf": 250, "MTP/g-4-Q8_0-MTP.gguf": 460, "g-4-qat-Q8_0.gguf": 22_000},
        ["g-4-qat-Q8_0.gguf"],
        "MTP/g-4-Q8_0-MTP.gguf",
    ),
    "a head of no stated type": (
        {"g-4-26B-mmproj.gguf": 1200, "g-4-26B_q4_0-it.gguf": 14_400, "mtp-g4.gguf": 250},
        ["g-4-26B_q4_0-it.gguf"],
        "mtp-g4.gguf",
    ),
    "an assistant": (
        {"g-4-it-Q8_0.gguf": 8000, "g-4-it-assistant.Q4_K_M.gguf": 80},
        ["g-4-it-Q8_0.gguf"],
        "g-4-it-assistant.Q4_K_M.gguf",
    ),
    "whole models called MTP": (
        {
            "kat-MTP-BF16.gguf": 18_400,
            "kat-MTP-Q4_K_M.gguf": 5800,
            "kat-MTP-Q4_K_M.imatrix.gguf": 5,
            "mmproj-kat-MTP-Q4_K_M.gguf": 400,
        },
        ["kat-MTP-Q4_K_M.gguf"],
        None,
    ),
    "one called MTP beside a plain one": (
        {"kat-F32.gguf": 36_000, "MTP/kat-MTP-Q4_K_M.gguf": 5800},
        ["MTP/kat-MTP-Q4_K_M.gguf"],
        None,
    ),
    "a whole model called imatrix": (
        {
            "d-IQ2XXS-chat-imatrix.gguf": 86_700,
            "d-MTP-Q4K-Q8_0-F32.gguf": 3800,
            "imatrix.gguf": 450,
        },
        ["d-IQ2XXS-chat-imatrix.gguf"],
        "d-MTP-Q4K-Q8_0-F32.gguf",
    ),
    "a first shard with no weights": (
        {
            "Q8_0/f-MTP-Q8_0-00001-of-00002.gguf": 10,
            "Q8_0/f-MTP-Q8_0-00002-of-00002.gguf": 48_000,
            "f-Q2_K.gguf": 16_000,
            "dflash-f-Q4_0.gguf": 900,
            "f-DSpark-Q4_K_M.gguf": 900,
        },
        ["Q8_0/f-MTP-Q8_0-00001-of-00002.gguf", "Q8_0/f-MTP-Q8_0-00002-of-00002.gguf"],
        None,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_model_and_its_head_among_side_files(hub, paths, layout):
    sizes, shards, head = LAYOUTS[layout]
    hub.files = sized(sizes)
    assert paths(REPOSITORY)[0].read_bytes() == hub.files[shards[0]]
    assert downloaded(hub) == shards
    if head:
        assert paths(REPOSITORY, "--mtp")[1].read_bytes() == hub.files[head]
        assert downloaded(hub) == [head]
    hub.requests.clear()
    assert len(paths(REPOSITORY, "--mtp")) == (2 if head else 1)
    assert hub.requests == []


def test_only_its_whole_name_means_a_side_file(hub, run, paths):
    hub.files = sized(LAYOUTS["eagle3"][0])
    message = run("download", REPOSITORY + ":q8_0", status=1).stderr
    assert message.endswith("name the type or file among oss-MXFP4.gguf\n")
    assert paths(REPOSITORY + ":eagle3-oss-Q8_0.gguf")[0].name == "eagle3-oss-Q8_0.gguf"
    hub.commit = "2" * 40
    del hub.files["oss-MXFP4.gguf"]
    assert "side files of a model from elsewhere" in run("download", REPOSITORY, status=1).stderr


def test_side_files_do_not_hide_safetensors(hub, paths):
    hub.files = {**checkpoint(), **sized({"m-MTP-Q8_0.gguf": 900, "m.imatrix.gguf": 90_000})}
    paths(REPOSITORY)
    assert downloaded(hub) == sorted(checkpoint())


def test_a_head_that_cannot_be_had(hub, run, paths):
    hub.files = sized(LAYOUTS["an assistant"][0])
    (model,) = paths(REPOSITORY)
    result = run("download", REPOSITORY, "--mtp", HF_HUB_OFFLINE="1", status=1)
    assert result.stdout == f"{model}\n"
    assert "cannot get the MTP head of owner/model" in result.stderr
    assert paths(REPOSITORY, "--mtp") == paths(REPOSITORY, "--mtp", HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    ("model", "head"),
    [
        ("g-4-it-qat-Q4_0.gguf", "mtp-g-4-it.gguf"),
        ("maker_g-4-E2B-Q8_0.gguf", "MTP/g-4-E2B-assistant-Q8_0.gguf"),
        ("UD-Q2_K/q-UD-Q2_K-00002-of-00002.gguf", "MTP/mtp-q-Q4_0.gguf"),
        ("g-4-its-Q4_0.gguf", None),
        ("kat-Q4_0.gguf", None),
        ("kat-MTP-Q4_0.gguf", None),
        ("mtp-g-4-it.gguf", None),
    ],
)
def test_the_head_beside_a_local_file_has_its_name(run, tmp_path, model, head):
    wholes = ["g-4-it-qat-Q4_0", "maker_g-4-E2B-Q8_0", "g-4-its-Q4_0", "kat-Q4_0", "kat-MTP-Q4_0"]
    wholes += [f"UD-Q2_K/q-UD-Q2_K-0000{shard}-of-00002" for shard in (1, 2)]
    heads = ["mtp-g-4-it", "MTP/g-4-E2B-assistant-Q8_0", "MTP/mtp-q-Q4_0"]
    sizes = {f"{name}.gguf": 5000 if name in wholes else 100 for name in wholes + heads}
    folder = write_files(tmp_path / "models", sized(sizes))
    result = run("download", model, "--mtp", cwd=folder)
    assert result.stdout.splitlines() == [model, *([str(folder / head)] if head else [])]


def test_a_folder_with_gguf_files(run, paths, tmp_path):
    sizes, shards, _ = LAYOUTS["a first shard with no weights"]
    folder = write_files(tmp_path / "my models", sized({**sizes, "other/x.gguf": 9}))
    message = run("download", folder, status=1).stderr
    assert "several GGUF models" in message
    assert message.endswith(f"name the type or file among f-Q2_K.gguf, {shards[0]}\n")
    assert paths(f"{folder}:q2_k") == [folder / "f-Q2_K.gguf"]
    (folder / "f-Q2_K.gguf").unlink()
    assert paths(folder) == paths(f"{folder}/") == [folder / shards[0]]


def test_a_folders_safetensors_come_before_its_gguf_file(paths, tmp_path):
    folder = write_files(tmp_path / "model", {**checkpoint(), "m-Q8_0.gguf": b"made before"})
    assert tmp_path / "cache" in paths(f"{folder}:q8_0")[0].parents
    assert paths(f"{folder}:m-Q8_0.gguf") == [folder / "m-Q8_0.gguf"]


def test_shards_of_any_name_are_seen_to_change(paths, tmp_path):
    results = []
    for fill in [0.5, 0.25]:
        files = checkpoint(fill=fill)
        files["part.safetensors"] = files.pop("model.safetensors")
        tensors = dict.fromkeys(
            safetensors.numpy.load(files["part.safetensors"]), "part.safetensors"
        )
        files["model.safetensors.index.json"] = json.dumps({"weight_map": tensors}).encode()
        folder = write_files(tmp_path / "model", files)
        os.utime(folder / "part.safetensors", (fill, fill))
        results.append(embedding(paths(folder)[0]).data.max())
    assert results == [0.5, 0.25]


SPLIT = "UD-Q8_0/m ö-Q8_0-0000{}-of-00002.gguf"


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("hf.co/owner/model", "m-Q4_K_M.gguf"),
        ("hf.co/owner/model:latest", "m-Q4_K_M.gguf"),
        ("hf.co/owner/model:Q2_K", "m-Q2_K.gguf"),
        ("huggingface.co/owner/model:q2_k", "m-Q2_K.gguf"),
        ("https://huggingface.co/owner/model/", "m-Q4_K_M.gguf"),
        ("https://www.huggingface.co/owner/model?library=x#files", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/owner/model/tree/main", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/owner/model/blob/main/README.md", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/owner/model/blob/main/m-Q2_K.gguf", "m-Q2_K.gguf"),
        ("https://hf.co/owner/model/resolve/main/m-Q2_K.gguf?download=true", "m-Q2_K.gguf"),
        ("https://huggingface.co/owner/model?show_file_info=m-Q2_K.gguf&x=1", "m-Q2_K.gguf"),
        ("hf://owner/model/m-Q2_K.gguf", "m-Q2_K.gguf"),
        ("https://huggingface.co/owner/model/tree/main/UD-Q8_0", SPLIT.format(1)),
        (
            "hf.co/owner/model/blob/main/UD-Q8_0/m%20%C3%B6-Q8_0-00002-of-00002.gguf",
            SPLIT.format(1),
        ),
    ],
)
def test_an_address_names_a_model(hub, paths, name, file):
    names = ["m-Q4_K_M.gguf", "m-Q2_K.gguf", SPLIT.format(1), SPLIT.format(2)]
    hub.files = sized(dict.fromkeys(names, 100))
    assert str(paths(name)[0]).endswith(f"/owner/model/{hub.commit}/files/{file}")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("https://huggingface.co/owner/model/blob/mainline/m.gguf", "not on the main branch"),
        ("https://huggingface.co/datasets/owner/model", "not the address of a model"),
        ("hf.co/owner", "not the address of a model"),
        ("hf.co/../model", "not the address of a model"),
        ("https://example.invalid/owner/model", "cannot open"),
    ],
)
def test_other_addresses_are_refused(hub, run, name, message):
    assert message in run("download", name, status=1).stderr
    assert hub.requests == []


@pytest.mark.slow  # a sanitized library can't go into Python
def test_python_takes_an_address_of_a_file(hexpert, hub, env, monkeypatch):
    from hexpert._download import local_file

    for name, value in hexpert.environment(env).items():
        monkeypatch.setenv(name, value)
    assert local_file("hf.co/owner/model/blob/main/m-Q4_K_M.gguf").endswith(b"/files/m-Q4_K_M.gguf")
