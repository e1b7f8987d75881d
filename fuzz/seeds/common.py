"""The form of an input (fuzz/harness/folder.h), and words for dictionaries."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def bundle(files: Mapping[str, object]) -> bytes:
    """What is not bytes is written as JSON."""
    parts = ((name, content if isinstance(content, bytes) else compact(content)) for name, content in files.items())
    return b"".join(f"\n==> {name} <==\n".encode() + content for name, content in parts)


def source(*patterns: str) -> str:
    return "".join(path.read_text() for pattern in patterns for path in sorted((ROOT / "src").glob(pattern)))


def literals(*patterns: str) -> list[str]:
    """The one-word strings of these sources, so that a new key reaches the fuzzer with no change here."""
    words = re.findall(r'"([\w.<{},|>\[\]#-]+)"', source(*patterns))
    return [word for word in words if not word.endswith(".h")]
