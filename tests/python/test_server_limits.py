"""How `hexpert serve` treats connections: access, limits, clients that leave, and shutting down."""

import contextlib
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy_models
import openai
import pytest
import tiny_models
from chat_support import says, tool
from conftest import ROOT
from families import FAMILIES
from serving import CHAT, RESPONSES, TEMPLATE, TEXT, serving, wire, write_scripted_model

CONTEXT = 1 << 20
ENDLESS = {"prompt": "x", "max_tokens": CONTEXT}
SHORT = {"prompt": "x", "max_tokens": 3}
BROWSER = {"Accept": "text/html,*/*;q=0.8"}


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """A model that repeats the last token, for far longer than any test lasts."""
    return write_scripted_model(tmp_path_factory.mktemp("parrot") / "parrot.gguf", {}, "x")


@pytest.fixture(scope="module")
def server(hexpert, parrot):
    limits = ["--parallel", 2, "--max-queue", 1, "--max-body", 1, "--cors", "http://a.test,app://b"]
    with serving(hexpert, parrot, "--ctx", CONTEXT, *limits) as running:
        yield running


def read_to_end(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read()


def error_of(response):
    error = json.loads(response.data)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return response.status, error["code"]


def test_plain_routes(server):
    assert json.loads(server.ask("/health").data) == {"status": "ok"}
    assert server.ask("/health", method="HEAD").status == 200
    assert server.client().models.retrieve("any").id == "parrot.gguf"
    unknown = server.ask("/v1/images", {})
    assert error_of(unknown) == (404, "unknown_url") and b"/v1/responses, " in unknown.data
    assert error_of(server.ask(CHAT)) == (405, None)
    for line in server.ask("/metrics").data.decode().splitlines():
        assert re.fullmatch(
            r'# (HELP|TYPE) hexpert_\w+ .+|hexpert_\w+(\{\w+="\w+"\})? [\d.]+', line
        )


def test_bodies_that_are_too_large_too_deep_or_no_json(server):
    for body in (b"", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "x"} x'):
        assert error_of(server.ask(TEXT, body)) == (400, "invalid_json")
    assert error_of(server.ask(TEXT, b" " * (1 << 20) + b"{}")) == (413, "request_too_large")
    assert error_of(server.ask(TEXT, b" " * (3 << 20))) == (413, "request_too_large")
    assert error_of(server.ask(TEXT, iter([b" " * (1 << 19)] * 6))) == (413, "request_too_large")
    assert error_of(server.ask(TEXT, {**SHORT, "x": [{}] * 140_000})) == (413, "request_too_large")
    assert server.ask("/health", headers={f"a{i}": "b" for i in range(100)}).status == 431
    assert error_of(server.ask(TEXT, {**SHORT, "n": 4})) == (400, "invalid_value")
    for depth, status in [(63, 200), (64, 413)]:
        body = '\ufeff{"prompt": "[\\"[", "x": ' + "[" * depth + "]" * depth + "}"
        assert server.ask(TEXT, body.encode()).status == status


def test_cors_only_for_the_named_origins(server):
    asked = {"Origin": "app://b", "Access-Control-Request-Headers": "authorization, x-stainless-os"}
    preflight = server.ask(CHAT, method="OPTIONS", headers=asked)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (204, "app://b")
    assert "x-stainless-os" in preflight.headers["Access-Control-Allow-Headers"]
    allowed = server.ask(TEXT, {**SHORT, "stream": True}, headers={"Origin": "http://a.test"})
    assert allowed.headers["Access-Control-Allow-Origin"] == "http://a.test"
    for origin in ("http://a.test.other.test", "http://a.tes", "null"):
        refused = server.ask(TEXT, SHORT, headers={"Origin": origin})
        assert error_of(refused) == (403, "origin_not_allowed")
        assert "Access-Control-Allow-Origin" not in refused.headers


def test_the_page_is_for_browsers_and_the_same_as_its_source(server):
    for method in ("GET", "POST"):
        assert error_of(server.ask("/", method=method)) == (404, "unknown_url")
    for source in (ROOT / "tools/page").iterdir():
        path = "/" if source.name == "index.html" else f"/page/{source.name}"
        response = server.ask(path, headers=BROWSER)
        assert response.data == source.read_bytes()
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
        assert response.headers["X-DNS-Prefetch-Control"] == "off"
    for path in ("/page/", "/page/none.js", "/page/../page/main.js"):
        assert error_of(server.ask(path, headers=BROWSER)) == (404, "unknown_url")


def test_its_own_origin_is_allowed_unless_any_site_could_have_that_name(server):
    def statuses(host, origin=None):
        headers = {"Host": host, "Origin": origin or f"http://{host}"}
        large = json.dumps(SHORT) + " " * 100_000  # which is checked from its head
        return {server.ask(TEXT, body, headers=headers).status for body in (SHORT, large)}

    for host in ("127.0.0.1:8080", "LocalHost:80", "localhost", "[::1]:8080", "a.test"):
        assert statuses(host) == {200}
        assert server.ask("/", headers={"Host": host, **BROWSER}).status == 200
    for host in ("b.test:8080", "localhost.b.test", "127.0.0.1.b.test:8080", "[b.test]"):
        assert statuses(host) == {403}
        assert server.ask("/", headers={"Host": host, **BROWSER}).status == 403
        assert server.ask(TEXT, SHORT, headers={"Host": host}).status == 200, "it is no page"
    for origin in ("http://localhost:8081", "http://localhost", "http://b.test:8080", "null"):
        assert statuses("localhost:8080", origin) == {403}


def test_the_api_key(hexpert, parrot):
    with serving(hexpert, parrot, env={"HEXPERT_API_KEY": "sesame"}) as server:
        assert (
            server.client("sesame").completions.create(model="", **SHORT).choices[0].text == "xxx"
        )
        for key in ("sesam", "sesamesesame", "Sesame"):
            with pytest.raises(openai.AuthenticationError):
                server.client(key).models.list()
        assert server.anthropic("sesame").messages.count_tokens(
            model="", messages=[says("user", "a")]
        )
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic("sesam").messages.count_tokens(model="", messages=[says("user", "a")])
        assert error_of(server.ask("/metrics")) == (401, "invalid_api_key")
        assert error_of(server.ask("/")) == (401, "invalid_api_key")
        assert server.ask("/health").status == server.ask("/", headers=BROWSER).status == 200
        assert server.ask("/health", headers={"Origin": "http://a.test"}).status == 403
    assert "sesame" not in server.log


def test_a_line_is_logged_for_each_request_without_its_text(hexpert, parrot):
    for options, lines in [([], 2), (["--quiet"], 0)]:
        with serving(hexpert, parrot, "--ctx", 64, *options) as server:
            server.post(TEXT, prompt="secret", max_tokens=3)
            server.ask("/secret")
        logged = server.log.partition("/v1\n")[2]
        assert logged.count("\n") == lines and "secret" not in logged
        line = r"/v1/completions 200 in \d+ ms, 6 tokens in \(0 cached\), 3 out, the first .* ms"
        assert re.fullmatch(rf"({line}\n\(no route\) 404 in \d+ ms\n)?", logged)


def test_without_ctx_a_request_may_use_the_models_whole_context(hexpert, parrot):
    with serving(hexpert, parrot) as server:
        assert server.client().models.retrieve("any").max_model_len == CONTEXT


def test_the_warning_about_listening_beyond_loopback(hexpert, tmp_path):
    """The model is missing, so the program ends before it listens anywhere."""

    def warns(*options):
        return "warning: " in hexpert("serve", tmp_path / "none.gguf", *options, status=1).stderr

    assert warns("--host", "0.0.0.0") and warns("--host", "::")
    assert not warns("--host", "0.0.0.0", "--api-key", "k")
    assert not warns() and not warns("--host", "::1")
    assert "empty" in hexpert("serve", tmp_path / "none.gguf", "--api-key", "", status=2).stderr


def test_a_port_in_use(hexpert, server, parrot):
    assert "--port" in hexpert("serve", parrot, "--port", server.port, status=1).stderr


def test_pipelined_requests_and_old_clients(server):
    last = wire(TEXT, SHORT, header="Connection: close")
    with server.connect() as connection:
        connection.sendall(wire(TEXT, {**SHORT, "max_tokens": 2000}))
        server.wait_for("steps_total", lambda steps: steps > 0)
        connection.sendall(wire(TEXT, {**SHORT, "stream": True}) + last)
        assert read_to_end(connection).count(b"HTTP/1.1 200 OK") == 3
    connection = server.connect()
    connection.sendall(wire(TEXT, {**SHORT, "stream": True}, "1.0", "Connection: keep-alive"))
    assert read_to_end(connection).endswith(b"data: [DONE]\n\n")


def test_a_client_that_leaves_cancels_its_own_request_alone(server):
    def expect(running, waiting):
        server.wait_for("requests_running", lambda count: count == running)
        server.wait_for("requests_waiting", lambda count: count == waiting)

    expect(0, 0)
    with server.begin(TEXT, **ENDLESS):
        with server.begin(TEXT, **ENDLESS, stream=True):
            expect(2, 0)
            with server.begin(TEXT, **ENDLESS):
                expect(2, 1)
                full = server.ask(TEXT, SHORT)
                assert error_of(full) == (429, "queue_full") and full.headers["Retry-After"]
            expect(2, 0)
        expect(1, 0)
        with server.begin(TEXT, prompt="y" * 900_000):  # leaves during its prefill
            expect(2, 0)
        expect(1, 0)
        after = server.post(TEXT, prompt="y" * 40, max_tokens=3)
        assert after["choices"][0]["text"] == "yyy"
        assert after["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    expect(0, 0)
    assert server.metric("processed_tokens_total") < 900_000


def costly(length):
    """A pattern whose DFA has two to the power of `length` states."""
    return {"prompt": "x", "max_tokens": 1, "guided_regex": f"(a|b)*a(a|b){{{length}}}"}


@pytest.mark.slow
def test_costly_constraints_hold_up_no_others(hexpert, parrot):
    with serving(hexpert, parrot, "--ctx", 64) as server:
        with contextlib.ExitStack() as stack:
            for length in range(22, 42):
                stack.enter_context(server.begin(TEXT, **costly(length)))
            server.wait_for("requests_compiling", lambda count: count > 10)
            assert server.post(TEXT, **SHORT)["choices"][0]["text"] == "xxx"
            assert server.post(TEXT, **SHORT, guided_regex="yz")["choices"][0]["text"] == "yz"
            assert server.post(TEXT, 400, **SHORT, guided_regex="(")
            assert server.metric("requests_compiling") > 0
        server.wait_for("requests_compiling", lambda count: count == 0)
        assert server.metric("compilations_total") < 22, "those whose clients left are dropped"


@pytest.mark.parametrize(
    ("length", "status"), [(2, 200), (13, 200), pytest.param(22, 400, marks=pytest.mark.slow)]
)
def test_a_constraint_is_compiled_once(hexpert, parrot, length, status):
    with serving(hexpert, parrot, "--ctx", 64) as server, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: server.post(TEXT, status, **costly(length)), range(6)))
        assert server.metric("compilations_total") == 1
    for reply in replies:
        if status == 200:
            assert reply["choices"][0]["text"] in ("a", "b", "ab")
        else:
            assert reply["error"]["message"].startswith("`guided_regex` can't be enforced")


def test_a_constraint_depends_on_the_tools_that_may_not_be_called(hexpert, tmp_path):
    model = write_scripted_model(tmp_path / "caller.gguf", {}, FAMILIES["qwen3"][1])
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "f"}}]}
    asked = {"messages": [says("user", "a")], "max_tokens": 1, "guided_regex": "a"}
    asked["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    with serving(hexpert, model, "--ctx", 1024) as server:
        for other in "ghg":
            server.post(CHAT, **asked, tools=[tool("f", ""), tool(other, "")])
        assert server.metric("compilations_total") == 2


@pytest.mark.slow
def test_a_small_request_may_need_much_of_its_template(hexpert, parrot, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% for i in range(size) %}{% set _ = 'a' * 250000 %}{% endfor %}abc")
    with serving(hexpert, parrot, "--ctx", 64, "--template", template) as server:
        asked = {"messages": [says("user", "a")], "input": "a", "max_output_tokens": 1}
        much, too_much = ({"chat_template_kwargs": {"size": size}} for size in (100, 300))  # MB
        assert server.post("/tokenize", **asked, **much)["count"] == 2
        assert server.post(RESPONSES, **asked, **much)["usage"]["input_tokens"] == 2
        assert "256 MiB" in server.post(CHAT, 400, **asked, **too_much)["error"]["message"]


def test_the_limits_on_connections_and_idle_time(hexpert, parrot):
    with serving(hexpert, parrot, "--max-connections", 2) as server:
        with server.connect(), server.connect():
            assert error_of(server.ask("/health")) == (429, "too_many_connections")
        while server.ask("/health").status != 200:
            pass
    options = ["--ctx", CONTEXT, "--idle-timeout", 1]
    with serving(hexpert, parrot, *options) as server, contextlib.ExitStack() as stack:
        stack.enter_context(server.begin(TEXT, **ENDLESS))
        stack.enter_context(server.begin(TEXT, **ENDLESS, stream=True, logprobs=20))  # never read
        silent, unfinished, kept = server.connect(), server.connect(), server.begin(TEXT, **SHORT)
        unfinished.sendall(wire(TEXT, SHORT)[:-1])
        assert read_to_end(silent) == read_to_end(unfinished) == b""
        assert b"xxx" in read_to_end(kept)
        server.wait_for("requests_cancelled_total", lambda count: count == 1)
        server.wait_for("requests_running", lambda count: count == 1)


def test_sigterm_lets_running_requests_finish(hexpert, parrot):
    with serving(hexpert, parrot, "--ctx", CONTEXT, "--parallel", 1) as server:
        blocker, idle = server.begin(TEXT, **ENDLESS), server.connect()
        server.wait_for("requests_running", lambda count: count == 1)
        queued = server.begin(TEXT, prompt="x", max_tokens=500)
        server.wait_for("requests_waiting", lambda count: count == 1)
        server.process.terminate()
        with pytest.raises(ConnectionError):
            while True:
                server.ask("/health")
        idle.sendall(wire(TEXT, SHORT))
        assert read_to_end(idle).startswith(b"HTTP/1.1 503")
        blocker.close()
        assert b'"' + b"x" * 500 + b'"' in read_to_end(queued)
        assert server.process.wait(60) == 0


@pytest.mark.skipif(tiny_models.DEVICE != "cpu", reason="only the CPU is always exact")
def test_a_short_load_run(hexpert, tmp_path):
    numpy_models.build("qwen3", tmp_path, num_hidden_layers=1)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    with serving(hexpert, tmp_path, "--cache-tokens", 2048) as server:
        command = [sys.executable, ROOT / "bench/load.py", f"--port={server.port}"]
        soak = subprocess.check_output([*command, "soak", "--requests=150"], text=True)
        assert "0 wrong" in soak and "cut off" in soak
        speed = subprocess.check_output([*command, "speed", "--clients=2", "--tokens=9"], text=True)
        assert speed.startswith("2 clients: ")
        both = ["compare", f"--against={server.port}", "--clients=2", "--tokens=9", "--runs=1"]
        ratios = subprocess.check_output([*command, *both, "--long-prompt=30"], text=True)
        assert ratios.startswith("2 clients: ") and ratios.endswith("to the first token\n")
        uneven = ["traffic", "--clients=3", "--prompt=20", "--tokens=30", "--seconds=0.5"]
        traffic = subprocess.check_output([*command, *uneven], text=True)
        assert traffic.startswith("3 clients, ") and "nan" not in traffic
        server.wait_for("requests_running", lambda count: count == 0)
