"""Whatever a grammar lets a model write is valid under `jsonschema`. Random tokens stand in for the model."""

import json
import random
import re
import subprocess

import pytest
from jsonschema import Draft202012Validator
from program import BUILD

NAMES = ["a", "b", "kind", "two words", "é"]
CONSTANTS = [None, True, 0, 7, -2.5, "", "x", "7", 'say "é"\n', [1, "a"], {"a": None}]
PATTERNS = ["^[a-z]+$", r"^\d{3}-\d{2,4}$", "ab", "^(x|yz)*é?$", "^a|b$", r"^[^0-9]\w*$"]
FORMATS = ["date", "uuid", "ipv4", "email", "colour"]


def random_schema(draw, depth):
    def some(**keywords):
        return {name: value for name, value in keywords.items() if draw.random() < 0.4}

    def children(least, most):
        return [random_schema(draw, depth - 1) for _ in range(draw.randint(least, most))]

    low = draw.choice([0, 1, -1, 10, -250, 0.1, -0.75, 99.5, 2**53])
    high = low + draw.choice([0.25, 1, 9, 1000])
    bounds = some(minimum=low, maximum=high) | draw.choice([{}, some(exclusiveMinimum=low, exclusiveMaximum=high)])
    lengths = some(minLength=draw.randint(0, 3), maxLength=draw.randint(3, 9))
    leaves = [
        {"type": "integer"} | bounds | draw.choice([{}, {}, some(multipleOf=draw.randint(1, 5))]),
        {"type": "number"} | bounds,
        {"type": "string"} | lengths,
        {"type": "string", "pattern": draw.choice(PATTERNS)} | draw.choice([{}, {}, lengths]),
        {"type": "string", "format": draw.choice(FORMATS)},
        {"type": draw.sample(["null", "boolean", "integer", "string"], 2)} | bounds,
        {"enum": draw.sample(CONSTANTS, 4)} | draw.choice([{}, bounds, lengths]),
        {"const": draw.choice(CONSTANTS)},
        draw.choice([{}, {"$ref": "#/$defs/tree"}, {"$ref": "#/$defs/small", "minimum": 3}]),
    ]
    kind = draw.randrange(10) if depth > 0 else 9
    if kind < 3:
        return random_object(draw, depth)
    if kind == 3:
        return {"type": "array", "items": children(1, 1)[0]} | some(prefixItems=children(1, 2), minItems=1, maxItems=3)
    if kind == 4:
        keys = draw.choice([{}, {"propertyNames": {"pattern": "^k"}}, {"patternProperties": {"^x": children(1, 1)[0]}}])
        return {"type": "object", "additionalProperties": children(1, 1)[0]} | keys | some(minProperties=1)
    if kind == 5:
        return {draw.choice(["anyOf", "anyOf", "oneOf"]): children(2, 3)}
    if kind == 6:
        return {draw.choice(["allOf", "oneOf"]): [random_object(draw, depth), random_object(draw, depth)]}
    return draw.choice(leaves)


def random_object(draw, depth):
    properties = {name: random_schema(draw, depth - 1) for name in draw.sample(NAMES, draw.randint(1, 3))}
    closed = {"additionalProperties": False} if draw.random() < 0.3 else {}
    required = [name for name in NAMES if draw.random() < (0.6 if name in properties else 0.03)]
    return {"type": "object", "properties": properties, "required": required} | closed


def random_schemas(make, count):
    draw = random.Random(1)
    tree = {"type": "object", "properties": {"leaves": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
    definitions = {"$defs": {"tree": tree, "small": {"type": "integer", "maximum": 9}}}
    return [make(draw, draw.randint(1, 3)) | definitions for _ in range(count)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Bytes, and some tokens that reach across the parts of a value."""
    words = ['",', '"}', '":', '{"', "},", "12", "é", "\\n", "\n</parameter>\n", "</function>", '<|"|>', "</s>"]
    vocabulary = {word: i for i, word in enumerate([f"<0x{byte:02X}>" for byte in range(256)] + words)}
    folder = tmp_path_factory.mktemp("tokenizer")
    model = {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    return folder


def check(tokenizer, schemas, requests):
    """Returns how many schemas had a reply."""
    lines = "".join(json.dumps(request) + "\n" for request in requests).encode()
    output = subprocess.run([BUILD / "grammar_bench", tokenizer, "4"], input=lines, capture_output=True, check=True)
    assert not output.stderr
    answered = 0
    for schema, result in zip(schemas, map(json.loads, output.stdout.splitlines()), strict=True):
        if "error" in result:
            named = re.search(r"the schema's `(\S+)` cannot be enforced", result["error"])
            assert f'"{named[1]}"' in json.dumps(schema) if named else "no value" in result["error"], (schema, result)
            continue
        validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        for reply in result["replies"]:
            assert validator.is_valid(json.loads(reply)), (schema, reply)
        answered += bool(result["replies"])
    return answered


def test_every_answer_is_valid(tokenizer):
    schemas = random_schemas(random_schema, 800)
    assert check(tokenizer, schemas, [{"json_schema": schema} for schema in schemas]) >= 500


@pytest.mark.parametrize(
    "template", ["<tool_call>", "<tool_call><function=", "<|tool_call>", 'ipython "parameters"', "[TOOL_CALLS] [ARGS]"]
)
def test_every_call_is_read_back_with_valid_arguments(tokenizer, template):
    schemas = random_schemas(random_object, 100)
    assert check(tokenizer, schemas, [{"parameters": schema, "template": template} for schema in schemas]) >= 50
