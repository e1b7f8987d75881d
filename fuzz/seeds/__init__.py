"""What each fuzzer starts from. Much of it is made by the tests' own helpers."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from . import files, forms, models, templates, vocabularies
from .common import ROOT, literals

sys.path.append(str(ROOT / "tests" / "python"))


@dataclass
class Target:
    seeds: Callable[[], Iterable[bytes]]
    words: Callable[[], Iterable[str]]
    longest: int  # bytes of an input
    short_runs: int


TARGETS = {
    "gguf": Target(files.gguf_seeds, lambda: literals("io/gguf*.cpp", "io/checkpoint.cpp"), 2048, 20_000),
    "safetensors": Target(files.safetensors_seeds, files.safetensors_words, 2048, 12_000),
    "tokenizer": Target(vocabularies.seeds, vocabularies.words, 4096, 6_000),
    "jinja": Target(templates.seeds, templates.words, 512, 20_000),
    "multipart": Target(forms.seeds, lambda: literals("server/multipart.cpp"), 512, 10_000),
    "config": Target(models.seeds, models.words, 24_000, 5_000),
}
