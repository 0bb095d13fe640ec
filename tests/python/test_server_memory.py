"""What clients can make `hexpert serve` hold, and how it fares without memory or descriptors."""

import contextlib
import json
import multiprocessing
import os
import re
import resource
import socket
import string
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
from chat_support import says, tool
from conftest import PROGRAM
from families import FAMILIES
from serving import (
    CHAT,
    HEARD,
    MESSAGES,
    RESPONSES,
    TEXT,
    serving,
    spelled,
    wire,
    write_bigram_model,
    write_scripted_model,
)

MIB = 1 << 20
SHORT = {"prompt": "x", "max_tokens": 3}
COUNT = MESSAGES + "/count_tokens"
KEY = {"Authorization": "Bearer sesame"}
plain_build = pytest.mark.skipif(
    re.search(rb"__[at]san_init", PROGRAM.read_bytes()) is not None,
    reason="a sanitizer holds on to memory",
)


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    path = tmp_path_factory.mktemp("parrot") / "parrot.gguf"
    return write_scripted_model(path, {}, FAMILIES["qwen3"][1])


def head(length, *headers):
    return "\r\n".join(
        [f"POST {TEXT} HTTP/1.1", f"Content-Length: {length}", *headers, "", ""]
    ).encode()


def status_line(connection):
    with connection.makefile("rb") as stream:
        return int(stream.readline().split()[1])


def status_field(server, name):
    return int(
        re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
    )


def allow_only(server, more_bytes):
    """As `ulimit -v` does, above what the server has now."""
    limit = (status_field(server, "VmSize") << 10) + more_bytes
    resource.prlimit(server.process.pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


def test_a_large_request_is_refused_from_its_head(hexpert, parrot):
    with serving(hexpert, parrot, "--ctx", 64, "--api-key", "sesame") as server:
        for expect in ([], ["Expect: 100-continue"]):
            for length, key, status in [(MIB, [], 401), (33 * MIB, ["x-api-key: sesame"], 413)]:
                with server.connect() as connection:
                    connection.sendall(head(length, *expect, *key))
                    assert status_line(connection) == status
        with server.connect() as connection:
            connection.sendall(head(MIB, "Expect: 100-continue", "x-api-key: sesame"))
            assert status_line(connection) == 100
        assert server.ask(TEXT, b" " * 20 * MIB).status == 401, (
            "a client that sends all first sees it too"
        )
        assert server.ask(TEXT, SHORT, headers=KEY).status == 200


def test_uploads_share_one_budget_that_small_requests_pass(hexpert, parrot):
    with serving(hexpert, parrot, "--ctx", 64, "--max-body", 1) as server:
        with contextlib.ExitStack() as stack:
            for held in range(1, 5):
                stack.enter_context(server.connect()).sendall(head(MIB) + b" " * (MIB - 1))
                server.wait_for("body_bytes", lambda count, least=held * (MIB - 1): count >= least)
            refused = server.ask(TEXT, json.dumps(SHORT) + " " * (MIB // 2))
            assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
            assert server.post(TEXT, **SHORT)["choices"][0]["text"] == "xxx"
        server.wait_for("body_bytes", lambda count: count == 0)
        assert server.ask(TEXT, json.dumps(SHORT) + " " * (MIB // 2)).status == 200


def test_a_late_request_has_its_full_time(hexpert, parrot):
    with (
        serving(hexpert, parrot, "--ctx", 64, "--idle-timeout", 3) as server,
        server.connect() as connection,
    ):
        for part in (wire(TEXT, SHORT)[:9], wire(TEXT, SHORT)[9:]):
            time.sleep(1.7)
            connection.sendall(part)
        assert status_line(connection) == 200


def test_a_stream_that_is_not_read_pauses_and_then_goes_on(hexpert, parrot):
    tokens = 9000  # their events are more than the system's buffers hold
    with (
        serving(hexpert, parrot, "--ctx", 2 * tokens, "--parallel", 1) as server,
        socket.socket() as slow,
    ):
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slow.connect(("127.0.0.1", server.port))
        body = {
            "messages": [says("user", "a")],
            "max_tokens": tokens,
            "logprobs": True,
            "top_logprobs": 20,
            "stream": True,
        }
        slow.sendall(wire(CHAT, body, header="Connection: close"))
        server.wait_for("generated_tokens_total", lambda count: count > 0)
        assert server.post(TEXT, **SHORT)["choices"][0]["text"] == "xxx"
        assert (
            server.metric("generated_tokens_total") < tokens
            and server.metric("response_bytes") < MIB
        )
        with slow.makefile("rb") as stream:
            assert stream.read().count(b'"delta":{"content":":"}') == tokens


def test_without_descriptors_it_pauses_accepting(hexpert, parrot):
    with serving(hexpert, parrot, "--ctx", 64) as server:
        files = len(os.listdir(f"/proc/{server.process.pid}/fd"))
        before = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (files + 1, before[1]))
        with server.connect() as first, server.begin(TEXT, **SHORT) as second:
            switches = status_field(server, "\nvoluntary_ctxt_switches")
            while (
                status_field(server, "\nvoluntary_ctxt_switches") < switches + 3
            ):  # a spin never sleeps
                time.sleep(0.05)
            first.close()
            assert status_line(second) == 200
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, before)
    assert server.log.count("\n") < 5


@plain_build
def test_memory_follows_the_response_and_not_the_request(hexpert, parrot):
    with serving(hexpert, parrot, "--ctx", 2048, "--cache-tokens", 4096) as server:
        idle = server.peak_bytes()
        asked = {"messages": [says("user", "a")], "n": 128, "logprobs": True, "top_logprobs": 20}
        response = server.ask(CHAT, asked | {"max_tokens": 100})
        assert (
            response.status == 200
            and server.peak_bytes() - idle < 1.5 * len(response.data) + 8 * MIB
        )
        for path, body in [
            (TEXT, {"prompt": "a b " * 4_000_000}),
            (CHAT, {"messages": [says("user", "a b " * 4_000_000)]}),
        ]:
            assert server.post(path, 400, **body)["error"]["code"] == "context_length_exceeded"
        assert server.post(TEXT, 413, **SHORT, ignored=[{}] * 3_000_000)
        assert server.peak_bytes() - idle < 200 * MIB


@plain_build
def test_counting_tokens_is_bounded(hexpert, parrot):
    with serving(hexpert, parrot, "--ctx", 64) as server:
        idle = server.peak_bytes()
        for path, body, reason in [
            ("/tokenize", {"prompt": "ab" * 7_000_000}, "no break between words"),
            ("/tokenize", {"prompt": "a b " * 1_100_000}, "over 4194304 tokens"),
            (COUNT, {"messages": [says("user", "ab" * 1_100_000)]}, "no break between words"),
            (COUNT, {"messages": [says("user", "a b " * 3_500_000)]}, "256 MiB of memory"),
        ]:
            assert reason in server.post(path, 400, **body)["error"]["message"]
        assert server.post("/tokenize", prompt="ab" * (1 << 20))["count"] == 1 << 20
        assert server.peak_bytes() - idle < 350 * MIB


@plain_build
def test_counting_stops_when_its_client_leaves(hexpert, parrot):
    """The work is measured in the processor's time, which the machine's load leaves alone."""

    def ticks():
        return sum(map(int, Path(f"/proc/{server.process.pid}/stat").read_text().split()[13:15]))

    text = ("ab" * 500 + " ") * 8000
    with serving(hexpert, parrot, "--ctx", 64) as server:
        server.post("/tokenize", prompt=text)
        whole = ticks()
        with server.begin("/tokenize", prompt=text):
            while ticks() < 1.2 * whole:
                time.sleep(0.002)
        left = ticks()
        server.wait_for("body_bytes", lambda count: count == 0)
        assert ticks() - left < 0.3 * whole


@plain_build
def test_constraints_in_use_share_a_budget(hexpert, parrot):
    """Each request has one text, whose states stay within a few MiB however far it gets."""
    with serving(hexpert, parrot, "--ctx", MIB) as server:
        long = [{"type": "string", "minLength": 26_000_000 + i} for i in range(3)]  # 100 MiB each
        endless = {"prompt": "a", "max_tokens": MIB, "logprobs": 20, "stream": True}
        with contextlib.ExitStack() as unread:
            statuses = [
                status_line(unread.enter_context(server.begin(TEXT, **endless, json_schema=each)))
                for each in [*long, long[0]]
            ]
        assert statuses == [200, 200, 503, 200]
        server.wait_for("requests_running", lambda count: count == 0)
        assert server.post(TEXT, **SHORT, json_schema=long[2]), "the refusal was not kept"


@plain_build
def test_the_states_of_constrained_replies_share_a_budget(hexpert, parrot):
    """Every second mask of this pattern finds a new state for each letter."""
    pairs = "|".join(letter * 2 for letter in string.ascii_letters + string.digits)
    asked = {"prompt": "a", "max_tokens": 200, "guided_regex": f"({pairs}){{100}}"}
    with serving(hexpert, parrot, "--ctx", 256, "--parallel", 128) as server:
        idle = server.peak_bytes()
        assert "constraints" in server.post(TEXT, 503, **asked, n=128)["error"]["message"]
        assert 300 * MIB < server.peak_bytes() - idle < 450 * MIB
        server.wait_for("constraint_bytes", lambda count: count < 64 * MIB)
        assert len(server.post(TEXT, **asked)["choices"][0]["text"]) == 200


@plain_build
def test_a_stream_that_has_begun_has_a_larger_budget(hexpert, tmp_path):
    """The last events of a response add four copies of its text to the one that it holds."""
    word = "~" * 4096
    tokens = [("<|endoftext|>", 3), ("ab", 1), *((spelled([byte]), 1) for byte in range(256))]
    tokens.append((word, 4))
    same = np.eye(len(tokens), 288, dtype=np.float32)
    model = write_bigram_model(tmp_path / "wordy.gguf", tokens, same, 4 * same, HEARD + word)
    asked = {"input": "a", "stream": True, "store": False}
    with (
        serving(hexpert, model, "--ctx", 8192, "--idle-timeout", 600) as server,
        contextlib.ExitStack() as unread,
    ):
        for _ in range(6):
            holder = unread.enter_context(
                server.begin(RESPONSES, **asked, metadata={"a": "b" * 14 * MIB})
            )
            assert status_line(holder) == 200
        for total, is_refused in [(270 * MIB, False), (330 * MIB, True)]:
            words = int(total - server.metric("response_bytes")) // 5 // len(word)
            stream = server.ask(RESPONSES, asked | {"max_output_tokens": words}).data
            assert (b"too many large responses" in stream) == is_refused
            assert (b"event: response.incomplete" in stream) != is_refused


@plain_build
def test_failed_allocations_give_503(hexpert, parrot):
    text = "a b " * 500_000
    bodies = [
        ("/tokenize", {"prompt": text}),
        ("/tokenize", {"messages": [says("user", text)]}),
        (TEXT, {**SHORT, "ignored": [{}] * 130_000}),
        (TEXT, {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 60}),
    ]
    with serving(hexpert, parrot, "--ctx", 2048) as server:
        expected = [server.post(path, **body, seed=1) for path, body in bodies]
    statuses = set()
    for mebibytes in (1, 4, 12, 30):
        with serving(hexpert, parrot, "--ctx", 2048) as server:
            allow_only(server, mebibytes * MIB)
            for (path, body), right in zip(bodies, expected, strict=True):
                response = server.ask(path, body | {"seed": 1})
                statuses.add(response.status)
                given = json.loads(response.data)
                assert response.status == 503 or all(
                    given.get(key) == right.get(key) for key in ("tokens", "choices")
                ), given
            assert server.ask("/health").status == 200
    assert statuses == {200, 503}


def pressing_loads():
    """Requests that each press another limit: of bodies, JSON, responses, counting, templates and
    compiling. The small ones keep the two threads for small bodies busy."""
    question = {"messages": [says("user", "a")]}
    big_tool = tool("f", "", **{f"p{i}": {"type": "string"} for i in range(20)})
    likeliest = {"n": 100, "logprobs": True, "top_logprobs": 20, "max_tokens": 100}
    return [
        (TEXT, {"prompt": "a b " * 4_000_000}),
        (TEXT, {**SHORT, "ignored": [{"a": 1, "b": 2}] * 130_000 + [0] * 600_000}),
        *[(CHAT, {**question, "tools": [big_tool], **likeliest})] * 2,
        (RESPONSES, {"input": "a", "metadata": {"a": "b" * 15 * MIB}, "max_output_tokens": 9}),
        (COUNT, {"messages": [says("user", "ab" * 1_000_000 + " a b" * 1_000_000)]}),
        (RESPONSES, {"input": "a", "tools": [{"type": "custom", "name": "a"}] * 30_000}),
        *[(COUNT, {"messages": [says("user", "ab" * 500_000)]})] * 2,
        (TEXT, {**SHORT, "guided_regex": "(a|b)*a(a|b){22}"}),
        (TEXT, {**SHORT, "json_schema": {"type": "string", "minLength": 30_000_000}}),
    ]


def watch_health(server, done, slowest):
    """Times /health, and the work of the event loop meanwhile. It runs in a process of its own."""

    def clocks():
        work = Path(f"/proc/{server.process.pid}/schedstat").read_text().split()[0]
        return time.perf_counter() * 1e3, int(work) / 1e6

    while not done.wait(0.01):
        before = clocks()
        assert server.ask("/health").status == 200
        slowest[:] = [max(m, b - a) for m, a, b in zip(slowest, before, clocks(), strict=True)]


@plain_build
@pytest.mark.heavy
def test_every_limit_pressed_at_once(hexpert, parrot):
    """The cap is the total that docs/server.md states. With -s it prints the figures there."""
    fork = multiprocessing.get_context("fork")
    done, slowest = fork.Event(), fork.Array("d", 2)
    loads = [(path, json.dumps(body)) for path, body in pressing_loads()]
    options = ["--ctx", 2048, "--idle-timeout", 600]
    unread = {"prompt": "x", "max_tokens": 2000, "logprobs": 20, "stream": True}
    with serving(hexpert, parrot, *options) as server, contextlib.ExitStack() as stack:
        idle = status_field(server, "VmSize")
        allow_only(server, 3072 * MIB)
        watcher = fork.Process(target=watch_health, args=(server, done, slowest))
        watcher.start()
        stack.callback(watcher.kill)

        def press(path, body):
            while (response := server.ask(path, body)).status in (429, 503):
                assert b"out of memory" not in response.data and b"no memory" not in response.data
                if b"constraints" in response.data:
                    return
                time.sleep(0.5)
            assert response.status in (200, 400)

        unseen = {
            "type": "function_call_output",
            "call_id": "1",
            "output": [{"type": "a" * MIB}] * 15,
        }
        for _ in range(4):  # which fill the store
            server.post(RESPONSES, input=[unseen], max_output_tokens=1)
        for _ in range(200):
            stack.enter_context(server.connect()).sendall(head(MIB) + b" " * 60_000)
        for i in range(2):
            schema = {"type": "string", "minLength": 26_000_000 + i}
            holder = stack.enter_context(server.begin(TEXT, **unread, n=8, json_schema=schema))
            assert status_line(holder) == 200
        for _ in range(20):
            stack.enter_context(server.begin(TEXT, **unread))
        for _ in range(3):
            large = {"input": "a", "metadata": {"a": "b" * 15 * MIB}, "stream": True}
            assert status_line(stack.enter_context(server.begin(RESPONSES, **large))) == 200
        server.wait_for("constraint_bytes", lambda count: count > 198 * MIB)
        with ThreadPoolExecutor(len(loads)) as pool:
            pressing = [pool.submit(press, *load) for load in loads]
            while wait(pressing, timeout=0.1).not_done:
                assert server.post(TEXT, **SHORT)["choices"][0]["text"] == "xxx"
            [future.result() for future in pressing]
        done.set()
        watcher.join()
        assert watcher.exitcode == 0
        peak = (status_field(server, "VmPeak") - idle) >> 10
    print(f"{peak} MiB; /health in {slowest[0]:.0f} ms, of which the loop ran {slowest[1]:.0f}")
