"""Runs the program with tests/metal/stand_in in the place of Metal."""

import json
import os
import platform
import subprocess

import pytest
from program import BUILD, Program

CLANG = "clang++-19"
needs_stand_in = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the Metal stand-in is for Linux on x86-64"
)


class OnStandIn(Program):
    """Kernels are compiled in `folder`, and kept there from run to run."""

    def __init__(self, folder, sanitize=False, fault=""):
        self.folder = folder
        self.settings = {
            "LD_PRELOAD": str(BUILD / "libmetal_stand_in.so"),
            "CUDA_VISIBLE_DEVICES": "",
            "STAND_IN_CLANG": CLANG,
            "STAND_IN_FOLDER": str(folder),
            "STAND_IN_FAULT": fault,
            "STAND_IN_REPORT": str(folder / "report.json"),
        }
        if sanitize:
            names = ["libclang_rt.asan-x86_64.so", "libclang_rt.asan.so"]
            paths = [subprocess.check_output([CLANG, f"-print-file-name={name}"], text=True).strip() for name in names]
            self.settings["LD_PRELOAD"] = f"{next(filter(os.path.isabs, paths))} {self.settings['LD_PRELOAD']}"
            self.settings |= {"STAND_IN_SANITIZE": "1", "ASAN_OPTIONS": "detect_leaks=0:exitcode=70"}

    def run(self, *args, **options):
        options["capped"] = False  # the stand-in runs a compiler
        return super().run(*args, env=os.environ | self.settings, **options)

    def batch(self, *args):
        """Writes the kernels that `bitmill kernels` gives for `args`, which are then compiled many at a time."""
        Program()("kernels", "--target", "metal", "-o", self.folder, *args)

    def counts(self):
        """Of the last run: command buffers, bytes, and the dispatches of each kernel."""
        return json.loads((self.folder / "report.json").read_text())

    def selftest(self, *filters):
        """Returns the names of the kernels that ran."""
        for words in filters:
            self.batch("--filter", words, "--size", "tiny")
        kernels = set()
        for words in filters:
            self("selftest", "--device", "metal", "--size", "tiny", "--filter", words, timeout=1800)
            counts = self.counts()
            assert counts["live_objects"] == 0
            kernels |= {name.removeprefix("bitmill_") for name in counts if name.startswith("bitmill_")}
        return kernels
