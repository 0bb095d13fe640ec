"""Starts `hexpert serve` on loopback for a test, and makes small models for it."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import time
from pathlib import Path

import anthropic
import gguf
import numpy as np
import openai
import tokenizers
from tiny_models import DEVICE

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES, EMBEDDINGS = "/v1/responses", "/v1/messages", "/v1/embeddings"

# For the tiny random models. Like many real templates, it starts with the token that the tokenizer
# also adds, and opens the reply with text that later turns leave out.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "assistant:{{ opening }}"
)
HEARD = "{{ messages[0].content[:8] }}"  # a template that shows none of the user's text is refused


class Server:
    def __init__(self, process):
        self.process = process
        self.log = ""
        while not (found := re.search(r"listening at http://127.0.0.1:(\d+)/v1\n", self.log)):
            line = process.stderr.readline()
            assert line, f"the server did not start: {self.log}"
            self.log += line
        self.port = int(found[1])

    def client(self, key="none"):
        url = f"http://127.0.0.1:{self.port}/v1"
        direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)

    def anthropic(self, key="none"):
        url = f"http://127.0.0.1:{self.port}"
        direct = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, http_client=direct)

    def ask(self, path, body=None, method=None, headers=None):
        """Gives the response, with its body as `data`."""
        data = json.dumps(body) if isinstance(body, dict) else body
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        with contextlib.closing(connection):
            connection.request(
                method or ("GET" if data is None else "POST"), path, data, headers or {}
            )
            response = connection.getresponse()
            response.data = response.read()
        return response

    def post(self, path, status=200, **body):
        response = self.ask(path, body)
        assert response.status == status, response.data
        return json.loads(response.data)

    def events(self, path, **body):
        """The JSON of a stream's events. Any name that an event has must be its type."""
        response = self.ask(path, {**body, "stream": True})
        assert response.status == 200, response.data
        found = re.findall(r"^(?:event: (.*)\n)?data: (\{.*)\n\n", response.data.decode(), re.M)
        assert all(name == json.loads(data).get("type", "") for name, data in found)
        return [json.loads(data) for _, data in found]

    def peak_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def begin(self, path, **body):
        """Sends a request, and gives its socket."""
        connection = self.connect()
        connection.sendall(wire(path, body))
        return connection

    def metric(self, name):
        text = self.ask("/metrics").data.decode()
        return float(re.search(rf"^hexpert_{name} (.*)$", text, re.MULTILINE)[1])

    def wait_for(self, name, condition):
        deadline = time.monotonic() + 60
        while not condition(self.metric(name)):
            assert time.monotonic() < deadline, f"{name} stays at {self.metric(name)}"
            time.sleep(0.005)


def wire(path, body, version="1.1", header="Host: localhost"):
    data = json.dumps(body)
    head = f"POST {path} HTTP/{version}\r\n{header}\r\nContent-Length: {len(data)}\r\n"
    return f"{head}\r\n{data}".encode()


@contextlib.contextmanager
def serving(hexpert, model, *options, env=None):
    """The server must end cleanly on SIGTERM, which is where sanitizers report leaks."""
    command = [hexpert.path, "serve", model, "--port", 0, "-t", 1, "--device", DEVICE, *options]
    with subprocess.Popen(
        list(map(str, command)), stderr=subprocess.PIPE, text=True, env=hexpert.environment(env)
    ) as process:
        try:
            server = Server(process)
            yield server
            process.terminate()
            server.log += process.communicate(timeout=60)[1]
            assert process.returncode == 0, server.log
        finally:
            process.kill()


def as_pieces(reply):
    """Markers become control tokens, and the text between them tokens of three bytes."""
    pieces = []
    for i, part in enumerate(re.split(r"(<[|｜][^<>]*>|<\w+\|>|\[[A-Z_]+\])", reply)):
        data = part.encode()
        pieces += [part] if i % 2 else [data[at : at + 3] for at in range(0, len(data), 3)]
    return pieces


def spelled(piece):
    """Bytes in the alphabet of byte-level BPE."""
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    others = [byte for byte in range(256) if chr(byte) not in alphabet]
    return "".join(chr(256 + others.index(b)) if b in others else chr(b) for b in piece)


def write_scripted_model(path, scripts, template):
    """A model that answers a prompt ending in `@NAME@` with the pieces of scripts[NAME] and an
    end token. A str is a control token, and bytes are an ordinary one. After any other prompt it
    repeats the last token forever. Its one layer does nothing, so each token decides the next."""
    tokens = [("<|endoftext|>", 3), ("ab", 1)]
    follower = [0, 1]
    for name, pieces in scripts.items():
        tokens.append((f"@{name}@", 4))
        tokens += [(p, 3) if isinstance(p, str) else (spelled(p), 1) for p in pieces]
        follower += [*range(len(follower) + 1, len(tokens)), 0]
    follower += range(len(tokens), len(tokens) + 256)
    tokens += [(spelled([byte]), 1) for byte in range(256)]  # last, to outrank equal pieces
    width = 32 * (len(tokens) // 32 + 1)
    embedding = np.eye(len(tokens), width, dtype=np.float32)
    output = np.zeros_like(embedding)
    output[follower, range(len(tokens))] = 4
    template = template if "messages" in template else HEARD + template
    return write_bigram_model(path, tokens, embedding, output, template)


def write_bigram_model(path, tokens, embedding, output, template):
    """`tokens` are spellings and types, and begin with the end token and "ab"."""
    width = embedding.shape[1]
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": 1, "context_length": 1 << 20, "embedding_length": width}
    sizes |= {"feed_forward_length": 32, "attention.head_count": 1, "attention.head_count_kv": 1}
    for key, size in (sizes | {"attention.key_length": 32, "attention.value_length": 32}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([spelling for spelling, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(0)
    writer.add_chat_template(template)
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up", "attn_output", "ffn_down"):
        shape = (width, 32) if name in ("attn_output", "ffn_down") else (32, width)
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
