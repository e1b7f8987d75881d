"""`--gpu-memory` and `--nodes`, through the program and the Python package. tests/placement checks the results."""

import json
import os
import socket
import subprocess

import pytest
from chat_folder import write_chat_folder
from package import bitmill as package

GREEDY = ["-p", "Hi", "--raw", "--temp", 0, "-n", 3, "-c", 32, "-t", 1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_chat_folder(path := tmp_path_factory.mktemp("chat"))
    return path


def plan(bitmill, folder, *options):
    return json.loads(bitmill("inspect", folder, "--json", "-c", 32, *options))["placement"]


@pytest.fixture(scope="module")
def tight(bitmill, folder):
    """The least budget that runs."""
    for kib in range(96, 1024, 32):
        found = plan(bitmill, folder, "--device", "sim", "--gpu-memory", f"{kib}K")
        if found.get("cpu_bytes"):
            return f"{kib}K"
    raise AssertionError("no budget puts weights on the CPU")


def test_a_run_does_what_inspect_plans(bitmill, folder, tight):
    options = ["--device", "sim", "--gpu-memory", tight]
    result = bitmill.run("run", folder, *GREEDY, *options)
    assert result.stdout.decode() == bitmill("run", folder, *GREEDY, "--device", "ref")
    notes = [line for line in result.stderr.decode().splitlines() if line.startswith("note: sim")]
    assert len(notes) == 1
    assert "the CPU holds" in notes[0]
    assert plan(bitmill, folder, *options)["summary"].startswith(notes[0].removeprefix("note: "))
    assert plan(bitmill, folder, "--device", "sim")["cpu_bytes"] == 0
    assert "within each layer" in plan(bitmill, folder, "--device", "sim,sim")["summary"]


def test_python_takes_a_budget(folder, tight):
    with pytest.warns(UserWarning, match="the CPU holds"):
        package.Model(folder, device="sim", context=32, threads=1, gpu_memory=tight)
    with pytest.raises(MemoryError, match="even with the weights on the CPU"):
        package.Model(folder, device="sim", gpu_memory=1000)


def test_a_bad_budget_is_named(bitmill, folder):
    assert "is not a size" in bitmill.error("run", folder, *GREEDY, "--gpu-memory", "lots", code=2)
    assert "more --gpu-memory" in bitmill.error("run", folder, *GREEDY, "--device", "sim", "--gpu-memory", "1K")


def two_nodes(bitmill, *command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    common = [bitmill.path, *map(str, command), "--device", "sim", "--nodes", "2", "--master", master]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = os.environ | {"BITMILL_SECRET": "between us"}
    return [subprocess.Popen([*common, "--node-rank", str(rank)], env=env, **pipes) for rank in range(2)]


def test_two_processes_write_the_text_of_one(bitmill, folder):
    nodes = two_nodes(bitmill, "run", folder, *GREEDY)
    assert [node.communicate(timeout=120)[0] for node in nodes] == [
        bitmill("run", folder, *GREEDY, "--device", "sim"),
        "",
    ]
    assert [node.returncode for node in nodes] == [0, 0]


@pytest.mark.parametrize("killed", [0, 1])
def test_a_node_that_dies_at_work_ends_the_other(bitmill, folder, killed):
    nodes = two_nodes(bitmill, "bench", folder, "-p", 0, "-n", 8, "-r", 100000)
    try:
        assert "is ready" in nodes[1].stderr.readline()
        nodes[killed].kill()
        errors = nodes[1 - killed].communicate(timeout=30)[1]
        assert nodes[1 - killed].returncode == 1
        assert errors.splitlines()[-1].startswith(f"error: rank {killed} has died")
    finally:
        for node in nodes:
            node.kill()
            node.wait()
