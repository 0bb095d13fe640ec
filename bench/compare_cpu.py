#!/usr/bin/env python3
"""Time hexpert and ik_llama.cpp, or another hexpert, in turns, and print their speeds' ratios.

Example:
  build/hexpert synth qwen3-30b-a3b model.gguf --layers 8
  bench/compare_cpu.py model.gguf --peer PATH/TO/llama-bench --threads 2
"""

import argparse
import json
import math
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

BUILT_HEXPERT = Path(__file__).resolve().parents[1] / "build" / "hexpert"
SWEEP_STEP = 512  # the batch of llama-sweep-bench, if there is no prompt to set it


class Case(NamedTuple):
    model: Path
    depth: int
    prompt: int  # 0 in decode


Speeds = dict[Case, float]  # tokens a second


@dataclass
class Rounds:
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)


def commas(numbers: list[int]) -> str:
    return ",".join(map(str, numbers))


def records_from(*arguments: object) -> list[dict[str, Any]]:
    """The JSON objects that a program prints. The peer's log lands among them, and in files."""
    command = [str(argument) for argument in arguments]
    try:
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", cwd=folder
            )
    except OSError as error:
        sys.exit(f"can't run {command[0]}: {error.strerror}")
    lines = done.stdout.splitlines() + done.stderr.splitlines()
    text = "".join(line for line in lines if not line.startswith("="))
    records = []
    while (start := text.find("{")) >= 0:
        try:
            record, end = json.JSONDecoder().raw_decode(text, start)
            records.append(record)
        except json.JSONDecodeError:
            end = start + 1
        text = text[end:]
    if done.returncode != 0 or not records:
        output = done.stdout[-2000:] + done.stderr[-2000:]
        sys.exit(f"{shlex.join(command)} gave no report:\n{output}")
    return records


def bench(options: argparse.Namespace, model: Path, program: Path, extra: list[str]) -> Speeds:
    command = [program, "bench", model, "--device", "cpu", "--json", "--kv", options.kv]
    command += ["-t", options.threads, "-r", options.runs, "-p", commas(options.prompt)]
    command += ["-n", options.tokens, "-d", commas(options.depths)]
    report = records_from(*command, *extra)[0]
    print(f"{report['device']} reads {report['bandwidth_gb_s']:.1f} GB/s", file=sys.stderr)
    return {
        Case(model, c["depth"], c["tokens"] if c["phase"] == "prefill" else 0): c["tok_s"]
        for c in report["cases"]
    }


def time_hexpert(options: argparse.Namespace, model: Path) -> Speeds:
    tier = ["--cpu-tier", options.tier] if options.tier else []
    return bench(options, model, options.hexpert, tier + options.our_options)


def time_other_hexpert(options: argparse.Namespace, model: Path) -> Speeds:
    return bench(options, model, options.peer, options.peer_options)


def peer_settings(options: argparse.Namespace, model: Path) -> list[object]:
    cache = ["-ctk", options.kv, "-ctv", options.kv]
    return ["-m", model, "-t", options.threads, *cache, *options.peer_options]


def time_peer_from_start(options: argparse.Namespace, model: Path) -> Speeds:
    command = [options.peer, *peer_settings(options, model), "-o", "json", "-r", options.runs]
    command += ["-p", commas(options.prompt), "-n", options.tokens]
    command += [word for switch in options.peer_switches for word in (f"-{switch}", 1)]
    return {Case(model, 0, r["n_prompt"]): r["avg_ts"] for r in records_from(*command)}


def time_peer_at_depths(options: argparse.Namespace, model: Path) -> Speeds:
    """llama-bench can't time a prefill that follows other tokens, but its neighbour can."""
    step = options.prompt[0] or SWEEP_STEP
    command = [options.peer.with_name("llama-sweep-bench"), *peer_settings(options, model)]
    command += ["-c", options.depths[-1] + step, "-b", step, "-ub", step, "-n", options.tokens or 1]
    command += ["--sweep-stride", math.gcd(*options.depths) // step, "-nrep", options.runs]
    command += ["-wb", "--output-format", "jsonl"]
    command += [f"-{switch}" for switch in options.peer_switches]
    return {
        Case(model, record["n_kv"], prompt): record[key]
        for record in records_from(*command)
        for prompt, key in [(step, "speed_pp"), (0, "speed_tg")]
        if key in record
    }


def spread(values: list[float], digits: int) -> str:
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def name_of(options: argparse.Namespace, case: Case) -> str:
    name = f"prefill {case.prompt}" if case.prompt else "decode"
    name += f" at {case.depth:,}" if case.depth else ""
    return f"{case.model.stem}, {name}" if len(options.models) > 1 else name


def print_table(options: argparse.Namespace, results: dict[Case, Rounds]) -> None:
    print(f"Medians and ranges of {options.rounds} rounds, on {options.threads} threads:\n")
    print("| Case | hexpert, tokens/s | Peer, tokens/s | Ratio |")
    print("|---|---|---|---|")
    for case, rounds in results.items():
        ratios = [ours / theirs for ours, theirs in zip(rounds.ours, rounds.theirs, strict=True)]
        cells = [spread(rounds.ours, 1), spread(rounds.theirs, 1), spread(ratios, 2)]
        print(f"| {name_of(options, case)} | {' | '.join(cells)} |")


def absolute(text: str) -> Path:
    return Path(text).absolute()


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", type=absolute, nargs="+", help="GGUF files")
    add(
        "--peer",
        type=absolute,
        required=True,
        help="ik_llama.cpp's llama-bench, built for this CPU; --depths needs its "
        "llama-sweep-bench in the same folder. Or another program named hexpert",
    )
    add("--peer-switches", nargs="*", default=["rtr"], help="without their dashes (default: rtr)")
    add("--peer-options", type=shlex.split, default=[], help="such as ='-ngl 99', with the =")
    add("--our-options", type=shlex.split, default=[], help="such as '--device cuda --experts cpu'")
    add("--hexpert", type=absolute, default=BUILT_HEXPERT, help="default: build/hexpert")
    add("--tier", help="hexpert's CPU tier (default: the fastest)")
    add("-t", "--threads", type=int, required=True)
    add("-p", "--prompt", type=int, nargs="+", default=[512], help="tokens, or 0 (default 512)")
    add("-n", "--tokens", type=int, default=64, help="tokens to decode, or 0 (default 64)")
    add("-d", "--depths", type=int, nargs="+", default=[0], help="tokens already in the context")
    add("--kv", default="f16", choices=["f16", "q8_0", "q4_0"], help="default: f16")
    add("--rounds", type=int, default=5, help="turns that each program takes (default 5)")
    add("--runs", type=int, default=2, help="timed runs in a turn (default 2)")
    options = parser.parse_args()
    options.depths = sorted(set(options.depths))
    step = options.prompt[0] or SWEEP_STEP
    if min(options.threads, options.rounds, options.runs) < 1:
        parser.error("--threads, --rounds and --runs must be at least 1")
    if any(depth < 0 or depth % step for depth in options.depths):
        parser.error(f"--depths must be 0 or multiples of {step}, the peer's batch")
    if options.depths[-1] and len(options.prompt) > 1:
        parser.error("--depths takes one size of --prompt")
    return options


def main() -> None:
    options = read_options()
    time_peer = time_peer_at_depths if options.depths[-1] else time_peer_from_start
    time_peer = time_other_hexpert if options.peer.name == "hexpert" else time_peer
    results: dict[Case, Rounds] = defaultdict(Rounds)
    for number in range(options.rounds):
        for model in options.models:
            # Each goes first in turn, so that a drift in the machine's speed favours neither.
            if number % 2:
                theirs, ours = time_peer(options, model), time_hexpert(options, model)
            else:
                ours, theirs = time_hexpert(options, model), time_peer(options, model)
            for case, speed in ours.items():
                results[case].ours.append(speed)
                results[case].theirs.append(theirs[case])
                figures = f"{speed:.1f} against {theirs[case]:.1f}"
                print(f"round {number + 1}, {name_of(options, case)}: {figures}", file=sys.stderr)
    print_table(options, results)


if __name__ == "__main__":
    main()
