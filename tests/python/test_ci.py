"""CI's own rules: which skips fail, and when a stage or a source is checked again."""

import os
import subprocess
import sys

import ci
import passes
import pytest
from program import ROOT

SKIPS = """
import pytest
@pytest.mark.skip("ptxas is not installed")
def test_tool(): pass
def test_download(): pytest.skip("cannot download a/b")
def test_gpu(): pytest.skip("needs an NVIDIA GPU")
def test_data(): pytest.skip("there is no /x/shared/data/y")
"""


@pytest.mark.parametrize(("flag", "totals"), [("true", "1 failed, 2 skipped, 2 errors"), ("", "5 skipped")])
def test_in_ci_a_skip_for_a_tool_or_a_download_fails(tmp_path, flag, totals):
    (tmp_path / "test_a.py").write_text(SKIPS)
    (tmp_path / "test_b.py").write_text("import pytest; pytest.importorskip('absent')")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "strict_skips", "--continue-on-collection-errors"]
    variables = {"CI": flag, "PYTHONPATH": str(ROOT / "tests/python"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, check=False)
    assert totals in result.stdout.decode().splitlines()[-1]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Its one stage writes a line each time it runs, and passes unless there is a file named broken."""
    root = tmp_path / "project"
    for folder in ("docs", "src/quant"):
        (root / folder).mkdir(parents=True)
    (root / "Makefile").write_text("arm:\n\techo >> ../runs; test ! -e ../broken\n")
    subprocess.run(["git", "init", "-q"], cwd=root, check=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    for module in (ci, passes):
        monkeypatch.setattr(module, "ROOT", root)
        monkeypatch.setattr(module, "system_versions", lambda: os.environ.get("VERSIONS", ""))
    return root


def test_a_stage_is_left_out_only_once_its_inputs_have_passed(project, tmp_path, monkeypatch):
    def runs(always=False):
        (tmp_path / "runs").unlink(missing_ok=True)
        ci.run_stage("arm", always)
        return (tmp_path / "runs").exists()

    (tmp_path / "broken").touch()
    assert [runs(), runs()] == [True, True]
    (tmp_path / "broken").unlink()
    assert [runs(), runs(), runs(always=True)] == [True, False, True]
    (project / "docs/page.md").write_text("words")
    assert not runs()
    for name in ("src/quant/format.cpp", "unforeseen.txt"):
        (project / name).write_text("code")
        assert [runs(), runs()] == [True, False]
    monkeypatch.setenv("VERSIONS", "another compiler")
    assert runs()


@pytest.mark.parametrize(
    ("stage", "folders"),
    [
        (
            "arm",
            ["src/base", "src/quant", "src/ops", "src/backends/cpu", "src/backends/ref", "src/selftest", "tests/cpu"],
        ),
        ("fuzz", ["fuzz", "src/io", "src/text", "src/models", "src/ops"]),
        ("races", ["src/server", "src/engine", "src/backends/cpu", "tests/server", "tests/cpu"]),
    ],
)
def test_what_a_stage_compiles_includes_only_its_inputs(stage, folders):
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cpp")]
    read = sorted(
        {str(path.relative_to(ROOT)) for source in sources for path in [source, *passes.includes_of(source)[1]]}
    )
    assert ci.inputs_of(stage, read) == read


def test_a_source_is_due_when_a_header_behind_it_changes(project):
    (project / "src/a.cpp").write_text('#include "quant/b.h"\n')
    (project / "src/quant/b.h").write_text('#include "c.h"\n')
    keys = set()
    for text in ("int c;", "long c;", "int c;"):
        (project / "src/quant/c.h").write_text(text)
        passes.includes_of.cache_clear()
        keys.add(passes.key_of_source(project / "src/a.cpp"))
    assert len(keys) == 2
