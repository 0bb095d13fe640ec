#!/usr/bin/env python3
"""Puts a running `hexpert serve` on this machine under load. It needs only the standard library.

speed    prints the tokens a second that N streaming clients get.
traffic  has each client send one request after another, with prompts and replies of uneven length,
         and prints the tokens a second and the latencies.
compare  sends the same requests to two servers in turns, and prints the ratios of their speeds and
         of their times to the first token.
soak     sends many requests, some cut off, slow or malformed, and checks every reply against the
         one that the same request got alone. That holds on the CPU, and on CUDA under --exact.
"""

import argparse
import asyncio
import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import random
import re
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
CHAT = "/v1/chat/completions"
STREAMED: Json = {"temperature": 1, "top_p": 0.9, "top_k": 0, "ignore_eos": True, "stream": True}
STREAMED |= {"stream_options": {"include_usage": True}}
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
    body = {"max_tokens": options.tokens or 256, **STREAMED}
    prompts = [random.choices(range(2, 256), k=options.prompt or 1) for _ in range(clients)]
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


# ---- Two servers ----


async def first_token_seconds(port: int, tokens: int) -> float:
    body = {"prompt": random.choices(range(2, 256), k=tokens), "max_tokens": 1, **STREAMED}
    sent = time.perf_counter()
    first, _, response = await timed_stream(port, body)
    documents(response)
    return first - sent


async def ratios(options: argparse.Namespace, measure: Callable[[int], Awaitable[float]]) -> str:
    """After a round to warm up. Each server goes first in every other one."""
    found = []
    for number in range(options.runs + 1):
        order = 1 if number % 2 else -1
        figures = []
        for port in (options.port, options.against)[::order]:
            random.seed(f"{options.seed} {number}")
            figures.append(await measure(port))
        found.append((figures[0] / figures[1]) ** order)
    ranked = sorted(found[1:])
    return f"{statistics.median(ranked):.3f} ({ranked[0]:.3f} to {ranked[-1]:.3f})"


async def run_compare(options: argparse.Namespace) -> bool:
    for clients in map(int, options.clients.split(",")):
        rate = functools.partial(speed, clients=clients, options=options)
        print(f"{clients} clients: {await ratios(options, rate)} times the speed", flush=True)
    wait = functools.partial(first_token_seconds, tokens=options.long_prompt)
    print(f"{await ratios(options, wait)} times as long to the first token")
    return True


# ---- Traffic ----


@dataclasses.dataclass
class Exchange:
    """One streamed request, with the time of each event that had a token."""

    sent: float
    arrivals: list[float]
    prompt_tokens: int
    reply_tokens: int


def uneven_length(rng: random.Random, median: int, spread: float, most: int) -> int:
    return min(math.ceil(rng.lognormvariate(math.log(median), spread)), most)


def uneven_request(rng: random.Random, options: argparse.Namespace) -> Json:
    """Lengths are log-normal. The prompts are random, so that the prefix cache saves nothing."""
    prompt, reply = options.prompt or 340, options.tokens or 150
    return {
        "prompt": rng.choices(range(2, 256), k=uneven_length(rng, prompt, 0.9, 9 * prompt)),
        "max_tokens": uneven_length(rng, reply, 0.7, 4 * reply),
        **STREAMED,
        **options.every,
    }


async def timed_events(port: int, body: Json) -> Exchange:
    """A token that ends inside a character has no event, so the next gap includes its time."""
    pieces: list[bytes] = []
    arrivals: list[float] = []
    sent = time.perf_counter()
    async with connect(port) as (reader, writer):
        writer.write(post("/v1/completions", body))
        while piece := await reader.read(1 << 16):
            pieces.append(piece)
            arrivals += [time.perf_counter()] * piece.count(b'"finish_reason":null')
    usage = documents(b"".join(pieces))[-1]["usage"]
    arrivals = arrivals or [time.perf_counter()]
    return Exchange(sent, arrivals, usage["prompt_tokens"], usage["completion_tokens"])


def median_and_p99(seconds: list[float]) -> str:
    ranked = sorted(seconds) or [math.nan]
    return " / ".join(f"{1e3 * ranked[len(ranked) * share // 100]:.1f}" for share in (50, 99))


async def traffic(clients: int, options: argparse.Namespace) -> str:
    """Rates are over the whole run, with the time in which the last replies end."""
    start = time.perf_counter()
    exchanges: list[Exchange] = []

    async def client(number: int) -> None:
        rng = random.Random(f"{options.seed} {clients} {number}")
        while time.perf_counter() < start + options.seconds:
            exchanges.append(await timed_events(options.port, uneven_request(rng, options)))

    await asyncio.gather(*map(client, range(clients)))
    elapsed = time.perf_counter() - start
    firsts = [each.arrivals[0] - each.sent for each in exchanges]
    gaps = [b - a for each in exchanges for a, b in itertools.pairwise(each.arrivals)]
    return (
        f"{clients} clients, {len(exchanges)} requests: "
        f"{sum(each.reply_tokens for each in exchanges) / elapsed:.0f} tokens/s out, "
        f"{sum(each.prompt_tokens for each in exchanges) / elapsed:.0f} in; median / p99 ms "
        f"to the first token {median_and_p99(firsts)}, between tokens {median_and_p99(gaps)}"
    )


async def run_traffic(options: argparse.Namespace) -> bool:
    for clients in map(int, options.clients.split(",")):
        print(await traffic(clients, options), flush=True)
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
    modes = {"speed": run_speed, "compare": run_compare, "traffic": run_traffic, "soak": run_soak}
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--clients", default="64", help="but for soak, a list such as 1,32")
    parser.add_argument(
        "--prompt", type=int, help="its tokens (speed: 1; traffic: a median of 340)"
    )
    parser.add_argument(
        "--tokens", type=int, help="a reply's (speed: 256; traffic: a median of 150)"
    )
    for flag, what in (
        ("--every", "speed and traffic: fields of every request"),
        ("--first", "speed: fields of the first client's request"),
    ):
        parser.add_argument(flag, type=json.loads, default={}, metavar="JSON", help=what)
    parser.add_argument(
        "--seconds", type=float, default=10, help="traffic: how long requests start"
    )
    parser.add_argument("--runs", type=int, default=3, help="timed runs, after one to warm up")
    parser.add_argument("--against", type=int, metavar="PORT", help="compare: the other server")
    parser.add_argument(
        "--long-prompt", type=int, default=4096, help="compare: tokens before the timed first one"
    )
    parser.add_argument("--requests", type=int, default=5000, help="soak: how many")
    parser.add_argument("--pid", type=int, help="soak: the server's, to check that memory is flat")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.mode == "compare" and not options.against:
        parser.error("compare needs --against")
    return 0 if asyncio.run(modes[options.mode](options)) else 1


if __name__ == "__main__":
    sys.exit(main())
