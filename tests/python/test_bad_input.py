"""Text gives the same result however its lines end, and an error if it is not UTF-8. Odd streams lose nothing."""

import fcntl
import json
import os
import select
import subprocess
import time
from pathlib import Path

import pytest
from chat_folder import write_chat_folder

ANSWER = ("-n", 12, "--temp", 0, "--ignore-eos", "--device", "ref")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_chat_folder(folder := tmp_path_factory.mktemp("input"))
    return folder


@pytest.mark.parametrize(
    "piped", [b"one\ntwo", b"one\ntwo\n", b"one\r\ntwo\r\n", b"one\rtwo\r", b"\xef\xbb\xbfone\ntwo"]
)
def test_a_prompt_follows_the_piped_text(bitmill, model, piped):
    expected = bitmill("run", model, *ANSWER, "-p", "one\ntwo\n\nWhy?")
    assert bitmill("run", model, *ANSWER, "-p", "Why?", stdin=piped) == expected
    assert bitmill("run", model, *ANSWER, "-p", "Why?") != expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_text_that_is_not_utf8_is_an_error(bitmill, model, tmp_path, encoding):
    (path := tmp_path / "text").write_bytes(text := "Où est le café?\n".encode(encoding))
    for command, *options in [
        ["run"],
        ["run", "--raw", "-p", "Why?"],
        *([name, "--file", path] for name in ("embed", "perplexity", "tokenize")),
        ["template", "--request", path],
        ["run", "--template", path],
    ]:
        assert "not UTF-8" in bitmill.error(command, model, *options, stdin=text)


def test_an_argument_that_is_not_utf8_is_an_error(bitmill, model):
    for options in ["-p", "caf\udce9"], ["--raw", "-p", "caf\udce9"], ["-p", "Hi", "--system", "caf\udce9"]:
        assert "not UTF-8" in bitmill.error("run", model, *ANSWER, *options)


def test_an_importance_matrix_is_the_same_for_any_line_ends(bitmill, model, tmp_path):
    matrices = set()
    for end in b"\n", b"\r\n", b"\r":
        (tmp_path / "text").write_bytes(end.join([b"one", b"two", b""]))
        bitmill("imatrix", model, "-f", tmp_path / "text", "-o", tmp_path / "out", "--device", "ref")
        matrices.add((tmp_path / "out").read_bytes())
    assert len(matrices) == 1


def test_a_second_input_does_not_silently_replace_the_first(bitmill, model):
    for *command, option in [
        *([name, "--file"] for name in ("embed", "perplexity", "tokenize")),
        ["rerank", "-q", "a", "--file"],
        ["imatrix", "-o", "out", "--file"],
        ["run", "--tools"],
    ]:
        assert "only one file" in bitmill.error(*command, model, option, "a", option, "b", code=2)


def in_shell(bitmill, redirection, *args):
    command = ["sh", "-c", f'exec "$0" "$@" {redirection}', bitmill.path, *map(str, args)]
    return subprocess.run(command, capture_output=True, check=False)


@pytest.mark.parametrize("redirection", ["<&-", "0>/dev/null"], ids=["closed", "as nohup leaves it"])
def test_a_prompt_needs_no_standard_input(bitmill, model, redirection):
    command = ["run", model, *ANSWER, "-p", "Why?"]
    assert in_shell(bitmill, redirection, *command).stdout.decode() == bitmill(*command)


def test_what_is_written_to_a_closed_stream_reaches_no_file(bitmill, model, tmp_path):
    (tmp_path / "text").write_text("one two")
    command = ["imatrix", model, "-f", tmp_path / "text", "--device", "ref", "-o"]
    bitmill(*command, tmp_path / "expected")
    assert in_shell(bitmill, "2>&-", *command, tmp_path / "actual").returncode == 0
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()
    assert in_shell(bitmill, ">&-", "tokenize", model, "--file", tmp_path / "text").returncode == 1


def test_a_pipe_that_does_not_block_gets_everything(bitmill, model, tmp_path):
    (tmp_path / "text").write_text("a" * 300_000)
    ours, theirs = os.pipe()
    fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_NONBLOCK)
    with subprocess.Popen([bitmill.path, "tokenize", model, "--file", tmp_path / "text"], stdout=theirs) as process:
        os.close(theirs)
        select.select([ours], [], [])
        stat = Path(f"/proc/{process.pid}/stat")
        while stat.exists() and stat.read_text().split()[2] in "RD":  # until it has met the full pipe
            time.sleep(0.01)
        with open(ours, "rb") as pipe:
            output = pipe.read()
    assert process.returncode == 0
    assert len(json.loads(output)) == 300_000
