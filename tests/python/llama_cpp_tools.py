"""llama.cpp's own converter, where it is at hand."""

import os
import shutil
import subprocess
import sys

import pytest

needs_llama_cpp = pytest.mark.skipif(
    not (os.environ.get("LLAMA_CPP_SOURCE") and shutil.which("llama-quantize")),
    reason="needs llama-quantize on PATH and llama.cpp's source in LLAMA_CPP_SOURCE",
)

# The converter knows tokenizers by a checksum of their output, and has never met the tiny one, which is not of
# Gemma 4's kind either.
CONVERT = """
import runpy, conversion.base, conversion.gemma
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
conversion.gemma.Gemma4Model.set_vocab = conversion.base.TextModel._set_vocab_gpt2
runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")
"""


def convert(folder, path, *options):
    """A Hugging Face folder as a float32 GGUF file."""
    command = [sys.executable, "-c", CONVERT, folder, "--outtype", "f32", "--outfile", path, *options]
    subprocess.run(command, cwd=os.environ["LLAMA_CPP_SOURCE"], check=True)
    return path
