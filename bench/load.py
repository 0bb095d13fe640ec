#!/usr/bin/env python3
"""Puts a running `hexpert serve` on this machine under load. It needs only the standard library.

speed  prints the tokens a second that N streaming clients get.
soak   sends many requests, some cut off, slow or malformed, and checks every reply against the one
       that the same request got alone. That holds on the CPU, and on CUDA under --exact.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import re
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
CHAT = "/v1/chat/completions"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "read", "é", "日本", "<|endoftext|>", "\n"]
MALFORMED = [
    b"",
    b'{"messages": [',
    b"[" * 500,
    b'{"messages": 3}',
    b'{"messages": [{"role": "user", "content": "\xff"}]}',
    b'{"messages": [{"role": "user", "content": "a"}], "temperature": -1}',
]


def post(path: str, body: Json | bytes) -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


@contextlib.asynccontextmanager
async def connect(port: int) -> AsyncIterator[Streams]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def status_of(response: bytes) -> int:
    return int(response[9:12] or 0)


def documents(response: bytes) -> list[Json]:
    """The body, or each event of a stream. No event spans two of HTTP's chunks."""
    if status_of(response) != 200:
        raise RuntimeError(f"the server answered {response[:600]!r}")
    head, _, body = response.partition(b"\r\n\r\n")
    if b"text/event-stream" not in head:
        return [json.loads(body)]
    if b"data: [DONE]" not in body:
        raise RuntimeError(f"a stream broke off: {body[-300:]!r}")
    return [json.loads(event) for event in re.findall(rb"^data: (\{.*)$", body, re.MULTILINE)]


# ---- Speed ----


async def timed_stream(port: int, body: Json) -> tuple[float, float, bytes]:
    """When the first event came and when the last did. Parsing waits until all is over."""
    async with connect(port) as (reader, writer):
        writer.write(post("/v1/completions", body))
        response = await reader.read(1 << 16)
        while b"data: " not in response and not reader.at_eof():
            response += await reader.read(1 << 16)
        first = time.perf_counter()
        response += await reader.read()
        return first, time.perf_counter(), response


async def speed(port: int, clients: int, options: argparse.Namespace) -> float:
    """Tokens after each client's first, over the time from the earliest first to the last."""
    body = {"max_tokens": options.tokens, "temperature": 1, "top_p": 0.9, "top_k": 0}
    body |= {"stream": True, "ignore_eos": True, "stream_options": {"include_usage": True}}
    prompts = [[random.randrange(2, 256) for _ in range(options.prompt)] for _ in range(clients)]
    bodies = [body | options.every | {"prompt": prompt} for prompt in prompts]
    bodies[0] |= options.first
    results = await asyncio.gather(*(timed_stream(port, each) for each in bodies))
    tokens = sum(documents(result[2])[-1]["usage"]["completion_tokens"] - 1 for result in results)
    return float(tokens / (max(r[1] for r in results) - min(r[0] for r in results)))


async def run_speed(options: argparse.Namespace) -> bool:
    for clients in map(int, options.clients.split(",")):
        rates = [await speed(options.port, clients, options) for _ in range(options.runs + 1)][1:]
        listed = ", ".join(f"{rate:.1f}" for rate in rates)
        print(f"{clients} clients: {sum(rates) / len(rates):.1f} tokens/s ({listed})")
    return True


# ---- Soak ----


def some_requests(rng: random.Random) -> list[Json]:
    """Conversations that share system prompts and earlier turns."""

    def says(role: str, words: int) -> Json:
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(1, words)))}

    systems = [says("system", 40) for _ in range(3)]
    requests = []
    for _ in range(12):
        messages = [rng.choice(systems)]
        for _ in range(4):
            messages = [*messages, says("user", 10)]
            request = {"messages": messages, "max_tokens": rng.randint(1, 40)}
            request |= {"seed": rng.randrange(99), "temperature": rng.choice([0, 1])}
            request |= rng.choice([{}, {}, {"n": 2}, {"stop": "a"}, {"frequency_penalty": 1}])
            requests.append(request)
            messages = [*messages, says("assistant", 10)]
    return requests


def texts_of(response: bytes) -> dict[int, str]:
    texts: dict[int, str] = collections.defaultdict(str)
    for document in documents(response):
        for choice in document["choices"]:
            text = (choice.get("message") or choice["delta"]).get("content") or ""
            texts[choice["index"]] += text + (choice["finish_reason"] or "")
    return texts


async def exchange(port: int, request: bytes, pause: float = 0) -> bytes:
    """With a pause, it sends and reads a little at a time."""
    async with connect(port) as (reader, writer):
        step = len(request) // 4 + 1 if pause else len(request)
        for start in range(0, len(request), step):
            writer.write(request[start : start + step])
            await asyncio.sleep(pause)
        response = b""
        while pause and (piece := await reader.read(1000)):
            response += piece
            await asyncio.sleep(pause / 10)
        return response + await reader.read()


async def one_request(port: int, rng: random.Random, body: Json, expected: dict[int, str]) -> str:
    request = post(CHAT, body | {"stream": rng.random() < 0.6})
    manner = rng.random()
    if manner < 0.2:
        async with connect(port) as (reader, writer):
            whole = rng.random() < 0.8
            writer.write(request if whole else request[: rng.randrange(len(request))])
            with contextlib.suppress(asyncio.TimeoutError, asyncio.IncompleteReadError):
                await asyncio.wait_for(reader.readexactly(rng.randrange(3000)), rng.random() / 2)
        return "cut off"
    if manner < 0.25:
        bad = rng.choice([b"NOT HTTP\r\n\r\n", *(post(CHAT, data) for data in MALFORMED)])
        return "malformed" if status_of(await exchange(port, bad)) in (400, 413) else "wrong"
    slow = manner < 0.3
    right = texts_of(await exchange(port, request, 0.05 * slow)) == expected
    return "wrong" if not right else "slow" if slow else "plain"


def resident_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


async def run_soak(options: argparse.Namespace) -> bool:
    rng = random.Random(options.seed)
    bodies = some_requests(rng)
    alone = [texts_of(await exchange(options.port, post(CHAT, body))) for body in bodies]
    outcomes: collections.Counter[str] = collections.Counter()
    numbers = iter(range(1, options.requests + 1))
    memory = []

    async def client() -> None:
        for number in numbers:
            index = rng.randrange(len(bodies))
            outcome = await one_request(options.port, rng, bodies[index], alone[index])
            outcomes[outcome] += 1
            if options.pid and number % max(options.requests // 10, 1) == 0:
                memory.append(resident_mib(options.pid))

    await asyncio.gather(*(client() for _ in range(int(options.clients))))
    print(", ".join(f"{outcomes[name]} {name}" for name in sorted({*outcomes, "wrong"})))
    if memory:
        print("MiB resident at each tenth:", " ".join(f"{mib:.1f}" for mib in memory))
    return outcomes["wrong"] == 0 and (not memory or memory[-1] <= 1.05 * memory[len(memory) // 2])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["speed", "soak"])
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--clients", default="64", help="for speed, a list such as 1,32")
    parser.add_argument("--prompt", type=int, default=1, help="speed: tokens in a prompt")
    parser.add_argument("--tokens", type=int, default=256, help="speed: tokens in a reply")
    for flag, whose in (("--every", "every request"), ("--first", "the first client's request")):
        parser.add_argument(
            flag, type=json.loads, default={}, metavar="JSON", help=f"speed: fields of {whose}"
        )
    parser.add_argument("--runs", type=int, default=3, help="speed: runs after one to warm up")
    parser.add_argument("--requests", type=int, default=5000, help="soak: how many")
    parser.add_argument("--pid", type=int, help="soak: the server's, to check that memory is flat")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    run = run_speed if options.mode == "speed" else run_soak
    return 0 if asyncio.run(run(options)) else 1


if __name__ == "__main__":
    sys.exit(main())
