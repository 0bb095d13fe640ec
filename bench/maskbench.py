"""Runs MaskBench on hexpert's token masks and on llguidance's, side by side.

    maskbench.py build/tests/libtime_masks.so jsonschemabench/maskbench/data tokenizer.model

The data is from github.com/guidance-ai/jsonschemabench, and Llama 3's tokenizer.model from the
llama-models package. It also needs the packages llguidance and tiktoken.

A schema passes if it compiles, and all its valid instances and no invalid one get through.
Each instance starts a new matcher. A token's time is that of its mask and of taking it, in this
thread's CPU time, over the tokens that both engines were asked about.
"""

import argparse
import base64
import ctypes
import json
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import llguidance  # type: ignore[import-not-found, unused-ignore]
import numpy as np
import tiktoken  # type: ignore[import-not-found, unused-ignore]

PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
END = "<|eot_id|>"


class Spelling(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_char_p), ("length", ctypes.c_size_t), ("role", ctypes.c_int))


class Hexpert:
    def __init__(self, module: Path, ranks: dict[bytes, int], mask: np.ndarray) -> None:
        self.library = ctypes.CDLL(str(module))
        for name in ("load", "compile", "reset", "fill", "advance"):
            getattr(self.library, f"masks_{name}").restype = ctypes.c_char_p
        texts = [Spelling(text, len(text), 0) for text in sorted(ranks, key=ranks.__getitem__)]
        self.tokens = (Spelling * (len(ranks) + 1))(*texts, Spelling(b"", 0, 2))
        self.mask = ctypes.c_void_p(mask.ctypes.data)
        self.check(self.library.masks_load(self.tokens, len(self.tokens)))

    @staticmethod
    def check(error: bytes | None) -> None:
        if error:
            raise ValueError(error.decode(errors="replace"))

    def compile(self, schema: str) -> None:
        self.check(self.library.masks_compile(schema.encode()))

    def reset(self) -> None:
        self.check(self.library.masks_reset())

    def fill(self) -> None:
        self.check(self.library.masks_fill(self.mask))

    def advance(self, token: int) -> None:
        self.check(self.library.masks_advance(token))


class Llguidance:
    def __init__(self, ranks: dict[bytes, int], mask: np.ndarray) -> None:
        self.tokenizer = llguidance.LLTokenizer.from_tiktoken(
            encoder=ranks, special_tokens={END: len(ranks)}, pattern=PATTERN, eos_token=len(ranks)
        )
        self.mask = (mask.ctypes.data, mask.nbytes)

    def check(self, matcher: Any) -> None:
        if matcher.is_error():
            raise ValueError(matcher.get_error())

    def compile(self, schema: str) -> None:
        grammar = f'{{"grammars": [{{"json_schema": {schema}}}]}}'
        self.first = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0)
        self.check(self.first)

    def reset(self) -> None:
        self.matcher = self.first.deep_copy()

    def fill(self) -> None:
        self.matcher.unsafe_compute_mask_ptr(*self.mask)

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)


@dataclass
class Score:
    engine: Hexpert | Llguidance
    outcomes: Counter[str] = field(default_factory=Counter)
    compile_times: list[int] = field(default_factory=list)
    mask_times: list[int] = field(default_factory=list)


def feed(engine: Hexpert | Llguidance, tokens: list[int], mask: np.ndarray) -> list[int]:
    """The times of the tokens before the first that is refused."""
    words = mask.data
    times = []
    engine.reset()
    for token in tokens:
        start = time.thread_time_ns()
        engine.fill()
        if not words[token // 32] >> token % 32 & 1:
            break
        engine.advance(token)
        times.append(time.thread_time_ns() - start)
    return times


def run_schema(
    score: Score, schema: str, tests: list[tuple[bool, list[int]]], mask: np.ndarray
) -> tuple[str, str, list[list[int]]]:
    """The outcome, a remark on it, and each instance's times."""
    start = time.thread_time_ns()
    try:
        score.engine.compile(schema)
    except ValueError as error:
        return "refused", str(error), []
    score.compile_times.append(time.thread_time_ns() - start)
    try:
        times = [feed(score.engine, tokens, mask) for _, tokens in tests]
    except ValueError as error:
        return "failed", str(error), []
    for outcome, validity in (("accepted an invalid instance", False), ("too strict", True)):
        for index, (valid, tokens) in enumerate(tests):
            if valid == validity and (len(times[index]) == len(tokens)) != valid:
                return outcome, f"test {index}, token {len(times[index])}", times
    return "passed", "", times


def report(name: str, score: Score) -> None:
    print(f"{name}: {dict(score.outcomes.most_common())}")
    for what, times in (("masks", score.mask_times), ("compilations", score.compile_times)):
        micros = np.array(times) / 1000
        p50, p99, p999, most = np.percentile(micros, [50, 99, 99.9, 100])
        print(
            f"  {len(times)} {what}, in microseconds: mean {micros.mean():.1f}, p50 {p50:.1f}, "
            f"p99 {p99:.0f}, p99.9 {p999:.0f}, most {most:.0f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("vocabulary", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every Nth schema")
    parser.add_argument("--verbose", action="store_true", help="list the schemas that fail")
    args = parser.parse_args()

    lines = (line.split() for line in args.vocabulary.read_bytes().splitlines())
    ranks = {base64.b64decode(text): int(rank) for text, rank in lines}
    encoding = tiktoken.Encoding(
        "llama3", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={}
    )
    mask = np.zeros(len(ranks) // 32 + 1, dtype=np.uint32)
    scores = {
        "hexpert": Score(Hexpert(args.module, ranks, mask)),
        "llguidance": Score(Llguidance(ranks, mask)),
    }
    for path in sorted(args.data.glob("*.json"))[:: args.every]:
        case = json.loads(path.read_bytes())
        texts = [(t["valid"], json.dumps(t["data"], ensure_ascii=False)) for t in case["tests"]]
        tests = [(valid, [*encoding.encode(text), len(ranks)]) for valid, text in texts]
        runs = []
        for name, score in scores.items():
            outcome, remark, times = run_schema(score, json.dumps(case["schema"]), tests, mask)
            score.outcomes[outcome] += 1
            runs.append(times)
            if args.verbose and outcome != "passed":
                print(f"{name}: {path.name}: {outcome}: {remark[:200]!r}", flush=True)
        for pair in zip(*runs, strict=False):
            for score, instance in zip(scores.values(), pair, strict=True):
                score.mask_times += instance[: min(map(len, pair))]
    for name, score in scores.items():
        report(name, score)


if __name__ == "__main__":
    main()
