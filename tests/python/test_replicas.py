"""examples/haproxy.cfg, in front of two servers on loopback."""

import contextlib
import copy
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT, unavailable
from serving import CHAT, MESSAGES, RESPONSES, TEMPLATE, serving, write_scripted_model

CONVERSATIONS = 24  # by chance, all would share a replica once in millions of runs


@pytest.fixture(scope="module")
def cluster(hexpert, tmp_path_factory):
    haproxy = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")
    if not haproxy:
        unavailable("no haproxy: install it")
    folder = tmp_path_factory.mktemp("replicas")
    model = write_scripted_model(folder / "model.gguf", {}, TEMPLATE)
    with contextlib.ExitStack() as stack:
        replicas = [
            stack.enter_context(serving(hexpert, model, "--quiet", "--name", name)) for name in "ab"
        ]
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        text = Path(ROOT / "examples/haproxy.cfg").read_text()
        text = text.replace("127.0.0.1:8080", f"fd@{listener.fileno()}")
        for port, replica in zip((8081, 8082), replicas, strict=True):
            text = text.replace(f":{port} ", f":{replica.port} ")
        (folder / "haproxy.cfg").write_text(text)
        command = [haproxy, "-db", "-f", folder / "haproxy.cfg"]
        process = stack.enter_context(subprocess.Popen(command, pass_fds=[listener.fileno()]))
        stack.callback(process.kill)
        front = copy.copy(replicas[0])
        front.port = listener.getsockname()[1]
        listener.close()
        yield front


def as_parts(kind):
    return lambda text: [{"type": kind, "text": text}]


@pytest.mark.parametrize(
    ("path", "field", "system", "content"),
    [
        (CHAT, "messages", None, str),
        (CHAT, "messages", "system", str),
        (CHAT, "messages", "developer", as_parts("text")),
        (MESSAGES, "messages", None, as_parts("text")),
        (RESPONSES, "input", None, str),
        (RESPONSES, "input", "developer", as_parts("input_text")),
    ],
)
def test_a_conversation_stays_on_its_replica(cluster, path, field, system, content):
    limit = {"max_output_tokens" if path == RESPONSES else "max_tokens": 1}
    used = set()
    for conversation in range(CONVERSATIONS):
        history = [{"role": system, "content": content("Be brief.")}] if system else []
        replicas = set()
        for turn in range(3):
            history.append({"role": "user", "content": content(f'"{conversation}",\n{turn} é')})
            replicas.add(cluster.post(path, **{field: history}, **limit)["model"])
            history.append({"role": "assistant", "content": "ab"})
        assert len(replicas) == 1
        used |= replicas
    assert used == {"a", "b"}


def test_so_does_one_that_outgrows_the_buffer(cluster):
    for conversation in range(6):
        messages = [{"role": "user", "content": f"Number {conversation}"}]
        first = cluster.post(CHAT, messages=messages, max_tokens=1)
        long = cluster.post(CHAT, messages=messages, max_tokens=1, user="x" * (2 << 20))
        assert long["model"] == first["model"]


@pytest.mark.parametrize("streams", [False, True])
def test_a_response_is_continued_where_it_is_stored(cluster, streams):
    def ask(**body):
        body |= {"input": "Go on", "max_output_tokens": 1}
        if streams:
            return cluster.events(RESPONSES, **body)[-1]["response"]
        return cluster.post(RESPONSES, **body)

    firsts = [ask() for _ in range(CONVERSATIONS)]
    assert {first["model"] for first in firsts} == {"a", "b"}
    for first in firsts:
        second = ask(previous_response_id=first["id"])
        assert ask(previous_response_id=second["id"])["model"] == first["model"]
