"""bench/chart.py."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

SCRIPT = Path(__file__).parents[2] / "bench" / "chart.py"
PEERS = SCRIPT.with_name("h100_peers.json")
pytestmark = pytest.mark.slow


def chart(*paths):
    return subprocess.run(
        [sys.executable, SCRIPT, *paths], capture_output=True, text=True, check=False
    )


def report(path, tier, rate, depth=4096):
    case = {"phase": "decode", "tokens": 8, "depth": depth, "parallel": 1, "tok_s": rate}
    path.write_text(json.dumps({"device": "<A & B>", "tier": tier, "cases": [case]}))
    return path


def test_bars_are_in_proportion_and_labelled(tmp_path):
    drawn = chart(report(tmp_path / "a", "fast", 1200), report(tmp_path / "b", "slow", 300))
    picture = ElementTree.fromstring(drawn.stdout)
    fast, slow = (float(bar.get("width")) for bar in picture.findall("{*}rect")[-2:])
    assert fast == pytest.approx(4 * slow, abs=0.5)
    labels = {label.text for label in picture.findall("{*}text")}
    assert {"hexpert on <A & B>, fast tier", "1 sequence at 4,096", "1,200", "300"} <= labels


def test_peers_stand_beside_the_cases_that_were_run(tmp_path):
    drawn = chart(report(tmp_path / "a", "fast", 466, depth=16384), "--peers", PEERS)
    picture = ElementTree.fromstring(drawn.stdout)
    ours, *peers = (float(bar.get("width")) for bar in picture.findall("{*}rect")[-3:])
    assert peers == pytest.approx([ours * 233 / 466, ours * 172 / 466], abs=0.1)
    words = " ".join(label.text for label in picture.findall("{*}text"))
    figures = json.loads(PEERS.read_text())
    assert figures["note"] in words
    assert all(peer["name"] in words for peer in figures["peers"])
    assert "Prefill" not in words


def test_peers_with_no_case_in_common_are_refused(tmp_path):
    drawn = chart(report(tmp_path / "a", "fast", 466), "--peers", PEERS)
    assert drawn.returncode == 1
    assert "none of the reports' cases" in drawn.stderr


@pytest.mark.parametrize("as_peers", [False, True])
@pytest.mark.parametrize("content", ["", "[]", '{"device": "x", "tier": "y", "cases": []}'])
def test_another_file_is_refused_by_name(tmp_path, content, as_peers):
    path = tmp_path / "other.json"
    path.write_text(content)
    drawn = chart(report(tmp_path / "a", "fast", 1), "--peers", path) if as_peers else chart(path)
    assert drawn.returncode == 1
    assert drawn.stderr.startswith(str(path))
