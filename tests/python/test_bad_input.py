"""Text that reaches a command gives the same result however its lines end, and an error if it is not UTF-8."""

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
