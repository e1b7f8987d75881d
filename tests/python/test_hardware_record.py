"""Lists the kernels whose text has changed since they last passed on a GPU.

Most contributors have no H100, so a change is a warning. With BITMILL_RELEASE set, it is a failure.
"""

import os
import warnings

import pytest
from program import ROOT

ADVICE = "on an H100, run python3 scripts/record_kernels.py build/bitmill tests/hardware"


def check(target, paths, strict):
    passed = set((ROOT / "tests" / "hardware" / f"{target}.txt").read_text().splitlines())
    changed = [path.stem for path in paths if path.stem not in passed]
    message = f"{len(changed)} {target} kernels have not run on hardware in this form; {ADVICE}: {' '.join(changed)}"
    assert not (changed and strict), message
    if changed:
        warnings.warn(message, stacklevel=1)


def test_kernels_have_passed_on_hardware(catalogue):
    target, paths = catalogue
    assert len(paths) > 100
    check(target, paths, strict="BITMILL_RELEASE" in os.environ)


def test_a_changed_kernel_is_named(catalogue):
    target, paths = catalogue
    changed = [paths[0].with_stem("rope-0123456789ab")]
    with pytest.warns(UserWarning, match="^1 .*: rope-0123456789ab$"):
        check(target, changed, strict=False)
    with pytest.raises(AssertionError, match="rope-0123456789ab"):
        check(target, changed, strict=True)
