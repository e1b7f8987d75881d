"""Joins C++ sources into larger translation units, for a tool whose time goes into the headers that they share."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path

MOST_FILES = 24
PRIVATE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
DECLARED = re.compile(
    r"^(?!TEST|INSTANTIATE|//)(?:struct|class|enum class|enum|\S.*?) (\w+)(?:\(| =| ?\{| :|;)", re.MULTILINE
)


@dataclass
class Group:
    kind: Hashable
    files: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


def private_names(text: str) -> set[str]:
    return {name for block in PRIVATE.findall(text) for name in DECLARED.findall(block)}


def group_sources(files: list[str], root: Path, kind_of: Callable[[str], Hashable]) -> list[list[str]]:
    """Groups of one kind and folder whose private names seem not to clash, the largest first."""
    groups: list[Group] = []
    for file in files:
        text = (root / file).read_text()
        names = private_names(text)
        stands_alone = not file.endswith(".cpp") or re.search(r"^(#define|#pragma|int main\()", text, re.MULTILINE)
        kind = file if stands_alone else (kind_of(file), Path(file).parts[:2] if file.count("/") > 1 else ())
        fitting = [g for g in groups if g.kind == kind and len(g.files) < MOST_FILES and not g.names & names]
        if not fitting:
            groups.append(Group(kind))
        group = (fitting or groups[-1:])[0]
        group.files.append(file)
        group.names |= names
    return sorted((group.files for group in groups), key=len, reverse=True)


def join_sources(paths: list[Path]) -> str:
    """One text, without the includes that an earlier file has made."""
    lines: list[str] = []
    for path in paths:
        included = {line for line in lines if line.startswith("#include")}
        lines += [line for line in path.read_text().splitlines() if line not in included]
    return "\n".join([*lines, ""])


def owner_of_line(paths: list[Path], line: int) -> int:
    """The index of the file that a line of the joined text, counted from 1, comes from."""
    return next(i for i in range(len(paths)) if join_sources(paths[: i + 1]).count("\n") >= line)
