"""Chat templates render byte for byte as `transformers` renders them, unless that fails or loses a message."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import pytest
import vocabularies as v
from llama_cpp_tools import needs_llama_cpp
from tokenizers import AddedToken, decoders
from transformers import PreTrainedTokenizerFast
from vocabularies import BOS, EOS, TURN, outside_files


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(id, name, **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": "Mühle <&> 'x'", "parameters": parameters}}


TOOLS = [
    tool(
        "grind",
        grain={"type": "string", "description": 'The "kind"', "enum": ["rye", "épeautre"]},
        sacks={"type": "array", "description": "Weights", "items": {"type": "number"}},
        extras={"type": "object", "description": "More", "properties": {"fine": {"type": "boolean", "default": True}}},
        Amount={"type": "integer", "description": "How many", "minimum": 0, "nullable": True},
    ),
    tool("rest"),
]
SYSTEM, USER = say("system", " Be brief.\n"), say("user", "  Grind 小麦 {{ now }}\n\nplease ")
GRIND = call("call00001", "grind", sacks=[1.5, 2, 1e-7], grain='r"ye\né', extras={"fine": True, "bran": None})
RESULT = say("tool", '{"flour": 3}', tool_call_id="call00001", name="grind")
KEY_WORDS = r"brief|please|Done|More|one |two|flour|Wait|1\.5|Weights|rest"
CONVERSATIONS = {
    "question": [USER],
    "turns": [USER, say("assistant", "<think>\nhm\n</think>\n\nDone. "), say("user", "/no_think More")],
    "reasoning": [USER, say("assistant", "Done", reasoning_content="hm"), USER],
    "twice": [USER, USER],
    "late system": [USER, SYSTEM, USER],
    "parts": [say("user", [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}])],
    "call": [USER, say("assistant", None, tool_calls=[GRIND]), RESULT],
    "two calls": [
        USER,
        say("assistant", "Wait", reasoning="hm", tool_calls=[GRIND, call("call00002", "rest")]),
        RESULT,
        say("tool", "", tool_call_id="call00002"),
        say("assistant", "Done"),
        USER,
    ],
}


@pytest.fixture(scope="module")
def oracle():
    return PreTrainedTokenizerFast(tokenizer_object=v.byte_level("qwen2"), bos_token=BOS, eos_token=EOS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return v.write_folder(tmp_path_factory.mktemp("model"), v.byte_level("qwen2"))


def text_of(message):
    content = message["content"] or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def lost_words(request, prompt):
    """One word stands for each message and each call, since templates trim, escape and drop old reasoning."""
    messages = request["messages"]
    words = Counter(re.findall(KEY_WORDS, json.dumps([messages, request.get("tools")])))
    return {word for word, count in words.items() if prompt.count(word) < count}


def expected_prompt(oracle, source, request):
    """None if the template fails."""
    text = json.dumps(request["messages"])
    if "<|tool_calls_section_begin|>" in source:  # Kimi knows a call's tool only by its id
        text = text.replace("call00001", "functions.grind:0").replace("call00002", "functions.rest:1")
    messages = json.loads(text)
    for message in messages:
        message["content"] = text_of(message)
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            message |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], reasoning)
    for function in (call["function"] for message in messages for call in message.get("tool_calls", [])):
        function["arguments"] = json.loads(function["arguments"])
    options = {"tools": request.get("tools") or None, **request.get("chat_template_kwargs", {})}
    try:
        return oracle.apply_chat_template(
            messages, chat_template=source, tokenize=False, add_generation_prompt=True, **options
        )
    except Exception:
        return None


def render(bitmill, model, request, *options):
    result = bitmill.run("template", model, "--request", "/dev/stdin", *options, stdin=json.dumps(request).encode())
    assert result.returncode in (0, 1)
    return result.stdout.decode() if result.returncode == 0 else None


def assert_same_prompt(bitmill, model, oracle, path, request):
    """Returns the prompt."""
    expected = expected_prompt(oracle, path.read_text(), request)
    actual = render(bitmill, model, request, "--template", path)
    if actual is not None:
        assert not lost_words(request, actual), (path.name, request)
    if expected is None or lost_words(request, expected) or 0 <= expected.find("flour") < expected.find("Wait"):
        return actual
    if actual != expected:  # a template may print the date, and midnight may have passed
        assert actual == expected_prompt(oracle, path.read_text(), request), (path.name, request)
    return actual


def assert_same_prompts(bitmill, model, oracle, path):
    """Returns them."""
    requests = [
        {"messages": system + messages, "tools": tools}
        for messages in CONVERSATIONS.values()
        for system in ([], [SYSTEM])
        for tools in (None, TOOLS)
    ]
    requests += [
        {"messages": CONVERSATIONS[name], "tools": [], "chat_template_kwargs": {"enable_thinking": thinking}}
        for name in ("turns", "two calls")
        for thinking in (True, False)
    ]
    return [assert_same_prompt(bitmill, model, oracle, path, request) for request in requests]


@pytest.mark.parametrize("path", outside_files("templates/*.jinja"))
def test_published_template(bitmill, model, oracle, path):
    prompts = assert_same_prompts(bitmill, model, oracle, path)
    assert any(prompts) if "tool_use" in path.name else all(prompts)  # that one cannot do without tools


@needs_llama_cpp
def test_every_template_in_llama_cpps_source(bitmill, model, oracle):
    paths = Path(os.environ["LLAMA_CPP_SOURCE"]).glob("models/templates/*.jinja")
    prompts = [prompt for path in paths for prompt in assert_same_prompts(bitmill, model, oracle, path)]
    assert prompts.count(None) < len(prompts) / 2


ASKS = "{{ messages[0].content }}"  # a template must
SILENCE = say("user", "")  # which no template can lose

# The variables of the cases below.
VARIABLES = {
    "s": " Héllo, wörld of <mills> ",
    "n": [3, 1, 2, 1],
    "d": {"z": 1, "a": [1.0, None, True], "É": {"k": 'it\'s "q"\n\u2028🌾'}},
    "people": [{"name": "bo", "age": 7}, {"name": "Al", "age": 9, "boss": True}, {"name": "cy", "age": 7}],
}
EXPRESSIONS = r"""
1 + 2 * 3 - 4, 7 // 2, -7 // 2, -7 % 3, 7 / 2, 6 / 2, 2 ** 10, 2 ** -1, 2 ** 3 ** 2, -2 ** 2, 7.5 // 2, 1_000, true + 1
1e3, 1e16, 1e15, 1.5e-5, 0.0001, 0.1 + 0.2, -0.0, --0.0, +true, 2 ** 64
'a' ~ 1 ~ none ~ absent, 'ab' * 2, [1] * 2 + [3], 'a' 'b', '\x41\u00e9\101\t', "it's", (), (1,)
1 < 2 <= 2, 1 == 1.0, 'a' < 'B', [1, 2] < [1, 3], 1 in n, 'z' not in d, 'wö' in s, [1] == (1,), 1 in absent
0 or 'x', '' and 1, none or absent, not [], 1 if n else 2, (1 if false) is defined, not 1 == 2
s[2], s[-2], s[1:4], s[::-1], s[-3:], s[5:1:-2], n[::-1], n[1:-1], n[9:], n[9], n.0, d.a.1, d['É'].k, d.nothing, none.x
d, d.items() | list, d.keys() | list, d.values() | list, d.get('z'), d.get('y'), d.get('y', 0)
dict(a=1), {1: 2, 'k': {}}
d | tojson, d | tojson(indent=2), d | tojson(sort_keys=true, ensure_ascii=true), d | tojson(separators=(',', ':'))
[[], {}] | tojson(indent=1), s | tojson, {1: none} | tojson
s.strip(), s.lstrip(' H'), s.rstrip(), s.split(), s.split('l'), s.split(' ', 2), s.rsplit('l', 1), s.rsplit(none, 1)
s.upper(), s.lower(), s.title(), s.strip().capitalize(), s.replace('l', 'L', 2), 'ab'.replace('', '-'), s.count('l')
s.startswith((' H', 'x')), s.endswith('> '), s.find('ö'), s.rfind('l'), s.find('l', 5), s.find('?'), s.index('w')
s.partition(','), s.rpartition('?'), s.removeprefix(' '), s.removesuffix('x'), 'a\r\nb\n'.splitlines(), '-'.join('abc')
'12'.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' '.isspace(), 'a1'.islower(), ''.isupper(), n.count(1), n.index(2)
'{} {}!{{'.format(1, s), '{1}{0}{k}'.format(1, 2, k=3), '%s %d %05.1f %r %%' % (s, 2, 2.25, 'x'), '%3s' | format('a')
s | trim, s | length, s | upper, s | title, s | trim | capitalize, s | replace('l', 1), s | first, s | last, s | reverse
s | truncate(12), s | truncate(12, true, '~', 0), 'a\n\nb' | indent(2), 'a\n\nb' | indent('>', true, true)
none | string, s | e | string | length, ('<' | safe + '<') ~ '', ('<' | safe) ~ '<', ('<' | e | e) ~ ''
n | sort, n | sort(reverse=true), n | unique | list, n | sum
n | min, n | max, n | reverse | list, n | join(', '), [] | first
people | map(attribute='name') | sort, people | sort(attribute='age'), people | sum('age'), people | join('/', 'name')
people | selectattr('boss') | list, people | rejectattr('age', 'eq', 7) | list
people | map(attribute='boss', default=0) | list
n | select('odd') | list, n | reject('in', [1, 2]) | list, n | map('string') | list, people | max(attribute='age')
d | dictsort, d | items | list, absent | items | list, absent | length, absent | list, 'x' if [] | select else 'y'
absent | default('x'), none | default('x'), '' | d('x', true)
'12' | int, '1.9' | int, 'x' | int, 2.7 | int, '1e2' | float
2.5 | round, 2.675 | round(2), 2.11 | round(1, 'ceil'), -3 | abs, range(3) | list, range(5, 0, -2) | list
s is string, d is mapping, n is sequence, s is iterable, 1 is iterable, true is number, true is integer, 1 is boolean
none is none, absent is not defined, 0 is false
6 is divisibleby 3, 1.0 is float, none is sameas none, range is callable
bos_token, eos_token, pad_token, add_generation_prompt, tools, documents, strftime_now('%d %b %Y')
""".strip().splitlines()
STATEMENTS = [
    "a\n  {% if true %}\n  b\n  {% endif %}\n  {{ 'c' }}\n  {# d #}\n"
    " e {%- if 1 -%} \n f {%+ endif +%}\n{{- 'g' -}} \nh\n\n",
    "{% raw %} {{ x }} {% endraw %}{{ {'a': {'b': '}}'}} }}",
    "{% for x in n if x > 1 %}{{ loop.index, loop.revindex0, loop.first, loop.last, loop.length }}{% endfor %}",
    "{% for x in n %}{{ loop.previtem }}-{{ loop.nextitem }}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% for k, (a, b) in {'k': 'xy'}.items() %}{{ k, a, b }}{% endfor %}",
    "{% for x in absent %}{% else %}none{% endfor %}",
    "{% for x in n %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% else %}{{ x }}{% endif %}{% endfor %}",
    "{% set x = 0 %}{% for i in n %}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}"
    "{% if 1 %}{% set x = 5 %}{% endif %}{{ x }}",
    "{% set ns = namespace(x=0) %}{% for i in n %}{% set ns.x = ns.x + i %}{% endfor %}{{ ns.x }}{{ ns.y }}",
    "{% set a, b = 1, 2 %}{% set c | upper %} x{{ a }} {% endset %}{{ c }}{% with a = b %}{{ a }}{% endwith %}{{ a }}",
    "{% macro f(x, y=x * 2) %}{{ y }}{{ f(x - 1) if x }}{% endmacro %}"
    "{{ f(3) }}{{ f(y=1, x=0) }}{{ f(*[0], **{'y': 9}) }}",
    "{% macro f() %}{{ varargs, kwargs, later }}{% endmacro %}{% set later = 1 %}{{ f(1, k=2) }}",
    "{% macro f() %}[{{ caller(1) }}]{% endmacro %}{% call(x) f() %}{{ x }}{% endcall %}",
    "{% filter upper | trim %} a {% endfilter %}{% generation %}b{% endgeneration %}{{ 1 | unknown if false }}",
]
FAILING = ["absent.x", "absent + 'x'", "'x' + 1", "'x' + none", "'x' + n", "1 in none", "1 / 0", "-s", "1 < 'x'"]
FAILING += ["n.append(1)", "d.update({})", "s.nothing()", "s.index('?')"]
FAILING += ["n | select | length", "none | length", "absent | tojson", "1 | unknown"]


@pytest.mark.parametrize("source", [*(f"{{{{ {line} }}}}" for line in EXPRESSIONS), *STATEMENTS])
def test_jinja(bitmill, model, oracle, tmp_path, source):
    (tmp_path / "t.jinja").write_text(ASKS + source)
    request = {"messages": [USER], "chat_template_kwargs": VARIABLES}
    expected = expected_prompt(oracle, ASKS + source, request)
    assert assert_same_prompt(bitmill, model, oracle, tmp_path / "t.jinja", request) == expected is not None


@pytest.mark.parametrize("expression", FAILING)
def test_jinja_fails(bitmill, model, oracle, tmp_path, expression):
    (tmp_path / "t.jinja").write_text(source := f"{ASKS}{{{{ {expression} }}}}")
    request = {"messages": [USER], "chat_template_kwargs": VARIABLES}
    assert expected_prompt(oracle, source, request) is None
    assert render(bitmill, model, request, "--template", tmp_path / "t.jinja") is None


def test_where_the_template_and_its_tokens_come_from(bitmill, tmp_path):
    def prompts(model):
        return [render(bitmill, model, {"messages": [SILENCE], "tools": tools}) for tools in (None, TOOLS)]

    tokenizer = v.byte_level("qwen2")
    named = [
        {"name": "default", "template": "plain{{ bos_token }}"},
        {"name": "tool_use", "template": "{{ eos_token if tools }}"},
    ]
    gguf = v.write_vocabulary(tmp_path / "v.gguf", v.gguf_keys(tokenizer, "gpt2", pre="qwen2"), named)
    assert prompts(gguf) == ["plain" + BOS, EOS]
    folder = v.write_folder(tmp_path / "m", tokenizer, chat_template=named, eos_token={"content": TURN})
    assert prompts(folder) == ["plain" + BOS, TURN]
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\n{% if tools or true %}\r\ntwo{% endif %}\r\n")
    assert prompts(folder) == ["one\ntwo"] * 2


def test_a_request_and_a_template_with_byte_order_marks_crlf_and_odd_paths(bitmill, model, oracle, tmp_path):
    source, request = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}\nend\n", {"messages": [SYSTEM, USER]}
    files = {tmp_path / "ma requête.json": json.dumps(request, indent=1), tmp_path / "mon modèle.jinja": source}
    for path, text in files.items():
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    request_file, source_file = files
    actual = bitmill("template", model, "--request", request_file, "--template", source_file)
    assert actual == expected_prompt(oracle, source, request)


@pytest.mark.parametrize("source", ["{{ bos_token }}hello", "hello"])
@pytest.mark.parametrize("style", ["llama-bpe", "qwen2"])
def test_one_bos(bitmill, tmp_path, style, source):
    tokenizer = v.byte_level(style)
    ids = json.loads(
        render(bitmill, v.write_folder(tmp_path, tokenizer, chat_template=source), {"messages": [SILENCE]}, "--ids")
    )
    wanted = style == "llama-bpe" or "bos_token" in source
    assert ids == tokenizer.encode(BOS * wanted + "hello", add_special_tokens=False).ids


UNFLAGGED = [
    "<｜User｜>",
    "<|call>",
    "<call|>",
    "</tool_response>",
]  # chat markup that a file lists as ordinary added tokens


@pytest.mark.parametrize(
    "expression",
    [
        "text",
        "text | trim | lower | replace('x', 'y')",
        "text[::-1][::-1] + text.split('|') | join('|') + text | list | join",
        "'%s' % text ~ '{}'.format(text) ~ text * 2 ~ text | indent ~ text | safe",
        "messages | tojson ~ messages ~ tools | tojson ~ option",
        "messages[0].role ~ messages[0].tool_calls[0].function.arguments | first",
        "'<|' + half + '|>'",
    ],
)
def test_text_from_a_request_never_becomes_a_control_token(bitmill, tmp_path, expression):
    tokenizer = v.byte_level("qwen2")
    tokenizer.add_special_tokens([AddedToken("<late>", normalized=True)])
    tokenizer.add_tokens(UNFLAGGED)
    controls = [*v.SPECIAL, "<late>", *UNFLAGGED]
    text = " ".join(controls)
    source = f"{{% set text = messages[0].content %}}{text}{{{{ {expression} }}}}"
    source += "{{ messages ~ tools }}{{ eos_token }}"
    request = {
        "messages": [say(text, text, tool_calls=[call("id", "f", **{text: text})])],
        "tools": [tool(text)],
        "chat_template_kwargs": {"option": text, "half": "turn"},
    }
    folder = v.write_folder(tmp_path / "m", tokenizer, chat_template=source)
    gguf = v.write_vocabulary(tmp_path / "v.gguf", v.gguf_keys(tokenizer, "gpt2", pre="qwen2"), source)
    tokenizer.decoder = decoders.ByteLevel()
    for model in (folder, gguf):
        prompt, ids = render(bitmill, model, request), json.loads(render(bitmill, model, request, "--ids"))
        assert prompt.count(TURN) > 1
        assert [token for token in map(tokenizer.id_to_token, ids) if token in controls] == [*controls, EOS]
        assert tokenizer.decode(ids, skip_special_tokens=False) == prompt


def test_a_template_may_build_a_control_token_from_a_role(bitmill, tmp_path):
    tokenizer = v.byte_level("qwen2")
    tokenizer.add_special_tokens(["<|user|>"])
    source = "{{ '<|' + messages[0].role + '|>' + messages[0].content }}"
    request = {"messages": [say("user", "hello")]}
    ids = render(bitmill, v.write_folder(tmp_path, tokenizer, chat_template=source), request, "--ids")
    assert json.loads(ids) == tokenizer.encode("<|user|>hello").ids
