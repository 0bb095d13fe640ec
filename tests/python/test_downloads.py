"""Downloads and the cache, against a server on loopback."""
# ruff: noqa: F401, F811 (imported fixtures)

import json
import os
import subprocess
import threading
import time
from email.utils import formatdate

import gguf
import numpy as np
import pytest
from hub_support import answer, cached, checkpoint, embedding, env, get, hub, models
from mock_hub import REPOSITORY, MockHub, describe


def cut_after(count):
    return lambda h, name, start: h.reply(
        206 if start else 200, h.server.files[name][start:], count
    )


def test_second_use_needs_no_server(hexpert, hub, env, get, tmp_path):
    assert "m-Q4_K_M.gguf: 100%" in hexpert("tokenize", REPOSITORY, "-p", "a", env=env).stderr
    assert cached(tmp_path) == [
        tmp_path / f"cache/v1/hub/owner/model/{hub.commit}/files/m-Q4_K_M.gguf"
    ]
    hub.requests.clear()
    assert get() == 1
    assert hub.requests == []


def test_a_cached_file_of_the_wrong_size_is_replaced(get, tmp_path):
    get()
    os.truncate(cached(tmp_path)[0], 100)
    assert get() == 1


def test_cache_follows_xdg_and_home(get, tmp_path):
    get(HEXPERT_CACHE="", XDG_CACHE_HOME=str(tmp_path / "xdg"))
    get(HEXPERT_CACHE="", XDG_CACHE_HOME="", HOME=str(tmp_path))
    assert (tmp_path / "xdg/hexpert/v1/hub").is_dir()
    assert (tmp_path / ".cache/hexpert/v1/hub").is_dir()


def test_quant_picks_the_file(hub, models, get):
    hub.files = {
        "mmproj-F16.gguf": b"a projector",
        "m.BF16.gguf": models[0],
        "m-UD-Q4_K_M.gguf": b"a variant",
        "m-Q4_K_M.gguf": models[1],
        "sub folder/mödel #1-f16.gguf": models[2],
        "m-long-Q4_K.gguf": models[3],
    }
    quants = ["", ":bf16", ":F16", ":q4_k", ":m.BF16.gguf"]
    assert [get(REPOSITORY + quant) for quant in quants] == [1, 0, 2, 3, 0]
    assert len(hub.downloads) == 4
    assert "m.BF16.gguf, m-UD-Q4_K_M.gguf" in get(REPOSITORY + ":q2_k", status=1)


def test_a_new_commit_leaves_cached_files_usable(hub, models, get):
    get()
    hub.commit = "2" * 40
    hub.files = {"m-Q4_K_M.gguf": models[2], "m-Q8_0.gguf": models[3]}
    assert [get(REPOSITORY + ":q8_0"), get()] == [3, 1]


def test_split_files(hub, get, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m-Q8_0.gguf", "llama", split_max_tensors=1)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "a"])
    for name in "xyz":
        writer.add_tensor(name, np.zeros(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    hub.files = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    last = "Q8_0/m-Q8_0-00003-of-00003.gguf"
    content = hub.files.pop(last)
    assert "2 of the 3 shards" in get(status=1)
    hub.files[last] = content
    assert get() == 1
    assert len(cached(tmp_path)) == 3


def test_a_broken_transfer_resumes_at_once(hub, get):
    hub.faults = [cut_after(1000)] * 6 + [answer(503)]
    assert get() == 1
    assert [start for _, start in hub.downloads] == [*range(0, 7000, 1000), 6000]


def test_a_later_run_resumes(hub, get, tmp_path):
    hub.faults = [cut_after(5000), answer(404)]
    assert "5000 of" in get(status=1)
    assert cached(tmp_path) == []
    assert get() == 1
    assert hub.downloads[-1] == ("m-Q4_K_M.gguf", 5000)


@pytest.mark.parametrize(
    "fault",
    [
        lambda handler, name, _: handler.send_file(name, 0),
        lambda handler, name, start: handler.send_file(name, start + 1),
        lambda handler, name, start: handler.send_file(name, start - 1),
        answer(416),
    ],
    ids=["ignored", "late", "early", "refused"],
)
def test_a_mishandled_range_means_starting_again(hub, get, fault):
    hub.faults = [cut_after(5000), fault]
    assert get() == 1


def test_damaged_partial_file_is_fetched_again(hub, get, tmp_path):
    hub.faults = [cut_after(5000), answer(404)]
    get(status=1)
    cached(tmp_path, "partial/*")[0].write_bytes(b"x" * 5000)
    assert get() == 1


@pytest.mark.parametrize(("extra", "message"), [(0, "listed hash"), (1, "more than")])
def test_wrong_content_is_not_kept(hub, models, get, tmp_path, extra, message):
    hub.faults = [answer(200, models[2].ljust(len(models[1]) + extra)[: len(models[1]) + extra])]
    assert message in get(status=1)
    assert cached(tmp_path) == []
    assert get() == 1


def test_a_server_that_keeps_failing_is_given_up(hub, get):
    hub.faults = [answer(503)] * 20
    assert "HTTP 503; try again later" in get(status=1)
    assert len(hub.downloads) == 4


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"Retry-After": 1},
        lambda: {"retry-after": formatdate(time.time() + 2, usegmt=True)},
        lambda: {"RateLimit": '"pages";r=9;t=800, "resolvers"; r=0; t=1'},
    ],
    ids=["seconds", "date", "quota"],
)
def test_a_rate_limit_is_waited_out(hexpert, hub, env, headers):
    hub.faults = [lambda handler, *_: handler.reply(429, **headers())]
    result = hexpert("download", REPOSITORY, env=env)
    refused, served = hub.requests[-2:]
    assert len(hub.downloads) == 2
    assert served.time - refused.time >= 1
    # On a slow machine, the date may have passed by the time it is read.
    assert "s, as the server asks (HTTP 429)" in result.stderr or "retry-after" in headers()


@pytest.mark.parametrize("headers", [{"Retry-After": 3600}, {"RateLimit": '"api";r=0;t=3600'}])
def test_too_long_a_wait_is_left_to_the_user(hub, get, headers):
    hub.api_fault = answer(429, **headers)
    assert "asks for a wait of 3600 s" in get(status=1)
    assert len(hub.requests) == 1


@pytest.mark.parametrize("value", ["soon", "-5", "", '"api";r=0;t=-3', ";;,;t"])
def test_a_garbled_rate_limit_gets_the_usual_pause(hub, get, value):
    hub.faults = [answer(429, **{"Retry-After": value, "RateLimit": value})]
    assert get() == 1


def test_a_huge_file_is_asked_for_in_ranges(hub, get):
    """The CDN answers 400 otherwise."""
    hub.describe = lambda *file: {**describe(*file), "size": (1 << 30) + 50}
    hub.faults = [answer(206, b"x" * 20), answer(206, b"x" * 40), answer(404)]
    assert "60 of" in get(status=1)
    ranges = [(request.start, request.end + 1 - (1 << 30)) for request in hub.requests[-3:]]
    assert ranges == [(0, 0), (20, 20), (60, 50)]


def test_token_stays_with_the_endpoint(hub, get):
    with MockHub() as storage:
        storage.files = hub.files
        path = f"/{REPOSITORY}/resolve/{hub.commit}/m-Q4_K_M.gguf"
        hub.faults = [
            cut_after(10),
            answer(307, Location=path),
            answer(302, Location=storage.url + path),
        ]
        assert get(HF_TOKEN="hf_secret\n") == 1
    assert {request.authorization for request in hub.requests} == {"Bearer hf_secret"}
    assert [(request.authorization, request.start) for request in storage.requests] == [(None, 10)]


def test_a_token_cannot_add_headers(hub, get):
    message = get(HF_TOKEN="hf_secret\r\nX-Other: 1", status=1)
    assert "HF_TOKEN" in message
    assert "hf_secret" not in message
    assert hub.requests == []


def test_a_redirect_cannot_read_local_files(hub, models, get, tmp_path):
    (tmp_path / "local").write_bytes(models[1])
    hub.faults = [answer(302, Location=(tmp_path / "local").as_uri())]
    assert "points to file:" in get(status=1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (answer(401), "set HF_TOKEN"),
        (answer(404), "HTTP 404; check the name"),
        (answer(200, b"<html>Sign in</html>"), "not JSON"),
        (answer(200, b'{"sha": "../../x"}'), "no commit"),
        (answer(200, b'{"sha": "%s"}' % (b"1" * 40)), "not a list"),
        (answer(200, b" " * (9 << 20)), "passes"),
        (answer(302, Location="/again"), "without end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_answers(hub, get, fault, message):
    hub.api_fault = fault
    assert message in get(status=1)


@pytest.mark.parametrize(
    "name", ["../../m.gguf", "a/../../m.gguf", "/m.gguf", "a\\m.gguf", "\x1b[2Jm.gguf"]
)
def test_unsafe_file_names(hub, models, get, name):
    hub.files = {name: models[1]}
    message = get(status=1)
    assert "unsafe name" in message
    assert "\x1b" not in message
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"lfs": {"oid": "*" * 64}}, "gated"), ({"size": -1}, "no size"), ({"size": 1 << 62}, "room")],
)
def test_bad_listing_entries(hub, get, changes, message):
    hub.describe = lambda *file: {**describe(*file), **changes}
    assert message in get(status=1)
    assert hub.downloads == []


@pytest.mark.parametrize("name", ["models/typo.gguf", "typo", "a/b/c", "../x", "a/..", "a/b?c", ""])
def test_a_missing_path_is_not_sent_to_the_server(hub, get, name, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert "cannot open" in get(name, status=1)
    assert hub.requests == []


def test_two_processes_download_once(hexpert, hub, env):
    started, go_on = threading.Event(), threading.Event()

    def stall(handler, name, start):
        started.set()
        go_on.wait(60)
        handler.send_file(name, start)

    def launch():
        command = [hexpert.path, "tokenize", REPOSITORY, "-p", "a"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=hexpert.environment(env), **pipes)

    hub.faults = [stall]
    with launch() as first:
        assert started.wait(60)
        with launch() as second:
            notice = second.stderr.readline()
            go_on.set()
            assert [first.communicate()[0], second.communicate()[0]] == ["[1]\n"] * 2
    assert "Waiting" in notice
    assert len(hub.downloads) == 1


def test_download_libraries_are_not_needed_to_start(hexpert):
    libraries = subprocess.run(["ldd", hexpert.path], capture_output=True, text=True).stdout
    assert "libc." in libraries
    assert "libcurl" not in libraries
    assert "libcrypto" not in libraries


def test_convert_downloads_only_the_checkpoint(hexpert, hub, env, tmp_path):
    others = ["consolidated.safetensors", "onnx/model.safetensors", "README.md", "m-Q4_K_M.gguf"]
    hub.files = {**checkpoint(), **dict.fromkeys(others, b"unwanted")}
    hexpert("convert", REPOSITORY, tmp_path / "out.gguf", "--quant", "f32", env=env)
    assert {name for name, _ in hub.downloads} == set(checkpoint())
    tokens = gguf.GGUFReader(tmp_path / "out.gguf").fields["tokenizer.ggml.tokens"].contents()
    assert tokens == ["b", "a", *(f"[PAD{i}]" for i in range(2, 8))]


def test_tokenize_downloads_no_weights_and_checks_small_files(hub, get):
    hub.files = checkpoint()
    hub.faults = [answer(200, hub.files["config.json"].upper())]
    assert "listed hash" in get(status=1)
    assert get() == 1
    assert {name for name, _ in hub.downloads} == {"config.json", "tokenizer.json"}


@pytest.mark.parametrize(("kind", "quant"), [("mamba", ""), ("llama", ":q9")])
def test_what_cannot_be_converted_is_refused_before_its_weights(hexpert, hub, env, kind, quant):
    hub.files = checkpoint(kind)
    message = hexpert("info", REPOSITORY + quant, env=env, status=1).stderr
    assert (quant[1:] or kind) in message.lower()
    assert ("model.safetensors", 0) not in hub.downloads


def test_repository_is_converted_once_for_each_quant(hexpert, hub, env, tmp_path):
    hub.files = checkpoint()
    runs = [hexpert("info", REPOSITORY + quant, env=env) for quant in ["", ":Q8_0", "", ":q8_0"]]
    assert ["Converting" in run.stderr for run in runs] == [True, True, False, False]
    assert [embedding(path).tensor_type.name for path in cached(tmp_path)] == ["F32", "Q8_0"]


def test_a_changed_folder_is_converted_again(hexpert, env, tmp_path):
    folder = tmp_path / "my model"
    folder.mkdir()
    for fill in [0.5, 0.25]:
        for name, data in checkpoint(fill=fill).items():
            (folder / name).write_bytes(data)
            os.utime(folder / name, (1, 1))
        assert "Converting" in hexpert("info", folder, env=env).stderr
        assert "Converting" not in hexpert("info", f"{folder}/", env=env).stderr
        (path,) = cached(tmp_path)
        assert np.all(embedding(path).data == fill)
