#!/usr/bin/env python3
"""Time hexpert and ik_llama.cpp on one model, in turns, and print the ratios of their speeds.

Example:
  build/hexpert synth qwen3-30b-a3b model.gguf --layers 8
  bench/compare_cpu.py model.gguf --peer PATH/TO/llama-bench --threads 2
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BUILT_HEXPERT = Path(__file__).resolve().parents[1] / "build" / "hexpert"


@dataclass
class Case:
    """Tokens a second, one figure for each round."""

    phase: str
    tokens: int
    depth: int = 0
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.phase} {self.tokens}" + (f" at {self.depth:,}" if self.depth else "")

    def token_flags(self) -> list[str]:
        prompt, decoded = (self.tokens, 0) if self.phase == "prefill" else (0, self.tokens)
        return ["-p", str(prompt), "-n", str(decoded)]


def json_from(command: list[str]) -> Any:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        sys.exit(f"can't run {command[0]}: {error.strerror}")
    if done.returncode == 0:
        # The peer's log lines can land inside its report.
        lines = done.stdout.splitlines()
        try:
            return json.loads("".join(line for line in lines if not line.startswith("=")))
        except json.JSONDecodeError:
            pass
    sys.exit(f"{shlex.join(command)} gave no report:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")


def time_hexpert(options: argparse.Namespace, case: Case) -> None:
    command = [options.hexpert, "bench", options.model, "--device", "cpu", "--json"]
    command += ["-t", str(options.threads), "-r", str(options.runs), "--kv", options.kv]
    report = json_from([*command, *case.token_flags(), "-d", str(case.depth)])
    case.ours.append(report[f"{case.phase}_tok_s"])


def time_peer(options: argparse.Namespace, case: Case) -> None:
    command = [options.peer, "-m", options.model, "-o", "json", *shlex.split(options.peer_flags)]
    command += ["-t", str(options.threads), "-r", str(options.runs)]
    command += ["-ctk", options.kv, "-ctv", options.kv]
    at_depth = ["-p", "0", "-n", "0", "-gp", f"{case.depth},{case.tokens}"]
    report = json_from(command + (at_depth if case.depth else case.token_flags()))
    case.theirs.append(report[-1]["avg_ts"])


def spread(values: list[float], digits: int) -> str:
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def print_table(cases: list[Case]) -> None:
    print("| Case | hexpert, tokens/s | Peer, tokens/s | Ratio |")
    print("|---|---|---|---|")
    for case in cases:
        ratios = [ours / theirs for ours, theirs in zip(case.ours, case.theirs, strict=True)]
        print(
            f"| {case} | {spread(case.ours, 1)} | {spread(case.theirs, 1)} | {spread(ratios, 2)} |"
        )


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a GGUF file")
    add("--peer", required=True, help="ik_llama.cpp's llama-bench, built for this CPU")
    add("--peer-flags", default="-rtr 1 -fa 1 -fmoe 1", help="default: %(default)s")
    add("--hexpert", default=str(BUILT_HEXPERT), help="default: build/hexpert")
    add("-t", "--threads", type=int, required=True)
    add("-p", "--prompt", type=int, default=512, help="tokens to prefill, or 0 (default 512)")
    add("-n", "--tokens", type=int, default=64, help="tokens to decode, or 0 (default 64)")
    add("-d", "--depths", type=int, nargs="+", default=[0], help="contexts to decode at")
    add("--kv", default="f16", choices=["f16", "q8_0", "q4_0"], help="default: f16")
    add("--rounds", type=int, default=5, help="turns that each program takes (default 5)")
    add("--runs", type=int, default=2, help="timed runs in a turn (default 2)")
    options = parser.parse_args()
    if min(options.threads, options.rounds, options.runs) < 1:
        parser.error("--threads, --rounds and --runs must be at least 1")
    return options


def main() -> None:
    options = read_options()
    cases = [Case("prefill", options.prompt)]
    cases += [Case("decode", options.tokens, depth) for depth in options.depths]
    cases = [case for case in cases if case.tokens > 0]
    for number in range(options.rounds):
        for case in cases:
            # Each goes first in turn, so that a drift in the machine's speed favours neither.
            for timer in (time_hexpert, time_peer)[:: -1 if number % 2 else 1]:
                timer(options, case)
            figures = f"{case.ours[-1]:.1f} against {case.theirs[-1]:.1f}"
            print(f"round {number + 1}, {case}: {figures}", file=sys.stderr)
    print(f"Medians and ranges of {options.rounds} rounds, on {options.threads} threads:\n")
    print_table(cases)


if __name__ == "__main__":
    main()
