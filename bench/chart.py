#!/usr/bin/env python3
"""Draws the reports of `hexpert bench --json` as an SVG bar chart, on standard output."""

import argparse
import json
import math
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

WIDTH, LEFT, RIGHT, BAR, GAP = 760, 220, 80, 18, 14
NOTE_COLUMNS = 105
COLOURS = ["#1f6feb", "#9ec5fe", "#d97706", "#6b7280"]
MALFORMED = (OSError, ValueError, KeyError, TypeError)


@dataclass(frozen=True)
class Bar:
    phase: str
    case: str
    series: str
    rate: float


def case_name(case: dict[str, Any]) -> str:
    name = f"{case['tokens']:,} tokens" if case["phase"] == "prefill" else "1 sequence"
    if case["parallel"] > 1:
        name = f"{case['parallel']} sequences"
    return f"{name} at {case['depth']:,}" if case["depth"] else name


def bars_of(cases: list[dict[str, Any]], series: object) -> list[Bar]:
    return [Bar(c["phase"], case_name(c), str(series), float(c["tok_s"])) for c in cases]


def checked(bars: list[Bar], path: Path) -> list[Bar]:
    if not bars or not all(0 < bar.rate < math.inf for bar in bars):
        sys.exit(f"{path}: it needs cases, each with a speed above 0")
    return bars


def read_bars(path: Path) -> list[Bar]:
    try:
        report = json.loads(path.read_bytes())
        bars = bars_of(report["cases"], f"hexpert on {report['device']}, {report['tier']} tier")
    except MALFORMED as error:
        sys.exit(f"{path}: {error!r}; give the output of `hexpert bench --json`")
    return checked(bars, path)


def read_peers(path: Path) -> tuple[list[Bar], str]:
    """The file has `peers`, each with a `name` and `cases` as in a report, and a `note`."""
    try:
        figures = json.loads(path.read_bytes())
        bars = [bar for peer in figures["peers"] for bar in bars_of(peer["cases"], peer["name"])]
        note = str(figures["note"])
    except MALFORMED as error:
        sys.exit(f"{path}: {error!r}; give a file like bench/h100_peers.json")
    return checked(bars, path), note


def beside(ours: list[Bar], peers: list[Bar]) -> list[Bar]:
    """Leaves out the peers' cases that no report has."""
    cases = {(bar.phase, bar.case) for bar in ours}
    shared = [bar for bar in peers if (bar.phase, bar.case) in cases]
    if not shared:
        sys.exit("the peers have none of the reports' cases")
    return ours + shared


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + BAR - 5:.0f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR - 2}" fill="{colour}"/>'


def draw(bars: list[Bar], note: str) -> str:
    """Each phase has a scale of its own."""
    names = dict.fromkeys(bar.series for bar in bars)
    colours = {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(names)}
    shapes = []
    y = GAP
    for name, colour in colours.items():
        shapes += [box(LEFT, y, BAR, colour), text(LEFT + BAR + 6, y, name)]
        y += BAR
    for phase in dict.fromkeys(bar.phase for bar in bars):
        own = [bar for bar in bars if bar.phase == phase]
        scale = (WIDTH - LEFT - RIGHT) / max(bar.rate for bar in own)
        shapes.append(text(GAP, y, f"{phase.title()}, tokens a second", 'font-weight="bold"'))
        y += BAR + GAP // 2
        for case in dict.fromkeys(bar.case for bar in own):
            shapes.append(text(LEFT - 8, y, case, 'text-anchor="end"'))
            for bar in (bar for bar in own if bar.case == case):
                length = bar.rate * scale
                shapes.append(box(LEFT, y, length, colours[bar.series]))
                shapes.append(text(LEFT + length + 6, y, f"{bar.rate:,.0f}"))
                y += BAR
            y += GAP
    for line in textwrap.wrap(note, NOTE_COLUMNS):
        shapes.append(text(GAP, y, line, 'fill="#4b5563"'))
        y += BAR
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, help="a series for each device and tier")
    parser.add_argument("--peers", type=Path, help="other engines' figures, as in h100_peers.json")
    arguments = parser.parse_args()
    bars, note = [bar for path in arguments.reports for bar in read_bars(path)], ""
    if arguments.peers:
        peers, note = read_peers(arguments.peers)
        bars = beside(bars, peers)
    print(draw(bars, note))


if __name__ == "__main__":
    main()
