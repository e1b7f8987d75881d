"""Control characters from a model's files never reach a terminal raw, and reach a pipe unchanged."""

import contextlib
import json
import os
import pty
import subprocess
import tty

import numpy as np
import pytest
from chat_folder import VOCAB, write_chat_folder
from stored import write_gguf

CONTROLS = "\x1b]0;title\x07\x9b2J\rx"
ESCAPED = "\\x1b]0;title\\x07\\xc2\\x9b2J\\x0dx"


@pytest.fixture
def on_terminal(bitmill):
    """What a terminal on standard output receives."""

    def run(*args):
        ours, theirs = pty.openpty()
        tty.setraw(theirs)
        shown = b""
        with subprocess.Popen([bitmill.path, *map(str, args)], stdin=subprocess.DEVNULL, stdout=theirs) as process:
            os.close(theirs)
            with contextlib.suppress(OSError):  # how Linux reports the end
                while piece := os.read(ours, 4096):
                    shown += piece
        os.close(ours)
        assert process.returncode == 0
        return shown.decode()

    return run


def test_names(on_terminal, tmp_path):
    shown = on_terminal("inspect", write_gguf(tmp_path / "m.gguf", {CONTROLS: np.ones(4, np.float32)}), "-v")
    assert ESCAPED in shown
    assert shown.replace("\n", "").isprintable()


def test_a_template(bitmill, on_terminal, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}\x1b"}))
    request = tmp_path / "request.json"
    request.write_text(json.dumps({"messages": [{"role": "user", "content": f"é\t{CONTROLS}\r\n"}]}))
    assert on_terminal("template", tmp_path, "--request", request) == f"é\t{ESCAPED}\n\\x1b"
    assert bitmill("template", tmp_path, "--request", request) == f"é\t{CONTROLS}\r\n\x1b"


def test_an_answer(bitmill, on_terminal, tmp_path):
    write_chat_folder(tmp_path)
    model = {"type": "BPE", "vocab": {CONTROLS + str(i): i for i in range(1, VOCAB)} | {"a": 0}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model}))
    command = ["run", tmp_path, "--raw", "-p", "a", "-n", 4, "--temp", 0, "-t", 1]
    exact = bitmill(*command)
    assert CONTROLS in exact
    assert on_terminal(*command) == exact.replace(CONTROLS, ESCAPED) + "\n"
