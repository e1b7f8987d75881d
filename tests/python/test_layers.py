"""Each layer includes only the layers that it is allowed to know."""

import re

import pytest
from program import ROOT

# Besides itself, base and the public headers. A name covers the folders under it.
MAY_USE = {
    "base": [],
    "quant": [],
    "io": ["quant"],
    "ops": ["quant"],
    "text": ["io"],
    "media": [],
    "grammar": ["text", "io", "engine"],  # of the engine only the interface that it implements
    "gpu/ir": [],
    "gpu/lang": ["gpu/ir"],
    "gpu/ptx": ["gpu/ir"],
    "gpu/msl": ["gpu/ir"],
    "gpu/checker": ["gpu/ir"],
    "gpu/kernels": ["gpu/ir", "gpu/lang", "quant", "ops"],
    "backends/ref": ["ops", "quant"],
    "backends/cpu": ["ops", "quant"],
    "backends/gpu": ["ops", "quant", "gpu"],
    "backends/cuda": ["ops", "quant", "gpu", "backends/gpu"],
    "backends/metal": ["ops", "quant", "gpu", "backends/gpu"],
    "backends/sim": ["ops", "quant", "gpu", "backends/gpu"],
    "backends": ["ops", "quant", "gpu"],  # for devices.*, which picks among them
    "models": ["ops", "io", "quant", "media"],  # of media only the types of an image
    "convert": ["models", "text", "io", "quant"],
    "engine": ["models", "text", "ops", "io"],
    "placement": ["engine", "models", "ops", "io", "quant"],
    "shards": ["models", "ops", "io", "quant"],
    "session": ["placement", "shards", "ops", "engine", "grammar", "media", "models", "text", "io", "backends"],
    "selftest": ["ops", "quant", "backends/ref"],
    "api": ["media", "quant", "io", "ops", "text", "gpu", "backends", "session"],
    "server": ["session", "media", "engine", "text", "io"],
}


def includes(path):
    return re.findall(r'^\s*#\s*include\s*"([^"]+)"', path.read_text(), re.MULTILINE)


def strays(paths, allowed):
    prefixes = tuple(f"{layer}/" for layer in allowed)
    return [
        f"{path.relative_to(ROOT)} includes {header}"
        for path in paths
        for header in includes(path)
        if not header.startswith(prefixes) or ".." in header
    ]


def sources(folder):
    return sorted(path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cpp"))


def test_every_source_belongs_to_a_layer():
    layered = {path for layer in MAY_USE for path in sources(f"src/{layer}")}
    assert layered
    assert set(sources("src")) == layered


@pytest.mark.parametrize("layer", [layer for layer in MAY_USE if (ROOT / "src" / layer).exists()])
def test_layer_includes_only_what_it_may_use(layer):
    assert strays(sources(f"src/{layer}"), [layer, "base", "bitmill", *MAY_USE[layer]]) == []


def test_public_headers_stand_alone():
    assert strays(sources("include"), ["bitmill"]) == []


def test_run_uses_only_the_public_api():
    """So that it is shown to be enough."""
    commands = [ROOT / "apps/commands/run.cpp"]
    assert strays(commands, ["apps", "base", "bitmill"]) == []
