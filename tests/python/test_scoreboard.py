"""The published table and chart are those that the recorded figures give."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from compare_gpu import Row
from limits import Card, limit
from program import ROOT
from scoreboard import joined
from synth_gguf import step_bytes, write
from synth_shapes import SHAPES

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


def test_limits_count_what_a_row_must_read_or_multiply(bitmill, tmp_path):
    path = tmp_path / "model.gguf"
    shape = replace(SHAPES["qwen3-30b-a3b"], layers=1, vocab=512)
    write(str(path), shape, "Q4_K_M", seed=0)
    card, name = Card(1000, 500, 900), "qwen3-30b-a3b-Q4_K_M.gguf"
    one, many, prompt = (
        limit(card, row, bitmill.path, path)
        for row in (Row(name, "decode", 2), Row(name, "decode", 2, 1000), Row(name, "prefill", 512))
    )
    assert one == pytest.approx(1e12 / step_bytes(shape, "Q4_K_M"), rel=1e-3)
    assert many == pytest.approx(1000 * 1e12 / path.stat().st_size, rel=1e-2)
    weights = 2048 * (2 * 4096 + 2 * 512 + 128 + 8 * 3 * 768)
    assert prompt == pytest.approx(500e12 / (2 * weights), rel=1e-3)


def test_a_part_replaces_only_its_own_models_and_never_another_run(tmp_path):
    earlier = {"figures": [{"model": "a", "bitmill": 1}, {"model": "b", "bitmill": 2}]}
    later = {"figures": [{"model": "b", "bitmill": 3}]}
    assert [figure["bitmill"] for figure in joined(earlier, later)["figures"]] == [1, 3]
    before = publish(tmp_path)
    options = ["--only", "glm", "--commit", "other", "--versions", "any", "--gpu-peer", "none", "--card", "1", "1", "1"]
    command = [sys.executable, ROOT / "bench/scoreboard.py", tmp_path, "--docs", tmp_path, *options]
    assert "--afresh" in subprocess.run(command, capture_output=True, text=True, check=False).stderr.splitlines()[-1]
    assert [(tmp_path / name).read_text() for name in FILES] == before


def test_a_lost_row_is_shown(tmp_path):
    lost = {"case": "decode", "model": "slow", "bitmill": 100, "peers": {"llama.cpp": 400}}
    _, chart, page = publish(tmp_path, lambda runs: runs["GPU"]["figures"].append(lost))
    assert "100 (0.25×)" in chart
    assert "| GPU | decode | slow | 100 | 400 |" in page
