"""bench/chart.py."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

SCRIPT = Path(__file__).parents[2] / "bench" / "chart.py"
pytestmark = pytest.mark.slow


def chart(*paths):
    return subprocess.run(
        [sys.executable, SCRIPT, *paths], capture_output=True, text=True, check=False
    )


def report(path, tier, rate):
    case = {"phase": "decode", "tokens": 8, "depth": 4096, "parallel": 1, "tok_s": rate}
    path.write_text(json.dumps({"device": "<A & B>", "tier": tier, "cases": [case]}))
    return path


def test_bars_are_in_proportion_and_labelled(tmp_path):
    drawn = chart(report(tmp_path / "a", "fast", 1200), report(tmp_path / "b", "slow", 300))
    picture = ElementTree.fromstring(drawn.stdout)
    fast, slow = (float(bar.get("width")) for bar in picture.findall("{*}rect")[-2:])
    assert fast == pytest.approx(4 * slow, abs=0.5)
    labels = {label.text for label in picture.findall("{*}text")}
    assert {"<A & B>, fast tier", "1 sequence at 4,096", "1,200", "300"} <= labels


@pytest.mark.parametrize("content", ["", "[]", '{"device": "x", "tier": "y", "cases": []}'])
def test_another_file_is_refused_by_name(tmp_path, content):
    path = tmp_path / "other.json"
    path.write_text(content)
    drawn = chart(path)
    assert drawn.returncode == 1
    assert drawn.stderr.startswith(str(path))
