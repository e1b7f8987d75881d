"""Runs commands as a user would, far from the checkout."""

import os
import subprocess

# pip would take Python's name for the compiler, which ccache counts as another compiler than CMake's choice.
ENVIRONMENT = {"CXX": "c++", **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}


def run(*command, cwd="/", stdin=b"", **variables):
    return subprocess.run(
        list(map(str, command)), cwd=cwd, env=ENVIRONMENT | variables, input=stdin, capture_output=True, check=False
    )


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
    return result.stdout.decode().rstrip("\n")
