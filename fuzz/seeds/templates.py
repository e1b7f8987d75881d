"""The tests' templates, cut small so that one failing expression does not hide the others."""

import re
from collections.abc import Iterator

from .common import source

OPERANDS = """s n d people messages absent none true 0 1 -1 2 99 0.5 1e308 2**125 -2**63 2**64 '' 'a' 'é' '%s' '{}'
'name' 'age' 'odd' 'upper' 'in' [] () {} [n,n] (s,1) {1:2} range(9) loop namespace(x=1) (1e308*9-1e308*9) *n **d
'0.0' reverse=true attribute='age' indent=1 (s*99) caller varargs f"""
SUFFIXES = [" [0]", " [-1]", " [::-1]", " [1:2:99]", " ,1", " ,s", " ()", " if n else s", " and n", " or s"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "~", "==", "<", ">=", "in", "not in"]
STATEMENTS = [
    "{% set s = s ~ s %}",
    "{% set n = n | map('string') %}",
    "{% set s, n = n[:2] %}",
    "{% macro f(s=1) %}{{ f(s) if s }}{% endmacro %}",
    "{% for s in n %}{{ loop }}{% else %}{% break %}{% endfor %}",
    "{% continue %}",
    "{% break %}",
    "{%- raw -%}{% endraw %}",
    "{{ s }}",
]


def seeds() -> Iterator[bytes]:
    import test_bad_text
    import test_templates

    for line in [*test_templates.EXPRESSIONS, *test_templates.FAILING]:
        start = 0
        for comma in re.finditer(", |$", line):
            piece = line[start : comma.start()]
            if len(re.findall(r"[(\[{]", piece)) == len(re.findall(r"[)\]}]", piece)) and piece.count("'") % 2 == 0:
                yield f"{{{{ {piece} }}}}".encode()
                start = comma.end()
    bad = [text for _, text in test_bad_text.BAD_TEMPLATES if text and len(text) < 500]
    yield from (text.encode() for text in [*test_templates.STATEMENTS, *bad])


def words() -> Iterator[str]:
    def table(file: str) -> list[str]:
        return re.findall(r'\{"(\w+)",', source(f"text/jinja/{file}.cpp"))

    yield from [*OPERANDS.split(), *SUFFIXES, *STATEMENTS]
    yield from (f" {operator} {operand}" for operator in OPERATORS for operand in ("s", "n", "2"))
    yield from (f"|{name}{arguments}" for name in table("filters") for arguments in ("", "(s)"))
    yield from (f".{name}{arguments}" for name in table("methods") for arguments in ("()", "(s)"))
    yield from (f" is {name}" for name in table("builtins"))
