"""llama.cpp's own converter and programs. `scripts/setup.sh peers` installs them, and `make test` finds them."""

import multiprocessing
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

needs_llama_cpp = pytest.mark.skipif(
    not (Path(os.environ.get("LLAMA_CPP_SOURCE", "/absent"), "conversion").is_dir() and shutil.which("llama-quantize")),
    reason="needs llama-quantize on PATH and llama.cpp's source in LLAMA_CPP_SOURCE",
)

# The converter brings its own `gguf` package, so it needs a process of its own. Each is forked from one that has
# imported PyTorch, which takes longer than converting.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pytest", "torch", "transformers.models.auto.tokenization_auto"])


def run_converter(source, script, arguments):
    os.chdir(source)
    sys.path[:0] = [source, f"{source}/gguf-py"]
    for name in [name for name in sys.modules if name.split(".")[0] == "gguf"]:
        del sys.modules[name]
    import conversion.base
    import conversion.gemma
    import conversion.phi

    # It knows tokenizers by a checksum of their output, and has never met the tiny one, which is not of Gemma 4's or
    # Phi-3's kind either.
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    conversion.gemma.Gemma4Model.set_vocab = conversion.base.TextModel._set_vocab_gpt2
    conversion.phi.Phi3MiniModel.set_vocab = conversion.base.TextModel._set_vocab_gpt2
    conversion.base.TextModel._set_vocab_glm = conversion.base.TextModel._set_vocab_gpt2
    sys.argv[1:] = arguments
    runpy.run_path(script, run_name="__main__")


def convert(folder, path, *options, script="convert_hf_to_gguf.py"):
    """A Hugging Face folder as a float32 GGUF file."""
    arguments = list(map(str, [folder, "--outtype", "f32", "--outfile", path, *options]))
    process = PROCESSES.Process(target=run_converter, args=(os.environ["LLAMA_CPP_SOURCE"], script, arguments))
    process.start()
    process.join()
    assert process.exitcode == 0
    return path
