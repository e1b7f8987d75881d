"""`run` on a terminal."""

import os
import pty
import re
import select
import signal
import time
from pathlib import Path

import pytest
from chat_folder import write_chat_folder, write_reciter
from tiny_models import config_of, write_published
from tiny_vision import Seer, noise

SPEED = rb"\[\w+: (\d+) prompt tokens[^\]]*, (\d+) new[^\]]*\]"


class Terminal:
    def __init__(self, *command):
        self.process, self.port = pty.fork()
        if self.process == 0:
            os.execve(command[0], [str(word) for word in command], {**os.environ, "TERM": "xterm"})
        self.unread = b""

    def read_until(self, pattern):
        while not (found := re.search(pattern, self.unread)):
            assert select.select([self.port], [], [], 60)[0], self.unread
            self.unread += os.read(self.port, 4096)
        self.unread = self.unread[found.end() :]
        return found

    def await_sleep(self):
        """A signal that comes between the echo of a key and the next read interrupts nothing."""
        stat = Path(f"/proc/{self.process}/stat")
        while stat.exists() and stat.read_text().split()[2] in "RD":
            time.sleep(0.01)

    def type(self, keys):
        """Waits until the line editor reads: earlier keys are echoed twice, and an earlier Ctrl-D is lost."""
        self.read_until(rb"\n> ")
        self.await_sleep()
        os.write(self.port, keys)

    def ask(self, keys):
        """How many tokens of the prompt had to be computed."""
        self.type(keys + b"\n")
        return int(self.read_until(SPEED)[1])

    def leave(self):
        self.type(b"\x04")
        return self.wait()

    def wait(self):
        self.read_until(rb"\n")
        _, status = os.waitpid(self.process, 0)
        self.process = None
        return os.waitstatus_to_exitcode(status)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_published(tmp_path_factory.mktemp("chat"), config_of("llama"))


@pytest.fixture
def chat(bitmill, model, tmp_path, monkeypatch):
    monkeypatch.setenv("BITMILL_HISTORY", str(tmp_path / "state/history"))
    terminals = []

    def start(*options, model=model):
        terminals.append(Terminal(bitmill.path, "run", model, "--device", "ref", "--temp", 0, "--ignore-eos", *options))
        return terminals[-1]

    yield start
    for terminal in terminals:
        if terminal.process:
            os.kill(terminal.process, signal.SIGKILL)
            os.waitpid(terminal.process, 0)
        os.close(terminal.port)


def test_a_turn_computes_only_what_is_new_until_cleared(chat):
    terminal = chat("-n", 1)
    assert terminal.ask(b"a" * 100) > 100
    assert terminal.ask(b"b") < 40
    terminal.type(b"/clear\n")
    assert terminal.ask(b"a" * 100) == 1
    assert terminal.leave() == 0


def test_lines_can_be_edited_and_recalled(chat):
    terminal = chat("-n", 1, "--raw")
    assert terminal.ask(b"bcd\x01a") == 4  # Ctrl-A goes to the start
    assert terminal.ask(b"abcdef") == 2
    assert terminal.ask(b"\x1b[Axyz") == 3  # the up arrow
    assert terminal.leave() == 0


def test_ctrl_c_stops_an_answer_or_a_line_and_the_chat_goes_on(chat):
    terminal = chat("--raw", "-c", 100000)
    for _ in range(2):
        terminal.type(b"hello\n")
        terminal.read_until(rb"hello\r?\n[\s\S]{3}")
        os.write(terminal.port, b"\x03")
        assert int(terminal.read_until(SPEED)[2]) < 50000
    terminal.type(b"unsent")
    terminal.read_until(b"unsent")
    terminal.await_sleep()
    os.write(terminal.port, b"\x03")
    assert terminal.leave() == 0


def test_ctrl_c_stops_an_answer_that_waits_for_the_terminal(chat):
    terminal = chat("--raw", "-c", 100000)
    terminal.type(b"hello\n")
    terminal.read_until(rb"hello\r?\n[\s\S]{3}")
    os.write(terminal.port, b"\x13")  # Ctrl-S holds the output
    terminal.await_sleep()
    os.kill(terminal.process, signal.SIGINT)
    time.sleep(0.1)
    os.write(terminal.port, b"\x11")
    assert int(terminal.read_until(SPEED)[2]) < 50000
    assert terminal.leave() == 0


def test_a_long_chat_drops_old_turns_and_survives_a_message_that_is_too_long(chat):
    terminal = chat("-n", 2, "-c", 100)
    terminal.type(b"x" * 200 + b"\n")
    terminal.read_until(rb"error: the prompt has \d+ tokens")
    terminal.ask(b"a" * 30)
    terminal.ask(b"b" * 30)
    terminal.read_until(b"no longer sees the oldest turn")
    assert terminal.leave() == 0


def test_a_paste_and_lines_that_go_on_are_one_turn(chat, tmp_path):
    write_chat_folder(tmp_path)  # one token a byte
    terminal = chat("-n", 1, "--raw", model=tmp_path)
    assert terminal.ask(b"one\n\ttwo\\\n\nthree") == len("one\n\ttwo\\\n\nthree")
    for lines, text in [([b"a\nb", b"c\n"], "a\nbc"), ([b"d\\\n", b"e\n"], "d\ne"), ([b'"""f\n', b'g"""\n'], "f\ng")]:
        terminal.type(lines[0])
        terminal.read_until(rb"\n\. ")
        terminal.await_sleep()
        os.write(terminal.port, lines[1])
        assert int(terminal.read_until(SPEED)[1]) == len(text)
    assert terminal.leave() == 0


def test_commands_and_a_history_that_is_kept(chat, tmp_path):
    terminal = chat("-n", 1)
    terminal.type(b"/help\n")
    terminal.read_until(b"/system TEXT")
    terminal.type(b"/system " + b"s" * 100 + b"\n")
    assert terminal.ask(b"kept") > 100
    terminal.type(b"/bye\n")
    assert terminal.wait() == 0
    history = tmp_path / "state/history"
    assert (history.stat().st_mode & 0o777, history.read_text().split()[-2:]) == (0o600, ["kept", "/bye"])
    assert chat("-n", 1, "--raw").ask(b"\x1b[A\x1b[A") == len("kept")


def test_reasoning_does_not_come_back_as_content(chat, tmp_path):
    write_reciter(tmp_path, f"<think> / {'Hm. ' * 10} / </think> / Yes")
    terminal = chat("-n", 4, model=tmp_path)
    terminal.ask(b"a")
    assert terminal.ask(b"b") < 40


def test_an_image_is_found_as_terminals_spell_its_name(chat, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    noise(48, 40).save(tmp_path / "Al's cat (1).png")
    terminal = chat("-n", 1, "-c", 400, model=Seer(tmp_path / "model", "qwen3_vl").path)
    plain, escaped = "/Al's cat (1).png", r"/Al\'s\ cat\ \(1\).png"
    quoted = rf"'{tmp_path}/Al'\''s cat (1).png' "
    for typed in f"{tmp_path}{plain}", f"~{plain}", f"{tmp_path}{escaped}", f'"{tmp_path}{plain}"', quoted:
        terminal.type(f"/image {typed}\n".encode())
        terminal.type(b"x" * 500 + b"\n")
        assert b"its images are dropped" in terminal.read_until(rb"error: .*\r")[0]
    assert terminal.leave() == 0
