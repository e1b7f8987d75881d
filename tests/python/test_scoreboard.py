"""The published table and chart are those that the recorded figures give."""

import json
import shutil
import subprocess
import sys

from program import ROOT

FILES = ["scoreboard.json", "scoreboard.svg", "speed.md"]


def publish(folder, change=lambda runs: None):
    for name in FILES:
        shutil.copy(ROOT / "docs" / name, folder)
    runs = json.loads((folder / FILES[0]).read_text())
    change(runs)
    (folder / FILES[0]).write_text(json.dumps(runs))
    subprocess.run([sys.executable, ROOT / "bench" / "scoreboard.py", "--docs", folder], check=True)
    return [(folder / name).read_text() for name in FILES]


def test_the_docs_show_the_recorded_figures(tmp_path):
    assert publish(tmp_path) == [(ROOT / "docs" / name).read_text() for name in FILES]


def test_a_lost_row_is_shown(tmp_path):
    lost = {"case": "decode", "model": "slow", "bitmill": 100, "peers": {"llama.cpp": 400}}
    _, chart, page = publish(tmp_path, lambda runs: runs["GPU"]["figures"].append(lost))
    assert "100 (0.25×)" in chart
    assert "| GPU | decode | slow | 100 | 400 |" in page
