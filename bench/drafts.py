#!/usr/bin/env python3
"""Times replies with and without drafts, in turns, and checks that they are the same."""

import argparse
import re
import statistics
import subprocess
from pathlib import Path
from typing import NamedTuple

EDIT = (
    "Here is a file:\n\n```python\n{text}```\n\nRename `{old}` to `{new}` in it, and change nothing"
    " else. Reply with the whole file."
)
PROSE = "Write a long story about a lighthouse keeper who finds something on the shore."


class Run(NamedTuple):
    text: str
    first_token: float
    speed: float
    accepted: int
    drafted: int


def run(command: list[str], draft: str) -> Run:
    result = subprocess.run(
        [*command, "--draft", draft], capture_output=True, text=True, check=True
    )
    rates = dict(re.findall(r"(prefill|decode): .* ([\d.]+) tokens/s", result.stderr))
    counts = re.search(r"drafts: (\d+) of (\d+)", result.stderr)
    accepted, drafted = map(int, counts.groups()) if counts else (0, 0)
    return Run(
        result.stdout, 1 / float(rates["prefill"]), float(rates["decode"]), accepted, drafted
    )


def compare(name: str, command: list[str], draft: str, rounds: int) -> None:
    pairs = [(run(command, "none"), run(command, draft)) for _ in range(rounds)]
    gains = sorted(drafted.speed / plain.speed for plain, drafted in pairs)
    waits = [drafted.first_token / plain.first_token for plain, drafted in pairs]
    same = all(plain.text == drafted.text for plain, drafted in pairs)
    last = pairs[-1][1]
    print(
        f"{name}: {statistics.median(plain.speed for plain, _ in pairs):.1f} tokens/s without"
        f" drafts, and {statistics.median(gains):.2f} ({gains[0]:.2f} to {gains[-1]:.2f}) times"
        f" that with; {statistics.median(waits):.2f} times as long to the first token;"
        f" {last.accepted} of {last.drafted} accepted; {'the same' if same else 'OTHER'} text"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path, help="Python source for the model to rewrite")
    parser.add_argument("old", help="a name in it")
    parser.add_argument("new", help="what that is to be called")
    parser.add_argument("--hexpert", default="build/hexpert")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--tokens", default="256")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    edit = EDIT.format(text=args.file.read_text(encoding="utf-8"), old=args.old, new=args.new)
    for name, prompt, temperature in (("edit", edit, "0"), ("prose", PROSE, "0.8")):
        options = ["-p", prompt, "-n", args.tokens, "--temp", temperature, "--seed", "1"]
        compare(name, [args.hexpert, "run", args.model, *options], args.draft, args.rounds)


if __name__ == "__main__":
    main()
