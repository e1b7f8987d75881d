"""Every command's help has examples, and each of them parses."""

import os
import re
import shlex


def commands(bitmill):
    return re.findall(r"^  (\w+) ", bitmill("--help").lower().split("subcommands:")[1].split("examples:")[0], re.M)


def test_every_command_has_examples_that_parse(bitmill, tmp_path):
    names = commands(bitmill)
    assert {"run", "inspect", "selftest"} <= set(names)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    for name in names:
        examples = re.findall(r"^ *bitmill (.*)", bitmill(name, "--help").split("Examples:")[1], re.M)
        assert examples, f"{name} has no example in apps/command_table.cpp"
        for words in map(shlex.split, examples):
            assert words[0] == name
            if name == "selftest":
                assert bitmill(*words, "--list", "--device", "ref")
            elif name == "list":
                assert bitmill(*words, env=offline) == ""
            else:  # its model is absent, which is exit 1, where a wrong option is exit 2
                free_port = ["--port", 0] if name == "serve" else []  # it listens, and says so, before it loads
                result = bitmill.run(*words, *free_port, cwd=tmp_path, env=offline)
                assert result.returncode == 1
                assert re.search(b"^error: .*(does not exist|not in the cache|cannot read)", result.stderr, re.M)
