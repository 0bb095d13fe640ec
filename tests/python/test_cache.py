"""Listing, removing and updating models, and how long conversions last."""
# ruff: noqa: F401, F811 (imported fixtures)

import ctypes
import os
import shutil
import subprocess
import threading

import numpy as np
import pytest
from conftest import ROOT
from hub_support import (
    answer,
    cached,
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

SHARDS = [f"Q8_0/m-Q8_0-0000{shard}-of-00002.gguf" for shard in (1, 2)]
SIZES = {"m-Q4_K_M.gguf": 4000, "m-UD-Q4_K_M.gguf": 4100, SHARDS[0]: 5000, SHARDS[1]: 3000}
SIZES |= {"mtp-m-Q8_0.gguf": 300, "eagle3-m-Q8_0.gguf": 200}


def files_in(tmp_path):
    return [path for path in tmp_path.glob("cache/**/*") if not path.is_dir()]


@pytest.fixture
def several(hub, run):
    hub.files = sized(SIZES)
    for quant in ["q4_k_m", "ud-q4_k_m", "q8_0"]:
        run("download", f"{REPOSITORY}:{quant}", "--mtp")
    hub.requests.clear()


# ---- Listing and removing ----


def test_an_empty_cache(run, listed, tmp_path):
    assert run("list").stdout == ""
    assert listed() == []
    assert "not in the cache" in run("rm", REPOSITORY, status=1).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("several")
def test_listed_names_lead_to_their_files(hub, run, paths, listed):
    assert listed("name", "format", "bytes") == [
        ("owner/model:m-UD-Q4_K_M.gguf", "Q4_K_M", 4400),
        ("owner/model:Q4_K_M", "Q4_K_M", 4300),
        ("owner/model:Q8_0", "Q8_0", 8300),
    ]
    for name, *files in listed("name", "path", "mtp"):
        assert [*map(str, paths(name, "--mtp"))] == files
    lines = run("list").stdout.splitlines()
    assert lines[0].split() == ["NAME", "FORMAT", "SIZE", "CACHE"]
    assert lines[3].split()[:4] == ["owner/model:Q8_0", "Q8_0", "8.1", "KiB"]
    assert hub.requests == []


@pytest.mark.usefixtures("several")
def test_a_head_goes_with_the_last_model_that_has_it(run, tmp_path):
    def left_after(quant):
        assert run("rm", f"hf.co/{REPOSITORY}:{quant}").stdout.count("Removed") == 1
        return {path.name for path in cached(tmp_path)}

    assert "could mean 3 models" in run("rm", REPOSITORY + ":m", status=1).stderr
    assert "not in the cache" in run("rm", REPOSITORY + ":q2_k", status=1).stderr
    assert left_after("q8_0") == {"m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"}
    assert left_after("q4_k_m") == {"m-UD-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"}
    left_after("UD-Q4_K_M")
    assert files_in(tmp_path) == []


@pytest.mark.usefixtures("several")
def test_a_vague_address_does_not_remove_every_type(run, listed):
    for ending in [":latest", ":", "/blob/main/config.json"]:
        assert "could mean 3 models" in run("rm", f"hf.co/{REPOSITORY}{ending}", status=1).stderr
    assert len(listed("name")) == 3


@pytest.mark.usefixtures("several")
def test_a_bare_name_removes_the_whole_repository(run, listed, tmp_path):
    run("download", REPOSITORY + ":eagle3-m-Q8_0.gguf")
    assert ("owner/model:eagle3-m-Q8_0.gguf", 200) in listed("name", "bytes")
    shutil.copytree(tmp_path / "cache/v1/hub/owner/model", tmp_path / "cache/v1/hub/owner/model2")
    assert run("rm", REPOSITORY).stdout.count("Removed") == 4
    assert {name.partition(":")[0] for (name,) in listed("name")} == {"owner/model2"}
    assert os.listdir(tmp_path / "cache/v1/hub/owner") == ["model2"]


def test_an_unfinished_download_is_listed_and_removed(hub, run, listed, tmp_path):
    hub.files = sized(SIZES)
    run("download", REPOSITORY)
    hub.faults = [answer(200, hub.files[SHARDS[0]]), answer(206, b"x" * 70), answer(404)]
    run("download", REPOSITORY + ":q8_0", status=1)
    assert listed("name", "format", "bytes")[1] == ("owner/model:Q8_0", "unfinished", 5070)
    run("rm", REPOSITORY + ":Q8_0")
    assert [path.name for path in cached(tmp_path) + cached(tmp_path, "partial/*")] == [
        "m-Q4_K_M.gguf"
    ]


def test_a_model_that_arrives_during_a_removal_stays(hexpert, hub, env, run, listed):
    started, go_on = threading.Event(), threading.Event()

    def stall(handler, name, start):
        started.set()
        go_on.wait(60)
        handler.send_file(name, start)

    def launch(*words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([hexpert.path, *words], env=hexpert.environment(env), **pipes)

    hub.files = sized(SIZES)
    run("download", REPOSITORY + ":q4_k_m")
    hub.faults = [stall]
    with launch("download", REPOSITORY + ":q8_0") as download:
        assert started.wait(60)
        with launch("rm", REPOSITORY + ":q4_k_m") as removal:
            notice = removal.stderr.readline()
            go_on.set()
            assert removal.wait(60) == download.wait(60) == 0
    assert "Waiting" in notice
    assert listed("name", "format") == [("owner/model:Q8_0", "Q8_0")]


@pytest.mark.parametrize("name", ["{}", "{}/m.gguf", "{}:q8_0", "", ".", "/", "a/..", "owner/"])
def test_nothing_of_the_users_is_removed(run, get, tmp_path, name):
    folder = write_files(tmp_path / "mine", {"m.gguf": b"mine"})
    get()
    before = files_in(tmp_path)
    run("rm", name.format(folder), status=1, cwd=folder)
    assert (folder / "m.gguf").exists()
    assert files_in(tmp_path) == before


def test_a_name_cannot_control_the_terminal(hub, run):
    hub.files = sized({"m\x9b2J.gguf": 10})
    printed = run("download", REPOSITORY).stderr + run("list").stdout
    printed += run("list", "--json").stdout + run("rm", REPOSITORY).stdout
    assert printed.count("2J.gguf") >= 5
    assert "\x9b" not in printed


# ---- Conversions ----


def test_a_conversion_outlives_its_repositorys_safetensors(hub, run, get, paths, listed, tmp_path):
    hub.files = checkpoint()
    run("convert", REPOSITORY, tmp_path / "out.gguf")
    assert "not been converted" in run("rm", REPOSITORY, "--safetensors", status=1).stderr
    before = paths(REPOSITORY + ":q8_0") + paths(REPOSITORY)
    assert listed("name", "format", "bytes") == [
        ("owner/model", "safetensors", sum(map(len, hub.files.values()))),
        ("owner/model:f32", "F32", before[1].stat().st_size),
        ("owner/model:q8_0", "Q8_0", before[0].stat().st_size),
    ]
    run("rm", REPOSITORY, "--safetensors")
    assert cached(tmp_path, "*.safetensors") == []
    hub.requests.clear()
    assert paths(REPOSITORY + ":q8_0") + paths(REPOSITORY + ":f32") == before
    assert get() == 1
    assert hub.requests == []
    run("rm", REPOSITORY + ":f32")
    assert cached(tmp_path) == before[:1]


def test_a_conversion_outlives_its_folder(hub, run, get, paths, listed, tmp_path):
    folder = write_files(tmp_path / "owner/model", checkpoint())
    (path,) = paths(f"{folder}:q8_0")
    assert listed("name", "format") == [(f"{folder}:q8_0", "Q8_0")]
    assert "no file of yours" in run("rm", folder, "--safetensors", status=1).stderr
    (folder / "model.safetensors").unlink()
    assert get(folder) == 1
    assert paths(f"{folder}:q8_0") == [path]
    shutil.rmtree(folder.parent)
    assert paths("owner/model/:q8_0", cwd=tmp_path) == paths(f"{folder}:Q8_0") == [path]
    assert get(folder) == 1
    assert hub.requests == []
    run("rm", folder)
    assert files_in(tmp_path) == []


def give_up_root():
    """Takes CAP_DAC_OVERRIDE from the child's bounding set, so that permissions hold for it."""
    if os.geteuid() == 0 and ctypes.CDLL(None).prctl(24, 1, 0, 0, 0) != 0:
        raise PermissionError


@pytest.mark.parametrize("source", ["repository", "folder", "copied folder"])
def test_every_command_uses_a_read_only_cache(hexpert, hub, env, paths, tmp_path, source):
    hub.files = checkpoint()
    folder = write_files(tmp_path / "folder", hub.files)
    name = f"{REPOSITORY if source == 'repository' else folder}:q8_0"
    paths(name)
    if source == "copied folder":
        write_files(folder, hub.files)
        os.utime(folder / "config.json", (1, 1))
    moved = (tmp_path / "cache").rename(tmp_path / "mounted")
    subprocess.run(["chmod", "-R", "a-w", moved], check=True)
    hub.requests.clear()
    options = {"env": {**env, "HEXPERT_CACHE": str(moved)}, "preexec_fn": give_up_root}
    for line in ["download", "info", "tokenize -p a", "complete -p a -n 1", "bench -p 1 -n 1 -r 1"]:
        command, *rest = line.split()
        result = hexpert(command, name, *rest, **options)
        assert ("may have changed" in result.stderr) == (source == "copied folder")
    assert name in hexpert("list", **options).stdout
    assert "Permission denied" in hexpert("rm", name, status=1, **options).stderr
    assert hub.requests == []


# ---- The first release's cache ----


def fnv(data, value=0xCBF29CE484222325):
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value


@pytest.fixture
def released(tmp_path):
    """That cache, and its conversion. It is filed under the path of its safetensors."""
    (tmp_path / "cache").mkdir()
    archive = ROOT / "tests/released/cache.tar.gz"
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path / "cache"], check=True)
    return next(tmp_path.glob("cache/v1/converted/*/*.gguf"))


def file_under(conversion, source):
    folder = conversion.parent.with_name(f"{fnv(bytes(source.resolve())):016x}")
    return conversion.parent.rename(folder) / conversion.name


def test_the_releases_cache_is_listed_and_used(hub, run, paths, listed, released, tmp_path):
    conversion = file_under(released, next(tmp_path.glob("cache/v1/hub/owner/checkpoint/*/files")))
    assert listed("name", "format", "bytes") == [
        ("owner/checkpoint", "safetensors", 122_387),
        ("owner/checkpoint:q8_0", "Q8_0", 36_736),
        ("owner/gguf:Q8_0", "Q8_0", 36_736),
    ]
    assert paths("owner/checkpoint:q8_0") == [conversion]
    run("rm", "owner/checkpoint", "--safetensors")
    assert run("run", "owner/checkpoint:q8_0", "-p", "Hi").stdout == "Paris\n"
    run("rm", "owner/checkpoint")
    run("rm", "owner/gguf")
    assert files_in(tmp_path) == []
    assert hub.requests == []


def test_the_releases_conversion_of_a_folder(run, paths, listed, released, tmp_path):
    folder = write_files(tmp_path / "folder", checkpoint())
    stamp = fnv(b"0.1.0/1")
    for path in folder.iterdir():
        facts = path.stat()
        state = [
            facts.st_size,
            *divmod(facts.st_mtime_ns, 10**9),
            *divmod(facts.st_ctime_ns, 10**9),
        ]
        stamp += fnv(np.int64(state).tobytes(), fnv(path.name.encode()))
    conversion = file_under(released, folder)
    conversion = conversion.rename(conversion.with_name(f"{stamp % 2**64:016x}-q8_0.gguf"))
    assert listed("name")[0] == (str(conversion),)
    assert paths(f"{folder}:q8_0") == [conversion]
    assert listed("name")[0] == (f"{folder}:q8_0",)


def test_a_conversion_of_unknown_source_goes_by_its_path(run, released):
    run("rm", released)
    assert not released.parent.exists()


def test_a_bare_name_keeps_the_file_that_the_release_chose(hub, paths):
    hub.files = sized({"m-UD-Q4_K_XL.gguf": 50, "m-Q8_0.gguf": 90})
    assert paths(REPOSITORY + ":q8_0") == paths(REPOSITORY)


def test_a_bare_name_keeps_its_file_when_another_type_arrives(hub, paths):
    hub.files = sized({"m-UD-Q4_K_XL.gguf": 50, "m-Q8_0.gguf": 90})
    before = paths(REPOSITORY)
    hub.commit = "2" * 40
    paths(REPOSITORY + ":q8_0")
    assert paths(REPOSITORY) == before


# ---- Updating ----


@pytest.mark.usefixtures("several")
def test_an_update_gets_only_what_changed(hub, run, paths, listed):
    name = REPOSITORY + ":q8_0"
    old = paths(name, "--mtp")
    hub.downloads.clear()
    hub.commit, hub.files["README.md"] = "2" * 40, b"news"
    assert "up to date" in run("download", name, "--update").stderr
    hub.commit, hub.files[SHARDS[1]] = "3" * 40, b"mended"
    hub.faults = [answer(404)]
    run("download", name, "--update", status=1)
    assert paths(name, "--mtp") == old
    run("download", name, "--update")
    assert downloaded(hub) == [SHARDS[1]] * 2
    model, head = paths(name, "--mtp", HF_HUB_OFFLINE="1")
    assert (model.parents[1] / SHARDS[1]).read_bytes() == b"mended"
    assert head.read_bytes() == hub.files["mtp-m-Q8_0.gguf"]
    assert not old[0].exists()
    assert [size for (size,) in listed("bytes")] == [4400, 4300, 5306]


def test_an_update_converts_again_one_type_at_a_time(hub, run, paths, tmp_path):
    def fills():
        return [embedding(paths(f"{REPOSITORY}:{quant}")[0]).data.max() for quant in ["f16", "f32"]]

    hub.files = checkpoint(fill=0.5)
    assert fills() == [0.5, 0.5]
    run("rm", REPOSITORY, "--safetensors")
    hub.downloads.clear()
    hub.commit = "2" * 40
    assert "up to date" in run("download", REPOSITORY + ":f16", "--update").stderr
    assert downloaded(hub) == []
    for commit, fill in [("3", 0.25), ("4", 0.125)]:
        hub.commit, hub.files = commit * 40, checkpoint(fill=fill)
        run("download", REPOSITORY + ":f16", "--update")
        assert fills() == [fill, 0.5]
    assert len(cached(tmp_path, "*.safetensors")) == 1
    run("download", REPOSITORY + ":f32", "--update")
    assert fills() == [0.125, 0.125]
    assert sorted(os.listdir(tmp_path / "cache/v1/hub/owner/model")) == [
        "4" * 40,
        "lock",
        "partial",
    ]


def test_an_update_converts_a_folder_again(run, paths, tmp_path):
    folder = write_files(tmp_path / "folder", checkpoint())
    (path,) = paths(folder)
    path.write_bytes(b"by an older converter")
    assert paths(folder, "--update") == [path]
    assert np.all(embedding(path).data == 0.5)
